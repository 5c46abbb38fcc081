"""Rewrites a graph, forbids the writes that spoil a read, and starts again."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace.bodies import with_bodies
from torchpure.passes.reinplace.eager import Eager
from torchpure.passes.reinplace.placement import Copy
from torchpure.passes.reinplace.plan import Plan
from torchpure.passes.reinplace.rewriter import Rewriter

MOST_ROUNDS = 12
_SEE_STORAGE = ("as_strided", "storage_offset", "sym_storage_offset", "_reshape_alias")


class Reinplaced(NamedTuple):
    graph: Graph
    copies: list[Copy]
    unchanged: set[int]
    """The positions of the written inputs whose new value is their old one, so that no call writes them."""


def reinplace(
    graph: Graph, writes: Mapping[int, int], eager: Eager | None = None, *, bodies: bool = False, strides: bool = False
) -> Reinplaced:
    """`writes` maps outputs to the inputs that they replace, by position. Those must overlap no other input.

    The new graph writes these inputs, and returns them in those outputs' places. With `strides`, the other results
    keep their order in memory. With `bodies`, branches and loops become plain Python, and write too.
    """
    eager = eager or Eager()

    def in_body(body: Graph, writes: Mapping[int, int], eager: Eager) -> Graph:
        return reinplace(body, writes, eager, bodies=True, strides=True).graph

    forms = {node: form for node in graph.nodes if bodies and (form := with_bodies(node, eager, in_body))}
    plan = Plan(graph, writes, eager, forms)
    forbidden: set[Hashable] = set()
    for _ in range(0 if any(map(_sees_storage, graph.nodes)) else MOST_ROUNDS):
        rewriter = Rewriter(plan, forbidden)
        result = rewriter.run(strides)
        if not rewriter.culprits:
            return Reinplaced(result, rewriter.copies, rewriter.unchanged())
        forbidden |= rewriter.culprits
    rewriter = Rewriter(plan, None)
    return Reinplaced(rewriter.run(strides), [], rewriter.unchanged())


def _sees_storage(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and facts_of(node.op).name.startswith(_SEE_STORAGE)
