"""Says a run of selects and slices, and a copy into it, as one subscript: Python pays for each call."""

from collections import Counter
from dataclasses import replace
from operator import getitem, setitem
from typing import Any, NamedTuple

import torch

from torchpure.ir.graph import Graph, Node, Value, variables_in
from torchpure.ops.facts import facts_of

aten = torch.ops.aten
_ALL = slice(None)
_PARAMETERS = {aten.select.int: ("dim", "index"), aten.slice.Tensor: ("dim", "start", "end", "step")}


class _Subscript(NamedTuple):
    base: Value
    items: tuple[int | slice, ...]
    """One for each of the base's dimensions."""

    def narrowed(self, dim: int, item: int | slice) -> _Subscript | None:
        """None if this dimension of the view has been sliced already."""
        position = [position for position, old in enumerate(self.items) if isinstance(old, slice)][dim]
        if self.items[position] != _ALL:
            return None
        return _Subscript(self.base, (*self.items[:position], item, *self.items[position + 1 :]))

    def key(self) -> Any:
        used = [position for position, item in enumerate(self.items) if item != _ALL] or [0]
        if used[-1] == 0:
            return self.items[0]
        return (..., *self.items[used[0] :]) if used[-1] == len(self.items) - 1 else self.items[: used[-1] + 1]


def with_subscripts(graph: Graph) -> Graph:
    uses = Counter([*(operand for node in graph.nodes for operand in node.operands), *variables_in(graph.outputs)])
    nodes: list[Node] = []
    last: _Subscript | None = None
    for node in graph.nodes:
        follows = last is not None and node.args and node.args[0] is nodes[-1].result and uses[node.args[0]] == 1
        if last is not None and follows and _is_plain_copy(node):
            nodes[-1], last = Node(setitem, (last.base, last.key(), node.args[1]), {}, None, node.origin), None
        elif (step := _step_of(node)) is None:
            nodes.append(node)
            last = None
        else:
            last = last.narrowed(*step) if last is not None and follows else None
            if last is None:
                last = _Subscript(node.args[0], (_ALL,) * len(node.args[0].layout.shape)).narrowed(*step)
            else:
                nodes.pop()
            assert last is not None
            nodes.append(Node(getitem, (last.base, last.key()), {}, node.result, node.origin))
    return replace(graph, nodes=nodes)


def _step_of(node: Node) -> tuple[int, int | slice] | None:
    """The dimension and the item, for a select or a slice by constants."""
    if node.op is not aten.select.int and node.op is not aten.slice.Tensor:
        return None
    dim, *numbers = (facts_of(node.op).argument(name, node.args, node.kwargs) for name in _PARAMETERS[node.op])
    if not all(number is None or type(number) is int for number in numbers):
        return None
    return dim, numbers[0] if node.op is aten.select.int else slice(*numbers)


def _is_plain_copy(node: Node) -> bool:
    """An assignment treats a source of another rank in its own way."""
    if node.op is not aten.copy_.default or node.results or node.kwargs or len(node.args) != 2:
        return False
    target, source = node.args
    return isinstance(source, Value) and source is not target and len(source.layout.shape) == len(target.layout.shape)
