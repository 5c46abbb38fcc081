"""Where each value should be, so that the scatters, joins and write-backs after it have nothing left to copy."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchpure._torch import OpOverload
from torchpure._torch.symbols import surely_same_shape
from torchpure.ir.graph import Graph, Node, Value
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace import regions
from torchpure.passes.reinplace.eager import Eager
from torchpure.passes.reinplace.twins import InPlace, fits, in_place_form
from torchpure.passes.reinplace.wrappers import is_custom_write, updated_operands
from torchpure.purify.places import Place

aten = torch.ops.aten
MOST_NESTING = 8
Pairs = list[tuple[Value, Value]]
"""Operands, each with the result that is an update of it."""


class Home(NamedTuple):
    owner: Value
    """A written input, or the last of a chain of updates to a temporary."""
    place: Place


def is_view(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and facts_of(node.op).view and isinstance(node.args[0], Value)


def is_join(node: Node) -> bool:
    """A `cat` that neither converts its operands nor skips one."""
    if node.op is not aten.cat.default:
        return False
    whole = node.result.layout
    layouts = [piece.layout for piece in node.args[0]]
    return all((layout.dtype, layout.device, layout.empty) == (whole.dtype, whole.device, False) for layout in layouts)


class Homes:
    """A home is a wish: the last consumer's. The rewriter checks what it does about it."""

    def __init__(self, graph: Graph, writes: Mapping[int, int], eager: Eager, bodies: Mapping[Node, Pairs]) -> None:
        self.eager, self.bodies = eager, bodies
        self.of: dict[Value, Home] = {}
        self.finished: set[Value] = set()
        """The values that go to their homes as they are, with no further update."""
        self.in_place: dict[Node, InPlace] = {}
        self._views = {value: node for node in graph.nodes if is_view(node) for value in node.results}
        self._joins = {node.result: node for node in graph.nodes if is_join(node)}
        self.targets = {
            graph.inputs[at]: Home(graph.inputs[at], regions.root_for(graph.inputs[at])) for at in writes.values()
        }
        for output, position in writes.items():
            self._deliver(graph.outputs[output], self.targets[graph.inputs[position]])
        for node in reversed(graph.nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if is_view(node):
            return self._through_view(node)
        if form := in_place_form(node):
            self.in_place[node] = form
        if node.op in regions.SCATTERED_VIEWS:
            view, (owner, place) = regions.view_of_scatter(node), self._own(node.result)
            self.of.setdefault(node.args[0], Home(owner, place))
            self._deliver(node.args[1], Home(owner, regions.viewed(place, view)[0]))
        elif not self.eager.is_write(node):
            return
        elif is_join(node):
            if node.result not in self.of and (home := self._by_parts(node.result)) is not None:
                self.of[node.result] = home
            owner, place = self._own(node.result)
            for piece, part in zip(node.args[0], regions.pieces_of(place, node)):
                self._deliver(piece, Home(owner, part))
        else:
            for operand, result in form.pairs if form else self.bodies.get(node) or updated_operands(node):
                if (result in self.of or is_custom_write(node)) and fits(operand, result):
                    self.of.setdefault(operand, self._own(result))

    def _by_parts(self, value: Value, depth: int = 0) -> Home | None:
        """A join that is only read, such as a cache up to its newest row, belongs where its parts already are."""
        if known := self.targets.get(value) or self.of.get(value):
            return known
        if (view := self._views.get(value)) is not None:
            outer = self._by_parts(view.args[0], MOST_NESTING + 1)
            return outer and Home(outer.owner, regions.viewed(outer.place, view)[view.results.index(value)])
        if (join := self._joins.get(value)) is None or depth > MOST_NESTING:
            return None
        dim = regions.dim_of(join)
        before: Any = 0
        for piece in join.args[0]:
            home = self._by_parts(piece, depth + 1)
            if home and (place := regions.widened(home.place, dim, before, value.layout.shape[dim])):
                return Home(home.owner, place)
            before = before + piece.layout.shape[dim]
        return None

    def _own(self, value: Value) -> Home:
        return self.of.setdefault(value, Home(value, regions.root_for(value)))

    def _deliver(self, value: Value, home: Home) -> None:
        same = value.layout.dtype == home.place.dtype and surely_same_shape(value.layout.shape, home.place.shape)
        if same and not value.layout.empty and value not in self.of:
            self.of[value] = home
            self.finished.add(value)

    def _through_view(self, node: Node) -> None:
        parent = node.args[0]
        for value in node.results:
            if value in self.of and parent not in self.of:
                owner, place = self.of[value]
                if (outer := regions.unviewed(place, node)) is None:
                    self._find_base(value)
                    continue
                self.of[parent] = Home(owner, outer)
                if value in self.finished:
                    self.finished.remove(value)
                    self.finished.add(parent)

    def _find_base(self, part: Value) -> None:
        """A part that goes back to where it was cut from gives its whole a home."""
        owner, place = self.of[part]
        frame, chain, base = place.frame, [], part
        while base in self._views:
            chain.append((self._views[base], base))
            base = self._views[base].args[0]
            if base.layout.dtype == frame.dtype and surely_same_shape(base.layout.shape, frame.shape):
                found = frame
                for view, value in reversed(chain):
                    found = regions.viewed(found, view)[view.results.index(value)]
                if found is place:
                    self.of.setdefault(base, Home(owner, frame))
                    return
