"""The loop that passes share: copy a graph, and let a rule replace some calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, bind, items_in, map_nest, map_variables, variables_in
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.separation import finish_body
from torchpure.passes.dead_code import remove_dead_code

KEEP: Any = object()
Rule = Callable[[Builder, Node, Sequence[Any], dict[str, Any]], Any]
"""Takes a node and its new arguments. Returns the result that replaces the node's, or `KEEP`."""


def rewrite(graph: Graph, shapes: Shapes, rule: Rule) -> Graph:
    return _rewritten(graph, shapes, rule).graph


def _rewritten(graph: Graph, shapes: Shapes, rule: Rule) -> Builder:
    builder = Builder(shapes)
    builder.graph.inputs, builder.graph.bare = graph.inputs, graph.bare
    builder.graph.outputs = splice(builder, graph, graph.inputs, rule, keep_origins=True)
    return builder


def _rewrite_body(body: Graph, shapes: Shapes, rule: Rule) -> Graph:
    """A rule may have made an output a view, or given it other strides."""
    builder = _rewritten(body, shapes, rule)
    finish_body(builder, builder.graph.outputs)
    return remove_dead_code(builder.graph)


def splice(builder: Builder, graph: Graph, inputs: Sequence[Any], rule: Rule, keep_origins: bool = False) -> list[Any]:
    """Appends a graph's calls on these inputs, bodies included, and returns its outputs."""
    new: dict[Any, Any] = {old: given for old, given in zip(graph.inputs, inputs) if isinstance(old, Value)}
    new.update((constant, constant) for constant in graph.constants)
    builder.graph.constants.update(graph.constants)
    same_layouts = True

    def replace(item: Value | Graph) -> Any:
        nonlocal same_layouts
        if isinstance(item, Graph):
            return _rewrite_body(item, builder.shapes, rule)
        same_layouts &= new[item].layout is item.layout
        return new[item]

    for node in graph.nodes:
        builder.origin = node.origin if keep_origins else builder.origin
        same_layouts = True
        args, kwargs = map_nest(node.args, (Value, Graph), replace), map_nest(node.kwargs, (Value, Graph), replace)
        if not same_layouts and _sees_strides(node):
            args, kwargs = _still_contiguous(builder, node.args, args), _still_contiguous(builder, node.kwargs, kwargs)
        result = rule(builder, node, args, kwargs)
        bind(node.result, builder.repeat(node, args, kwargs, same_layouts) if result is KEEP else result, new)
    return list(map_variables(graph.outputs, new.__getitem__))


def _sees_strides(node: Node) -> bool:
    if not isinstance(node.op, OpOverload):
        return bool(items_in(node.args, Graph))
    facts = facts_of(node.op)
    return not facts.written and ((node.effect and facts.seeded) or facts.name.startswith("_fused_"))


def _still_contiguous(builder: Builder, old: Any, new: Any) -> Any:
    """A body, a draw or a fused optimizer relies on an operand that was contiguous, or whose copies were."""
    pairs = zip(variables_in(old), variables_in(new))
    changed = {
        value
        for before, value in pairs
        if value.layout is not before.layout and not value.layout.contiguous
        if before.layout.contiguous or not before.layout.dense
    }
    return map_variables(new, lambda value: builder.packed(value) if value in changed else value)
