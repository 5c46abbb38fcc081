"""Branches and loops whose bodies write their operands, run by plain Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchpure._torch import higher_order
from torchpure.ir.graph import Graph, Node, Value
from torchpure.ops import control
from torchpure.passes.reinplace.eager import Eager
from torchpure.passes.reinplace.homes import Homes
from torchpure.passes.reinplace.twins import fits

Reinplace = Callable[[Graph, Mapping[int, int], Eager], Graph]
# The position of the argument whose items come back, updated, among the results.
_CARRIED = {higher_order.cond: 3, higher_order.while_loop: 2, higher_order.scan: 1}


class WithBodies(NamedTuple):
    call: Node
    """Takes each updated operand under its result's name, and has None for that result."""
    pairs: list[tuple[Value, Value]]
    """Each operand that is written, with the pure result that it then holds."""


class _InBody(Eager):
    """Any update may be made in place. But the caller sees what eager wrote, so that is written when eager did."""

    def __init__(self, outer: Eager, visible: Sequence[int]) -> None:
        self.outer, self.visible = outer, visible

    def had_written(self, node: Node, position: int) -> bool:
        return position not in self.visible or _outermost(self.outer).is_write(node)

    def is_guard(self, node: Node) -> bool:
        return self.outer.is_guard(node)


def _outermost(eager: Eager) -> Eager:
    return _outermost(eager.outer) if isinstance(eager, _InBody) else eager


def _updates(body: Graph, eager: Eager) -> dict[int, int]:
    """The outputs that are an input after some updates, each with that input, by position."""
    ends = {at: Value(output.layout) for at, output in enumerate(body.outputs) if isinstance(output, Value)}
    inputs = [ends.get(at) for at in range(len(body.outputs))]
    homes = Homes(replace(body, inputs=inputs), {at: at for at in ends}, eager, {}).of
    found = ((at, homes.get(given)) for at, given in enumerate(body.inputs) if isinstance(given, Value))
    return {
        inputs.index(home.owner): at for at, home in found if home and home.owner in inputs and not home.place.parent
    }


def with_bodies(node: Node, eager: Eager, reinplace: Reinplace) -> WithBodies | None:
    if not isinstance(node.result, tuple | list) or node.op not in _CARRIED:
        return None
    carried = node.args[_CARRIED[node.op]]
    bodies = [item for item in node.args if isinstance(item, Graph) and not item.bare]

    def updates(eager: Eager) -> dict[int, int]:
        found = {at: output for body in bodies for output, at in _updates(body, eager).items() if at < len(carried)}
        loops = node.op is not higher_order.cond
        return {
            output: at
            for at, output in found.items()
            if (output == at or not loops) and fits(carried[at], node.result[output]) and carried[at].layout.dense
        }

    # A branch runs once, so copying an operand for it to write would gain nothing.
    written = updates(_outermost(eager))
    writes = written if node.op is higher_order.cond else updates(Eager())
    inner = _InBody(eager, list(written.values()))
    args: list[Any] = [
        reinplace(item, {} if item.bare else writes, inner) if isinstance(item, Graph) else item for item in node.args
    ]
    renamed = {at: node.result[output] for output, at in writes.items()}
    args[_CARRIED[node.op]] = [renamed.get(at, item) for at, item in enumerate(carried)]
    result = [None if output in writes else item for output, item in enumerate(node.result)]
    call = Node(
        control.PLAIN[node.op], args, node.kwargs, result, node.origin, node.effect or bool(writes), node.bindings
    )
    return WithBodies(call, [(carried[at], node.result[output]) for output, at in writes.items()])
