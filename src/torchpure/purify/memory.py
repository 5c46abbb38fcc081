"""One block of memory, with the tensors that first held it, and the place of every handle on it."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from torchpure._torch.symbols import Size, guarded, surely
from torchpure.ir.graph import Value
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window, cut_from, may_overlap
from torchpure.ops.builder import Builder
from torchpure.purify.log import Log
from torchpure.purify.places import Place, meet, places_of
from torchpure.tracing.trace import Handle

aten = torch.ops.aten


def holds(outer: Window, inner: Window, decide: Callable[[Any], bool] = guarded) -> bool:
    """Whether every element of `inner` can be reached through views of `outer`."""
    if inner.layout.empty:
        return True
    if outer.layout.dtype == torch.bool and inner.layout.dtype != torch.bool:
        return False  # A copy of a bool keeps only whether its byte is zero.
    if outer.layout.dense:
        return outer.spans(inner, decide)
    return cut_from(outer, Window(inner.layout.without_repeats, inner.start)) is not None


class Memory:
    """Its root is a member that holds all the rest, or else a flat tensor over all of them."""

    def __init__(self, members: list[Handle], real: torch.dtype | None = None) -> None:
        """A gradient survives only in a root of its own precision, which `real` asks for."""
        self.members, self.real = members, real
        noted = [member.storage.facts for member in members]
        others = [handle.window for facts in noted for handle in facts.windows]
        others += [handle.window for facts in noted for handle in facts.written if handle.tangled]
        self.root_member = next(
            (
                member
                for member in members
                if not member.layout.overlaps_itself
                and real in (None, member.layout.dtype.to_real())
                and all(holds(member.window, other.window, surely) for other in members if other is not member)
                and all(holds(member.window, other, guarded if len(members) == 1 else surely) for other in others)
            ),
            None,
        )
        self.window = self.root_member.window if self.root_member else _flat(members, others, real)
        self.root = Place(self.window.layout.shape, self.window.layout.dtype)
        self.places: dict[Handle, Place] = {self.root_member: self.root} if self.root_member else {}
        self.logs: dict[object, Log] = {}
        """One, unless gradients need one for each of autograd's families."""

    def first_log(self, builder: Builder, values: dict[Handle, Value], last: list[Handle]) -> Log:
        """The contents before any write. The members in `last` are put in after the others."""
        layout, root = self.window.layout, self.root_member
        if root is None:
            start = builder.call(aten.zeros.default, list(layout.shape), dtype=layout.dtype, device=layout.device)
            members = [member for member in self.members if member not in last] + last
        else:
            start, members = values[root], [] if root in last else last
            if layout.negative and layout.dtype.is_complex and not members:  # Resolving it may lose the sign of a zero.
                members = [member for member in last or self.members if not member.layout.negative]
        log = Log(builder, self.root, start)
        for member in members:
            self.write(log, member, values[member])
        return log

    def read(self, log: Log, handle: Handle) -> Value:
        builder, layout = log.builder, handle.layout
        if not layout.empty or handle is self.root_member:
            return log.read(self.place_of(handle))
        if log.differentiable:  # It has no elements, but it has a history.
            return builder.reshape(builder.convert(builder.slice(self._flattened(log), 0, 0, 0), layout), layout.shape)
        empty: Value = builder.call(aten.zeros.default, list(layout.shape), dtype=layout.dtype, device=layout.device)
        return empty

    def _flattened(self, log: Log) -> Value:
        return log.builder.reshape(log.read(self.root), [self.window.layout.count])

    def write(self, log: Log, handle: Handle, value: Value) -> None:
        if handle.layout.empty and handle is not self.root_member:
            if value.differentiable:
                nothing = log.builder.convert(log.builder.reshape(value, [0]), self.window.layout)
                joined = log.builder.call(aten.cat.default, [self._flattened(log), nothing])
                log.replace(log.builder.reshape(joined, self.root.shape))
            return
        place = self.place_of(handle)
        if place.tangled:
            place = self.locate(Window(handle.layout.without_repeats, handle.window.start))
            value = log.builder.without_repeats(value, handle.layout)
        log.write(place, value)

    def overlap(self, first: Handle, second: Handle) -> bool:
        if first.layout.empty or second.layout.empty:
            return False
        one, other = self.place_of(first), self.place_of(second)
        # Two places in a window that overlaps itself may be one element.
        plain = not (one.tangled or other.tangled) and not any(
            h.layout.overlaps_itself or h.tangled for h in (first, second)
        )
        if plain and not meet(one, other):
            return False
        return may_overlap(first.window, second.window)

    def place_of(self, handle: Handle) -> Place:
        places, missing, step = self.places, [], handle
        while step not in places:
            if step.view is None or step.view.op is aten.as_strided.default or self._returns_to_root(step):
                places[step] = self.locate(step.window)
                break
            missing.append(step)
            step = step.parent  # type: ignore[assignment]
        for step in reversed(missing):
            assert step.view is not None and step.parent is not None
            places.update(zip(step.view.results, places_of(places[step.parent], step.view)))
        return places[handle]

    def _returns_to_root(self, handle: Handle) -> bool:
        """A view as the root's dtype must not be reached through another, which would stop its gradient."""
        retyped = handle.view is not None and handle.view.op is aten.view.dtype
        return retyped and handle.layout.dtype.to_real() == self.real and holds(self.window, handle.window, surely)

    def locate(self, window: Window) -> Place:
        """Finds steps from the root to a window that is known only by its strides and start."""
        layout = window.layout
        if layout.repeated_dims:
            once = self.locate(Window(layout.without_repeats, window.start))
            return once.child(aten.expand.default, (layout.shape,), layout.shape)
        if (cut := cut_from(self.window, window)) is not None:
            return self.root.cut(cut, layout.shape)
        flat, start = self._flat_as(window)
        first = (window.start - start) // layout.dtype.itemsize
        if layout.dense:
            return flat.slice(0, first, first + layout.count, 1, layout.count).unflatten(layout.shape, layout.order)
        if (cut := cut_from(Window(layout.reshaped(flat.shape), start), window)) is not None:
            return flat.cut(cut, layout.shape)
        return flat.child(aten.as_strided.default, (layout, first), layout.shape)

    def _flat_as(self, window: Window) -> tuple[Place, Size]:
        """The root in memory order, with the window's dtype and signs, and the address where that starts."""
        own, wanted, start = self.window.layout, window.layout, self.window.start
        flat = self.root.permute(own.order).reshape([own.count])
        if (own.dtype, own.conjugate, own.negative) == (wanted.dtype, wanted.conjugate, wanted.negative):
            return flat, start
        flat = _flip_signs(flat, own)
        if own.dtype.is_complex and own.dtype.to_real() == wanted.dtype:
            flat = flat.child(aten.view_as_real.default, (), [own.count, 2], wanted.dtype).reshape([own.count * 2])
        elif own.dtype != wanted.dtype:
            pairs = wanted.dtype.is_complex and wanted.dtype.to_real() == own.dtype
            if not pairs and own.dtype != torch.uint8:
                flat = flat.child(aten.view.dtype, (torch.uint8,), [own.count * own.dtype.itemsize], torch.uint8)
            first, count = (
                (address) // flat.dtype.itemsize for address in (window.start - start, window.stop - window.start)
            )
            flat, start = flat.slice(0, first, first + count, 1, count), window.start
            if pairs:
                flat = flat.reshape([wanted.span, 2]).child(
                    aten.view_as_complex.default, (), [wanted.span], wanted.dtype
                )
            elif wanted.dtype != torch.uint8:
                flat = flat.child(aten.view.dtype, (wanted.dtype,), [wanted.span], wanted.dtype)
        return _flip_signs(flat, wanted), start


def _flip_signs(place: Place, layout: Layout) -> Place:
    place = place.child(aten._conj.default, (), place.shape) if layout.conjugate else place
    return place.child(aten._neg_view.default, (), place.shape) if layout.negative else place


def _flat(members: list[Handle], others: list[Window], real: torch.dtype | None) -> Window:
    """A new tensor's flat root starts where its storage does."""
    windows = [member.window for member in members] + [window for window in others if not window.layout.empty]
    start = reduce(torch.sym_min, (window.start for window in windows))
    stop = start + reduce(torch.sym_max, (window.stop - start for window in windows))
    dtypes = {window.layout.dtype for window in windows}
    reals = {dtype.to_real() for dtype in dtypes}
    dtypes = dtypes if len(dtypes) == 1 else reals if len(reals) == 1 else {torch.uint8}
    dtype = dtypes.pop()
    addresses = [address for window in windows for address in (window.start, window.stop)]
    if any(guarded((address - start) % dtype.itemsize != 0) for address in addresses):
        dtype = torch.uint8
    if real is not None and dtype.to_real() != real:
        dtype, start = real, start - start % real.itemsize
    return Window(Layout.make(dtype, windows[0].layout.device, [_count(stop - start, dtype)]), start)


def _count(size: Size, dtype: torch.dtype) -> Size:
    return size // dtype.itemsize if surely(size % dtype.itemsize == 0) else size // dtype.itemsize + 1
