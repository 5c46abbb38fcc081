"""Calls in grad mode that the graph for gradients would serve only at a cost.

Autograd may save any value of that graph, so it cannot write in place, and it copies each input that it changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.operators import fast_callable
from torchpure.ir.graph import Graph, Node
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace import placement
from torchpure.passes.symbols import bind_symbols
from torchpure.runtime.execution import Function, plain_function
from torchpure.stages import Stages
from torchpure.tracing.trace import Call, Handle, Trace

aten = torch.ops.aten
MANY_WRITES = 16


def tracks_gradients(trace: Trace, wanted: Sequence[bool]) -> bool:
    """False for an optimizer's step, which touches what requires a gradient only where autograd does not look."""
    storages = {handle.storage for handle, flag in zip(trace.inputs, wanted) if flag}

    def is_watched(call: Call) -> bool:
        if not isinstance(call.op, OpOverload):
            return True
        handles = [operand for operand in call.operands if isinstance(operand, Handle) and not operand.family.detached]
        return call.tracked and call.op is not aten.detach.default and any(h.storage in storages for h in handles)

    return trace.makes_leaves or bool(trace.rebound) or any(map(is_watched, trace.nodes))


def as_traced(stages: Stages) -> Function | None:
    """The recorded calls themselves, writes included, for a program that writes much memory.

    None unless they are all that eager did, and nothing else is asked of the graph.
    """
    trace = stages.trace
    if not _copies_would_cost(trace):
        return None
    if stages.tracer.assume_branches or stages.passes.decompositions or trace.rebound:
        return None
    if any(access.around for access in stages.accesses) or not all(map(_is_as_in_eager, trace.nodes)):
        return None
    graph = Graph([*trace.inputs, *trace.numbers], list(map(_node_for, trace.nodes)), stages.recording.leaves)
    graph.constants = trace.constants
    return plain_function(bind_symbols(graph, stages.shapes))


def _copies_would_cost(trace: Trace) -> bool:
    """A temporary that is filled row by row does not count: eager's backward pass copies all of it for each row."""
    storages = {handle.storage for call in trace.nodes for handle in call.written}
    costly = [s for s in storages if s.space is not None or len(s.facts.written) <= MANY_WRITES]
    return bool(costly) and sum(placement.size_of(storage.origin.layout) for storage in costly) >= placement.LARGE


def _is_as_in_eager(call: Call) -> bool:
    """A trace has no call for `.data`, says windows by the example's offsets, and turns `t_` into a view."""
    handles = [item for item in (*call.operands, *call.results) if isinstance(item, Handle)]
    plain = all(h.family.versioned and not (h.storage.facts.windows or h.storage.facts.regraded) for h in handles)
    if not (isinstance(call.op, OpOverload) and plain):
        return False
    # A call that writes lists only its new tensors, which must be all that it returns.
    return not (call.written and call.results) or len(call.results) == len(facts_of(call.op).returns) > 1


def _node_for(call: Call) -> Node:
    op = call.op if call.tracked else partial(_untracked, fast_callable(call.op))
    return Node(
        op,
        call.args,
        call.kwargs,
        call.result if call.results or not call.written else None,
        call.origin,
        True,
        call.bindings,
    )


def _untracked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)
