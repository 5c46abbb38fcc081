"""Makes each use of the random stream depend on the one before, for a compiler that drops and reorders calls.

The call is hidden from the compiler too, and gets the strides it was traced with: they decide who gets which number.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, Value, items_in
from torchpure.layout.layout import Layout
from torchpure.ops.facts import facts_of
from torchpure.ops.on_copies import describe_call, draw_on_copies, run_on_copies
from torchpure.ops.random_state import random_state

_TOKEN = Layout.make(torch.uint8, torch.device("cpu"), (1,))


def _in_turn(token: torch.Tensor, recipe: str, operands: Sequence[torch.Tensor], numbers: Any) -> list[torch.Tensor]:
    return [torch.empty_like(token), *run_on_copies(recipe, operands, numbers)]


_library = torch.library.Library("torchpure", "FRAGMENT")
_library.define("in_turn(Tensor token, str recipe, Tensor[] operands, SymInt[] numbers) -> Tensor[]")
_library.impl("in_turn", _in_turn, "CompositeExplicitAutograd")
torch.library.register_fake("torchpure::in_turn", _in_turn, lib=_library)


def _uses_stream(node: Node) -> bool:
    if isinstance(node.op, OpOverload):
        return node.op is random_state or (node.effect and facts_of(node.op).seeded)
    return any(_uses_stream(inner) for body in items_in(node.args, Graph) for inner in body.nodes)


def _can_be_hidden(node: Node) -> bool:
    if not isinstance(node.op, OpOverload) or node.bindings:
        return False
    return not items_in([node.args, list(node.kwargs.values()), node.result], torch.SymFloat) and not items_in(
        [node.result], torch.SymInt
    )


def taking_turns(graph: Graph) -> Graph | None:
    """Adds one output, the last token, if anything draws. None if some draw cannot be hidden, as in a branch."""
    draws = set(filter(_uses_stream, graph.nodes))
    if not draws or not all(map(_can_be_hidden, draws)):
        return None if draws else graph
    token, options = Value(_TOKEN), {"dtype": _TOKEN.dtype, "device": _TOKEN.device}
    nodes = [Node(torch.ops.aten.empty.memory_format, ([1],), options, token, None)]
    for node in graph.nodes:
        if node in draws:
            before, token = token, Value(_TOKEN)
            args = before, *(node.args if node.op is draw_on_copies else _described(node))
            node = Node(torch.ops.torchpure.in_turn.default, args, {}, [token, *node.results], node.origin, True)
        nodes.append(node)
    return replace(graph, nodes=nodes, outputs=[*graph.outputs, token])


def _described(node: Node) -> tuple[str, list[Value], list[Any]]:
    operands = list(dict.fromkeys(node.operands))
    places: dict[Value, Any] = {value: (memory, 0) for memory, value in enumerate(operands)}
    recipe, numbers = describe_call(node.op, facts_of(node.op).named(node.args, node.kwargs), [], places)
    return recipe, operands, numbers
