"""Decides which memory a call may write, and keeps values at their homes."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from torchpure._torch import OpOverload
from torchpure._torch.symbols import example_of
from torchpure.ir.graph import Node, Value
from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace import regions
from torchpure.passes.reinplace.buffers import Buffer, Held
from torchpure.passes.reinplace.homes import Home
from torchpure.passes.reinplace.machine import Machine
from torchpure.passes.reinplace.plan import Plan

LARGE = 1 << 16
"""From so many bytes, a tensor's parts are stored as they are made. Below, one `cat` is quicker than their copies."""


class Copy(NamedTuple):
    """A write that still needs new memory."""

    origin: Origin | None
    size: int
    """In bytes, at the example's sizes."""
    reason: str
    input: int | None
    """The position of the input that the write is meant for."""


def size_of(layout: Layout) -> int:
    return math.prod(example_of(size) or 1 for size in layout.shape) * layout.dtype.itemsize


class Placement(Machine):
    """A choice to overwrite is named by the pure result, and a choice to store a value early by its home."""

    def __init__(self, plan: Plan, forbidden: set[Hashable] | None) -> None:
        """None forbids everything."""
        super().__init__()
        self.plan, self.homes, self.forbidden = plan, plan.homes, forbidden
        graph, targets = plan.graph, set(plan.writes.values())
        self.held = {value: Held(value, Buffer(), regions.root_for(value)) for value in graph.constants}
        for position, value in enumerate(graph.inputs):
            if isinstance(value, Value):
                buffer = Buffer(target=position if position in targets else None)
                self.held[value] = Held(value, buffer, regions.root_for(value))
        self.roots = {graph.inputs[position]: self.held[graph.inputs[position]] for position in targets}
        """For each owner of homes, the tensor that has them now."""
        self.stored: dict[Value, Held] = {}
        """Values that have been copied to their homes ahead of time, and their views."""
        self.copies: list[Copy] = []
        self.position = 0

    def with_pure_strides(self, value: Value) -> Value:
        held = self.held[value]
        return self.read(held) if held.same_strides else self.in_order(self.read(held), value.layout)

    # Which writes are allowed

    def allows(self, choice: Hashable, buffer: Buffer, node: Node | None) -> bool:
        """An error must find an input as eager would have left it, and a failed guard must find it untouched."""
        if self.forbidden is None or choice in self.forbidden:
            return False
        if buffer.target is None:
            return buffer.temporary
        if self.position <= self.plan.last_guard:
            return False
        if node is None:
            return self.position >= self.plan.last_failure
        return self.position > self.plan.last_failure or self.plan.eager.had_written(node, buffer.target)

    def is_home(self, held: Held, home: Home | None) -> bool:
        root = None if home is None else self.roots.get(home.owner)
        if root is None or home is None:
            return False
        return held.buffer is root.buffer and held.place is self.locate(root, home.place)

    def may_overwrite(self, node: Node, operand: Value, result: Value) -> bool:
        held = self.held[operand]
        if not self.allows(result, held.buffer, node):
            return False
        is_write = self.plan.eager.is_write(node)
        if (is_write or node.op in regions.SCATTERED_VIEWS) and self.is_home(held, self.homes.of.get(result)):
            return True
        if not (held.buffer.temporary and regions.is_whole(held.place)):
            return False
        dead = self.plan.last_use[operand.base or operand] == self.position
        if node.op in regions.SCATTERED_VIEWS or node in self.plan.bodies:
            return dead or is_write
        # Complex kernels round otherwise when their result is an operand.
        elementwise = isinstance(node.op, OpOverload) and facts_of(node.op).pointwise
        elementwise = elementwise and not result.layout.dtype.is_complex
        return dead and (is_write or (elementwise and operand.base is None and operand.layout is result.layout))

    def note_copy(self, node: Node, result: Value) -> None:
        if not self.plan.eager.is_write(node):
            return
        home = self.homes.of.get(result)
        target = self.held[home.owner].buffer.target if home and home.owner in self.homes.targets else None
        if result in (self.forbidden or ()):
            reason = "the old value is read later"
        elif target is not None and self.position <= self.plan.last_guard:
            reason = "an assumed branch is checked later"
        else:
            reason = "the old value is in memory that must stay as it is"
        self.copies.append(Copy(node.origin, size_of(result.layout), reason, target))

    def own(self, node: Node, operand: Value, result: Value) -> Held:
        """The operand in memory that the call may write: its own, or a copy."""
        if self.may_overwrite(node, operand, result):
            return self.held[operand]
        self.note_copy(node, result)
        return self.clone(self.held[operand], operand.layout)

    def own_with_strides(self, node: Node, operand: Value, result: Value) -> Held:
        """For a call that can see the strides of a dense operand."""
        held = self.held[operand]
        if held.same_strides:
            return self.own(node, operand, result)
        self.note_copy(node, result)
        return self.new(self.in_order(self.clone(held, operand.layout).value, operand.layout))

    def overwrite(self, held: Held, operand: Value, result: Value) -> None:
        self.read(held)
        held.buffer.write(held.place, result, held.since)
        same_strides = held.same_strides and operand.layout.has_strides_of(result.layout)
        self.held[result] = self.renewed(held, same_strides=same_strides)

    # Homes

    def settle(self, value: Value, home: Home) -> None:
        """Stores a new value at its home at once, so that it can be freed. Or makes it the root of its homes."""
        held, root = self.held[value], self.roots.get(home.owner)
        if self.forbidden is None or self.is_home(held, home):
            return
        into_input = root is not None and root.buffer.target is not None
        if home.place.parent is None and held.buffer.temporary and regions.is_whole(held.place):
            if not (into_input and value in self.homes.finished):
                self.roots[home.owner] = held
                return
        if value not in self.homes.finished or not regions.is_direct(home.place) or size_of(home.owner.layout) < LARGE:
            return
        if root is None:
            root = self.roots[home.owner] = self.allocate(home.owner.layout)
        if root.certain and self.allows(home, root.buffer, None):
            target = self.reach(root, home.place)
            self.put(target, held, home)
            self.stored[value] = self.renewed(target)

    def stored_at(self, value: Value, target: Held) -> Held | None:
        """The early copy of a value, if that is at the target."""
        copy = self.stored.get(value)
        return copy if copy is not None and target.certain and copy.is_at(target) else None

    def vacancy(self, node: Node, result: Value, elementwise: bool = False) -> Held | None:
        """The result's home, if the call may fill it, and reads nothing there but the element that it replaces."""
        home = self.homes.of.get(result)
        root = None if home is None else self.roots.get(home.owner)
        if home is None or root is None or not self.allows(result, root.buffer, node):
            return None
        target = self.reach(root, home.place)
        operands = [self.held[item] for item in node.operands if isinstance(item, Value)]
        is_read = any(held.may_meet(target) and not (elementwise and held.is_at(target)) for held in operands)
        return target if target.certain and not is_read else None

    def bring_home(self, node: Node, operand: Value, result: Value) -> Held | None:
        """After `x.copy_(y)`, the pure graph updates `y`. This makes that copy again."""
        target = self.vacancy(node, result) if self.plan.eager.is_write(node) else None
        if target is None:
            return None
        self.put(target, self.held[operand], result)
        return self.renewed(target)
