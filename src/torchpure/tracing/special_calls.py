"""Operators that are recorded otherwise than by their schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import came_through_dispatcher
from torchpure.ops.facts import facts_of
from torchpure.tracing import aliases
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten


def _lift_fresh(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    (tensor,) = args
    if isinstance(tensor, StandIn) or id(tensor) in recorder.twins.by_tensor:
        return tensor
    borrowed = not tensor.untyped_storage().resizable()
    if borrowed and recorder.live:
        return recorder.swap(tensor)
    standin = recorder.constant(tensor)
    if borrowed:
        recorder.handle_of(standin).storage.noting().borrowed = True
    return standin


def _lift_fresh_copy(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return recorder.record(facts_of(aten.clone.default), args, {})


def _detach(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    if came_through_dispatcher():
        return recorder.record(facts_of(op), args, kwargs)
    # Autograd is saving or restoring a tensor, and gives the copy the same history.
    with torch.inference_mode(args[0].is_inference()):
        return recorder.standin_for(recorder.handle_of(args[0]))


def _as_strided_copy(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return recorder.redispatch(lambda: aten.as_strided(*args, **kwargs).clone(memory_format=torch.contiguous_format))


def _as_strided_scatter(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Its arguments count from the start of a storage, which a pure graph's tensors do not have."""
    tensor, source, *window = args
    handle = recorder.handle_of(tensor)

    def scatter() -> torch.Tensor:
        if handle.layout.repeated_dims:
            result = tensor.clone()
        else:
            count = aliases.capacity_of(handle) // tensor.dtype.itemsize
            memory = tensor.as_strided([count], [1], 0).clone()
            result = memory.as_strided(handle.layout.shape, handle.layout.strides, handle.offset)
        part = aten.as_strided(result, *window, **kwargs)
        if part.shape != source.shape:
            raise RuntimeError(f"expected src to have a size equal to the slice of self: {source.shape}, {part.shape}")
        part.copy_(source)
        return result  # type: ignore[no-any-return]

    return recorder.redispatch(scatter)


def _needs_autograd(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    recorder.need_autograd()
    return recorder.record(facts_of(op), args, kwargs)


def _device(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return NotImplemented


def _profiler_range(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


SPECIAL_CALLS: dict[Any, Callable[[Recorder, OpOverload, Any, Any], Any]] = {
    aten.lift_fresh.default: _lift_fresh,
    aten.lift_fresh_copy.default: _lift_fresh_copy,
    aten.detach.default: _detach,
    aten.as_strided_copy.default: _as_strided_copy,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten._make_dual.default: _needs_autograd,
    torch.ops.prim.device.default: _device,
    torch.ops.profiler._record_function_enter_new.default: _profiler_range,
    torch.ops.profiler._record_function_exit._RecordFunction: _profiler_range,
}
