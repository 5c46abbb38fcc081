"""Removes calls whose results nothing needs. Effects stay, in order."""

from dataclasses import replace

from torchpure.ir.graph import Graph, variables_in


def remove_dead_code(graph: Graph) -> Graph:
    """Leaves bodies alone: whatever builds one has cleaned it."""
    needed = set(variables_in(graph.outputs))
    kept = []
    for node in reversed(graph.nodes):
        # A call that defines a symbol may be read through that symbol alone.
        if node.effect or node.bindings or not needed.isdisjoint(node.results):
            kept.append(node)
            needed.update(node.operands)
    constants = {value: tensor for value, tensor in graph.constants.items() if value in needed}
    return replace(graph, nodes=kept[::-1], constants=constants)
