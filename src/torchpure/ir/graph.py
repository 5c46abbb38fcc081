"""Graphs, nodes and values. A trace is a graph that still writes; a pure graph is one that does not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchpure.ir.origin import Origin
from torchpure.layout.layout import Layout


class Value:
    """A tensor in a graph."""

    __slots__ = ("base", "differentiable", "layout")

    def __init__(self, layout: Layout, base: Value | None = None) -> None:
        self.layout = layout
        self.base = base
        """The value whose memory this one may view."""
        self.differentiable = False
        """Whether a gradient can flow from here to an input. Kept only in graphs built for gradients."""


class Number:
    """A size or scalar that a graph computes at run time. See `passes.symbols`."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: Any) -> None:
        self.symbol = symbol


class Node:
    """One call. Its arguments and result are values, numbers and constants, nested in lists and tuples."""

    __slots__ = ("args", "bindings", "effect", "kwargs", "op", "origin", "result")

    def __init__(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        origin: Origin | None,
        effect: bool = False,
        bindings: dict[Any, tuple[Any, ...]] | None = None,
    ) -> None:
        self.op, self.args, self.kwargs, self.result, self.origin = op, args, kwargs, result, origin
        self.effect = effect
        """Whether the call must run, in order, even if nothing reads its result."""
        self.bindings = bindings
        """The data-dependent symbols that the call defines, each with its path in the result."""

    @property
    def operands(self) -> list[Any]:
        found = variables_in(self.args)
        return found + variables_in(self.kwargs) if self.kwargs else found

    @property
    def results(self) -> list[Any]:
        return variables_in((self.result,))


@dataclass(eq=False)
class Graph:
    """A node may take a graph as an argument: the body of a branch or loop. Bodies close over nothing."""

    inputs: list[Any] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    constants: dict[Value, Any] = field(default_factory=dict)
    """Tensors written out in the program's text."""
    bare: bool = False
    """Whether the one output is returned as it is, and not in a tuple, as the test of a loop must."""


_SEQUENCES = (list, tuple)
_VARIABLES = (Value, Number)


def used_in(graph: Graph) -> set[Any]:
    """The variables that a node reads or the graph returns."""
    return {operand for node in graph.nodes for operand in node.operands} | set(variables_in(graph.outputs))


def variables_in(nest: Sequence[Any] | dict[str, Any]) -> list[Any]:
    found: list[Any] = []
    for item in nest.values() if isinstance(nest, dict) else nest:
        if isinstance(item, _VARIABLES):
            found.append(item)
        elif isinstance(item, _SEQUENCES) and item:
            found += variables_in(item)
    return found


def map_nest(nest: Any, kinds: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """Replaces each item of the given kinds in lists, tuples and dictionaries."""
    if isinstance(nest, kinds):
        return function(nest)
    if isinstance(nest, _SEQUENCES):
        items = [
            function(item)
            if isinstance(item, kinds)
            else map_nest(item, kinds, function)
            if isinstance(item, _SEQUENCES)
            else item
            for item in nest
        ]
        return items if isinstance(nest, list) else tuple(items)
    if isinstance(nest, dict) and nest:
        return {name: map_nest(item, kinds, function) for name, item in nest.items()}
    return nest


def map_variables(nest: Any, function: Callable[[Any], Any]) -> Any:
    return map_nest(nest, _VARIABLES, function)


def items_in(nest: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    map_nest(nest, kinds, found.append)
    return found


def bind(pattern: Any, actual: Any, environment: dict[Any, Any]) -> None:
    """Pairs each variable in a node's result with what stands in its place in `actual`."""
    if isinstance(pattern, _VARIABLES):
        environment[pattern] = actual
    elif isinstance(pattern, _SEQUENCES):
        for part, item in zip(pattern, actual):
            bind(part, item, environment)
