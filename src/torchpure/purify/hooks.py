"""Chooses the tensor that gets a hook: a value in the graph, or the caller's own argument."""

from typing import TYPE_CHECKING

from torchpure.errors import CaptureError
from torchpure.ir.graph import map_variables
from torchpure.ir.origin import located
from torchpure.purify.edges import SIGNED_WRITE, SIGNED_WRITE_REMEDY
from torchpure.tracing.trace import Call, Handle

if TYPE_CHECKING:
    from torchpure.purify.gradients import GradientLowering

HOOKED_VIEW = "An argument is a view with a hook, and the program writes its memory. That gradient cannot be had."
HOOKED_VIEW_REMEDY = "Pass the base, and take the view inside."


def lower_hook(lowering: GradientLowering, call: Call) -> None:
    handle, closure = call.args[0], map_variables(call.args[1], lowering.read)
    value, memory = lowering.read(handle), lowering.memories[handle.storage]
    if handle is handle.storage.origin and handle.storage.space is not None:
        _check_argument(lowering, call, handle)
        # It must see the caller's uses too. After a write, those descend from the new value in the graph.
        if handle.family not in lowering.edges.bases:
            lowering.outside_hooks.append((call.op, handle, closure))
            return
    value = lowering.edges.for_hook(memory, handle) if handle.family in memory.logs else value
    lowering.builder.append(call.op, (value, closure), {}, None, effect=True)


def _check_argument(lowering: GradientLowering, call: Call, handle: Handle) -> None:
    """Declines where no one tensor has both the caller's uses and the program's."""

    def refusal(cause: str, remedy: str) -> CaptureError:
        return CaptureError(f"{located(cause, call.origin)}\n{remedy}")

    storage, edges = handle.storage, lowering.edges
    relatives = [other for other in lowering.trace.inputs if other.storage.place == storage.place]
    noted = [other.storage.facts for other in (*relatives, *lowering.memories[storage].members)]
    if call.op.callback is None and any(facts.tracked_write for facts in noted):
        cause = "The program calls `retain_grad` on an argument that it writes, and that gradient cannot be had."
        raise refusal(cause, "Call it on a clone.")
    is_view, may_write = not storage.facts.hooked[handle], handle in lowering.from_bases and edges.is_untouched(handle)
    if is_view and any(facts.reshaped or (facts.written and not may_write) for facts in noted):
        raise refusal(HOOKED_VIEW, HOOKED_VIEW_REMEDY)
    if is_view and any(facts.signed_write for facts in noted):
        raise refusal(SIGNED_WRITE, SIGNED_WRITE_REMEDY)
    others = [other.storage.facts for other in relatives if other.family is handle.family and other is not handle]
    rewritten = any(facts.tracked_write and facts.first_write < lowering.position for facts in others)
    if rewritten and not (handle.family in edges.bases and storage.facts.tracked_write):
        cause = "The program hooks an argument after a write through another one. That gradient cannot be had."
        raise refusal(cause, "Pass the base alone, and take the view inside.")
