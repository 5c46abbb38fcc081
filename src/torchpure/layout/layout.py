"""Everything about a tensor but its values and its place in memory."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from torchpure._torch import tensors
from torchpure._torch.symbols import (
    Size,
    generic_example_of,
    guarded,
    key_of,
    simplified,
    surely_equal,
    surely_same_shape,
)

_interned: WeakValueDictionary[Hashable, Layout] = WeakValueDictionary()


class Layout:
    """Interned by `Layout.make`, so identity is equality and a layout is a cheap memo key."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    conjugate: bool
    negative: bool
    symbolic: bool

    @staticmethod
    def make(
        dtype: torch.dtype,
        device: torch.device,
        shape: Sequence[Size],
        strides: Sequence[Size] | None = None,
        conjugate: bool = False,
        negative: bool = False,
    ) -> Layout:
        numbers: tuple[Any, ...] = (*shape, *(contiguous_strides(shape) if strides is None else strides))
        symbolic = torch.SymInt in map(type, numbers)
        if symbolic:
            numbers = tuple(map(simplified, numbers))
            symbolic = torch.SymInt in map(type, numbers)
        key = (dtype, device, tuple(map(key_of, numbers)) if symbolic else numbers, conjugate, negative)
        layout = _interned.get(key)
        if layout is None:
            layout = _interned[key] = Layout()
            layout.dtype, layout.device, layout.symbolic = dtype, device, symbolic
            layout.shape, layout.strides = numbers[: len(shape)], numbers[len(shape) :]
            layout.conjugate, layout.negative = conjugate, negative
        return layout

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout.make(
            tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        )

    def reshaped(self, shape: Sequence[Size], strides: Sequence[Size] | None = None) -> Layout:
        return Layout.make(self.dtype, self.device, shape, strides, self.conjugate, self.negative)

    def marked(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sets this layout's conjugate and negative bits on a new tensor."""
        if self.conjugate:
            tensors.set_conj(tensor, True)
        if self.negative:
            tensors.set_neg(tensor, True)
        return tensor

    def on_meta_device(self) -> torch.Tensor:
        return self.marked(torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta"))

    @cached_property
    def has_sign(self) -> bool:
        return self.conjugate or self.negative

    @cached_property
    def count(self) -> Size:
        return math.prod(self.shape)

    @cached_property
    def empty(self) -> bool:
        return any(isinstance(size, int) and size == 0 for size in self.shape)

    @cached_property
    def span(self) -> Size:
        """The elements from the first to the last, gaps included."""
        if self.dense:
            return self.count
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @cached_property
    def long_dims(self) -> tuple[int, ...]:
        """The dimensions whose stride can matter."""
        return tuple(dim for dim, size in enumerate(self.shape) if not (isinstance(size, int) and size == 1))

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the widest stride to the narrowest. Those of size 1 stay where they are."""
        examples = list(map(generic_example_of, self.strides))
        ranked = iter(sorted(self.long_dims, key=lambda dim: -examples[dim]))
        return tuple(next(ranked) if dim in self.long_dims else dim for dim in range(len(self.shape)))

    @cached_property
    def copy_order(self) -> tuple[int, ...]:
        """The order that `empty_like` gives. A dimension whose stride is zero stays where it is."""
        if not self.repeated_dims:
            return self.order
        strides = list(map(generic_example_of, self.strides))
        moving = [dim for dim, stride in enumerate(strides) if stride]
        ranked = iter(sorted(moving, key=lambda dim: (-strides[dim], dim not in self.long_dims)))
        return tuple(next(ranked) if stride else dim for dim, stride in enumerate(strides))

    @cached_property
    def dense(self) -> bool:
        """Whether the elements fill a block of memory, each once."""
        expected: Size = 1
        for dim in reversed(self.order):
            if dim in self.long_dims:
                stride = self.strides[dim]
                if not (surely_equal(stride, expected) or surely_equal(stride, torch.sym_max(expected, 1))):
                    return self.empty
                expected = stride * self.shape[dim]
        return True

    @cached_property
    def contiguous(self) -> bool:
        return self.empty or (self.dense and self.order == tuple(range(len(self.shape))))

    @cached_property
    def repeated_dims(self) -> tuple[int, ...]:
        """The dimensions along which `expand` repeats one element."""
        return tuple(dim for dim in self.long_dims if surely_equal(self.strides[dim], 0) and not self.empty)

    @cached_property
    def without_repeats(self) -> Layout:
        shape = [1 if dim in self.repeated_dims else size for dim, size in enumerate(self.shape)]
        return self.reshaped(shape, self.strides)

    @cached_property
    def overlaps_itself(self) -> bool:
        """False only if each stride clears all the narrower ones."""
        if self.dense:
            return False
        reach: Size = 1
        for dim in reversed(self.order):
            if dim in self.long_dims:
                # For symbols this adds a guard, which holds for every slice of a dense tensor.
                if not guarded(self.strides[dim] >= reach, unknown=True):
                    return True
                reach += (self.shape[dim] - 1) * self.strides[dim]
        return False

    def has_strides_of(self, other: Layout) -> bool:
        """For layouts of one shape: whether they put each element in the same place."""
        if self is other or self.empty:
            return True
        return all(surely_equal(self.strides[dim], other.strides[dim]) for dim in self.long_dims)

    def has_shape_of(self, other: Layout) -> bool:
        return self is other or surely_same_shape(self.shape, other.shape)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides: list[Size] = []
    stride: Size = 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * (max(size, 1) if isinstance(size, int) else size)
    return tuple(reversed(strides))


def inverse_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
