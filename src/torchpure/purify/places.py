"""A tree of the views taken of one memory, in a few canonical steps, each with the box that it covers."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import Size, key_of, surely, surely_same_shape
from torchpure.layout.boxes import Box, boxes_meet, with_range
from torchpure.layout.layout import inverse_permutation
from torchpure.layout.windows import Cut
from torchpure.ops.facts import facts_of
from torchpure.purify import views
from torchpure.tracing.trace import Call, Handle

aten = torch.ops.aten
_SAME_ORDER = frozenset({"squeeze", "unsqueeze", "view", "_unsafe_view", "_reshape_alias"})
_PIECES = frozenset({"split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"})


class Place:
    """Equal steps from one parent give the same place, so a loop's `y[t]` finds what an earlier `y[t]` wrote."""

    __slots__ = ("args", "box", "children", "dims", "dtype", "frame", "op", "parent", "shape", "tangled")

    def __init__(self, shape: Sequence[Size], dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.parent: Place | None = None
        self.op: Any = None
        self.args: tuple[Any, ...] = ()
        self.children: dict[Hashable, Place] = {}
        self.tangled = False
        """Whether a step on the way cannot be undone, or shows an element twice."""
        self.frame = self
        """The nearest ancestor that is no mere box of its own parent."""
        self.box: Box = tuple((0, size if isinstance(size, int) else 1) for size in shape)
        """In the frame. A dimension of symbolic size is never cut, and counts as one step."""
        self.dims: tuple[int | None, ...] = tuple(range(len(shape)))
        """The frame's dimension for each of this place's, or None for one that was inserted."""

    def child(
        self, op: OpOverload, args: tuple[Any, ...], shape: Sequence[Size], dtype: torch.dtype | None = None
    ) -> Place:
        key = op, _frozen(args), _frozen(shape)
        place = self.children.get(key)
        if place is None:
            place = self.children[key] = Place(shape, dtype or self.dtype)
            place.parent, place.op, place.args = self, op, args
            overlapping = self.op is aten.as_strided.default and self.args[0].overlaps_itself
            place.tangled = self.tangled or overlapping or op not in views.INVERTIBLE
            if (boxed := self._box_of(op, args, place.shape)) is not None:
                place.frame, (place.box, place.dims) = self.frame, boxed
        return place

    def _box_of(self, op: OpOverload, args: Any, shape: tuple[Size, ...]) -> tuple[Box, tuple[int | None, ...]] | None:
        if op is aten.permute.default:
            return self.box, tuple(self.dims[dim] for dim in args[0])
        if op is aten.reshape.default:
            own = [dim for dim, size in enumerate(self.shape) if not _is_one(size)]
            if not surely_same_shape(tuple(self.shape[dim] for dim in own), tuple(n for n in shape if not _is_one(n))):
                return None
            kept = iter(own)
            return self.box, tuple(None if _is_one(size) else self.dims[next(kept)] for size in shape)
        if op is not aten.select.int and op is not aten.slice.Tensor:
            return None
        dim, start, stop, step = args if op is aten.slice.Tensor else (*args, args[1] + 1, 1)
        if not all(isinstance(number, int) for number in (self.shape[dim], start, stop, step)) or step != 1:
            return None
        dims = self.dims if op is aten.slice.Tensor else self.dims[:dim] + self.dims[dim + 1 :]
        outer = self.dims[dim]
        if outer is None:
            return self.box, dims
        if not isinstance(self.frame.shape[outer], int):
            return None  # The size has turned out constant since the frame was made, whose box does not count it.
        return with_range(self.box, outer, self.box[outer][0] + start, self.box[outer][0] + stop), dims

    def reshape(self, shape: Sequence[Size]) -> Place:
        return self if surely_same_shape(self.shape, tuple(shape)) else self.child(aten.reshape.default, (), shape)

    def permute(self, order: Sequence[int]) -> Place:
        if list(order) == sorted(order):
            return self
        return self.child(aten.permute.default, (tuple(order),), [self.shape[dim] for dim in order])

    def slice(self, dim: int, start: Any, stop: Any, step: Size, length: Size) -> Place:
        size = self.shape[dim]
        if all(number is None or isinstance(number, int) for number in (size, start, stop, step)):
            start, stop, step = slice(start, stop, step).indices(size)
            stop, step = (start + 1, 1) if length == 1 else (stop, step)
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        if surely_same_shape(shape, self.shape) and key_of(length) == key_of(size):
            return self
        return self.child(aten.slice.Tensor, (dim, start, stop, step), shape)

    def select(self, dim: int, index: Size) -> Place:
        size = self.shape[dim]
        index = index % size if isinstance(index, int) and isinstance(size, int) else index
        return self.child(aten.select.int, (dim, index), self.shape[:dim] + self.shape[dim + 1 :])

    def cut(self, cut: Cut, shape: Sequence[Size]) -> Place:
        place = self
        for dim, (start, stop, step) in enumerate(cut.slices):
            place = place.slice(dim, start, stop, step, len(range(start, stop, step)))
        kept = sorted(cut.dims)
        place = place.reshape([place.shape[dim] for dim in kept]).permute([kept.index(dim) for dim in cut.dims])
        return place.reshape(shape)

    def unflatten(self, shape: Sequence[Size], order: Sequence[int]) -> Place:
        return self.reshape([shape[dim] for dim in order]).permute(inverse_permutation(order))


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def _frozen(items: Sequence[Any]) -> Hashable:
    return tuple(_frozen(item) if isinstance(item, list | tuple) else key_of(item) for item in items)


def places_of(parent: Place, call: Call) -> list[Place]:
    """The place of each result of a traced view."""
    facts, results = facts_of(call.op), call.results
    handle: Handle = results[0]
    shape, rank = handle.layout.shape, max(len(parent.shape), 1)

    def argument(name: str) -> Any:
        return facts.argument(name, call.args, call.kwargs)

    if call.op in views.IDENTITIES:
        return [parent]
    if call.op is aten.view.dtype:
        return [
            parent
            if argument("dtype") == parent.dtype
            else parent.child(call.op, tuple(call.args[1:]), shape, argument("dtype"))
        ]
    if facts.name in _SAME_ORDER:
        return [parent.reshape(shape)]
    if facts.name == "permute":
        return [parent.permute([dim % rank for dim in argument("dims")])]
    if facts.name in ("t", "transpose"):
        order = list(range(len(parent.shape)))
        if len(order) > 1:
            first, second = (0, 1) if facts.name == "t" else (argument("dim0"), argument("dim1"))
            order[first], order[second] = order[second], order[first]
        return [parent.permute(order)]
    if facts.name == "expand" and not handle.layout.repeated_dims and not handle.layout.empty:
        return [parent.reshape(shape)]
    if facts.name == "select":
        return [parent.select(argument("dim") % rank, argument("index"))]
    if facts.name == "unbind":
        return [parent.select(argument("dim") % rank, index) for index in range(len(results))]
    if facts.name == "slice":
        dim = argument("dim") % rank
        return [parent.slice(dim, argument("start"), argument("end"), argument("step"), shape[dim])]
    if facts.name in _PIECES:
        dim, start, places = argument("dim") % rank, 0, []
        for piece in results:
            length = piece.layout.shape[dim]
            places.append(parent.slice(dim, start, start + length, 1, length))
            start = start + length
        return places
    args = tuple(argument(given.name) for given in facts.arguments[1:] if not given.kwarg_only)
    return [parent.child(call.op, args, shape, handle.layout.dtype)]


def lineage(place: Place) -> Iterator[tuple[Place, Box, Place | None]]:
    """Each frame around a place, from the innermost: the frame, the box in it, and the frame that came before."""
    below, step = None, place
    while True:
        yield step.frame, step.box, below
        below = step.frame
        if below.parent is None:
            return
        step = below.parent


def meet(first: Place, second: Place) -> bool:
    """False only if the two share no element."""
    around = {frame: (box, below) for frame, box, below in lineage(first)}
    for frame, box, below in lineage(second):
        if frame in around:
            return boxes_meet(around[frame][0], box) and not _cut_apart(around[frame][1], below)
    return False


def _cut_apart(first: Place | None, second: Place | None) -> bool:
    """Boxes cannot cut a dimension of symbolic size, but two cuts of one such dimension may still be disjoint."""
    if first is None or second is None or first.parent is not second.parent:
        return False
    one, other = _range_of(first), _range_of(second)
    return bool(one and other and one[0] == other[0] and (surely(one[2] <= other[1]) or surely(other[2] <= one[1])))


def _range_of(place: Place) -> tuple[int, Size, Size] | None:
    if place.op is aten.select.int:
        dim, start, stop = *place.args, place.args[1] + 1
    elif place.op is aten.slice.Tensor:
        dim, start, stop = place.args[0], 0 if place.args[1] is None else place.args[1], place.args[2]
    else:
        return None
    return (dim, start, stop) if stop is not None and surely(start >= 0) and surely(stop >= 0) else None
