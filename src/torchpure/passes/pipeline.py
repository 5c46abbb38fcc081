"""The passes between lowering and emitting, in their order."""

from dataclasses import dataclass

from torchpure.ir.graph import Graph
from torchpure.ops.inference import Shapes
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.decompose import Table, decompose, has_rules
from torchpure.passes.remove_views import remove_views
from torchpure.passes.symbols import bind_symbols
from torchpure.passes.unused_calls import remove_unused_calls

REMOVALS = ("mutations", "mutations_and_views")


@dataclass(frozen=True)
class Passes:
    remove: str = "mutations"
    decompositions: Table | None = None
    gradients: bool = False
    """Whether the graph must stay differentiable."""

    def __post_init__(self) -> None:
        if self.remove not in REMOVALS:
            raise ValueError(f"remove must be one of {REMOVALS}, not {self.remove!r}")

    def simplify(self, graph: Graph, shapes: Shapes) -> Graph:
        """Leaves symbols implicit, so that further passes can run."""
        graph = remove_unused_calls(graph)
        if self.decompositions is not None and has_rules(self.decompositions):
            graph = remove_dead_code(decompose(graph, shapes, self.decompositions))
        return remove_views(graph, shapes, self.gradients) if self.remove == "mutations_and_views" else graph

    def apply(self, graph: Graph, shapes: Shapes) -> Graph:
        return bind_symbols(self.simplify(graph, shapes), shapes)
