"""Checks a graph's invariants. Tests run it after each stage."""

from typing import Any

from torchpure._torch import OpOverload
from torchpure._torch.operators import schema_of
from torchpure.ir.graph import Graph, items_in, variables_in


def verify(graph: Graph, *, writes: bool = False, views: bool = True) -> None:
    """Each variable is defined once and before its uses, and only the allowed kinds of operator appear."""
    defined: set[Any] = {*graph.inputs, *graph.constants}
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.op})"
        if not defined.issuperset(node.operands):
            raise AssertionError(f"{where} reads a variable that is not defined")
        if not defined.isdisjoint(node.results):
            raise AssertionError(f"{where} defines a variable again")
        if isinstance(node.op, OpOverload):
            if schema_of(node.op).is_mutable and not writes:
                raise AssertionError(f"{where} writes")
            if node.op.is_view and not views:
                raise AssertionError(f"{where} is a view")
        for body in items_in(node.args, Graph):
            verify(body, writes=writes, views=views)
        defined.update(node.results)
    if not defined.issuperset(variables_in(graph.outputs)):
        raise AssertionError("an output is not defined")
