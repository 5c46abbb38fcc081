"""Serves inputs with other strides than the example's, where those can change nothing but the results' strides."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import is_batched
from torchpure.boundary.concrete import Concrete
from torchpure.boundary.layouts import ORDINARY
from torchpure.ir.graph import Value, bind, map_variables
from torchpure.layout.layout import Layout
from torchpure.ops import handover
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.results import NeedsValues, NoShapeRule
from torchpure.purify.sharing import Access
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Call, Handle


class Restriding(NamedTuple):
    """The graph gets copies with the example's strides, and the caller gets results with eager's."""

    inputs: dict[int, tuple[int, ...]]
    """The order of dimensions in memory, by position."""
    results: dict[int, Sequence[Any]]
    """The strides, by position."""
    returned: dict[int, int]
    """The results that are such an input itself, each with that input's position."""

    def for_graph(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return in_orders(parts, self.inputs)

    def for_caller(self, results: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        changed = {at: handover.with_strides(results[at], strides) for at, strides in self.results.items()}
        changed |= {at: tensors[position] for at, position in self.returned.items()}
        return [changed.get(at, item) for at, item in enumerate(results)]


def in_orders(parts: Sequence[torch.Tensor], orders: dict[int, tuple[int, ...]]) -> list[torch.Tensor]:
    return [handover.in_order(part, orders[at]) if at in orders else part for at, part in enumerate(parts)]


def batches_first(parts: Sequence[torch.Tensor], handles: Sequence[Handle]) -> list[torch.Tensor]:
    """Under `vmap`, a result that seems dense would keep the gaps in which its operand has the other samples."""
    return [
        handover.in_order(part, handle.layout.copy_order) if is_batched(part) and not handle.layout.dense else part
        for part, handle in zip(parts, handles)
    ]


def other_orders(handles: Sequence[Handle], parts: Sequence[torch.Tensor]) -> dict[int, tuple[int, ...]]:
    """The inputs that were dense in the example, and are not in that order now."""
    return {
        position: layout.order
        for position, (handle, part) in enumerate(zip(handles, parts))
        if type(part) in ORDINARY and part.layout == torch.strided and not part.is_nested
        if (layout := handle.layout).dense and part.dim() == len(layout.shape)
        if not part.permute(layout.order).is_contiguous()
    }


class _StridesMatter(Exception):
    pass


def restriding_for(
    recording: Recording, accesses: Sequence[Access], parts: Sequence[torch.Tensor], changed: dict[int, tuple[int, ...]]
) -> Restriding | None:
    """Follows the new strides through the trace. None if they could change a value, a write or an alias."""
    trace, sharing = recording.trace, Counter(access.group for access in accesses)
    if trace.rebound or any(accesses[at].first_write >= 0 or sharing[accesses[at].group] > 1 for at in changed):
        return None
    walk = _Walk(recording, parts)
    try:
        for position in changed:
            walk.note(trace.inputs[position], Layout.of(parts[position]))
        for call in trace.nodes:
            if not walk.layouts.keys().isdisjoint(call.operands) or not isinstance(call.op, OpOverload):
                walk.follow(call)
    except _StridesMatter, NeedsValues, NoShapeRule, RuntimeError, ValueError:
        return None
    handles = {at: leaf for at, leaf in enumerate(recording.leaves) if isinstance(leaf, Handle)}
    inputs = {trace.inputs[position]: position for position in changed}
    returned = {at: inputs[leaf] for at, leaf in handles.items() if leaf in inputs}
    handles = {at: leaf for at, leaf in handles.items() if at not in returned}
    users, moved = Counter(leaf.storage for leaf in handles.values()), {h.storage for h in (*walk.layouts, *inputs)}
    if any(storage in moved and (count > 1 or storage.space is not None) for storage, count in users.items()):
        return None
    strides: dict[int, Sequence[Any]] = {at: walk.layouts[h].strides for at, h in handles.items() if h in walk.layouts}
    return Restriding(changed, strides, returned)


class _Walk:
    def __init__(self, recording: Recording, parts: Sequence[torch.Tensor]) -> None:
        self.readers, self.shapes = recording.trace.stride_readers, Shapes()
        self.layouts: dict[Handle, Layout] = {}
        """Those that differ from the trace's."""
        self.concrete = Concrete(recording.trace.inputs, parts)

    def traced(self, value: Value) -> Layout:
        return self.concrete.layout(value.layout)

    def note(self, handle: Handle, layout: Layout) -> None:
        if layout.has_strides_of(self.traced(handle)):
            return
        noted = handle.storage.facts
        if handle in self.readers or noted.windows or noted.offset_matters:
            raise _StridesMatter
        self.layouts[handle] = layout

    def follow(self, call: Call) -> None:
        """A call that is no operator may reach any tensor, through a body or a closure."""
        if not isinstance(call.op, OpOverload):
            raise _StridesMatter
        facts = facts_of(call.op)
        if not facts.builtin or facts.draws(call.args, call.kwargs):
            raise _StridesMatter
        if call.written:
            written = {handle.storage for handle in call.written}
            if call.results or facts.outs or sum(h.storage in written for h in {*call.operands}) > len(written):
                raise _StridesMatter
            return
        args, kwargs = (
            self.concrete(map_variables(nest, lambda value: Value(self.layouts.get(value) or self.traced(value))))
            for nest in (call.args, call.kwargs)
        )
        inference = self.shapes.infer(facts, args, kwargs)
        if not inference.whole:
            raise _StridesMatter
        results: dict[Handle, Any] = {}
        bind(call.result, inference.result, results)
        for handle, result in results.items():
            self.note(handle, result.layout)
