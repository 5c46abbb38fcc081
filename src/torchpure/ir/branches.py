"""Recognises a Python branch that only checks something: `assert ok`, or `if bad: raise ...`."""

import dis
from types import FrameType

_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
_ON_THE_WAY = ("torchpure.", "torch.overrides", "torch._", "torch.utils._")


def answer_that_goes_on(frame: FrameType) -> bool | None:
    """For the frame that is testing a condition: the answer with which it does not raise, if the other one does."""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    steps = [step for step in dis.get_instructions(frame.f_code) if step.opname not in _PASSED_OVER]
    ahead = [step for step in steps if step.offset >= frame.f_lasti]
    if ahead[0].opname == "COMPARE_OP" and ahead[0].argrepr.startswith("bool("):
        del ahead[0]  # A comparison converts its own result.
    jump = ahead[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None
    jumps_if = jump.opname.endswith("IF_TRUE")
    if _only_raises(ahead[1:]):
        return jumps_if
    return not jumps_if if _only_raises([step for step in steps if step.offset >= jump.argval]) else None


def _only_raises(steps: list[dis.Instruction]) -> bool:
    ends = (step.opname for step in steps if any(word in step.opname for word in ("JUMP", "RETURN", "RAISE", "YIELD")))
    return next(ends, None) == "RAISE_VARARGS"
