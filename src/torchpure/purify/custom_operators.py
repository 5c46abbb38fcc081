"""A custom operator that writes, as `auto_functionalized_v2`: the form that back ends already know."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torchpure._torch import operators
from torchpure._torch.dispatch import transforms_are_active
from torchpure.ir.graph import Value, map_variables, variables_in
from torchpure.layout.layout import inverse_permutation
from torchpure.ops.facts import facts_of
from torchpure.ops.on_copies import run_on_copies
from torchpure.purify.memory import Memory
from torchpure.tracing.trace import Call, Handle

if TYPE_CHECKING:
    from torchpure.purify.lowering import Lowering


def can_lower(lowering: Lowering, call: Call, overlapped: list[Handle]) -> bool:
    """That form shows each written argument as a window on a copy, and the others as they were before the call."""
    facts = facts_of(call.op)
    only_read = [item for name, item in facts.named(call.args, call.kwargs).items() if name not in facts.written]

    def is_plain_window(handle: Handle) -> bool:
        root = lowering.memories[handle.storage].window.layout
        signed = any(layout.has_sign for layout in (root, handle.layout))
        return root.dense and root.dtype == handle.layout.dtype and not signed and not handle.layout.empty

    return (
        set(overlapped).isdisjoint(variables_in(only_read))
        and all(map(is_plain_window, call.written))
        and operators.can_auto_functionalize(call.op)
        and not (lowering.on_copies is run_on_copies and transforms_are_active())  # That form has no rule for them.
    )


def lower(lowering: Lowering, call: Call) -> None:
    facts, builder = facts_of(call.op), lowering.builder
    memories = list(dict.fromkeys(lowering.memories[handle.storage] for handle in call.written))

    def read(handle: Handle) -> Value:
        return builder.with_strides(lowering.without_gradient(lowering.read(handle)), handle.layout)

    kwargs: dict[str, Any] = {}
    for name, argument in zip(facts.positions, facts.arguments):
        given = facts.argument(name, call.args, call.kwargs)
        if name not in facts.written:
            kwargs[name] = map_variables(given, read)
        elif "List" in str(argument.type):
            kwargs[f"_{name}_length"] = None if given is None else len(given)
            for index, handle in enumerate(given or ()):
                kwargs |= _describe(lowering, f"_{name}_{index}", handle, memories)
        else:
            kwargs |= _describe(lowering, f"_{name}", given, memories)
    kwargs["_all_bases"] = bases = [_base(lowering, memory, call) for memory in memories]
    like = (*(call.result or [None]), *bases)
    result = builder.append(operators.auto_functionalized(), (call.op,), kwargs, like, effect=True)
    lowering.define(call.result, map_variables(result[: len(call.result)], partial(lowering.without_derivative, call)))
    for memory, value in zip(memories, result[len(result) - len(bases) :]):
        lowering.write_whole(memory, builder.permute(value, inverse_permutation(memory.window.layout.order)))


def _is_root(memory: Memory, handle: Handle) -> bool:
    return handle.layout.contiguous and handle.window.same_elements(memory.window)


def _base(lowering: Lowering, memory: Memory, call: Call) -> Value:
    """The root in memory order, so that the operator sees eager's strides on any back end."""
    whole = lowering.without_gradient(lowering.log_of(memory).read(memory.root))
    whole = lowering.builder.permute(whole, memory.window.layout.order)
    targets = [handle for handle in call.written if lowering.memories[handle.storage] is memory]
    # A window counts from the start of the base's storage, and only a new copy is known to start there.
    if whole.layout.contiguous and not whole.layout.has_sign and all(_is_root(memory, handle) for handle in targets):
        return whole
    return lowering.builder.packed(whole)


def _describe(lowering: Lowering, prefix: str, handle: Handle | None, memories: list[Memory]) -> dict[str, Any]:
    if handle is None:
        return {f"{prefix}_base_index": None}
    memory, layout = lowering.memories[handle.storage], handle.layout
    described: dict[str, Any] = {f"{prefix}_base_index": memories.index(memory)}
    if not _is_root(memory, handle):
        described[f"{prefix}_size"], described[f"{prefix}_stride"] = list(layout.shape), list(layout.strides)
        described[f"{prefix}_storage_offset"] = (handle.window.start - memory.window.start) // layout.dtype.itemsize
    return described
