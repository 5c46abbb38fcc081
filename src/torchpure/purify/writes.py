"""Turns one call that writes into a pure call, and hands the new values to their memories."""

from typing import TYPE_CHECKING

import torch

from torchpure._torch.dispatch import undisturbed, vmap_randomness
from torchpure._torch.symbols import Size
from torchpure.errors import CaptureError
from torchpure.ir.graph import Value, items_in, map_variables, variables_in
from torchpure.ir.origin import located
from torchpure.layout.layout import Layout, inverse_permutation
from torchpure.ops import exceptions, gradient_rules, on_copies, rehearsal
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.results import Result
from torchpure.ops.twins import RANDOM_FROM, twin_call, twin_of
from torchpure.ops.write_checks import error_for_history
from torchpure.purify import custom_operators
from torchpure.tracing.trace import Call, Handle, autograd_sees, is_differentiable

if TYPE_CHECKING:
    from torchpure.purify.lowering import Lowering

aten = torch.ops.aten


def lower_write(lowering: Lowering, call: Call) -> None:
    facts = facts_of(call.op)
    if not facts.builtin:
        if lowering.gradients and call.tracked and autograd_sees(facts, call.written):
            if any(lowering.read(handle).differentiable for handle in call.operands):
                return lower_on_copies(lowering, call)
        overlapped = [other for _, other in _neighbours(lowering, call)]
        exact = custom_operators.can_lower(lowering, call, overlapped)
        return custom_operators.lower(lowering, call) if exact else lower_on_copies(lowering, call)
    if facts.outs and call.tracked and lowering.gradients and not lowering.portable:
        _reject_histories(lowering, call, facts)
    if facts.name in exceptions.SAMPLERS and len(call.operands) == 1:
        return _lower_sampler(lowering, call, facts)
    if _depends_on_memory(lowering, call, facts):
        return lower_on_copies(lowering, call)
    if call.op is aten.copy_.default:
        return _lower_copy(lowering, call)
    if twin_of(facts) is None:
        return lower_on_copies(lowering, call)
    builder = lowering.builder
    twin, args, kwargs = twin_call(facts, call.args, call.kwargs)
    # Several pure foreach operators have faulty derivatives, which their in-place forms do not share.
    doubtful = facts.foreach or "_foreach_" in facts.name or (call.effect and twin.name in exceptions.WRONG_DERIVATIVE)
    if lowering.gradients and call.tracked and doubtful:
        sources = [value for value in map(lowering.read, call.operands) if value.differentiable]
        if sources and _fits_on_copies(lowering, call):
            return lower_on_copies(lowering, call)
        for value in sources:
            lowering.give_up(value, f"{call.op} has no derivative with such an argument.", "Use a tensor for it.")
    if facts.outs and not facts.pointwise:
        results = items_in([builder.shapes.infer(twin, args, kwargs).result], Result)
        if any(result.layout.dtype != out.layout.dtype for result, out in zip(results, call.written)):
            return lower_on_copies(lowering, call)  # Such an operator may compute in its out's dtype.

    targets = list(call.written)

    def operand(handle: Handle) -> Value:
        value = lowering.operand(call, handle)
        if handle in targets and not facts.outs:
            targets.remove(handle)
        elif handle in call.written:
            value = lowering.overwritten(call, handle, value)
        if not any(is_differentiable(target.layout.dtype) for target in call.written):
            value = lowering.detach(value)  # Some twins refuse an integer result of an operand with a history.
        # A fused optimizer pairs its operands' elements by their order in memory.
        if facts.seeded or facts.name.startswith("_fused_"):
            value = builder.with_strides(value, handle.layout)
            return builder.for_draws(value) if facts.seeded and call.effect else value
        takes_any = facts.pointwise or twin.takes_any_strides or "_foreach_" in facts.name
        return value if takes_any else builder.for_kernel(value, handle.layout)

    result = builder.call(twin.op, *map_variables(args, operand), **map_variables(kwargs, operand))
    _hand_over(lowering, call, variables_in([result]))


def _reject_histories(lowering: Lowering, call: Call, facts: Facts) -> None:
    """For a call in which an operand has a history that it lacked at capture."""
    for handle in call.operands:
        value = lowering.read(handle)
        if value.differentiable and (message := error_for_history(facts, call.args, call.kwargs, handle)):
            lowering.builder.append(
                gradient_rules.reject_history, (RuntimeError, message, value), {}, None, effect=True
            )


def _lower_sampler(lowering: Lowering, call: Call, facts: Facts) -> None:
    """Draws into a contiguous tensor, and puts each number where eager would."""
    builder, target = lowering.builder, call.written[0]
    layout = target.layout
    order = range(len(layout.shape)) if layout.contiguous else rehearsal.drawing_order(facts.name, layout)
    # Under `vmap` the other twins draw anew for each sample, whatever `randomness` says, and this one needs no batch.
    batched = lowering.on_copies is on_copies.run_on_copies and vmap_randomness()
    if batched and layout.empty:
        return None
    if batched and "different" in batched and not _is_whole_batch(target):
        cause = f"{call.op} fills a part of a batch, and eager's numbers for that depend on where `vmap` keeps it."
        raise CaptureError(f"{located(cause, call.origin)}\nDraw a new tensor, and copy it.")
    unbatchable = batched and not (facts.name == "bernoulli_" and (layout.contiguous or "different" in batched))
    if order is None or (call.op is RANDOM_FROM and call.args[2] is None) or unbatchable:
        return lower_on_copies(lowering, call)
    if batched:
        old = builder.call(aten.zeros.default, list(layout.shape), dtype=layout.dtype, device=layout.device)
    else:
        old = lowering.detach(lowering.read(target))
    old = builder.permute(old, order)
    old = builder.for_draws(builder.with_strides(old, old.layout.reshaped(old.layout.shape)))
    # PyTorch cannot load a saved call that leaves out an argument whose name is a keyword.
    bounds = call.args[1:] or [item.default_value for item in facts.arguments[1:2] if item.name == "from"]
    twin, args, kwargs = twin_call(facts, (old, *bounds), call.kwargs)
    drawn = builder.permute(builder.call(twin.op, *args, **kwargs), inverse_permutation(order))
    _hand_over(lowering, call, [lowering.copied(call, target, drawn)])


def _is_whole_batch(handle: Handle) -> bool:
    batch, origin = handle.storage.facts.batched, handle.storage.origin.layout
    return handle.layout.dense and bool(handle.layout.count == origin.count) and (batch is None or batch.layout.dense)


def _hand_over(lowering: Lowering, call: Call, values: list[Value]) -> None:
    """`values` has the call's new tensors, then each written one."""
    facts, fresh = facts_of(call.op), call.results
    values = lowering.finished(call, values, [*fresh, *call.written])
    new, seen = values[: len(fresh)], autograd_sees(facts, call.written)
    lowering.define(fresh, new if seen else [lowering.without_derivative(call, value) for value in new])
    hidden = facts.name in exceptions.UNVERSIONED_WRITERS
    for handle, value in zip(call.written, values[len(fresh) :]):
        tracked = call.tracked and seen and (not hidden or handle is call.args[0])
        compares = tracked and value.layout.dtype is torch.bool and is_differentiable(handle.layout.dtype)
        value = lowering.builder.convert(value, handle.layout)
        lowering.write(handle, lowering.compared(call, value) if compares else value, tracked)


def _lower_copy(lowering: Lowering, call: Call) -> None:
    builder, target, source = lowering.builder, call.args[0], call.args[1]
    layout = target.layout
    if not isinstance(source, Handle):
        value = builder.call(aten.full.default, [], source, dtype=layout.dtype, device=layout.device)
    elif _is_itself(source, target) and not lowering.tells_views_apart(target):
        return  # As at the end of `y[t] += 1`.
    else:
        value = builder.convert(lowering.operand(call, source), layout)
        if value.layout.without_repeats.overlaps_itself:  # A scatter into it would keep its strides, and write twice.
            value = builder.packed(value)
    lowering.write(target, lowering.copied(call, target, builder.expand(value, layout.shape)), call.tracked)


def _is_itself(source: Handle, target: Handle) -> bool:
    return source.storage is target.storage and source.family is target.family and _same_tensor(source, target)


def _same_tensor(first: Handle, second: Handle) -> bool:
    signs = [(handle.layout.conjugate, handle.layout.negative) for handle in (first, second)]
    one, other = first.layout, second.layout
    if one.dense and not (one.symbolic or other.symbolic) and one.strides != other.strides:
        return False  # Eager compares the strides of dimensions of size 1 too, and may take these for an overlap.
    return first is second or (signs[0] == signs[1] and first.window.same_elements(second.window))


def _neighbours(lowering: Lowering, call: Call) -> list[tuple[Handle, Handle]]:
    """Each written tensor, with each other argument that it overlaps."""
    operands: dict[int, list[Handle]] = {}
    for handle in call.operands:
        if (memory := lowering.memories.get(handle.storage)) is not None:
            operands.setdefault(id(memory), []).append(handle)
    pairs = []
    for target in call.written:
        memory = lowering.memories[target.storage]
        others = list(operands[id(memory)])
        others.remove(target)
        pairs += [(target, other) for other in others if memory.overlap(target, other)]
    return pairs


def _depends_on_memory(lowering: Lowering, call: Call, facts: Facts) -> bool:
    """Whether the order in which a kernel visits memory could show in the result."""
    if facts.seeded and call.effect and not all(operand.layout.contiguous for operand in call.operands):
        return True
    if any(target.layout.overlaps_itself for target in call.written):
        # Of these, eager lets only the first two fill a dimension that `expand` repeats.
        allowed = call.op in (aten.fill_.Scalar, aten.zero_.default) or not call.written[0].layout.repeated_dims
        others = [operand for operand in call.operands if operand not in call.written]
        # Eager gives a scalar the gradient of an element as often as the target shows that element.
        scalars = not any(other.layout.long_dims or lowering.read(other).differentiable for other in others)
        if not (facts.name in exceptions.IDEMPOTENT and scalars and allowed):
            return True
    pairs = _neighbours(lowering, call)
    elementwise = facts.pointwise or (facts.name.startswith("_foreach_") and len(call.written) == 1)
    return bool(pairs) and not (
        elementwise and len(call.written) == 1 and all(_same_tensor(target, other) for target, other in pairs)
    )


def _fits_on_copies(lowering: Lowering, call: Call) -> bool:
    """The operator that a graph holds takes only integers beside its tensors. Its function takes any number."""
    numbers = (torch.SymFloat, torch.SymBool) if lowering.on_copies is on_copies.call_on_copies else ()
    return not items_in([call.args, list(call.kwargs.values())], (*numbers, torch.ScriptObject))


def lower_on_copies(lowering: Lowering, call: Call) -> None:
    facts, builder = facts_of(call.op), lowering.builder
    if not _fits_on_copies(lowering, call):
        cause = f"{call.op} depends on memory layout here, and takes an argument that cannot be saved with it."
        raise CaptureError(f"{located(cause, call.origin)}\nCall it on contiguous tensors that share no memory.")
    for pair in _neighbours(lowering, call) if facts.builtin else ():
        if pair[0].storage.identity != pair[1].storage.identity and all(h.layout.dense for h in pair):
            cause = f"The target of {call.op} overlaps an operand in another storage, so its result is not defined."
            raise CaptureError(f"{located(cause, call.origin)}\nClone the operand.")
    places = _scratch_places(lowering, list(dict.fromkeys(call.operands)))
    names = facts.written_in(call.args, call.kwargs)
    recipe, numbers = on_copies.describe_call(call.op, facts.named(call.args, call.kwargs), names, places)
    if facts.builtin and not call.effect:
        _raise_for_overlap(call, recipe, places, numbers)
    like = [*call.results, *(Layout.make(h.layout.dtype, h.layout.device, h.layout.shape) for h in call.written)]
    operands = [lowering.operand(call, handle) for handle in places]
    draws = facts.seeded and call.effect and lowering.on_copies is on_copies.call_on_copies
    op = on_copies.draw_on_copies if draws else lowering.on_copies
    _hand_over(lowering, call, builder.append(op, (recipe, operands, numbers), {}, like, effect=call.effect))


def _scratch_places(lowering: Lowering, operands: list[Handle]) -> dict[Handle, tuple[int, Size]]:
    """Numbers the memories, and moves each one's windows to near its start, keeping their alignment."""
    groups: dict[object, list[Handle]] = {}
    for handle in operands:
        groups.setdefault(lowering.memories.get(handle.storage, handle), []).append(handle)
    places: dict[Handle, tuple[int, Size]] = {}
    for index, handles in enumerate(groups.values()):
        starts = [handle.window.start for handle in handles]
        if len(handles) == 1:
            first = starts[0]
        else:
            first = min(starts) if all(isinstance(start, int) for start in starts) else handles[0].storage.address
            first -= first % torch.complex128.itemsize
        places.update((handle, (index, start - first)) for handle, start in zip(handles, starts))
    return {handle: places[handle] for handle in operands}


def _raise_for_overlap(call: Call, recipe: str, places: dict[Handle, tuple[int, Size]], numbers: list[Size]) -> None:
    """Eager refuses some overlaps. A rehearsal makes that error come at capture, even if the result is unused."""
    if not rehearsal.is_possible(facts_of(call.op), call.args, call.kwargs, rehearsal.LARGE) or numbers:
        return
    if any(start > rehearsal.LARGE for _, start in places.values()):
        return
    with undisturbed(), torch.no_grad():
        try:
            on_copies.run_on_copies(
                recipe, [torch.zeros(v.layout.shape, dtype=v.layout.dtype) for v in places], numbers
            )
        except rehearsal.KERNEL_ERRORS as error:
            if "memory location" in str(error) or isinstance(error, NotImplementedError):
                raise  # For any other error, the zeros may be at fault.
