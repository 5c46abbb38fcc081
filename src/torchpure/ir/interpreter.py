"""Runs a graph node by node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchpure._torch.operators import fast_callable
from torchpure.ir.graph import Graph, Node, Number, Value, bind, map_nest, map_variables, variables_in
from torchpure.ir.tracebacks import lead_to_origin

_REPLACED = (Value, Number, Graph)


def last_uses(graph: Graph) -> list[list[Any]]:
    """For each node, the variables that are not needed after it."""
    needed = set(variables_in(graph.outputs))
    dying: list[list[Any]] = []
    for node in reversed(graph.nodes):
        dying.append([variable for variable in dict.fromkeys(node.operands + node.results) if variable not in needed])
        needed.update(dying[-1])
    return dying[::-1]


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
    return partial(_run, graph, last_uses(graph))
