"""Finds the inputs whose strides decide a value. An exported program must check those, and takes any for the rest."""

import torch

from torchpure._torch import OpOverload
from torchpure.ops import exceptions
from torchpure.ops.facts import facts_of
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Handle, Storage

aten = torch.ops.aten


def with_strides_that_matter(recording: Recording) -> set[Storage]:
    """Strides decide whether `reshape` and `contiguous` copy, which shows only where something is written."""
    trace = recording.trace
    found = {handle.storage for handle in trace.inputs if handle.storage.facts.written or handle.storage.facts.windows}
    if any(call.written for call in trace.nodes):
        copied = {handle.storage for handle in trace.stride_readers}
        found |= {
            handle.storage for handle in trace.inputs if handle.storage in copied and not handle.layout.contiguous
        }
    return found | _sources_of_strides(recording)


def _sources_of_strides(recording: Recording) -> set[Storage]:
    """Walks backwards, from each result whose strides matter to the operands that it takes them from."""
    trace = recording.trace
    found = {handle.storage for handle in trace.stride_readers if handle.storage.facts.strides_asked}
    noted = {handle.storage: handle.storage.facts for handle in trace.stride_readers}
    found |= {storage for storage, facts in noted.items() if any(at <= facts.last_write for at in facts.contiguous_at)}
    used_later: dict[Storage, set[Handle]] = {}

    def note_uses(items: list[Handle]) -> None:
        for handle in items:
            if isinstance(handle, Handle) and handle.storage.facts.written:
                used_later.setdefault(handle.storage, set()).add(handle)

    note_uses(recording.leaves)
    for position in reversed(range(len(trace.nodes))):
        call = trace.nodes[position]
        if call.op is aten.view.default and (source := call.args[0]) in trace.stride_readers:
            # Were this a copy, a later write would miss either it or its source.
            if source.storage.facts.last_write > position and source in used_later.get(source.storage, ()):
                found.add(source.storage)
        elif call.op is aten.as_strided.default or trace.copy_shows(position):
            found.add(call.args[0].storage)
        elif isinstance(call.op, OpOverload):
            facts = facts_of(call.op)
            follows = facts.pointwise or facts.name in exceptions.FOLLOW_STRIDES
            follows = follows and call.kwargs.get("memory_format") in (None, torch.preserve_format)
            draws_in_order = facts.draws(call.args, call.kwargs) and "dropout_p" not in facts.positions
            draws_in_order = draws_in_order and not all(operand.layout.contiguous for operand in call.operands)
            decides = draws_in_order or facts.name in exceptions.TRUST_STRIDES
            if decides or (follows and any(r.storage in found for r in call.results)):
                found.update(operand.storage for operand in call.operands if isinstance(operand, Handle))
        note_uses(call.operands)
    return found
