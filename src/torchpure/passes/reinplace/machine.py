"""Appends the calls of the rewritten graph, and keeps track of what they read and write."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchpure._torch.symbols import Size, surely_same_shape
from torchpure.ir.graph import Node, Value
from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout, inverse_permutation
from torchpure.passes.reinplace import regions
from torchpure.passes.reinplace.buffers import Buffer, Held, Write
from torchpure.purify.places import Place

aten = torch.ops.aten


class Machine:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin: Origin | None = None
        self.culprits: set[Hashable] = set()
        """The choices that made a write which spoils a read."""

    def emit(
        self, op: Any, args: Sequence[Any], result: Any, kwargs: dict[str, Any] | None = None, effect: bool = False
    ) -> Any:
        self.nodes.append(Node(op, args, kwargs or {}, result, self.origin, effect))
        return result

    def read(self, held: Held) -> Value:
        if held.buffer.writes or held.may_alias:
            self.culprits.update(held.culprits())
        return held.value

    def new(self, value: Value, same_strides: bool = True) -> Held:
        layout = value.layout
        plain = layout.dense and not layout.has_sign
        return Held(value, Buffer(temporary=plain), regions.root_for(value), same_strides=same_strides)

    def allocate(self, layout: Layout) -> Held:
        options = {"dtype": layout.dtype, "device": layout.device}
        value = Value(Layout.make(layout.dtype, layout.device, layout.shape))
        return self.new(self.emit(aten.empty.memory_format, (list(layout.shape),), value, options))

    def clone(self, held: Held, like: Layout) -> Held:
        """A copy in memory of its own, which is to stand for a pure value with this layout."""
        own = held.value.layout
        layout = like if like.dense else Layout.make(own.dtype, own.device, own.shape)
        value = self.emit(aten.clone.default, (self.read(held),), Value(layout))
        return self.new(value, held.same_strides and own.dense and own.has_strides_of(like))

    def _view(self, op: Any, parent: Value, shape: Sequence[Size], *args: Any) -> Value:
        """Its layout has the right shape, and no particular strides."""
        value: Value = self.emit(op, (parent, *args), Value(parent.layout.reshaped(shape), parent.base or parent))
        return value

    def _permute(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        return self._view(aten.permute.default, value, [value.layout.shape[dim] for dim in order], list(order))

    def in_order(self, value: Value, layout: Layout) -> Value:
        """Dense in the layout's order of dimensions. Copies only if it is not."""
        permuted = self._permute(value, layout.copy_order)
        packed = self._view(aten.contiguous.default, permuted, permuted.layout.shape)
        return self._permute(packed, inverse_permutation(layout.copy_order))

    def locate(self, root: Held, home: Place) -> Place:
        """Where a place in the tree of homes is, now that `root` holds the root of that tree."""
        if home.parent is None:
            return root.place
        parent = self.locate(root, home.parent)
        if home.op is aten.reshape.default:
            return regions.reshaped(parent, home.shape)
        return regions.canonical(parent.child(home.op, home.args, home.shape))

    def reach(self, root: Held, home: Place) -> Held:
        """Takes the views that lead there. What the result holds is for the caller to fill."""
        value, certain = self._cut(root.value, home), root.certain and regions.is_direct(home)
        return Held(value, root.buffer, self.locate(root, home), certain=certain, same_strides=False)

    def _cut(self, root: Value, place: Place) -> Value:
        frame, dims, value = place.frame, regions.long_dims(place), root
        if frame.parent is not None:
            args = (list(frame.shape),) if frame.op is aten.reshape.default else frame.args
            value = self._view(frame.op, self._cut(root, frame.parent), frame.shape, *args)
        if place is frame:
            return value
        shape = list(frame.shape)
        for dim, (start, stop) in reversed(list(enumerate(place.box))):
            if dim not in dims:
                del shape[dim]
                value = self._view(aten.select.int, value, shape, dim, start)
            elif (start, stop) != frame.box[dim]:
                shape[dim] = stop - start
                value = self._view(aten.slice.Tensor, value, shape, dim, start, stop)
        kept = [dim for dim in dims if dim is not None]
        value = self._permute(value, [sorted(kept).index(dim) for dim in kept])
        if surely_same_shape(value.layout.shape, place.shape):
            return value
        return self._view(aten.reshape.default, value, place.shape, list(place.shape))

    def apart_from(self, source: Held, target: Held) -> Held:
        """The source, or a copy if writing the target would change it."""
        return self.clone(source, source.value.layout) if source.may_meet(target) else source

    def put(self, target: Held, source: Held, choice: Hashable, builds_on: int = 0) -> list[Write]:
        """Brings a value to a place. Returns the damage that it carries there, if it is there already."""
        if not source.is_at(target):
            value = self.read(self.apart_from(source, target))
            self.emit(aten.copy_.default, (target.value, value), None, effect=True)
            target.buffer.write(target.place, choice, builds_on)
            return []
        if source.certain and target.certain:
            return source.damage()
        # Copying a tensor onto itself is free, unless dimensions of size 1 have other strides.
        pair = self._squeeze(target.value), self._squeeze(self.read(source))
        self.emit(aten.copy_.default, pair, None, effect=True)
        return []

    def _squeeze(self, value: Value) -> Value:
        shape = [size for size in value.layout.shape if not regions.is_one(size)]
        if len(shape) == len(value.layout.shape) and not value.layout.symbolic:
            return value
        return self._view(aten.squeeze.default, value, shape)

    def renewed(self, held: Held, damage: Sequence[Write] = (), **changes: Any) -> Held:
        """The value that the memory holds now."""
        return replace(held, since=len(held.buffer.writes), inherited=tuple(dict.fromkeys(damage)), **changes)
