"""Removes dead code, except for the calls in it that may raise: eager would have run them."""

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, items_in
from torchpure.ops import exceptions, rehearsal
from torchpure.ops.facts import Facts, facts_of
from torchpure.passes.dead_code import remove_dead_code
from torchpure.tracing.trace import is_differentiable

aten = torch.ops.aten
SCATTERED = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
"""Lowering leaves many of these unused, and their arguments have been checked."""


def remove_unused_calls(graph: Graph) -> Graph:
    """Those that stay become effects, so that later passes keep them too."""
    reduced = remove_dead_code(graph)
    if len(reduced.nodes) == len(graph.nodes):
        return reduced
    needed = {value for node in reduced.nodes for value in node.results}
    unused = [node for node in graph.nodes if not node.effect and needed.isdisjoint(node.results)]
    failing = [node for node in unused if isinstance(node.op, OpOverload) and _may_raise(node, facts_of(node.op))]
    for node in failing:
        node.effect = True
    return remove_dead_code(graph) if failing else reduced


def _may_raise(node: Node, facts: Facts) -> bool:
    if facts.view or node.op in SCATTERED:
        return False
    names = [name for name in exceptions.INDEX_ARGUMENTS if name in facts.positions]
    checked = items_in([facts.argument(name, node.args, node.kwargs) for name in names], Value)
    if facts.name in exceptions.DIVISIONS and isinstance(node.args[1], Value):
        checked = node.results
    if not all(is_differentiable(value.layout.dtype) for value in checked):
        return True
    small = all(isinstance(value, Value) and not value.layout.symbolic for value in node.results)
    small = small and sum(value.layout.count for value in node.results) <= rehearsal.SMALL
    if small and rehearsal.is_possible(facts, node.args, node.kwargs):
        return rehearsal.error_of(facts, node.args, node.kwargs) is not None
    if not (facts.pointwise and facts.builtin):
        return False
    # A miniature shows whether the kernel takes these dtypes.
    return isinstance(rehearsal.error_of(facts, *rehearsal.in_miniature(node.args, node.kwargs)), NotImplementedError)
