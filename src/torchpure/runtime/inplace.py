"""Puts a recording's writes back into its pure graph, knowing when eager made them."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Graph, Node, items_in
from torchpure.ops.facts import facts_of
from torchpure.ops.twins import without_outs
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.reinplace import Copy, Eager, reinplace
from torchpure.passes.reinplace.regions import SCATTERED_VIEWS
from torchpure.stages import Stages
from torchpure.tracing.trace import Call

aten = torch.ops.aten
_BOOKKEEPING = frozenset({*SCATTERED_VIEWS, aten.cat.default, aten.clone.default})
"""What lowering adds between calls, to apply the writes so far."""


class _Traced(Eager):
    """Each traced call has an origin of its own, which the nodes that it turns into keep."""

    def __init__(self, stages: Stages) -> None:
        self.inputs, self.assumes = stages.trace.inputs, stages.tracer.assume_branches
        self.calls = {id(call.origin): (position, call) for position, call in _calls_in(stages.trace)}

    def is_write(self, node: Node) -> bool:
        if id(node.origin) not in self.calls:
            return node.op in _BOOKKEEPING
        call = self.calls[id(node.origin)][1]
        return bool(call.written) or (node.op in _BOOKKEEPING and not _is_same_call(node, call))

    def had_written(self, node: Node, position: int) -> bool:
        if not self.is_write(node) or id(node.origin) not in self.calls:
            return False
        (time, call), storage = self.calls[id(node.origin)], self.inputs[position].storage
        if node.op in _BOOKKEEPING:
            return bool(storage.facts.first_write <= time)
        return any(handle.storage is storage for handle in call.written)

    def out_operator(self, node: Node) -> OpOverload | None:
        op = self.calls[id(node.origin)][1].op if id(node.origin) in self.calls else None
        has_one_out = isinstance(op, OpOverload) and len(facts_of(op).outs) == len(facts_of(op).written) == 1
        return op if has_one_out and without_outs(op) is node.op else None

    def is_guard(self, node: Node) -> bool:
        """An assumed branch is asserted where its symbol is defined."""
        return self.assumes and bool(node.bindings)


def _calls_in(trace: Graph) -> Iterator[tuple[int, Call]]:
    """A call in a body has the position of the call that holds the body."""
    for position, call in enumerate(trace.nodes):
        assert isinstance(call, Call)
        yield position, call
        yield from ((position, inner) for body in items_in(call.args, Graph) for _, inner in _calls_in(body))


def _is_same_call(node: Node, call: Call) -> bool:
    own, traced = node.operands, call.operands
    same_count = node.op is call.op and len(own) == len(traced)
    return same_count and all(first.layout.has_shape_of(second.layout) for first, second in zip(own, traced))


def plain_write_backs(stages: Stages) -> dict[Node, tuple[int, int]]:
    """The epilogue's copies from an output of the graph to a whole input, with the positions of the two."""
    epilogue, count = stages.lowered.epilogue, len(stages.graph.inputs)
    pairs = {
        (epilogue.inputs[write.input], epilogue.inputs[count + write.output]): (write.output, write.input)
        for write in stages.lowered.writes
        if stages.accesses[write.input].around is None and not write.target.layout.overlaps_itself
    }
    copies = (node for node in epilogue.nodes if node.op is aten.copy_.default)
    return {node: pairs[tuple(node.args)] for node in copies if tuple(node.args) in pairs}


def _with_views(stages: Stages) -> Graph:
    """Writes go through views, whatever the program's graph shows to others."""
    if stages.passes.remove == "mutations":
        return stages.graph
    return replace(stages.passes, remove="mutations").simplify(stages.lowered.graph, stages.shapes)


def _reinplaced(stages: Stages, in_place: bool, graph: Graph, bodies: bool) -> tuple[Graph, Graph, list[Copy]]:
    made = plain_write_backs(stages) if in_place else {}
    epilogue = stages.lowered.epilogue
    needed = {item for node in epilogue.nodes if node not in made for item in node.operands} | {*epilogue.outputs}
    writes = dict(made.values())
    received = epilogue.inputs[len(graph.inputs) :]
    # An output that nothing reads would keep an old value alive.
    outputs = [item if at in writes or received[at] in needed else None for at, item in enumerate(graph.outputs)]
    graph = remove_dead_code(replace(graph, outputs=outputs))
    graph, copies, unchanged = reinplace(graph, writes, _Traced(stages), bodies=bodies)
    # Copying an unchanged input onto itself is free, and moves its version counter as eager's write did.
    steps = [node for node in epilogue.nodes if node not in made or made[node][1] in unchanged]
    return graph, replace(epilogue, nodes=steps), copies


def with_writes(
    stages: Stages, in_place: bool, graph: Graph | None = None, bodies: bool = False
) -> tuple[Graph, Graph]:
    """A graph that writes, and what is left of the epilogue. Outputs that the epilogue ignores are None.

    Without `in_place`, only temporaries are written before the epilogue. `graph` is a rewritten `stages.graph`.
    """
    return _reinplaced(stages, in_place, graph or _with_views(stages), bodies)[:2]


def remaining_copies(stages: Stages) -> list[Copy]:
    apart = all(access.group == position for position, access in enumerate(stages.accesses))
    return _reinplaced(stages, apart, _with_views(stages), bodies=True)[2]
