"""Sends each operator that takes functions to the code that records it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import higher_order
from torchpure._torch.dispatch import is_batched, transforms_are_active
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


def _has_values(recorder: Any) -> bool:
    """Under `functionalize` Python can branch, unless a tracer or `vmap` is around that."""
    if not recorder.live or recorder.outer_listener is not None:
        return False
    batched = any(handle.storage.facts.batched for handle in recorder.trace.inputs)
    return not batched and not any(map(higher_order.is_tracer, recorder.outside.dispatch_modes))


def record(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if higher_order.current_dispatch_mode() is None:
        return recorder.redispatch(record, recorder, op, args, kwargs)
    # Dynamo says which operands a body writes, and the recorder sees that for itself.
    kwargs = {name: item for name, item in kwargs.items() if name != "mutated_arg_indices"}
    if op is higher_order.cond and isinstance(args[0], torch.Tensor) and is_batched(args[0]):
        return branches.under_vmap(recorder, *args)
    if op in PLAIN and _has_values(recorder):
        return PLAIN[op](*args, **kwargs)
    if op.name() in _RECORDERS and transforms_are_active():
        if op in (higher_order.scan, higher_order.map_impl):
            return PLAIN[op](*args, **kwargs)
        cause = f"{op} is called inside a torch.func transform."
        raise recorder.refusal(cause, "Call the transform inside the body, or apply it to the captured program.")
    if op.name() in _RECORDERS:
        recorder.open_bodies += 1
        try:
            return _RECORDERS[op.name()](recorder, *args, **kwargs)
        finally:
            recorder.open_bodies -= 1
    if (inline := higher_order.as_plain_calls(op)) is not None:
        return inline(*args, **kwargs)
    raise recorder.refusal(f"The higher-order operator {op} is not supported.", "Write it with plain operators.")
