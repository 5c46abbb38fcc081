"""Cuts a graph that writes into its writes and the pure stretches between them, for a compiler that takes no writes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, map_variables, variables_in
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.twins import twin_call, twin_of
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.rewrite import KEEP, rewrite


def _is_view(node: Node) -> bool:
    return isinstance(node.op, OpOverload) and facts_of(node.op).view


def _targets_of(node: Node) -> list[Value]:
    if not isinstance(node.op, OpOverload):
        return []
    facts = facts_of(node.op)
    return variables_in([facts.argument(name, node.args, node.kwargs) for name in facts.written])


def _roots_in(graph: Graph) -> dict[Value, Value]:
    """For each view, the value whose memory it shows."""
    roots: dict[Value, Value] = {}
    for node in filter(_is_view, graph.nodes):
        roots |= dict.fromkeys(node.results, roots.get(node.args[0], node.args[0]))
    return roots


def writes_through_views(graph: Graph) -> list[tuple[Value, Value]]:
    """Each view that is written, with its root."""
    roots = _roots_in(graph)
    return [(target, roots[target]) for node in graph.nodes for target in _targets_of(node) if target in roots]


def _without_elementwise_writes(graph: Graph, shapes: Shapes) -> Graph:
    """A write to a temporary that has no view saves only an allocation, which a compiler saves too."""
    shared = {*variables_in(graph.inputs), *graph.constants}
    nodes: list[Node] = []
    latest: dict[Value, Value] = {}

    def current(nest: Any) -> Any:
        return map_variables(nest, lambda item: latest.get(item, item))

    for node in graph.nodes:
        args, kwargs, targets = current(node.args), current(node.kwargs), _targets_of(node)
        if _is_view(node) or not isinstance(node.op, OpOverload):
            shared.update(node.operands + node.results)
        facts = facts_of(node.op) if len(targets) == 1 and targets[0] not in shared else None
        if facts is not None and facts.pointwise and not facts.seeded and twin_of(facts) is not None:
            twin, args, kwargs = twin_call(facts, args, kwargs)
            latest[targets[0]] = Value(targets[0].layout)
            nodes.append(Node(twin.op, args, kwargs, latest[targets[0]], node.origin))
        else:
            nodes.append(Node(node.op, args, kwargs, node.result, node.origin, node.effect))
    return rewrite(replace(graph, nodes=nodes, outputs=current(graph.outputs)), shapes, _with_true_layout)


def _with_true_layout(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _targets_of(node):
        return builder.append(node.op, args, kwargs, node.result, effect=True)
    return builder.repeat(node, args, kwargs, same_layouts=False) if isinstance(node.op, OpOverload) else KEEP


def compile_stretches(graph: Graph, shapes: Shapes, compiler: Callable[[Graph], Callable[..., Any]]) -> Graph:
    """Replaces each stretch by one call. No size in the graph may depend on data.

    Views of written memory stay outside. So do those of inputs, so that layers and steps make equal stretches.
    """
    graph = _without_elementwise_writes(graph, shapes)
    roots = _roots_in(graph)
    outside = {roots.get(target, target) for node in graph.nodes for target in _targets_of(node)}
    outside.update(variables_in(graph.inputs))
    last_use = {operand: position for position, node in enumerate(graph.nodes) for operand in node.operands}
    last_use |= dict.fromkeys(variables_in(graph.outputs), len(graph.nodes))
    symbolic = [item for item in graph.inputs if not isinstance(item, Value) or item.layout.symbolic]
    nodes: list[Node] = []
    stretch: list[Node] = []
    made: set[Value] = set()

    def close(position: int) -> None:
        needed = {value for value in made if last_use.get(value, -1) >= position}
        nodes.extend(_as_one_call(stretch, needed, symbolic, compiler))
        stretch.clear()
        made.clear()

    for position, node in enumerate(graph.nodes):
        on_tensors = isinstance(node.op, OpOverload) and all(isinstance(v, Value) for v in node.operands + node.results)
        is_outer_view = _is_view(node) and roots.get(node.args[0], node.args[0]) in outside
        if on_tensors and not is_outer_view and not _targets_of(node):
            stretch.append(node)
            made.update(node.results)
            continue
        if not is_outer_view or not made.isdisjoint(node.operands):
            close(position)
        nodes.append(node)
    close(len(graph.nodes))
    return remove_dead_code(replace(graph, nodes=nodes))


def _as_one_call(
    stretch: list[Node], needed: set[Value], symbolic: list[Any], compiler: Callable[[Graph], Callable[..., Any]]
) -> list[Node]:
    """Views that are needed later are taken again after the call, since a compiler might copy them."""
    if sum(not _is_view(node) for node in stretch) < 2:
        return list(stretch)
    views = []
    for node in reversed(stretch):
        if _is_view(node) and not needed.isdisjoint(node.results):
            views.append(node)
            needed = needed.difference(node.results).union(node.operands)
    made = dict.fromkeys(value for node in stretch for value in node.results)
    read = dict.fromkeys(value for node in stretch for value in node.operands if value not in made)
    inputs = [*read, *(item for item in symbolic if not isinstance(item, Value) or item not in read)]
    outputs = [value for value in made if value in needed]
    function = compiler(remove_dead_code(Graph(inputs, list(stretch), outputs)))
    effect = any(node.effect for node in stretch)
    return [Node(function, inputs, {}, tuple(outputs), stretch[0].origin, effect), *reversed(views)]
