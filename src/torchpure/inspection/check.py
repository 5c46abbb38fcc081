"""Compares a candidate with eager, in all that a caller can observe."""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from torchpure.inspection.comparison import Difference, Tolerance, differences, summary_of
from torchpure.inspection.observation import Kind, Observation
from torchpure.inspection.sandbox import Sandbox
from torchpure.program import Program, capture
from torchpure.tracing.arguments import Arguments

KINDS: tuple[Kind, ...] = get_args(Kind)
_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Report:
    """What `torchpure.check` found. It is true if nothing differs."""

    differences: list[Difference]
    eager_error: Exception | None = None
    candidate_error: Exception | None = None

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            raised = f" Both raise an error. Eager's is {summary_of(self.eager_error)}" if self.eager_error else ""
            return f"The candidate matches eager.{raised}"
        count = len(self.differences)
        lines = [str(difference) for difference in self.differences[:_SHOWN]]
        lines += [f"and {count - _SHOWN} more"] if count > _SHOWN else []
        heading = f"The candidate differs from eager in {count} way{'s' * (count > 1)}:\n"
        return heading + textwrap.indent("\n".join(lines), "  ")


def check(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    candidate: Callable[..., Any] | None = None,
    ignore: Collection[Kind] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Runs `fn` eagerly and then `candidate`, each from the same arguments, state and random stream.

    The candidate is any callable that takes `fn`'s arguments; by default, the program captured from `fn`. `ignore`
    names kinds of difference to leave out. `rtol` and `atol` default to those of `torch.testing.assert_close`.
    Afterwards, the arguments, the state and the random stream are as they were.
    """
    for name, value in (("fn", fn), ("candidate", fn if candidate is None else candidate)):
        if not callable(value):
            hint = ": pass its `.module()`" if hasattr(value, "module") else ""
            raise TypeError(f"{name} must be a function or a module, not a {type(value).__name__}{hint}")
    if isinstance(ignore, str) or not set(ignore) <= set(KINDS):
        raise ValueError(f"ignore must be a list of some of {', '.join(KINDS)}, but got {ignore!r}")

    def captured(*args: Any, **kwargs: Any) -> Any:
        return capture(fn, args, kwargs)(*args, **kwargs)

    holder = candidate.stages.tracer.function if isinstance(candidate, Program) else candidate
    sandbox = Sandbox(fn, Arguments(fn, args, dict(kwargs or {})), holder)
    gradients = "gradient" not in ignore
    eager = Observation(sandbox, fn, is_candidate=False, gradients=gradients)
    other = Observation(sandbox, captured if candidate is None else candidate, is_candidate=True, gradients=gradients)
    found = [item for item in differences(eager, other, Tolerance(rtol, atol)) if item.kind not in ignore]
    return Report(found, eager.error, other.error)
