"""Runs the recorded calls themselves, writes included, where a graph made from the pure one would cost more.

Autograd may save any value of the graph for gradients, so that cannot write in place. And re-inplacing leaves the
copies of inputs that share memory, of dtype views and of calls that depend on strides.
"""

from functools import partial

import torch

from torchpure._torch import OpOverload
from torchpure._torch.operators import fast_callable
from torchpure.emit.python import Function, to_python
from torchpure.ir.graph import Graph, Node, Value
from torchpure.ops import handover
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace.placement import LARGE, size_of
from torchpure.passes.symbols import bind_symbols
from torchpure.stages import Stages
from torchpure.tracing.trace import Call, Handle, Storage, Trace

aten = torch.ops.aten
MANY_WRITES = 16
BYTES_PER_CALL = 1 << 14
"""Making a call takes about as long as copying so much."""
TOLERATED = 1.25
"""A re-inplaced graph makes up for so much more work, since its calls skip autograd's bookkeeping."""
_COPIES = (aten.copy_.default, handover.write_unversioned)


def replay_for_gradients(stages: Stages) -> Function | None:
    """For large writes, and for a write to an input, which autograd should then save and follow as it does in eager.

    A temporary that is filled row by row does not count: eager's backward pass copies all of it for each row.
    """
    storages = _written_storages(stages.trace)
    costly = [storage for storage in storages if len(storage.facts.written) <= MANY_WRITES]
    writes_input = any(storage.space is not None for storage in storages)
    return _replay(stages, gradients=True) if writes_input or _are_large(costly) else None


def replay_for_values(stages: Stages, *reinplaced: Graph) -> Function | None:
    """None if these graphs, run in turn, do about as little work as eager."""
    if not _are_large(_written_storages(stages.trace)):
        return None
    wasteful = sum(map(_work_of, reinplaced)) > TOLERATED * _work_of(stages.trace)
    return _replay(stages, gradients=False) if wasteful else None


def _written_storages(trace: Trace) -> list[Storage]:
    return list({handle.storage for call in trace.nodes for handle in call.written})


def _are_large(storages: list[Storage]) -> bool:
    return bool(storages) and sum(size_of(storage.origin.layout) for storage in storages) >= LARGE


def _work_of(graph: Graph) -> int:
    """The bytes that it allocates or copies, and a charge for each call."""
    moved = [node.args[0] for node in graph.nodes if node.op in _COPIES]
    for node in graph.nodes:
        if isinstance(node.op, OpOverload) and not facts_of(node.op).view:
            moved += [result for result in node.results if isinstance(result, Value)]
    return sum(size_of(value.layout) for value in moved) + BYTES_PER_CALL * len(graph.nodes)


def _replay(stages: Stages, gradients: bool) -> Function | None:
    """None unless the calls are all that eager did, and nothing else is asked of the graph."""
    trace = stages.trace
    if stages.tracer.assume_branches or stages.passes.decompositions or trace.rebound:
        return None
    if not all(_is_as_in_eager(call, gradients) for call in trace.nodes):
        return None
    memories = [access.around for access in stages.accesses if access.around]
    nodes = [_node_for(call, gradients) for call in trace.nodes]
    graph = Graph([*trace.inputs, *memories, *trace.numbers], nodes, stages.recording.leaves, trace.constants)
    return to_python(bind_symbols(graph, stages.shapes))


def _is_as_in_eager(call: Call, gradients: bool) -> bool:
    """A trace has no call that enlarges a storage, and says `set_`, `t_` and `resize_` by views."""
    if not isinstance(call.op, OpOverload):
        return False
    noted = [item.storage.facts for item in (*call.operands, *call.results) if isinstance(item, Handle)]
    if any(
        facts.regraded or facts.reshaped or facts.grown_from is not None or (gradients and facts.windows)
        for facts in noted
    ):
        return False
    if gradients and any(target.layout.has_sign and target.layout.overlaps_itself for target in call.written):
        return False  # Eager's autograd saw one call, and the trace has a clone and a copy around it.
    # A call that writes lists only its new tensors, which must be all that it returns.
    return not (call.mutates and call.results) or len(call.results) == len(facts_of(call.op).returns) > 1


def _node_for(call: Call, gradients: bool) -> Node:
    op, args = call.op, call.args
    result = call.result if call.results or not call.mutates else None
    if op is aten.as_strided.default:  # Its offset is the example's.
        op, args = handover.window, (*args[:3], call.result.offset - args[0].offset)
    elif op is aten.detach.default and not call.result.family.versioned:
        op = handover.data_of
    elif gradients and not call.tracked:
        op = partial(handover.untracked, fast_callable(op))
    return Node(op, args, call.kwargs, result, call.origin, True, call.bindings)
