"""Records operators that write, and raises the errors that eager would."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import autocast_keeps_casts, no_function_modes
from torchpure._torch.operators import has_own_derivative, require
from torchpure._torch.symbols import example_of, surely_equal
from torchpure._torch.tensors import is_inference, unviewed
from torchpure.ir.graph import items_in, map_nest, variables_in
from torchpure.layout.layout import Layout
from torchpure.layout.windows import may_overlap
from torchpure.ops import exceptions, rehearsal
from torchpure.ops.corrections import resized_layouts
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.results import Inference, NeedsValues, NoShapeRule, Result
from torchpure.ops.twins import pure_twin, twin_call, without_outs
from torchpure.ops.write_checks import check_broadcast, check_dtypes
from torchpure.tracing import aliases
from torchpure.tracing.trace import Call, Handle, autograd_sees, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

aten = torch.ops.aten
_ONE_BY_ONE = {aten._foreach_copy_.default: aten.copy_.default, aten._foreach_zero_.default: aten.zero_.default}
_FOLDS = (aten.view.default, aten._reshape_alias.default)
_PRODUCTS = (aten.mm.out, aten.mv.out, aten.bmm.out)


def record(
    recorder: Recorder, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, operands: list[Handle]
) -> Any:
    """`given` and `named` are `args` and `kwargs` with handles for tensors."""
    if not facts.builtin and facts.op in recorder.decompositions:
        return recorder.redispatch(recorder.decompositions[facts.op], *args, **kwargs)
    if facts.foreach and not facts.outs and _must_unroll(facts, given, named, operands):
        return _unroll(recorder, facts, args, kwargs)
    if facts.op is aten.copy_.default and _is_reshaped_target(recorder, *given[:2]):
        return args[0]
    names = facts.written_in(given, named)
    tensors = items_in([facts.argument(name, args, kwargs) for name in names], torch.Tensor)
    if facts.outs:
        if recorder.carries_gradient(operands):
            recorder.need_autograd()
        inference = _fit_outs(recorder, facts, given, named, tensors)
        if inference is None:
            return _through_copies(recorder, facts, args, kwargs, given, named)
        named = map_nest(kwargs, torch.Tensor, recorder.handle_of)
    else:
        inference = _infer_in_place(recorder, facts, given, named)
    written = variables_in([facts.argument(name, given, named) for name in names])
    versioned = facts.name not in exceptions.UNVERSIONED_WRITERS
    moves_version = [versioned or (names[0] == "self" and index == 0) for index in range(len(written))]
    tracked = recorder.grad_mode.tracks() and autograd_sees(facts, written)
    requires_grad = recorder.carries_gradient(operands)
    if requires_grad and not facts.builtin and has_own_derivative(facts.op):
        recorder.need_autograd()
    for tensor, handle, moves in zip(tensors, written, moves_version):
        if moves:
            aliases.check_version_moves(tensor, handle)
        _check_writable(recorder, handle, tracked and moves and requires_grad)
        if handle.family.detached and len(operands) > 1 and torch.is_grad_enabled() and is_inference(tensor):
            recorder.trace.lost_gradient = "it writes an inference tensor, whose views would not follow its history"
        if recorder.autograd and facts.builtin and torch.is_grad_enabled():
            _check_own_history(recorder, tensor, items_in([args], torch.Tensor))
    # The program may catch those errors and go on, so nothing is recorded before here.
    call = recorder.add(facts.op, given, named)
    call.written = written
    recorder.note_effects(call, facts, inference)
    for handle, moves in zip(written, moves_version):
        handle.family.requires_grad |= tracked and moves and requires_grad and is_differentiable(handle.layout.dtype)
        note_write(recorder, handle, tracked and moves, moves)
    if (facts.foreach or not facts.builtin) and recorder.autograd:
        # Their kernels move the versions, by which autograd knows to refresh a view's history.
        torch.autograd.graph.increment_version([twin for twin in recorder.swap(tensors) if not is_inference(twin)])
    return _returned(recorder, facts, call, inference, args, kwargs, requires_grad)


def note_write(recorder: Recorder, handle: Handle, tracked: bool, versioned: bool) -> None:
    noted, position = handle.storage.noting(), len(recorder.trace.nodes) - 1
    noted.written.append(handle)
    recorder.trace.writes_an_input |= tracked and handle.storage.space is not None
    noted.first_write = position if noted.first_write < 0 else noted.first_write
    if versioned and not _is_unsafe_piece(handle):
        noted.last_write = position
        if handle.family.versioned:
            noted.version_moves.append(position)
        elif noted.recomputed:
            recorder.trace.lost_gradient = "it writes through `.data` what a checkpoint has read, and will read again"
    elif not versioned:
        noted.last_hidden_write = position
    noted.tracked_write |= tracked and handle.family is handle.storage.origin.family
    noted.versioned_write |= versioned and handle.family.versioned


def _is_unsafe_piece(handle: Handle) -> bool:
    """Recurrent cells write one gate after autograd has saved another."""
    while handle.parent is not None and handle.view is not None:
        if handle.view.op in aliases.UNSAFE_SPLITS:
            return True
        handle = handle.parent
    return False


def _is_reshaped_target(recorder: Recorder, target: Handle, source: Any) -> bool:
    """`matmul(out=)` writes a folded view of its out, then copies that back unless C++ can see that they alias."""
    folded = isinstance(source, Handle) and len(source.layout.shape) < len(target.layout.shape)
    if not (folded and source.parent is target and source.view.op in _FOLDS):
        return False
    last = recorder.trace.nodes[-1]
    return last.op in _PRODUCTS and source in last.written


def _check_writable(recorder: Recorder, handle: Handle, requires_grad: bool) -> None:
    noted, family = handle.storage.facts, handle.family
    if noted.borrowed:
        raise recorder.refusal(
            "The program writes a tensor that it made from a NumPy array or a buffer, and a graph cannot write that.",
            "Clone the tensor first, or make it outside the function and pass it in.",
        )
    recorder.check_writable(handle)
    if requires_grad and family.leaf:
        relatives = (given.storage for given in recorder.trace.inputs if given.family is family)
        if not noted.made_leaves and any(storage.facts.made_leaves for storage in relatives):
            cause = "The program makes an input require a gradient, which is a view, and then writes its relative."
            raise recorder.refusal(cause, "Call requires_grad_() outside, or write under no_grad.")
        what = "a leaf" if handle.parent is None else "a view of a leaf"
        raise RuntimeError(f"{what} Variable that requires grad is being used in an in-place operation.")
    if handle.storage.origin.family.leaf and autocast_keeps_casts():
        recorder.need_autograd()  # Autocast goes on with its earlier cast of a leaf, which it must see as one.
        recorder.trace.reads_requires_grad = True
    if (
        noted.restricted
        and recorder.grad_mode.ambient
        and (requires_grad or handle.storage.origin.family.requires_grad)
    ):
        recorder.need_autograd()  # Autograd may forbid this write, and says so best itself.


def _check_own_history(recorder: Recorder, target: torch.Tensor, operands: list[torch.Tensor]) -> None:
    """C++ has passed the function mode by, so autograd would record the write on the caller's own tensor."""
    with no_function_modes():
        if id(unviewed(target)) in recorder.twins.by_tensor and any(operand.requires_grad for operand in operands):
            cause = "TorchScript or C++ writes a tensor that it was not given, and changes its history."
            raise recorder.refusal(cause, "Pass it the tensor as an argument, or write under no_grad.")


def _returned(
    recorder: Recorder, facts: Facts, call: Call, inference: Inference, args: Any, kwargs: Any, requires_grad: bool
) -> Any:
    """The written arguments where the schema returns them, and stand-ins for new tensors."""

    def new(result: Result) -> Handle:
        layout = result.layout
        layout = layout.reshaped(layout.shape) if facts.name in exceptions.CONTIGUOUS_RESULTS else layout
        return Handle.new(layout, 0, None, requires_grad and is_differentiable(layout.dtype))

    fresh_count = sum(result.alias_info is None for result in facts.returns)
    call.result = map_nest(list(inference.result[:fresh_count]), Result, new)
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


def _infer(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Inference:
    try:
        return recorder.trace.shapes.infer(facts, args, kwargs)
    except NeedsValues:
        raise NoShapeRule("it writes a tensor, and its result depends on values") from None


def _infer_in_place(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Inference:
    if facts.op is aten.copy_.default:
        check_broadcast(args[1].layout.shape if isinstance(args[1], Handle) else (), args[0].layout.shape)
        return Inference([])
    if facts.name in exceptions.SAMPLERS and len(variables_in(args)) == 1:
        if not surely_equal(args[0].layout.count, 0):
            rehearsal.check_sampler(facts.name, args[0].layout.dtype)
        return Inference([])
    twin = pure_twin(facts.op)
    if twin is None:
        if not facts.builtin and all(result.alias_info is not None for result in facts.returns):
            return Inference([], effect=True)
        inference = _listed(facts.op, _infer(recorder, facts, args, kwargs))
        inference.result = [item for item, result in zip(inference.result, facts.returns) if result.alias_info is None]
        return inference
    inference = _listed(twin, _infer(recorder, *twin_call(facts, args, kwargs)))
    if not inference.result or inference.result[0] is None:
        return Inference([])
    names = facts.written_in(args, kwargs)
    targets = variables_in([facts.argument(name, args, kwargs) for name in names])
    results = [result.layout for result in items_in(inference.result[-len(names) :], Result)]
    for target, result in zip(targets, results):
        if not result.has_shape_of(target.layout) and result.shape != target.layout.shape:
            raise RuntimeError(
                f"output with shape {list(target.layout.shape)} doesn't match the broadcast shape {list(result.shape)}"
            )
    check_dtypes(facts, args, kwargs, results, targets)
    return inference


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
            inference = _listed(twin, recorder.trace.shapes.infer(*twin_call(facts, args, kwargs)))
        except NeedsValues:
            return None
        if not inference.whole or inference.result[0] is None:
            return None
    results = [result.layout for result in items_in(inference.result, Result)]
    if len(results) != len(outs):
        raise RuntimeError(f"{facts.op} expected {len(results)} tensors in its out argument, but got {len(outs)}")
    targets = list(map(recorder.handle_of, outs))
    if twin is not None:
        check_dtypes(facts, args, kwargs, results, targets)
    if not all(target.layout.has_shape_of(result) for target, result in zip(targets, results)):
        for out, layout in zip(outs, resized_layouts(facts, args, kwargs, results)):
            _fit(recorder, out, layout)
    return Inference([], True, inference.effect)


def _as_result(handle: Handle) -> Result:
    return Result(handle.layout, None, 0)


def _fit(recorder: Recorder, out: torch.Tensor, wanted: Layout) -> None:
    handle = recorder.handle_of(out)
    if handle.layout.has_shape_of(wanted):
        return
    if handle.layout.repeated_dims:
        raise RuntimeError("More than one element of the out tensor refers to a single memory location.")
    layout = handle.layout.reshaped(wanted.shape, wanted.strides if wanted.dense else None)
    if handle.storage.space is None and surely_equal(aliases.capacity_of(handle), 0):
        recorder.rebind(out, aliases.uninitialised(recorder, layout))  # Nothing else can see memory without a byte.
    elif None not in map(example_of, wanted.shape):
        recorder.rebind(out, aliases.resized(recorder, handle, layout))
    elif not handle.layout.empty and len(handle.layout.shape) == len(wanted.shape):
        for size, needed in zip(handle.layout.shape, wanted.shape):
            require(size == needed)
    else:
        raise recorder.refusal(
            "An `out=` tensor would be resized to a size that depends on a tensor's values.",
            "Use the result that the operator returns, or give an out of the right shape.",
        )


def _through_copies(recorder: Recorder, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any) -> Any:
    twin, positional, options = twin_call(facts, args, kwargs)
    outs = items_in([kwargs[name] for name in facts.outs], torch.Tensor)
    results = items_in([recorder.redispatch(twin.op, *positional, **options)], torch.Tensor)
    layouts, targets = [recorder.handle_of(result).layout for result in results], list(map(recorder.handle_of, outs))
    check_dtypes(facts, given, named, layouts, targets)
    for target in targets:
        if target.layout.repeated_dims or any(_overlap(target, operand) for operand in variables_in(given)):
            raise RuntimeError(f"The out of {facts.op} and an operand refer to a single memory location.")
    for out, result, layout in zip(outs, results, layouts):
        _fit(recorder, out, layout)
        recorder.redispatch(aten.copy_.default, out, result)
    return _as_declared(facts, args, kwargs, iter(()))


def _overlap(first: Handle, second: Handle) -> bool:
    memories = [handle.storage.space or handle.storage for handle in (first, second)]
    dense = first.layout.dense and second.layout.dense  # Eager does not look further either.
    return memories[0] == memories[1] and dense and may_overlap(first.window, second.window)


def _must_unroll(facts: Facts, args: Any, kwargs: dict[str, Any], operands: list[Handle]) -> bool:
    """A later item may read what an earlier one wrote. Inputs can share memory without sharing a storage."""
    if facts.op in _ONE_BY_ONE:
        return True
    if len(args[0]) < 2 or isinstance(facts.named(args, kwargs).get("scalars"), Handle):
        return False

    def memory_of(handle: Handle) -> Any:
        return handle.storage.place if handle.storage.space else handle.storage

    uses = Counter(map(memory_of, operands))
    written = variables_in([facts.argument(name, args, kwargs) for name in facts.written])
    return any(uses[memory_of(handle)] > 1 for handle in written)


def _unroll(recorder: Recorder, facts: Facts, args: Any, kwargs: dict[str, Any]) -> None:
    lengths = {len(item) for item in args if isinstance(item, list | tuple) and item}
    if len(lengths) != 1:
        raise RuntimeError(f"{facts.op} needs lists of one length, with at least one tensor")
    for index in range(lengths.pop()):
        if facts.op in _ONE_BY_ONE:
            items = [item[index] for item in args if isinstance(item, list | tuple)]
            recorder.record(facts_of(_ONE_BY_ONE[facts.op]), items, {})
        else:
            items = [item[index : index + 1] if isinstance(item, list | tuple) else item for item in args]
            recorder.record(facts, items, kwargs)
