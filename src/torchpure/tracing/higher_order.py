"""Sends each operator that takes functions to the code that records it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torchpure._torch import higher_order
from torchpure.ops.control import PLAIN
from torchpure.tracing.control import attention, branches, loops

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def _switch(recorder: Recorder, index: Any, functions: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
    def rest(*given: Any) -> Any:
        return _switch(recorder, index - 1, functions[1:], given)

    if len(functions) == 1:
        return functions[0](*operands)
    return record(recorder, higher_order.cond, (index <= 0, functions[0], rest, operands), {})


_RECORDERS: dict[str, Callable[..., Any]] = {
    "cond": branches.cond,
    "switch": _switch,
    "while_loop": loops.while_loop,
    "scan": loops.scan,
    "map_impl": loops.map_rows,
    "flex_attention": attention.flex_attention,
}


def record(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if higher_order.current_dispatch_mode() is None:
        return recorder.redispatch(record, recorder, op, args, kwargs)
    if recorder.live and op in PLAIN:
        return PLAIN[op](*args, **kwargs)
    if op.name() in _RECORDERS:
        return _RECORDERS[op.name()](recorder, *args, **kwargs)
    if (inline := higher_order.as_plain_calls(op)) is not None:
        return inline(*args, **kwargs)
    raise recorder.refusal(f"The higher-order operator {op} is not supported.", "Write it with plain operators.")
