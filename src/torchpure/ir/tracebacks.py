"""Leads an error in a graph back to the user's line."""

from types import FunctionType, TracebackType
from typing import Any

from torchpure.ir.origin import Frame, Origin, located


def lead_to_origin(error: Exception, op: Any, origin: Origin | None) -> None:
    """Puts the frames of the capture into the traceback, below the one that caught the error."""
    if origin is None or error.__traceback__ is None:
        return
    below = error.__traceback__.tb_next
    for frame in reversed(origin.stack()):
        below = _entry_for(frame, below)
    error.__traceback__.tb_next = below
    error.add_note(located(f"while running {op}", origin))


def _entry_for(frame: Frame, below: TracebackType | None) -> TracebackType:
    code = _own_frame.__code__.replace(
        co_filename=frame.filename, co_name=frame.function, co_qualname=frame.function, co_firstlineno=frame.line or 1
    )
    # Without an instruction, Python shows the given line and marks no columns.
    return TracebackType(below, FunctionType(code, {})().gi_frame, -1, frame.line)


def _own_frame() -> Any:
    """A generator that has not started has a frame of its own, which refers to no other."""
    yield
