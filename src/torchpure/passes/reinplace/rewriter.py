"""Walks a pure graph forwards, and writes in place wherever that has not been forbidden."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import example_of
from torchpure.ir.graph import Graph, Node, Value, map_nest, variables_in
from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout
from torchpure.ops.facts import facts_of
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.reinplace import regions
from torchpure.passes.reinplace.buffers import Buffer, Held, Write
from torchpure.passes.reinplace.eager import Eager, may_fail
from torchpure.passes.reinplace.homes import Home, Homes, is_join, is_view
from torchpure.passes.reinplace.machine import Machine
from torchpure.passes.reinplace.twins import InPlace, fits
from torchpure.passes.reinplace.wrappers import call_custom_write, is_custom_write, updated_operands

aten = torch.ops.aten
LARGE = 1 << 16
"""From so many bytes, a tensor's parts are stored as they are made. Below, one `cat` is quicker than their copies."""
MOST_ROUNDS = 12
_SEE_STORAGE = ("as_strided", "storage_offset", "sym_storage_offset", "_reshape_alias")


class Copy(NamedTuple):
    """A write that still needs new memory."""

    origin: Origin | None
    size: int
    """In bytes, at the example's sizes."""
    reason: str
    input: int | None
    """The position of the input that the write is meant for."""


class Reinplaced(NamedTuple):
    graph: Graph
    copies: list[Copy]


def reinplace(graph: Graph, writes: Mapping[int, int], eager: Eager | None = None) -> Reinplaced:
    """`writes` maps outputs to the inputs that they replace, by position. Those must overlap no other input.

    The new graph writes these inputs, and returns them in those outputs' places. It keeps no result's strides.
    """
    plan = _Plan(graph, writes, eager or Eager())
    if any(isinstance(node.op, OpOverload) and facts_of(node.op).name.startswith(_SEE_STORAGE) for node in graph.nodes):
        return _Rewriter(plan, None).run()
    forbidden: set[Hashable] = set()
    for _ in range(MOST_ROUNDS):
        rewriter = _Rewriter(plan, forbidden)
        result = rewriter.run()
        if not rewriter.culprits:
            return result
        forbidden |= rewriter.culprits
    return _Rewriter(plan, None).run()


class _Plan:
    """What every round shares."""

    def __init__(self, graph: Graph, writes: Mapping[int, int], eager: Eager) -> None:
        self.graph, self.writes, self.eager = graph, writes, eager
        self.homes = Homes(graph, writes, eager)
        self.last_guard = self.last_failure = -1
        self.last_use: dict[Value, int] = {}
        """For each value that is no view: the last node that uses it or a view of it."""
        for position, node in enumerate(graph.nodes):
            self.last_use.update((item.base or item, position) for item in node.operands if isinstance(item, Value))
            if writes:
                self.last_guard = position if eager.is_guard(node) else self.last_guard
                self.last_failure = position if may_fail(node) else self.last_failure
        returned = [item for item in variables_in(graph.outputs) if isinstance(item, Value)]
        self.last_use.update((value.base or value, len(graph.nodes)) for value in returned)


def size_of(layout: Layout) -> int:
    return math.prod(example_of(size) or 1 for size in layout.shape) * layout.dtype.itemsize


class _Rewriter(Machine):
    """A choice to overwrite is named by the pure result, and a choice to store a value early by its home."""

    def __init__(self, plan: _Plan, forbidden: set[Hashable] | None) -> None:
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
        self.copies: list[Copy] = []
        self.position = 0

    def run(self) -> Reinplaced:
        graph = self.plan.graph
        for self.position, node in enumerate(graph.nodes):
            self.origin = node.origin
            if is_view(node):
                self.view(node)
            elif not self.update(node):
                self.call(node)
            for value in node.results:
                if value in self.homes.of:
                    self.settle(value, self.homes.of[value])
        self.origin = None
        outputs = self.finish()
        return Reinplaced(remove_dead_code(replace(graph, nodes=self.nodes, outputs=outputs)), self.copies)

    # Calls that stay as they are

    def view(self, node: Node) -> None:
        op, (given, *rest) = node.op, node.args
        parent = self.held[given]
        value = parent.value
        if not parent.same_strides and op in (aten.view.default, aten._unsafe_view.default):
            op = aten.reshape.default
        elif not parent.same_strides and op in (aten.view.dtype, aten.view_as_complex.default):
            value = self.in_order(value, given.layout)
        args, kwargs = (map_nest(nest, Value, lambda item: self.held[item].value) for nest in (rest, node.kwargs))
        self.nodes.append(Node(op, (value, *args), kwargs, node.result, node.origin, node.effect, node.bindings))
        for result, place in zip(node.results, regions.viewed(parent.place, node)):
            may_copy = op is aten.reshape.default and regions.regroups(given.layout.shape, result.layout.shape)
            self.held[result] = replace(parent, value=result, place=place, certain=parent.certain and not may_copy)

    def call(self, node: Node) -> None:
        facts = facts_of(node.op) if isinstance(node.op, OpOverload) else None
        builtin = facts is not None and facts.builtin
        draws = facts is not None and facts.seeded and node.effect and "dropout_p" not in facts.positions
        operands: list[Held] = []

        def operand(value: Value) -> Value:
            operands.append(self.held[value])
            return self.with_pure_strides(value) if draws or not builtin else self.read(operands[-1])

        args, kwargs = map_nest(node.args, Value, operand), map_nest(node.kwargs, Value, operand)
        self.nodes.append(Node(node.op, args, kwargs, node.result, node.origin, node.effect, node.bindings))
        same_strides = all(held.same_strides for held in operands)
        for value in node.results:
            if not isinstance(value, Value):
                continue
            if builtin and value.base is None and node.op is not aten._efficientzerotensor.default:
                self.held[value] = self.new(value, same_strides)
            else:
                unknown = facts is None or value.base is not None
                aliases = {id(a): replace(a, may_alias=()) for o in operands if unknown for a in (o, *o.may_alias)}
                place = regions.root_for(value)
                self.held[value] = Held(value, Buffer(), place, 0, (), True, same_strides, (*aliases.values(),))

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
        if node.op in regions.SCATTERED_VIEWS:
            return dead or is_write
        elementwise = isinstance(node.op, OpOverload) and facts_of(node.op).pointwise
        return dead and (is_write or (elementwise and operand.base is None and operand.layout is result.layout))

    def note_copy(self, node: Node, result: Value) -> None:
        if not self.plan.eager.is_write(node):
            return
        home = self.homes.of.get(result)
        target = self.held[home.owner].buffer.target if home and home.owner in self.plan.graph.inputs else None
        if self.forbidden is None:
            reason = "the graph depends on how its tensors lie in memory"
        elif result in self.forbidden:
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

    def overwrite(self, held: Held, operand: Value, result: Value) -> None:
        self.read(held)
        held.buffer.write(held.place, result, held.since)
        same_strides = held.same_strides and operand.layout.has_strides_of(result.layout)
        self.held[result] = self.renewed(held, same_strides=same_strides)

    # Calls that become writes

    def update(self, node: Node) -> bool:
        """Returns whether the node has been dealt with."""
        if self.forbidden is None:
            return False
        if node in self.homes.in_place:
            return self.twin(node, self.homes.in_place[node])
        if node.op in regions.SCATTERED_VIEWS:
            return self.scatter(node)
        if node.op is aten.clone.default:
            return self.skip_clone(node)
        if is_custom_write(node):
            return self.custom_write(node)
        return is_join(node) and self.plan.eager.is_write(node) and self.join(node)

    def twin(self, node: Node, form: InPlace) -> bool:
        facts = facts_of(form.op)
        # Which element gets which random number depends on strides.
        drawable = not facts.seeded or all(self.held[v].same_strides and v.layout.contiguous for v in node.operands)
        if not (drawable and any(self.may_overwrite(node, *pair) for pair in form.pairs)):
            for _, result in form.pairs:
                self.note_copy(node, result)
            return False
        targets = [self.own(node, *pair) for pair in form.pairs]
        for held, pair in zip(targets, form.pairs):
            self.overwrite(held, *pair)
        written = iter(targets)

        def operand(value: Value) -> Value:
            """Read after the writes, so that any overlap with them counts as damage."""
            itself = facts.pointwise and value is form.pairs[0][0]
            return targets[0].value if itself else self.read(self.held[value])

        named = {
            name: map_nest(item, Value, (lambda _: next(written).value) if name in facts.written else operand)
            for name, item in form.named.items()
        }
        args, kwargs = facts.call_form(named)
        self.emit(form.op, args, None, kwargs, effect=True)
        return True

    def skip_clone(self, node: Node) -> bool:
        """A copy that is written and then takes its original's place."""
        operand, result = node.args[0], node.result
        held = self.held[operand]
        same = held.same_strides and fits(operand, result) and operand.layout.has_strides_of(result.layout)
        if same and self.plan.eager.is_write(node) and self.is_home(held, self.homes.of.get(result)):
            self.held[result] = held
            return True
        return False

    def custom_write(self, node: Node) -> bool:
        pairs = updated_operands(node)
        if not all(base.layout.dense for base, _ in pairs):
            return False
        bases = []
        for base, result in pairs:
            held = self.held[base]
            if held.same_strides:
                bases.append(self.own(node, base, result))
            else:
                copy = self.clone(held, base.layout).value
                bases.append(self.new(self.in_order(copy, base.layout)))
        for held, pair in zip(bases, pairs):
            self.overwrite(held, *pair)
        others = {name: item for name, item in node.kwargs.items() if name != "_all_bases"}
        kwargs = map_nest(others, Value, self.with_pure_strides) | {"_all_bases": [held.value for held in bases]}
        call_custom_write(node, kwargs, self.emit)
        self.nodes[-1].bindings = node.bindings and _without_first_step(node)
        for value in node.results:
            if isinstance(value, Value) and value not in self.held:
                self.held[value] = Held(value, Buffer(), regions.root_for(value))
        return True

    def scatter(self, node: Node) -> bool:
        (operand, source), result = node.args[:2], node.result
        if not fits(operand, result):
            return False
        base, view = self.own(node, operand, result), regions.view_of_scatter(node)
        place = regions.viewed(base.place, view)[0]
        damage = [write for write in base.damage() if not regions.holds(place, write.place)]
        target = replace(base, value=self.emit(view.op, (base.value, *view.args[1:]), view.result), place=place)
        home = self.homes.of[result]
        early = self.is_home(base, home) and self.was_stored(source, home, regions.viewed(home.place, view)[0])
        damage += early.damage() if early else self.put(target, self.held[source], result, base.since)
        same_strides = base.same_strides and operand.layout.has_strides_of(result.layout)
        self.held[result] = self.renewed(base, damage, same_strides=same_strides)
        return True

    def join(self, node: Node) -> bool:
        result, pieces = node.result, node.args[0]
        home = self.homes.of[result]
        root = self.roots.get(home.owner)
        if root is None or not self.allows(result, root.buffer, node):
            if root is not None:
                self.note_copy(node, result)
            return False
        whole, parts = self.reach(root, home.place), regions.pieces_of(home.place, node)
        arrived = [self.was_stored(piece, home, part) for piece, part in zip(pieces, parts)]
        sources = [
            held if early or self.is_home(held, Home(home.owner, part)) else self.apart_from(held, whole)
            for held, part, early in zip(map(self.held.__getitem__, pieces), parts, arrived)
        ]
        damage: list[Write] = []
        for source, part, early in zip(sources, regions.pieces_of(regions.root_for(result), node), arrived):
            damage += early.damage() if early else self.put(self.reach(whole, part), source, result)
        is_root = home.place.parent is None
        same_strides = is_root and root.same_strides and root.value.layout.has_strides_of(result.layout)
        self.held[result] = self.renewed(whole, damage, same_strides=same_strides)
        return True

    # Homes

    def settle(self, value: Value, home: Home) -> None:
        """Stores a new value at its home at once, so that it can be freed. Or makes it the root of its homes."""
        held, root = self.held[value], self.roots.get(home.owner)
        if self.forbidden is None or self.is_home(held, home):
            return
        into_input = root is not None and root.buffer.target is not None
        if home.place.parent is None and held.buffer.temporary and regions.is_whole(held.place):
            if not (into_input and value in self.homes.delivers):
                self.roots[home.owner] = held
                return
        if value not in self.homes.delivers or not regions.is_direct(home.place) or size_of(home.owner.layout) < LARGE:
            return
        if root is None:
            root = self.roots[home.owner] = self.allocate(home.owner.layout)
        if root.certain and self.allows(home, root.buffer, None):
            target = self.reach(root, home.place)
            self.put(target, held, home)
            self.stored[self.homes.delivers[value]] = self.renewed(target)

    def was_stored(self, value: Value, whole: Home, place: Any) -> Held | None:
        """The early copy of a value that is needed at this place among the homes, if that is where it is."""
        held, root = self.stored.get(value), self.roots.get(whole.owner)
        if held is None or root is None or self.homes.of[value] != (whole.owner, place):
            return None
        wanted = self.locate(root, place)
        same = held.buffer is root.buffer and held.place.frame is wanted.frame and held.place.box == wanted.box
        return held if same and root.certain else None

    # The end

    def finish(self) -> list[Any]:
        """Copies whatever the write-backs would change, and then makes those that are still due."""
        graph, writes = self.plan.graph, self.plan.writes
        owners: dict[Buffer, Value] = {}
        outputs = [
            graph.inputs[writes[position]]
            if position in writes
            else map_nest(item, Value, lambda value: self.result(value, owners))
            for position, item in enumerate(graph.outputs)
        ]
        due = []
        for output, position in writes.items():
            value, given = graph.outputs[output], graph.inputs[position]
            target, source, early = self.held[given], self.held[value], self.stored.get(value)
            if early is not None and early.buffer is target.buffer and self.homes.of[value].place.parent is None:
                self.read(early)
                continue
            self.read(source)
            if not source.is_at(target) and _is_in_target(source):
                source = self.clone(source, value.layout)
            due.append((target, source))
        for target, source in due:
            self.put(target, source, None)
        return outputs

    def result(self, value: Value, owners: dict[Buffer, Value]) -> Value:
        """A result owns its memory, or shares it, as it did in the pure graph."""
        held, root = self.held[value], value.base or value
        moved = not regions.is_whole(self.held[root].place) or owners.setdefault(held.buffer, root) is not root
        return self.clone(held, value.layout).value if moved or _is_in_target(held) else self.read(held)


def _is_in_target(held: Held) -> bool:
    return any(item.buffer.target is not None for item in (held, *held.may_alias))


def _without_first_step(node: Node) -> Any:
    """The paths to a wrapper's symbols, for the operator's own result."""
    single = len(facts_of(node.args[0]).returns) == 1
    return {symbol: path[1:] if single else path for symbol, path in (node.bindings or {}).items()}
