"""Makes one stretch of a trace pure, runs it on the caller's tensors, and writes back."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from torchpure._torch.dispatch import is_under_transform, no_function_modes, without_dispatch_modes
from torchpure._torch.tensors import is_spoilt
from torchpure.boundary.overlap import OverlapGuard, from_bases
from torchpure.boundary.strides import batches_first
from torchpure.errors import CaptureError
from torchpure.ir.interpreter import as_function
from torchpure.ops.gradient_rules import cut_off
from torchpure.passes.pipeline import Passes
from torchpure.passes.saving import gather_saving_blocks
from torchpure.passes.symbols import bind_symbols
from torchpure.purify.epilogue import finish
from torchpure.purify.gradients import GradientLowering
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import accesses_of
from torchpure.tracing.trace import Handle, Trace, is_differentiable


def run_segment(trace: Trace, parts: list[torch.Tensor], handles: list[Any], passes: Passes) -> Sequence[Any]:
    """Returns the value of each handle."""
    # A tracer around the call has not seen the recording's arithmetic on sizes, so the graph must repeat that.
    unseen = without_dispatch_modes if trace.shapes.has_symbols else nullcontext
    with unseen():
        accesses = accesses_of(trace, ())
    transformed = is_under_transform()
    with no_function_modes():
        flags = [is_differentiable(part.dtype) if transformed else part.requires_grad for part in parts]
    differentiable = transformed or (torch.is_grad_enabled() and (any(flags) or trace.makes_leaves))
    if differentiable and trace.lost_gradient:
        raise CaptureError(f"This function has no gradient here, since {trace.lost_gradient}.")
    overlap = OverlapGuard(accesses, ())
    views = overlap.moving_views(parts) if differentiable else ()
    lowering = GradientLowering(trace, accesses, flags, views) if differentiable else Lowering(trace, accesses)
    with unseen():
        lowering.run()
        lowered = finish(lowering, handles)
        graph = replace(passes, gradients=differentiable).simplify(lowered.graph, trace.shapes)
        with suppress(CaptureError):  # A symbol that no input shows is the tracer's own.
            graph = bind_symbols(graph, trace.shapes)
    around = overlap.surroundings(parts) + from_bases(parts, views)
    around += trace.numbers
    inputs = overlap.protected(parts) if differentiable else parts
    if differentiable and trace.has_restricted_views:  # The graph itself rejects each use of a spoilt view's history.
        inputs = [cut_off(part).clone() if is_spoilt(part) else part for part in inputs]
    inputs = batches_first(inputs, trace.inputs) if transformed else inputs
    outputs = as_function(gather_saving_blocks(graph) if differentiable else graph)(*inputs, *around)
    return as_function(lowered.epilogue)(*parts, *around, *outputs)


def bypassed_handles(trace: Trace, handles: Sequence[Any]) -> set[Handle]:
    """Those among them with a use in the trace whose gradient would not pass through the value computed for them."""
    live = {handle.storage for handle in (*handles, *trace.inputs) if is_differentiable(handle.layout.dtype)}
    used: set[Handle] = set()
    for call in reversed(trace.nodes):
        made = [handle for handle in (*call.results, *call.written) if handle.view is not call]
        if call.tracked and any(handle.storage in live and is_differentiable(handle.layout.dtype) for handle in made):
            for operand in call.operands:
                step = operand if isinstance(operand, Handle) and operand not in call.written else None
                while step is not None and step not in used:
                    used.add(step)
                    live.add(step.storage)
                    step = step.parent
    written = {h.storage.place for h in trace.inputs if h.storage.facts.written}
    return {
        handle
        for handle in used.intersection([*handles, *trace.inputs])
        if not handle.is_base or handle.storage.facts.written or handle.storage.place in written
    }
