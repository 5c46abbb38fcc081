"""The contents of one memory: a base value, and the disjoint writes made since.

A read that misses every write goes to the base, and one that hits a write gets the written value. So filling n rows
costs no whole copy until the whole is read, and then one `cat`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torchpure.ir.graph import Value
from torchpure.layout.boxes import Box, BoxIndex, box_holds, boxes_meet, volume, with_range
from torchpure.layout.layout import inverse_permutation
from torchpure.ops.builder import Builder
from torchpure.purify import views
from torchpure.purify.places import Place

aten = torch.ops.aten
FEW_WRITES = 2
"""So many partial writes are applied as scatters. More are joined with `cat`."""
FEW_PIECES, SMALL_SHARE = 8, 8
"""A read that meets up to so many writes, and covers at most one such share of the tensor, is put together alone."""


class Write(NamedTuple):
    place: Place
    value: Value


Entry = tuple[Box, Write]


class Log:
    def __init__(self, builder: Builder, root: Place, value: Value) -> None:
        self.builder, self.root = builder, root
        self.differentiable = False
        self.replace(value)

    def replace(self, value: Value) -> None:
        self.base = {self.root: value}
        """Views of the value before the pending writes."""
        self.current: dict[Place, Value] = {}
        """Views that have been read since the last write."""
        self.frame = self.root
        self.pending: BoxIndex[Write] = BoxIndex(self.root.box)
        self.differentiable = value.differentiable

    def read(self, place: Place) -> Value:
        anchor = self._anchor(place) if self.pending else None
        if anchor is None:
            self.flush()
            return derive(self.builder, place, self.base)
        if anchor not in self.current:
            hits = self.pending.meeting(anchor.box)
            if not hits:
                return derive(self.builder, place, self.base)
            box, write = hits[0]
            if _descends(anchor, write.place):
                self.current[write.place] = write.value
            elif box_holds(box, anchor.box) or (
                len(hits) <= FEW_PIECES and volume(anchor.box) * SMALL_SHARE <= volume(self.frame.box)
            ):
                self.current[anchor] = self._from_box(anchor, self._assemble(anchor.box, hits))
            else:
                self.flush()
                return derive(self.builder, place, self.base)
        return derive(self.builder, place, self.current)

    def write(self, place: Place, value: Value) -> None:
        written = Write(place, value)
        # A write to a whole frame is a write to the box that the frame shows.
        while place.parent is not None and place.box == place.frame.box:
            place, value = place.parent, self._undo(place, value, self.read)
        if place.parent is None:
            self.replace(value)
            self.base[written.place] = written.value
            return
        anchor = self._anchor(place) if self.pending else None
        if anchor is not None and anchor.box != self.frame.box:
            while place is not anchor:
                place, value = place.parent, self._undo(place, value, self.read)
            if not all(box_holds(place.box, box) for box, _ in self.pending.meeting(place.box)):
                self.flush()
        else:
            self.flush()
        if not self.pending:
            self.frame, self.pending = place.frame, BoxIndex(place.frame.box)
        self.differentiable |= value.differentiable
        self.pending.remove_within(place.box)
        self.pending.add(place.box, Write(place, value))
        self.current = {place: value, written.place: written.value}

    def flush(self) -> None:
        """Applies the pending writes to the base."""
        if not self.pending:
            return
        entries, frame = list(self.pending), self.frame
        tiled = sum(volume(box) for box, _ in entries) == volume(frame.box)
        if tiled or len(entries) > FEW_WRITES:
            writes = [Write(frame, self._assemble(frame.box, entries))]
        else:
            writes = [write for _, write in entries]
        for place, value in writes:
            while place.parent is not None:
                place, value = (
                    place.parent,
                    self._undo(place, value, lambda parent: derive(self.builder, parent, self.base)),
                )
            self.replace(value)

    def _anchor(self, place: Place) -> Place | None:
        """The nearest ancestor whose box can be compared with the pending writes'."""
        found: Place | None = place
        while found is not None and found.frame is not self.frame:
            found = found.frame.parent
        return found

    def _undo(self, place: Place, value: Value, read_old: Callable[[Place], Value]) -> Value:
        parent = place.parent
        assert parent is not None
        if place.op in views.SCATTERS:
            return views.scatter(self.builder, place.op, read_old(parent), value, place.args)
        return views.undo_view(self.builder, place.op, value, place.args, parent.shape, parent.dtype)

    # Values in a box have the frame's dimensions, in the frame's order

    def _box_shape(self, box: Box) -> list[int | torch.SymInt]:
        return [stop - start if isinstance(size, int) else size for (start, stop), size in zip(box, self.frame.shape)]

    def _to_box(self, write: Write) -> Value:
        place, value = write
        order = _frame_order(place)
        return self.builder.reshape(self.builder.permute(value, order), self._box_shape(place.box))

    def _from_box(self, place: Place, value: Value) -> Value:
        order = _frame_order(place)
        value = self.builder.reshape(value, [place.shape[dim] for dim in order])
        return self.builder.permute(value, inverse_permutation(order))

    def _crop(self, value: Value, outer: Box, inner: Box) -> Value:
        for dim, ((first, last), (start, stop)) in enumerate(zip(outer, inner)):
            if (first, last) != (start, stop):
                value = self.builder.slice(value, dim, start - first, stop - first)
        return value

    def _assemble(self, box: Box, entries: list[Entry]) -> Value:
        """Cuts the box between writes, where that gives the most pieces, and joins the pieces' values."""
        if not entries:
            return self._crop(derive(self.builder, self.frame, self.base), self.frame.box, box)
        first, write = entries[0]
        if box_holds(first, box):
            return self._crop(self._to_box(write), first, box)
        dim, pieces = max(((dim, _pieces(box, dim, entries)) for dim in range(len(box))), key=lambda cut: len(cut[1]))
        if len(pieces) == 1:  # The writes interlock, so one of them is cut too.
            dim, at = next((d, at) for d, edges in enumerate(first) for at in edges if box[d][0] < at < box[d][1])
            halves = with_range(box, dim, box[dim][0], at), with_range(box, dim, at, box[dim][1])
            pieces = [(half, [entry for entry in entries if boxes_meet(entry[0], half)]) for half in halves]
        joined: Value = self.builder.call(aten.cat.default, [self._assemble(*piece) for piece in pieces], dim)
        return joined


def derive(builder: Builder, place: Place, known: dict[Place, Value]) -> Value:
    """Takes views from the nearest place whose value is known, and adds those on the way."""
    missing = []
    while place not in known:
        missing.append(place)
        place = place.parent  # type: ignore[assignment]
    value = known[place]
    for step in reversed(missing):
        value = known[step] = views.read_view(builder, step.op, value, step.args, step.shape)
    return value


def _descends(place: Place | None, ancestor: Place) -> bool:
    while place is not None and place is not ancestor:
        place = place.parent
    return place is not None


def _frame_order(place: Place) -> list[int]:
    """Sorts a place's dimensions as its frame has them. Inserted ones stay where they are."""
    dims = place.dims
    ranked = iter(sorted((dim for dim, outer in enumerate(dims) if outer is not None), key=lambda dim: dims[dim] or 0))
    return [dim if outer is None else next(ranked) for dim, outer in enumerate(dims)]


def _pieces(box: Box, dim: int, entries: list[Entry]) -> list[tuple[Box, list[Entry]]]:
    """The slabs along a dimension that cut no write, gaps included."""
    low, high = box[dim]
    slabs: list[tuple[int, int, list[Entry]]] = []
    for entry in sorted(entries, key=lambda entry: entry[0][dim]):
        start, stop = max(entry[0][dim][0], low), min(entry[0][dim][1], high)
        reached = slabs[-1][1] if slabs else low
        if start < reached:
            slabs[-1][2].append(entry)
            slabs[-1] = (slabs[-1][0], max(reached, stop), slabs[-1][2])
            continue
        slabs += [(reached, start, [])] if reached < start else []
        slabs.append((start, stop, [entry]))
    slabs += [(slabs[-1][1], high, [])] if slabs[-1][1] < high else []
    return [(with_range(box, dim, start, stop), inside) for start, stop, inside in slabs]
