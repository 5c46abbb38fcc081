"""A gradient that a program takes for itself stops at its inputs. Eager's goes on, and may reach another input."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.dispatch import no_function_modes
from torchpure.ir.graph import items_in

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

DESCENDS = "The program differentiates by one input, through another that was computed from it outside the function."
DESCENDS_REMEDY = "Compute that input inside the function, or detach it."


def _edge_of(tensor: torch.Tensor) -> Hashable:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def nodes_from(roots: Iterable[Any]) -> set[Any]:
    """These nodes of autograd's, and all behind them."""
    nodes, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _edges_behind(tensors: Iterable[torch.Tensor]) -> set[Hashable]:
    nodes = nodes_from(tensor.grad_fn for tensor in tensors)
    edges = {edge for node in nodes for edge in node.next_functions if edge[0] is not None}
    return edges | {id(node.variable) for node in nodes if hasattr(node, "variable")}


def descends(inputs: Sequence[torch.Tensor], sources: Sequence[int], targets: Sequence[int]) -> bool:
    """Whether the input at one of the first positions was computed from one at the second."""
    edges = _edges_behind(inputs[position] for position in sources)
    return bool(edges) and any(_edge_of(inputs[position]) in edges for position in targets)


def note_differentiation(recorder: Recorder, outputs: Any, inputs: Any) -> None:
    twins = recorder.twins
    positions = (twins.position_of(tensor) for tensor in items_in([recorder.swap(inputs)], torch.Tensor))
    if not (targets := [position for position in positions if position is not None]):
        return
    with no_function_modes():
        roots = items_in([recorder.swap(outputs)], torch.Tensor)
        reached = _edges_behind(roots) | set(map(_edge_of, roots))
    sources = [
        position
        for position, given in enumerate(twins.lifted)
        if ((given.edge.node, 0) if given.edge else id(given.twin)) in reached
    ]
    with recorder.unobserved():
        if descends([given.tensor for given in twins.lifted], sources, targets):
            raise recorder.refusal(DESCENDS, DESCENDS_REMEDY)
    recorder.trace.differentiations.append((sources, targets))
