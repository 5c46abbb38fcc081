"""The pure form of last resort: copy the arguments with their strides and sharing, and run the operator on the copies.

It serves calls whose result depends on memory itself: operands that overlap what is written, random numbers drawn
into strided tensors, and operators without a pure twin. Saved programs hold `torchpure::call_on_copies`, so its
schema and its recipe's format must stay readable.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import SYMBOLIC, Size
from torchpure._torch.tensors import whole_batch
from torchpure.ir.graph import Value, items_in
from torchpure.layout.layout import Layout
from torchpure.ops.facts import facts_of
from torchpure.ops.gradient_rules import as_hooked_view, once_each

_NAMED_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def describe_call(
    op: OpOverload, named: dict[str, Any], written: list[str], places: Mapping[Any, tuple[int, Size]]
) -> tuple[str, list[Any]]:
    """The recipe and its numbers. `places` has each distinct operand's memory and first byte, in the call's order."""
    numbers: list[Any] = []
    positions = {value: position for position, value in enumerate(places)}

    def encode(item: Any) -> Any:
        if isinstance(item, Value):
            return {"tensor": positions[item]}
        if isinstance(item, SYMBOLIC):
            numbers.append(item)
            return {"number": len(numbers) - 1}
        if isinstance(item, list | tuple):
            return [encode(part) for part in item]
        if isinstance(item, _NAMED_CONSTANTS):
            return {"torch": str(item).removeprefix("torch.")}
        if isinstance(item, torch.device):
            return {"device": str(item)}
        return {"complex": [item.real, item.imag]} if isinstance(item, complex) else item

    windows = [
        [memory, encode(start), encode(value.layout.strides), value.layout.conjugate, value.layout.negative]
        for value, (memory, start) in places.items()
    ]
    arguments = {name: encode(item) for name, item in named.items()}
    return json.dumps({"op": str(op), "arguments": arguments, "written": written, "windows": windows}), numbers


_parse = lru_cache(maxsize=256)(json.loads)


def run_on_copies(
    recipe: str, operands: Sequence[torch.Tensor], numbers: Sequence[Size], *, fake: bool = False
) -> list[torch.Tensor]:
    """Returns the operator's new tensors, then each written one. Differentiable if the operator is.

    With `fake` only layouts matter, so an operator that returns nothing new needs no fake kernel.
    """
    call = _parse(recipe)
    copies: list[torch.Tensor] = []

    def decode(item: Any) -> Any:
        match item:
            case list():
                return [decode(part) for part in item]
            case {"tensor": position}:
                return copies[position]
            case {"number": position}:
                return numbers[position]
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": name}:
                return torch.device(name)
            case {"complex": parts}:
                return complex(*parts)
        return item

    copies += _copy_with_sharing(operands, decode(call["windows"]))
    written = items_in([decode(call["arguments"].get(name)) for name in call["written"]], torch.Tensor)
    for position, (copy, operand) in enumerate(zip(copies, operands)):
        has_history = whole_batch(copy).requires_grad
        if has_history and Layout.of(copy).overlaps_itself and not any(copy is item for item in written):
            copies[position] = as_hooked_view(copy, operand)  # Each place of a repeated element has its own gradient.
    op = reduce(getattr, call["op"].split("."), torch.ops)
    facts = facts_of(op)
    named = {name: decode(item) for name, item in call["arguments"].items()}
    args, kwargs = facts.call_form(named)
    fresh = []
    if not fake or any(declared.alias_info is None for declared in facts.returns):
        result = facts.op(*args, **kwargs)
        results = result if len(facts.returns) > 1 else [result]
        fresh = [item for item, declared in zip(results, facts.returns) if declared.alias_info is None]
    return items_in(fresh, torch.Tensor) + [tensor.clone(memory_format=torch.contiguous_format) for tensor in written]


def _copy_with_sharing(operands: Sequence[torch.Tensor], windows: list[list[Any]]) -> list[torch.Tensor]:
    layouts = [Layout.make(t.dtype, t.device, t.shape, *window[2:]) for t, window in zip(operands, windows)]
    sizes: dict[int, Size] = {}
    for layout, (memory, start, *_) in zip(layouts, windows):
        sizes[memory] = torch.sym_max(sizes.get(memory, 0), start + layout.span * layout.dtype.itemsize)
    sharers = Counter(memory for memory, *_ in windows)
    memories: dict[int, torch.Tensor] = {}
    views: list[Callable[[], torch.Tensor]] = []
    for operand, layout, (memory, start, *_) in zip(operands, layouts, windows):
        if sharers[memory] == 1 and not (layout.overlaps_itself or layout.has_sign):
            views.append(partial(operand.new_empty_strided(layout.shape, layout.strides).copy_, operand))
            continue
        if memory not in memories:
            widest = torch.complex128.itemsize
            memories[memory] = operand.new_empty((sizes[memory] // widest + 1) * widest // layout.dtype.itemsize)
        once = layout.without_repeats
        part = operand[tuple(slice(size) for size in once.shape)] if layout.repeated_dims else operand
        # The copies share memory but no history, so that each operand gets the gradient of its own part in the call.
        flat = memories[memory]
        flat = (flat if flat.dtype == layout.dtype else flat.view(layout.dtype)).detach()
        first = start // layout.dtype.itemsize
        window = _window(flat, once, first)
        window.copy_(once_each(part, window))
        views.append(partial(_window, flat, layout, first))
    # Autograd takes a view for a leaf if its base got a history only later.
    return [view() for view in views]


def _window(flat: torch.Tensor, layout: Layout, first: Size) -> torch.Tensor:
    """The signs come last, since forward mode cannot give a tangent to a base that has one."""
    window = flat.as_strided(layout.shape, layout.strides, first)
    window = window.conj() if layout.conjugate else window
    return torch.ops.aten._neg_view(window) if layout.negative else window


def _no_gradient(context: Any, *gradients: Any) -> Any:
    raise RuntimeError("torchpure::call_on_copies has no derivative. To train, use torchpure.capture, not an export.")


_library = torch.library.Library("torchpure", "FRAGMENT")


def _define(name: str, tags: tuple[torch.Tag, ...]) -> None:
    _library.define(f"{name}(str recipe, Tensor[] operands, SymInt[] numbers) -> Tensor[]", tags=tags)
    _library.impl(name, run_on_copies, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchpure::{name}", partial(run_on_copies, fake=True), lib=_library)
    torch.library.register_autograd(f"torchpure::{name}", _no_gradient, lib=_library)


_define("call_on_copies", ())
_define("call_on_copies.random", (torch.Tag.nondeterministic_seeded,))  # The tag keeps an unused draw in a graph.
call_on_copies: OpOverload = torch.ops.torchpure.call_on_copies.default
draw_on_copies: OpOverload = torch.ops.torchpure.call_on_copies.random
