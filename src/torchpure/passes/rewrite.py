"""The loop that passes share: copy a graph, and let a rule replace some calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torchpure.ir.graph import Graph, Node, Value, bind, map_nest, map_variables
from torchpure.ops.builder import Builder
from torchpure.ops.inference import Shapes

KEEP: Any = object()
Rule = Callable[[Builder, Node, Sequence[Any], dict[str, Any]], Any]
"""Takes a node and its new arguments. Returns the result that replaces the node's, or `KEEP`."""


def rewrite(graph: Graph, shapes: Shapes, rule: Rule) -> Graph:
    builder = Builder(shapes)
    builder.graph.inputs = graph.inputs
    builder.graph.outputs = splice(builder, graph, graph.inputs, rule, keep_origins=True)
    return builder.graph


def splice(builder: Builder, graph: Graph, inputs: Sequence[Any], rule: Rule, keep_origins: bool = False) -> list[Any]:
    """Appends a graph's calls on these inputs, bodies included, and returns its outputs."""
    new: dict[Any, Any] = {old: given for old, given in zip(graph.inputs, inputs) if isinstance(old, Value)}
    new.update((constant, constant) for constant in graph.constants)
    builder.graph.constants.update(graph.constants)
    same_layouts = True

    def replace(item: Value | Graph) -> Any:
        nonlocal same_layouts
        if isinstance(item, Graph):
            return rewrite(item, builder.shapes, rule)
        same_layouts &= new[item].layout is item.layout
        return new[item]

    for node in graph.nodes:
        builder.origin = node.origin if keep_origins else builder.origin
        same_layouts = True
        args, kwargs = map_nest(node.args, (Value, Graph), replace), map_nest(node.kwargs, (Value, Graph), replace)
        result = rule(builder, node, args, kwargs)
        bind(node.result, builder.repeat(node, args, kwargs, same_layouts) if result is KEEP else result, new)
    return list(map_variables(graph.outputs, new.__getitem__))
