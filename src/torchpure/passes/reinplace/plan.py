"""What is known of a graph before any choice is made."""

from collections.abc import Mapping

from torchpure.ir.graph import Graph, Node, Value, variables_in
from torchpure.passes.reinplace.bodies import WithBodies
from torchpure.passes.reinplace.eager import Eager, may_fail
from torchpure.passes.reinplace.homes import Homes


class Plan:
    def __init__(self, graph: Graph, writes: Mapping[int, int], eager: Eager, bodies: dict[Node, WithBodies]) -> None:
        self.graph, self.writes, self.eager, self.bodies = graph, writes, eager, bodies
        self.homes = Homes(graph, writes, eager, {node: form.pairs for node, form in bodies.items()})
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
