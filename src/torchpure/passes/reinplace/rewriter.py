"""Walks a pure graph forwards, and writes in place wherever that has not been forbidden."""

from dataclasses import replace
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, map_nest
from torchpure.ops.facts import facts_of
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.reinplace import regions
from torchpure.passes.reinplace.bodies import WithBodies
from torchpure.passes.reinplace.buffers import Buffer, Held, Write
from torchpure.passes.reinplace.homes import is_join, is_view
from torchpure.passes.reinplace.placement import Placement
from torchpure.passes.reinplace.twins import InPlace, fits
from torchpure.passes.reinplace.wrappers import call_custom_write, is_custom_write, updated_operands

aten = torch.ops.aten


class Rewriter(Placement):
    def run(self, strides: bool) -> Graph:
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
        outputs = self.finish(strides)
        return remove_dead_code(replace(graph, nodes=self.nodes, outputs=outputs))

    # Calls that stay as they are

    def view(self, node: Node) -> None:
        op, (given, *rest) = node.op, node.args
        parent = self.held[given]
        value = parent.value
        if not parent.same_strides and op in (aten.view.default, aten._unsafe_view.default):
            op = aten.reshape.default
        elif not parent.same_strides and op in (aten.view.dtype, aten.view_as_complex.default):
            value = self.in_order(value, given.layout)
        elif op is aten.reshape.default and parent.buffer.target is not None and parent.same_strides:
            op = aten.view.default if given.layout.contiguous else op  # An input's strides are known.
        args, kwargs = (map_nest(nest, Value, lambda item: self.held[item].value) for nest in (rest, node.kwargs))
        self.nodes.append(Node(op, (value, *args), kwargs, node.result, node.origin, node.effect, node.bindings))
        for result, place in zip(node.results, regions.viewed(parent.place, node)):
            may_copy = op is aten.reshape.default and regions.regroups(given.layout.shape, result.layout.shape)
            self.held[result] = replace(parent, value=result, place=place, certain=parent.certain and not may_copy)
        if (copy := self.stored.get(given)) is not None:
            places = regions.viewed(copy.place, node)
            self.stored.update((result, replace(copy, place=place)) for result, place in zip(node.results, places))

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
        immutable = node.op is aten._efficientzerotensor.default or any(held.buffer.immutable for held in operands)
        for value in node.results:
            if not isinstance(value, Value):
                continue
            if builtin and value.base is None and not immutable:
                self.held[value] = self.new(value, same_strides)
            else:
                unknown = facts is None or value.base is not None
                aliases = {id(a): replace(a, may_alias=()) for o in operands if unknown for a in (o, *o.may_alias)}
                buffer, place = Buffer(immutable=immutable), regions.root_for(value)
                self.held[value] = Held(value, buffer, place, 0, (), True, same_strides, (*aliases.values(),))

    # Calls that become writes

    def update(self, node: Node) -> bool:
        """Returns whether the node has been dealt with."""
        if self.forbidden is None:
            return False
        if (op := self.plan.eager.out_operator(node)) is not None and self.into_out(node, op):
            return True
        if node in self.homes.in_place:
            return self.twin(node, self.homes.in_place[node])
        if node.op in regions.SCATTERED_VIEWS:
            return self.scatter(node)
        if node.op is aten.clone.default:
            return self.skip_clone(node)
        if node in self.plan.bodies:
            return self.run_bodies(node, self.plan.bodies[node])
        if is_custom_write(node):
            return self.custom_write(node)
        return is_join(node) and self.plan.eager.is_write(node) and self.join(node)

    def twin(self, node: Node, form: InPlace) -> bool:
        facts = facts_of(form.op)
        # Which element gets which random number depends on strides.
        drawable = not facts.seeded or all(self.held[v].same_strides and v.layout.contiguous for v in node.operands)
        if drawable and any(self.may_overwrite(node, *pair) for pair in form.pairs):
            targets = [self.own(node, *pair) for pair in form.pairs]
        elif len(form.pairs) == 1 and not facts.seeded and (moved := self.bring_home(node, *form.pairs[0])):
            targets = [moved]
        else:
            for _, result in form.pairs:
                self.note_copy(node, result)
            return False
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

    def into_out(self, node: Node, op: OpOverload) -> bool:
        """Computes a result straight into its home."""
        facts, result, named = facts_of(op), node.result, facts_of(node.op).named(node.args, node.kwargs)
        plain = isinstance(result, Value) and not (facts.seeded or node.bindings) and named.keys() <= {*facts.positions}
        if not plain or (target := self.vacancy(node, result, elementwise=facts_of(node.op).pointwise)) is None:
            return False

        def operand(value: Value) -> Value:
            """Eager takes two views of the same elements for a partial overlap, if a stride differs."""
            found = self.read(self.held[value])
            return target.value if self.held[value].is_at(target) else found

        named = map_nest(named, Value, operand)
        args, kwargs = facts.call_form(named | {facts.outs[0]: target.value})
        self.emit(op, args, None, kwargs, effect=True)
        target.buffer.write(target.place, result)
        self.held[result] = self.renewed(target)
        return True

    def skip_clone(self, node: Node) -> bool:
        """A copy that is written and then takes its original's place."""
        operand, result = node.args[0], node.result
        held = self.held[operand]
        same = held.same_strides and fits(operand, result) and operand.layout.has_strides_of(result.layout)
        allowed = self.plan.eager.is_write(node) and self.allows(result, held.buffer, node)
        if same and allowed and self.is_home(held, self.homes.of.get(result)):
            self.held[result] = held
            return True
        return False

    def hand_over(self, node: Node, pairs: list[tuple[Value, Value]]) -> list[Held]:
        """Memory for a call that writes these operands in ways that the graph does not show."""
        targets = [self.own_with_strides(node, *pair) for pair in pairs]
        for held, pair in zip(targets, pairs):
            self.overwrite(held, *pair)
        return targets

    def run_bodies(self, node: Node, form: WithBodies) -> bool:
        targets = {result: held.value for held, (_, result) in zip(self.hand_over(node, form.pairs), form.pairs)}
        call = form.call
        args = map_nest(call.args, Value, lambda value: targets.get(value) or self.with_pure_strides(value))
        self.nodes.append(Node(call.op, args, call.kwargs, call.result, call.origin, call.effect, call.bindings))
        self.hold_foreign(call.results)
        return True

    def hold_foreign(self, results: list[Any]) -> None:
        """Results that share no memory with an operand, but may with something outside the graph."""
        for value in results:
            if isinstance(value, Value) and value not in self.held:
                self.held[value] = Held(value, Buffer(), regions.root_for(value))

    def custom_write(self, node: Node) -> bool:
        pairs = updated_operands(node)
        if not all(base.layout.contiguous for base, _ in pairs):
            return False
        bases = self.hand_over(node, pairs)
        others = {name: item for name, item in node.kwargs.items() if name != "_all_bases"}
        kwargs = map_nest(others, Value, self.with_pure_strides) | {"_all_bases": [held.value for held in bases]}
        call_custom_write(node, kwargs, self.emit)
        self.nodes[-1].bindings = node.bindings and _without_first_step(node)
        self.hold_foreign(node.results)
        return True

    def scatter(self, node: Node) -> bool:
        (operand, source), result = node.args[:2], node.result
        if not fits(operand, result):
            return False
        moved = None if self.may_overwrite(node, operand, result) else self.bring_home(node, operand, result)
        base, view = moved or self.own(node, operand, result), regions.view_of_scatter(node)
        place = regions.viewed(base.place, view)[0]
        damage = [write for write in base.damage() if not regions.holds(place, write.place)]
        target = replace(base, value=self.emit(view.op, (base.value, *view.args[1:]), view.result), place=place)
        early = self.stored_at(source, target)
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
        whole = self.reach(root, home.place)
        damage: list[Write] = []
        due = []
        for piece, part in zip(pieces, regions.pieces_of(regions.root_for(result), node)):
            source, target = self.held[piece], self.reach(whole, part)
            if early := self.stored_at(piece, target):
                damage += early.damage()
            else:  # A piece that lies where another goes is copied before any is put in.
                due.append((target, source if source.is_at(target) else self.apart_from(source, whole)))
        for target, source in due:
            damage += self.put(target, source, result)
        is_root = home.place.parent is None
        same_strides = is_root and root.same_strides and root.value.layout.has_strides_of(result.layout)
        self.held[result] = self.renewed(whole, damage, same_strides=same_strides)
        return True

    # The end

    def finish(self, strides: bool) -> list[Any]:
        """Copies whatever the write-backs would change, and then makes those that are still due."""
        graph, writes = self.plan.graph, self.plan.writes
        owners: dict[Buffer, Value] = {}
        outputs = [
            graph.inputs[writes[position]]
            if position in writes
            else map_nest(item, Value, lambda value: self.result(value, owners, strides))
            for position, item in enumerate(graph.outputs)
        ]
        due = []
        for output, position in writes.items():
            value, given = graph.outputs[output], graph.inputs[position]
            target, source = self.held[given], self.held[value]
            if early := self.stored_at(value, target):
                self.read(early)
                continue
            self.read(source)
            if not source.is_at(target) and _is_in_target(source):
                source = self.clone(source, value.layout)
            due.append((target, source))
        for target, source in due:
            self.put(target, source, None)
        return outputs

    def unchanged(self) -> set[int]:
        inputs = self.plan.graph.inputs
        return {position for position in self.plan.writes.values() if not self.held[inputs[position]].buffer.writes}

    def result(self, value: Value, owners: dict[Buffer, Value], strides: bool) -> Value:
        """A result owns its memory, or shares it, as it did in the pure graph."""
        held, root = self.held[value], value.base or value
        moved = not regions.is_whole(self.held[root].place) or owners.setdefault(held.buffer, root) is not root
        held = self.clone(held, value.layout) if moved or _is_in_target(held) else held
        return self.in_order(self.read(held), value.layout) if strides and not held.same_strides else self.read(held)


def _is_in_target(held: Held) -> bool:
    return any(item.buffer.target is not None for item in (held, *held.may_alias))


def _without_first_step(node: Node) -> Any:
    """The paths to a wrapper's symbols, for the operator's own result."""
    single = len(facts_of(node.args[0]).returns) == 1
    return {symbol: path[1:] if single else path for symbol, path in (node.bindings or {}).items()}
