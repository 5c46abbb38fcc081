"""Records operators that write, and raises the errors that eager would."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.tensors import is_inference
from torchpure.ir.graph import items_in, map_nest, variables_in
from torchpure.ops import exceptions
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.inference import Inference, NeedsValues, NoShapeRule, Result
from torchpure.ops.twins import out_arguments, pure_twin, twin_arguments, without_outs
from torchpure.tracing import aliases
from torchpure.tracing.trace import Call, Handle, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten


def record(
    recorder: Recorder, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, operands: list[Handle]
) -> Any:
    """`given` and `named` are `args` and `kwargs` with handles for tensors."""
    if not facts.builtin and facts.op in recorder.decompositions:
        return recorder.redispatch(recorder.decompositions[facts.op], *args, **kwargs)
    if facts.foreach and not facts.outs and _must_unroll(facts, given, named, operands):
        return _unroll(recorder, facts, args, kwargs)
    names = facts.written_in(given, named)
    tensors = items_in([facts.argument(name, args, kwargs) for name in names], torch.Tensor)
    if facts.outs:
        if recorder.carries_gradient(operands):
            recorder.need_autograd()
        inference = _fit_outs(recorder, facts, given, named, tensors)
        if inference is None:
            return _through_copies(recorder, facts, args, kwargs)
        named = map_nest(kwargs, torch.Tensor, recorder.handle_of)
    else:
        inference = _infer_in_place(recorder, facts, given, named)
    call = recorder.add(facts.op, given, named)
    recorder.note_effects(call, facts, inference)
    call.written = variables_in([facts.argument(name, given, named) for name in names])
    versioned = [facts.name not in exceptions.UNVERSIONED_WRITERS or name == "self" for name in names]
    # Autograd does not see into another library's operator, nor a write that a schema hides.
    tracked = call.tracked and facts.builtin and all(versioned[:1])
    requires_grad = tracked and recorder.carries_gradient(operands)
    for index, (tensor, handle) in enumerate(zip(tensors, call.written)):
        moves_version = versioned[min(index, len(versioned) - 1)]
        if moves_version and is_inference(tensor) and not torch.is_inference_mode_enabled():
            raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
        _check_writable(recorder, handle, requires_grad and moves_version)
        note_write(recorder, handle, tracked and moves_version, moves_version)
    return _returned(recorder, facts, call, inference, args, kwargs, recorder.carries_gradient(operands))


def note_write(recorder: Recorder, handle: Handle, tracked: bool, versioned: bool) -> None:
    noted, position = handle.storage.noting(), len(recorder.trace.nodes) - 1
    noted.written.append(handle)
    noted.first_write = position if noted.first_write < 0 else noted.first_write
    noted.last_write = position if versioned else noted.last_write
    noted.tracked_write |= tracked and handle.family is handle.storage.origin.family
    noted.versioned_write |= versioned and handle.family.versioned


def _check_writable(recorder: Recorder, handle: Handle, requires_grad: bool) -> None:
    noted, family = handle.storage.facts, handle.family
    if noted.borrowed:
        raise recorder.refusal(
            "The program writes to a tensor that it made from a NumPy array, and a graph cannot write the array.",
            "Clone the tensor first, or make it outside the function and pass it in.",
        )
    origin_requires_grad = handle.storage.origin.family.requires_grad
    if (requires_grad and family.leaf) or (noted.restricted and (requires_grad or origin_requires_grad)):
        if requires_grad or handle.storage.space is None:
            recorder.need_autograd()  # Autograd may forbid this write, and says so best itself.
    family.requires_grad |= requires_grad and is_differentiable(handle.layout.dtype)


def _returned(
    recorder: Recorder, facts: Facts, call: Call, inference: Inference, args: Any, kwargs: Any, requires_grad: bool
) -> Any:
    """The written arguments where the schema returns them, and stand-ins for new tensors."""
    fresh_count = sum(result.alias_info is None for result in facts.returns)
    call.result = map_nest(
        list(inference.result[:fresh_count]),
        Result,
        lambda result: Handle.new(result.layout, 0, None, requires_grad and is_differentiable(result.layout.dtype)),
    )
    fresh = iter(map_nest(call.result, Handle, recorder.standin_for))
    return _as_declared(facts, args, kwargs, fresh)


def _as_declared(facts: Facts, args: Any, kwargs: Any, fresh: Any) -> Any:
    written = iter(facts.outs or facts.written)
    results = [
        next(fresh) if result.alias_info is None else facts.argument(next(written), args, kwargs)
        for result in facts.returns
    ]
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def _listed(op: OpOverload, inference: Inference) -> Inference:
    """With one entry for each of the schema's results."""
    count = len(facts_of(op).returns)
    results = [inference.result] if count == 1 else list(inference.result or ())
    return Inference(results, True, inference.effect, inference.bindings)


def _infer_in_place(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Inference:
    shapes = recorder.trace.shapes
    if facts.op is aten.copy_.default:
        _check_broadcast(args[1].layout.shape if isinstance(args[1], Handle) else (), args[0].layout.shape)
        return Inference([])
    twin = pure_twin(facts.op)
    if twin is None:
        if not facts.builtin and all(result.alias_info is not None for result in facts.returns):
            return Inference([], effect=True)
        inference = _listed(facts.op, shapes.infer(facts, args, kwargs))
        inference.result = [item for item, result in zip(inference.result, facts.returns) if result.alias_info is None]
        return inference
    twin_facts = facts_of(twin)
    try:
        inference = _listed(
            twin, shapes.infer(twin_facts, *twin_facts.call_form(twin_arguments(facts, twin, args, kwargs)))
        )
    except NeedsValues:
        raise NoShapeRule("it depends on values") from None
    if not inference.result or inference.result[0] is None:
        return Inference([])
    names = facts.written_in(args, kwargs)
    targets = variables_in([facts.argument(name, args, kwargs) for name in names])
    for target, result in zip(targets, items_in(inference.result[-len(names) :], Result)):
        if not result.layout.has_shape_of(target.layout) and result.layout.shape != target.layout.shape:
            raise RuntimeError(
                f"output with shape {list(target.layout.shape)} doesn't match the broadcast shape "
                f"{list(result.layout.shape)}"
            )
        if facts.pointwise or facts.foreach:
            _check_cast(result.layout.dtype, target.layout.dtype)
    return inference


def _check_broadcast(source: Any, target: Any) -> None:
    extra = len(source) - len(target)
    if extra > 0 or not all(_broadcasts(size, other) for size, other in zip(reversed(source), reversed(target))):
        raise RuntimeError(f"output with shape {list(target)} doesn't match the broadcast shape of {list(source)}")


def _broadcasts(size: Any, other: Any) -> bool:
    return (type(size) is int and size == 1) or bool(size == other) or bool(size == 1)


def _check_cast(result: torch.dtype, target: torch.dtype) -> None:
    if result != target and not torch.can_cast(result, target):
        raise RuntimeError(f"result type {result} can't be cast to the desired output type {target}")


def _fit_outs(recorder: Recorder, facts: Facts, args: Any, kwargs: Any, outs: list[torch.Tensor]) -> Inference | None:
    """Resizes each out to its result. None if the call is better recorded as its twin and a copy."""
    twin = without_outs(facts.op)
    if twin is None:
        inference = _listed(facts.op, recorder.trace.shapes.infer(facts, args, kwargs))
        inference.result = inference.result or map_nest([kwargs[n] for n in facts.outs], Handle, _as_result)
    elif facts_of(twin).written or facts.may_hide_writes:
        return None
    else:
        try:
            inference = _listed(twin, recorder.trace.shapes.infer(facts_of(twin), *out_arguments(facts, args, kwargs)))
        except NeedsValues:
            return None
        if not inference.whole or inference.result[0] is None:
            return None
    results = items_in(inference.result, Result)
    if len(results) != len(outs):
        raise RuntimeError(f"{facts.op} expected {len(results)} tensors in its out argument, but got {len(outs)}")
    for out, result in zip(outs, results):
        _fit(recorder, out, result.layout)
        if facts.pointwise:
            _check_cast(result.layout.dtype, out.dtype)
    return Inference([], True, inference.effect)


def _as_result(handle: Handle) -> Result:
    return Result(handle.layout, None, 0)


def _fit(recorder: Recorder, out: torch.Tensor, wanted: Any) -> None:
    handle = recorder.handle_of(out)
    if not handle.layout.has_shape_of(wanted):
        layout = handle.layout.reshaped(wanted.shape, wanted.strides if wanted.dense else None)
        recorder.rebind(out, aliases.resized(recorder, handle, layout))


def _through_copies(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    twin = without_outs(facts.op)
    positional, named = out_arguments(facts, args, kwargs)
    results = items_in([recorder.redispatch(twin, *positional, **named)], torch.Tensor)
    for out, result in zip(items_in([kwargs[name] for name in facts.outs], torch.Tensor), results):
        _check_cast(result.dtype, out.dtype)
        _fit(recorder, out, recorder.handle_of(result).layout)
        recorder.redispatch(aten.copy_.default, out, result)
    return _as_declared(facts, args, kwargs, iter(()))


def _must_unroll(facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Handle]) -> bool:
    """A later item may read what an earlier one wrote. Inputs can share memory without sharing a storage."""
    if facts.name in ("_foreach_copy_", "_foreach_zero_"):
        return True
    lists = [item for item in facts.named(args, kwargs).values() if isinstance(item, list | tuple) and item]
    if (
        len(lists[0]) < 2
        or ("scalars" in facts.positions
        and isinstance(facts.argument("scalars", args, kwargs), Handle))
    ):
        return False
    written = variables_in([facts.argument(name, args, kwargs) for name in facts.written])
    memories = [
        (handle.storage.space, handle.storage.address) if handle.storage.space else handle.storage
        for handle in operands
    ]
    counts: dict[Any, int] = {}
    for memory in memories:
        counts[memory] = counts.get(memory, 0) + 1
    wanted = set(written)
    return any(counts[memory] > 1 for handle, memory in zip(operands, memories) if handle in wanted)


def _unroll(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> None:
    single = {"_foreach_copy_": aten.copy_.default, "_foreach_zero_": aten.zero_.default}.get(facts.name)
    lengths = {len(item) for item in args if isinstance(item, list | tuple) and item}
    if len(lengths) != 1:
        raise RuntimeError(f"{facts.op} needs lists of one length, with at least one tensor")
    for index in range(lengths.pop()):
        items = [item[index : index + 1] if isinstance(item, list | tuple) else item for item in args]
        if single is None:
            recorder.record(facts, items, kwargs)
        else:
            recorder.record(facts_of(single), [item[0] for item in items if isinstance(item, list | tuple)], {})
