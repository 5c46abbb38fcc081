"""Runs a graph node by node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchpure._torch.operators import fast_callable
from torchpure.ir.graph import Graph, Node, Number, Value, bind, map_nest, map_variables, variables_in
from torchpure.ir.tracebacks import lead_to_origin

aten = torch.ops.aten
_REPLACED = (Value, Number, Graph)


def last_uses(graph: Graph) -> list[list[Any]]:
    """For each node, the variables that are not needed after it."""
    needed = set(variables_in(graph.outputs))
    dying: list[list[Any]] = []
    for node in reversed(graph.nodes):
        dying.append([variable for variable in dict.fromkeys(node.operands + node.results) if variable not in needed])
        needed.update(dying[-1])
    return dying[::-1]


def with_fresh_constants(graph: Graph) -> Graph:
    """A tracer with fake tensors takes a real one only from `lift_fresh_copy`."""

    def lifted(node: Node) -> Node:
        if node.op is aten.clone.default and node.args[0] in graph.constants and node.args[0].layout.contiguous:
            return Node(aten.lift_fresh_copy.default, node.args, {}, node.result, node.origin)
        return node

    return replace(graph, nodes=list(map(lifted, graph.nodes))) if graph.constants else graph


def run_node(node: Node, environment: dict[Any, Any]) -> None:
    def look_up(item: Any) -> Any:
        return as_function(item) if isinstance(item, Graph) else environment[item]

    try:
        result = fast_callable(node.op)(
            *map_nest(node.args, _REPLACED, look_up), **map_nest(node.kwargs, _REPLACED, look_up)
        )
    except Exception as error:
        lead_to_origin(error, node.op, node.origin)
        raise
    bind(node.result, result, environment)


def _run(graph: Graph, dying: list[list[Any]], *inputs: Any) -> Any:
    environment = dict(zip(graph.inputs, inputs)) | graph.constants
    for node, finished in zip(graph.nodes, dying):
        run_node(node, environment)
        for variable in finished:
            del environment[variable]
    outputs = tuple(map_variables(graph.outputs, environment.__getitem__))
    return outputs[0] if graph.bare else outputs


def as_function(graph: Graph) -> Callable[..., Sequence[Any]]:
    return partial(_run, with_fresh_constants(graph), last_uses(graph))
