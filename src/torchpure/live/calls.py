"""One call of a functionalized function."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchpure._torch import pytree, tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure.errors import CaptureError
from torchpure.live.recorder import LiveRecorder
from torchpure.live.results import flatten_result, make_real
from torchpure.passes.pipeline import Passes
from torchpure.runtime.execution import executable
from torchpure.runtime.training import Training
from torchpure.tracing.history import History
from torchpure.tracing.session import session
from torchpure.tracing.spending import keep_other_histories
from torchpure.tracing.structure import KnownObjects, Structure


def call(recorder: LiveRecorder, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    twins, given = recorder.twins, {id(item) for item in (*args, *kwargs.values())}
    roots: list[Any] = []
    with session(recorder):
        if recorder.transformed:
            args, kwargs = pytree.tree_map_only(torch.Tensor, twins.keep_twin, (args, kwargs))
        try:
            result = fn(*args, **kwargs)
        except Exception:
            if not recorder.has_failed:
                recorder.compute(())  # Eager would have made the writes before the error.
            raise
        with no_function_modes():
            recorder.backward_code.settle_checkpoints()
            keep_other_histories(recorder, recorder.standins_in_use())
            by_history = (
                (recorder.trace.has_subclasses or recorder.needs_history)
                and recorder.grad_mode.ambient
                and not recorder.trace.spent
            )
            by_history = by_history and any(
                lifted.tensor.requires_grad or lifted.inner_edges for lifted in twins.lifted
            )
            gradients = {
                lifted: lifted.twin.grad
                for lifted in twins.lifted
                if lifted.gradient_was_used and lifted.tensor.is_leaf
            }
            structure, leaves = flatten_result(
                recorder, (result, list(gradients.values())), given, roots if by_history else None
            )
            owners = [lifted.tensor for lifted in gradients]
            if any(map(tensors.node_has_hooks, recorder.history_nodes)):
                recorder.trace.lost_gradient = "it puts a hook on a `grad_fn`, as a module's backward hook does"
        del result, gradients, recorder.history_nodes[:]
        recorder.callstack.open_scopes.clear()
        history = _history_of(recorder, roots) if by_history else None
    recorder.has_returned = True
    if history is None:
        values = recorder.compute(leaves)
        replaced = make_real(recorder)
        result, new_gradients = structure.build((replaced.get(id(value), value) for value in values), ())
    else:
        result, new_gradients = _call_with_history(recorder, history, structure, leaves)
    for owner, gradient in zip(owners, new_gradients):
        owner.grad = gradient
    return result


def _history_of(recorder: LiveRecorder, roots: list[Any]) -> History:
    """What autograd saved before Python last read a value becomes an input of the last trace, so it is kept."""
    for reference in recorder.settled:
        if (standin := reference()) is not None:
            recorder.handle_of(standin)
    return History(recorder, roots)


def _call_with_history(recorder: LiveRecorder, history: History, structure: Structure, leaves: list[Any]) -> Any:
    if recorder.segments and history.rewritten:
        raise CaptureError(
            "Gradients through a tensor subclass cannot be had when Python reads a value and an input's history "
            "changes. Use torch.where or torch.cond for the branch, or call the function under no_grad."
        )

    def forward(known: KnownObjects) -> Any:
        computed = recorder.compute([*leaves, *history.saved_handles], gradients=False)
        results = [value.detach() if value.requires_grad else value for value in computed]  # As from an earlier trace.
        return structure.build(iter(results), known), results[len(leaves) :], ()

    training = Training(history, Passes(), functools.partial(executable, compiler=None, in_place=False))
    inputs = [lifted.tensor for lifted in recorder.twins.lifted]
    parts = [recorder.twins.originals[id(part)] for part in history.inputs]
    result = training.call(inputs, parts, forward)
    saved = set(map(id, history.saved))  # The backward pass is recorded on these, so they must stay stand-ins.
    recorder.settled[:] = [reference for reference in recorder.settled if id(reference()) not in saved]
    return result
