"""Runs a built-in operator's real kernel on scratch tensors, to learn what no schema or shape rule says.

The user's data is never read, and the random stream is left alone.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure._torch.symbols import SYMBOLIC, Size, example_of, surely_equal
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.facts import Facts

SMALL = 1 << 16
"""Up to so many elements, a rehearsal costs about as much as a shape rule."""
LARGE = 1 << 24
KERNEL_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
_CPU = torch.device("cpu")


def operands_of(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
    return items_in([args, list(kwargs.values())], Value)


def is_possible(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], limit: int = SMALL) -> bool:
    """Whether the call can be rehearsed as it stands. One without operands may ask for any amount of memory."""
    layouts = [value.layout for value in operands_of(args, kwargs)]
    return (
        facts.builtin
        and bool(layouts)
        and not (facts.seeded and "generator" not in facts.positions)
        and not items_in([args, list(kwargs.values())], SYMBOLIC)
        and all(layout.device == _CPU and not layout.symbolic for layout in layouts)
        and bool(sum(max(layout.span, layout.count) for layout in layouts) <= limit)
    )


def rehearse(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call's result. Zeros are valid indices, and noise is a valid divisor or matrix, so both are tried."""
    if facts.seeded:
        args, kwargs = facts.call_form(facts.named(args, kwargs) | {"generator": torch.Generator()})
    with undisturbed(), torch.no_grad():
        try:
            return _run(facts, args, kwargs, _zeros)
        except KERNEL_ERRORS:
            pass
        return _run(facts, args, kwargs, _noise)


def error_of(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Exception | None:
    try:
        rehearse(facts, args, kwargs)
    except KERNEL_ERRORS as error:
        return error
    return None


def _run(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any], fill: Callable[[int, torch.dtype], Any]) -> Any:
    def scratch(value: Value) -> torch.Tensor:
        layout = value.layout
        if layout.empty:
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        return layout.marked(fill(int(layout.span), layout.dtype).as_strided(layout.shape, layout.strides))

    return facts.op(*map_nest(args, Value, scratch), **map_nest(kwargs, Value, scratch))


def _zeros(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(count, dtype=dtype)


def _noise(count: int, dtype: torch.dtype) -> torch.Tensor:
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.ones(count, dtype=dtype)
    return (torch.rand(count, generator=torch.Generator()) / 2 + 0.5).to(dtype)


def in_miniature(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A like call on small CPU tensors. Sizes that were equal stay so, and strides keep their order."""
    rank = max((len(value.layout.shape) for value in operands_of(args, kwargs)), default=0)
    longest = 6 if rank < 6 else 2

    def shrink(item: Any) -> Any:
        if isinstance(item, Value):
            return Value(_miniature(item.layout, longest))
        if isinstance(item, torch.device):
            return _CPU
        return 1.0 if isinstance(item, torch.SymFloat) else True if isinstance(item, torch.SymBool) else longest

    kinds = (Value, torch.device, *SYMBOLIC)
    return map_nest(args, kinds, shrink), map_nest(kwargs, kinds, shrink)


def _miniature(layout: Layout, longest: int) -> Layout:
    def width(dim: int) -> tuple[float, bool, int]:
        example = example_of(layout.strides[dim])
        return float("inf") if example is None else example, dim in layout.long_dims, -dim

    shape = [min(size, longest) if isinstance(size, int) else longest for size in layout.shape]
    strides: list[Size] = [0] * len(shape)
    stride = 1 if layout.dense else 2
    for dim in sorted(range(len(shape)), key=width):
        # A stride of zero bears on a result's order even where the size is 1.
        if not surely_equal(layout.strides[dim], 0):
            strides[dim], stride = stride, stride * max(shape[dim], 1)
    return Layout.make(layout.dtype, _CPU, shape, strides, layout.conjugate, layout.negative)


def drawing_order(name: str, layout: Layout) -> Sequence[int] | None:
    """The order of dimensions in which an in-place sampler fills a tensor with what a contiguous one would get."""
    way = _way_of_drawing(name, layout.dtype) if layout.device == _CPU and not layout.overlaps_itself else None
    return {"index": range(len(layout.shape)), "memory": layout.order, None: None}[way]


def check_sampler(name: str, dtype: torch.dtype) -> None:
    """Raises the kernel's error for integers, if it has one."""
    if not (dtype.is_floating_point or dtype.is_complex):
        with undisturbed():
            _draw(name, torch.empty(1, dtype=dtype))


def _draw(name: str, tensor: torch.Tensor) -> torch.Tensor:
    parameters = [0.5] if name == "geometric_" else []
    drawn: torch.Tensor = getattr(tensor, name)(*parameters, generator=torch.Generator())
    return drawn


@cache
def _way_of_drawing(name: str, dtype: torch.dtype) -> str | None:
    """It differs between samplers, and between builds of PyTorch."""
    with undisturbed():
        try:
            drawn, stream = _draw(name, torch.empty(9, 8, dtype=dtype).t()), _draw(name, torch.empty(72, dtype=dtype))
        except KERNEL_ERRORS:
            return None
        return "index" if drawn.flatten().equal(stream) else "memory" if drawn.t().flatten().equal(stream) else None
