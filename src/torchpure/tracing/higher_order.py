"""Sends each operator that takes functions to the code that records it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchpure._torch.higher_order import current_dispatch_mode
from torchpure.ops.control import PLAIN
from torchpure.tracing.control import branches

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

_RECORDERS: dict[str, Callable[..., Any]] = {"cond": branches.cond}


def record(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if current_dispatch_mode() is None:
        return recorder.redispatch(record, recorder, op, args, kwargs)
    if recorder.live and op in PLAIN:
        return PLAIN[op](*args, **kwargs)
    if op.name() in _RECORDERS:
        return _RECORDERS[op.name()](recorder, *args, **kwargs)
    raise recorder.refusal(f"The higher-order operator {op} is not supported.", "Write it with plain operators.")
