"""Turns each marked block of a graph that is built for gradients into one call, which runs it as eager would."""

from typing import Any

from torchpure.ir.graph import Graph, Node, variables_in
from torchpure.ops import callbacks, gradient_rules
from torchpure.ops.facts import SIZE_READS
from torchpure.ops.gradient_rules import Saving, end_of_saving

_RULES = (gradient_rules.__name__, callbacks.__name__)


def _may_draw(node: Node) -> bool:
    is_block = isinstance(getattr(node.op, "__self__", None), Saving)
    return node.effect and (is_block or getattr(node.op, "__module__", None) not in _RULES)


def gather_saving_blocks(graph: Graph) -> Graph:
    """Takes a graph whose symbols are bound."""
    if not any(node.op is end_of_saving for node in graph.nodes):
        return graph
    last_use = {operand: position for position, node in enumerate(graph.nodes) for operand in node.operands}
    last_use |= dict.fromkeys(variables_in(graph.outputs), len(graph.nodes))
    blocks: list[list[Node]] = [[]]
    depths: dict[Any, int] = {}
    for position, node in enumerate(graph.nodes):
        if isinstance(node.op, Saving):
            blocks.append([node])
        elif node.op in SIZE_READS:  # A block would save the tensor for its size alone.
            blocks[depths.get(node.args[0], 0)].append(node)
        elif node.op is not end_of_saving:
            blocks[-1].append(node)
            depths |= dict.fromkeys(node.results, len(blocks) - 1)
        else:
            start, *nodes = blocks.pop()
            made = dict.fromkeys(result for inner in nodes for result in inner.results)
            inputs = list(dict.fromkeys(item for inner in nodes for item in inner.operands if item not in made))
            outputs = [result for result in made if last_use.get(result, -1) > position]
            depths |= dict.fromkeys(outputs, len(blocks) - 1)
            may_draw = any(map(_may_draw, nodes))
            args = (Graph(inputs, nodes, outputs), may_draw, *inputs)
            blocks[-1].append(Node(start.op.run, args, {}, tuple(outputs), start.origin, may_draw))
    return Graph(graph.inputs, [node for block in blocks for node in block], graph.outputs, graph.constants)
