"""Places in a buffer, made canonical: two ways to the same elements in the same order give one object."""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch.symbols import Size, surely_same_shape
from torchpure.ir.graph import Node, Value
from torchpure.layout.boxes import box_holds, with_range
from torchpure.layout.layout import inverse_permutation
from torchpure.ops.facts import facts_of
from torchpure.purify import views
from torchpure.purify.places import Place, lineage, places_of

aten = torch.ops.aten
SCATTERED_VIEWS = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_RESHAPES = frozenset({*views.RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims})


def root_for(value: Value) -> Place:
    return Place(value.layout.shape, value.layout.dtype)


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def long_dims(place: Place) -> tuple[int | None, ...]:
    """The frame's dimension for each of the place's, or None for one of size 1."""
    return tuple(None if is_one(size) else dim for dim, size in zip(place.dims, place.shape))


def canonical(place: Place) -> Place:
    frame = place.frame
    if place is frame or any(isinstance(size, int) and size == 0 for size in place.shape):
        return place
    frame.children.setdefault((frame.box, long_dims(frame)), frame)
    return frame.children.setdefault((place.box, long_dims(place)), place)


def reshaped(place: Place, shape: Sequence[Size]) -> Place:
    """A reshape of a reshape starts from the first one's parent, so undoing one leads back there."""
    frame, order = place.frame, [dim for dim in long_dims(place) if dim is not None]
    if frame.op is aten.reshape.default and frame.parent and place.box == frame.box and order == sorted(order):
        if regroups(place.shape, shape):
            place = frame.parent
    return canonical(place.reshape(shape))


def regroups(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether a reshape does more than add and drop dimensions of size 1, and so may have to copy."""
    return not surely_same_shape(*(tuple(size for size in shape if not is_one(size)) for shape in (first, second)))


def viewed(parent: Place, view: Node) -> list[Place]:
    """The place of each result of a view."""
    results = view.results
    if view.op in _RESHAPES:
        return [reshaped(parent, results[0].layout.shape)]
    places = places_of(parent, view) if results else []  # type: ignore[arg-type]
    if len(places) == len(results):
        return list(map(canonical, places))
    return [parent.child(view.op, (value,), value.layout.shape) for value in results]


def unviewed(place: Place, view: Node) -> Place | None:
    """For a view that shows all of its parent: the parent's place, given the view's."""
    parent: Value = view.args[0]
    if view.op in _RESHAPES:
        return reshaped(place, parent.layout.shape)
    if view.op is aten.permute.default:
        rank = max(len(place.shape), 1)
        return canonical(place.permute(inverse_permutation([dim % rank for dim in view.args[1]])))
    return canonical(viewed(place, view)[0]) if view.op in (aten.t.default, aten.transpose.int) else None


def view_of_scatter(scatter: Node) -> Node:
    """The view of the base that a scatter replaces."""
    facts, op = facts_of(scatter.op), SCATTERED_VIEWS[scatter.op]
    base, source, *rest = (facts.argument(name, scatter.args, scatter.kwargs) for name in facts.positions)
    return Node(op, (base, *rest), {}, Value(source.layout, base.base or base), scatter.origin)


def widened(part: Place, dim: int, before: Size, length: Size) -> Place | None:
    """The box of this length along a dimension that has `before` elements ahead of the part, if the frame holds it."""
    frame = part.frame
    extents = [(stop - start, size) for (start, stop), size in zip(part.box, frame.shape)]
    shape = tuple(extent if isinstance(size, int) else size for extent, size in extents)
    in_order = all(outer in (None, own) for own, outer in enumerate(long_dims(part)))
    if not (in_order and surely_same_shape(shape, part.shape) and isinstance(before, int) and isinstance(length, int)):
        return None
    first = part.box[dim][0] - before
    if first < 0 or not isinstance(frame.shape[dim], int) or first + length > frame.shape[dim]:
        return None
    place = frame
    for own, (start, stop) in enumerate(with_range(part.box, dim, first, first + length)):
        place = place if (start, stop) == frame.box[own] else place.slice(own, start, stop, 1, stop - start)
    return canonical(place)


def dim_of(join: Node) -> int:
    dim: int = facts_of(join.op).argument("dim", join.args, join.kwargs)
    return dim % len(join.result.layout.shape)


def pieces_of(place: Place, join: Node) -> list[Place]:
    """Where each operand of a `cat` goes."""
    dim = dim_of(join)
    start: Any = 0
    places = []
    for piece in join.args[0]:
        length = piece.layout.shape[dim]
        places.append(canonical(place.slice(dim, start, start + length, 1, length)))
        start = start + length
    return places


def holds(outer: Place, inner: Place) -> bool:
    return any(frame is outer.frame and box_holds(outer.box, box) for frame, box, _ in lineage(inner))


def is_direct(place: Place) -> bool:
    """Whether the views that lead to a place are views at any strides."""
    return all(frame.op is not aten.reshape.default for frame, _, _ in lineage(place))


def is_whole(place: Place) -> bool:
    """Whether a place shows each element of its buffer once."""
    return all(box == frame.box and frame.op in (None, aten.reshape.default) for frame, box, _ in lineage(place))
