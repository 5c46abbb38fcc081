"""Records the blocks that change how autograd saves tensors: checkpoints, and `saved_tensors_hooks`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import check_backward_validity, checkpoint

from torchpure._torch.autograd import CheckpointHooks, RecomputationHooks
from torchpure.errors import GuardError
from torchpure.ir.graph import items_in
from torchpure.ir.origin import is_library
from torchpure.ops.gradient_rules import Saving, end_of_saving, reject_history
from torchpure.tracing import bytecode
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Call, Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def mark(recorder: Recorder, hooks: Any, entering: bool) -> None:
    """`passes.saving` gathers the calls between two marks."""
    if isinstance(hooks, RecomputationHooks):
        return
    recomputes = isinstance(hooks, CheckpointHooks)
    if entering:
        recorder.backward_code.objects.append(None if recomputes else (hooks.pack_hook, hooks.unpack_hook))
        recorder.add(Saving(None if recomputes else hooks), (), {})
        return
    if recomputes and note_recomputed(_present_block(recorder)):
        recorder.trace.lost_gradient = "a checkpointed function writes its inputs or state, and backward does so again"
    recorder.add(end_of_saving, (), {})


def _present_block(recorder: Recorder) -> Iterator[Call]:
    depth = 1
    for call in reversed(recorder.trace.nodes):
        depth += (call.op is end_of_saving) - isinstance(call.op, Saving)
        if not depth:
            break
        yield call


def note_recomputed(block: Iterable[Call]) -> bool:
    """For the calls of a checkpoint. Returns whether they write an input."""
    calls = list(block)
    made = {handle for call in calls for handle in call.results}
    for handle in (operand for call in calls for operand in call.operands if isinstance(operand, Handle)):
        if handle.storage.origin not in made:
            handle.storage.noting().recomputed = True
    return any(handle.storage.space is not None for call in calls for handle in call.written)


def reentrant_checkpoint(recorder: Recorder, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """Recorded as the other kind, whose backward pass runs no `backward()` of its own."""
    check_backward_validity(args)
    code = getattr(getattr(function, "forward", function), "__code__", None)
    if code is not None and "is_grad_enabled" in bytecode.read(code).names and not is_library(code.co_filename):
        cause = "A reentrant checkpoint runs a function that asks whether gradients are on, and gets both answers."
        raise recorder.refusal(cause, "Pass use_reentrant=False.")
    if not any(isinstance(item, torch.Tensor) and item.requires_grad for item in args):
        for operand in items_in(recorder.swap(args), StandIn) if recorder.grad_mode.tracks() else ():
            rejection = GuardError, "A reentrant checkpoint had no gradient at capture.", recorder.handle_of(operand)
            recorder.add(reject_history, rejection, {})
        with torch.no_grad():
            return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state, early_stop=False)
