"""Operators that are recorded otherwise than by their schema."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import (
    came_through_dispatcher,
    forward_mode_is_active,
    no_function_modes,
    transforms_are_active,
)
from torchpure._torch.operators import require
from torchpure._torch.symbols import example_of
from torchpure.ops import exceptions
from torchpure.ops.facts import facts_of
from torchpure.ops.shape_rules import wrapped
from torchpure.ops.twins import RANDOM_FROM, overloads_named
from torchpure.tracing import aliases, gradient_events
from torchpure.tracing.collectives import COLLECTIVES
from torchpure.tracing.special_functions import allclose
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten


def _lift_fresh(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    (tensor,) = args
    if isinstance(tensor, StandIn) or id(tensor) in recorder.twins.by_tensor:
        return tensor
    with no_function_modes():  # `from_numpy` comes here without passing them.
        borrowed = not tensor.untyped_storage().resizable()
        standin = recorder.swap(tensor) if borrowed and recorder.live else recorder.constant(tensor)
        if borrowed:
            recorder.share_with_numpy(tensor, standin)
    return standin


def _lift_fresh_copy(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return recorder.record(facts_of(aten.clone.default), args, {"memory_format": torch.contiguous_format})


def _detach(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    if came_through_dispatcher():
        return recorder.record(facts_of(op), args, kwargs)
    # Autograd is saving or restoring a tensor, and gives the copy the same history.
    with torch.inference_mode(args[0].is_inference()):
        copy = recorder.standin_for(recorder.handle_of(args[0]))
    copy.is_autograds = True
    return copy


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


def _random_like(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Which element gets which number depends on strides, and the in-place samplers know how."""
    tensor, *bounds = args
    plain = recorder.handle_of(tensor).layout.contiguous and kwargs.get("memory_format") in (
        None,
        torch.preserve_format,
    )
    if plain or recorder.under_vmap:  # `vmap` has other rules for the samplers.
        return recorder.record(facts_of(op), args, kwargs)
    bounds = [0, *bounds] if len(bounds) == 1 else bounds
    return recorder.redispatch(lambda: _SAMPLERS[op](aten.empty_like.default(tensor, **kwargs), *bounds))


def _narrow(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """With a start that depends on values, the result still has the length that was asked for."""
    tensor, dim, start, length = args
    start = recorder.redispatch(start.item) if isinstance(start, torch.Tensor) and start.dim() == 0 else start
    if not isinstance(start, torch.SymInt) or example_of(start) is not None:
        op = aten.narrow.default if isinstance(start, int | torch.SymInt) else op
        return recorder.record(facts_of(op), (tensor, dim, start, length), kwargs)
    start = wrapped(start, tensor.shape[dim])
    for condition in (start >= 0, length >= 0, start + length >= 0, start + length <= tensor.shape[dim]):
        require(condition)
    return recorder.record(facts_of(aten.slice.Tensor), (tensor, dim, start, start + length), {})


def _addbmm(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The one in-place operator that resizes a target which only broadcasts to its result."""
    target, result = args[0], recorder.redispatch(aten.addbmm.default, *args, **kwargs)
    if target.shape != result.shape:
        recorder.redispatch(aten.resize_.default, target, result.shape)
    return recorder.redispatch(aten.copy_.default, target, result)


def _new_tangent(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Zeros that lie in their storage as a primal does in its own, for each sample of a batch."""
    tangent, primal = args
    handle, batch = recorder.handle_of(primal), list(tangent.shape[: kwargs.get("self_num_batch_dims", 0)])
    count = aliases.capacity_of(handle) // primal.dtype.itemsize

    def zeros() -> torch.Tensor:
        memory = aten.zeros.default([*batch, count], dtype=primal.dtype, device=primal.device)
        strides = [*memory.stride()[:-1], *handle.layout.strides]
        return memory.as_strided([*batch, *handle.layout.shape], strides, handle.offset)  # type: ignore[no-any-return]

    return recorder.redispatch(zeros)


def _zero_tensor(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Forward mode makes one as the tangent of a Python number, and C++ reads it back as a number."""
    if args[0] or transforms_are_active() or not forward_mode_is_active():
        return recorder.record(facts_of(op), args, kwargs)
    return op(*args, **kwargs)


def _dequantize(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Its kernel converts a dense tensor, so it may return its operand, and its schema does not say so."""
    return recorder.redispatch(aten.to.dtype, *args, torch.float32)


def _slice_inverse(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The one view that takes its window from a second tensor."""
    tensor, model = args[:2]
    return recorder.redispatch(aten.as_strided.default, tensor, model.shape, model.stride(), model.storage_offset())


def _observe(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """On its first call for channels, the kernel sizes the statistics itself."""
    facts = facts_of(op)
    tensor, _, _, low, high, scale, zero_point, _, _, _, axis = args[:11]

    def allocate(size: int) -> None:
        for bound, start in ((low, math.inf), (high, -math.inf)):
            bound.resize_(size).fill_(start)
        scale.resize_(size)
        zero_point.resize_(size)

    if facts.argument("per_row_fake_quant", args, kwargs) and low.numel() == 0:
        recorder.redispatch(allocate, tensor.shape[axis])
    return recorder.record(facts, args, kwargs)


def _other_kind(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    cause = f"{op} makes {exceptions.OTHER_KINDS[facts_of(op).name]} tensor, and a graph holds only dense ones."
    return recorder.without_trace(op, args, kwargs, cause, "Keep the tensor dense, or use a wrapper subclass.")


def _pack(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    cause = "The operators that take a packed sequence loop over its lengths, and a graph cannot."
    return recorder.without_trace(op, args, kwargs, cause, "Mask the padded batch, or use torchpure.functionalize.")


def _needs_autograd(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    recorder.need_autograd()
    return recorder.record(facts_of(op), args, kwargs)


def _device(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return NotImplemented


def _profiler_range(recorder: Recorder, op: OpOverload, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


_SAMPLERS = {
    aten.rand_like.default: aten.uniform_.default,
    aten.randn_like.default: aten.normal_.default,
    aten.randint_like.default: RANDOM_FROM,
    aten.randint_like.low_dtype: RANDOM_FROM,
}


def _set(recorder: Recorder, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under `no_grad` the tensor keeps its history, as with `.data =`, which Dynamo spells so."""
    if op is aten.set_.default:
        empty = recorder.redispatch(aten.new_empty.default, args[0], [0])
        op, args = aten.set_.source_Tensor, (args[0], empty)
    target, source = recorder.swap(args)
    old = recorder.handle_of(target)
    result = recorder.record(facts_of(op), args, kwargs)
    if not recorder.grad_mode.tracks() and (old.family.requires_grad or target.requires_grad):
        target.handle = old
        gradient_events.set_data(recorder, target, source)
        del recorder.trace.successors[old]  # It has moved the version, so no backward pass sees the new memory.
    return result


SPECIAL_CALLS: dict[Any, Callable[[Recorder, OpOverload, Any, Any], Any]] = {
    aten.set_.source_Tensor: _set,
    aten.set_.default: _set,
    **COLLECTIVES,
    **{op: _other_kind for name in exceptions.OTHER_KINDS for op in overloads_named(name)},
    **dict.fromkeys(_SAMPLERS, _random_like),
    aten.addbmm_.default: _addbmm,
    aten.narrow.default: _narrow,
    aten.narrow.Tensor: _narrow,
    aten.allclose.default: lambda recorder, op, args, kwargs: bool(recorder.redispatch(allclose, *args, **kwargs)),
    aten.lift.default: lambda recorder, op, args, kwargs: args[0],
    aten.lift_fresh.default: _lift_fresh,
    aten.lift_fresh_copy.default: _lift_fresh_copy,
    aten.detach.default: _detach,
    aten.as_strided_copy.default: _as_strided_copy,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.slice_inverse.default: _slice_inverse,
    aten._fused_moving_avg_obs_fq_helper.default: _observe,
    aten._pack_padded_sequence.default: _pack,
    aten.dequantize.self: _dequantize,
    aten._efficientzerotensor.default: _zero_tensor,
    aten._make_dual.default: _needs_autograd,
    aten._new_zeros_with_same_feature_meta.default: _new_tangent,
    torch.ops.prim.device.default: _device,
    torch.ops.profiler._record_function_enter_new.default: _profiler_range,
    torch.ops.profiler._record_function_exit._RecordFunction: _profiler_range,
}
