"""Records a custom `autograd.Function`: its forward as plain operators, its backward as a rule."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from torchpure._torch import patches, tensors
from torchpure._torch.autograd import node_hooks
from torchpure._torch.dispatch import no_function_modes
from torchpure.ops import gradient_rules
from torchpure.ops.callbacks import CustomBackward
from torchpure.tracing import aliases, gradient_events, saved_tensors
from torchpure.tracing.autograd_handlers import LOST_VIEW
from torchpure.tracing.backward_code import overwritten_later
from torchpure.tracing.standin import StandIn, parts_of, wrappers_in
from torchpure.tracing.trace import Call, Handle, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def apply(recorder: Recorder, function: Any, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Stands for `Function.apply`."""
    if function is CheckpointFunction and not recorder.live:
        return saved_tensors.reentrant_checkpoint(recorder, *args)
    try:
        return original(*recorder.swap(args), **kwargs)
    except RuntimeError as error:
        if tensors.is_lost_view(error):
            raise recorder.refusal(*LOST_VIEW) from error
        raise


def record(recorder: Recorder, function: Any, context: Any, given: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad_mode = recorder.grad_mode
    tracked, args = grad_mode.wanted and not grad_mode.in_own_inference_mode(), recorder.swap(given)
    if recorder.autograd and any(
        a is not b and isinstance(a, torch.Tensor) and needed
        for a, b, needed in zip(given, args, context.needs_input_grad)
    ):
        name = f"{function.__name__}.apply"
        recorder.note_gap(f"A recorded backward pass cannot follow an alias of {name}.", f"Call {name} by that name.")
    trace, start, wanted, grad_mode.wanted = recorder.trace, len(recorder.trace.nodes), grad_mode.wanted, False
    materializes = _watch_materializing(context)
    try:
        result = _run_forward(recorder, function, context, args, kwargs)
    finally:
        grad_mode.wanted = wanted
        del context.set_materialize_grads
    with no_function_modes():
        context.dirty_tensors = dirty = recorder.swap(context.dirty_tensors or ())
        context.to_save = recorder.swap(context.to_save or ())
        outputs = list(recorder.swap(result if isinstance(result, tuple) else (result,)))
        inputs = [recorder.handle_of(item) if isinstance(item, StandIn) else None for item in args]
        if wrappers_in([*args, *outputs]):
            recorder.trace.has_subclasses = recorder.trace.desugared = True
        for wrapper in wrappers_in(dirty) if tracked else ():
            for handle in map(recorder.handle_of, parts_of(wrapper)):
                _note_new_history(handle)
        start = start if recorder.trace is trace else 0  # `functionalize` has computed some values in between.
        calls = recorder.trace.nodes[start:]
        for call in calls:
            call.tangents &= call.tracked  # Only the Function's own `jvp` gives tangents.
        if tracked and (any(inputs) or function is CheckpointFunction) and not _is_idle(recorder, context, calls):
            made = {handle.storage for call in calls for handle in call.results if not handle.view}
            _attach(recorder, function, context, inputs, outputs, made, materializes[-1])
        # Autograd would rewrite the history of a real tensor, where only its twin may change.
        context.dirty_tensors = tuple(tensor for tensor in dirty if any(tensor is item for item in given)) or None
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _is_idle(recorder: Recorder, context: Any, calls: list[Call]) -> bool:
    """Whether a Function that builds a history of its own gets no gradient. Only such calls are then served."""
    if any(context.needs_input_grad) or recorder.transformed or not recorder.grad_mode.ambient:
        return False
    idle = any(call.op is gradient_rules.as_leaves for call in calls)
    recorder.trace.reads_requires_grad |= idle
    return idle


def _note_new_history(handle: Handle) -> None:
    """`mark_dirty` gives one to a tensor that was written where autograd did not look."""
    handle.storage.noting().tracked_write |= handle.family is handle.storage.origin.family


def _watch_materializing(context: Any) -> list[bool]:
    """The setting cannot be read back from a context."""
    settings, original = [True], context.set_materialize_grads

    def set_materialize_grads(value: bool) -> None:
        original(value)
        settings.append(value)

    context.set_materialize_grads = set_materialize_grads
    return settings


def _run_forward(recorder: Recorder, function: Any, context: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    forward, setup = patches.static_member(function, "forward"), patches.own_setup_context(function)
    code = getattr(inspect.unwrap(setup or forward), "__code__", None)
    if code is not None and "needs_input_grad" in code.co_names:
        recorder.need_autograd()
        recorder.trace.reads_requires_grad = True
    args = [recorder.twins.shown.get(id(item), item) for item in args]
    if setup is None:
        return forward(context, *args, **kwargs)
    bound = inspect.signature(forward, annotation_format=Format.FORWARDREF).bind(*args, **kwargs)
    bound.apply_defaults()
    result = forward(*bound.args, **bound.kwargs)
    setup(context, bound.args, result)
    return result


def _attach(
    recorder: Recorder,
    function: Any,
    context: Any,
    inputs: list[Handle | None],
    outputs: list[Any],
    made: set[Any],
    materializes: bool,
) -> None:
    constant = {id(tensor) for tensor in recorder.swap(context.non_differentiable or ())}
    dirty = {id(tensor) for tensor in context.dirty_tensors}
    requires_grad = recorder.grad_mode.ambient and any(handle and handle.family.requires_grad for handle in inputs)
    saves_inference = any(isinstance(item, StandIn) and item.is_inference() for item in context.to_save)
    if (dirty or saves_inference) and requires_grad:
        recorder.need_autograd()
    saved = [*context.to_save, *recorder.swap(getattr(context, "saved_for_forward", None) or ())]
    attributes = {name: item for name, item in vars(context).items() if name != "saved_for_forward"}
    backward = patches.static_member(function, "backward")
    callback, closure = recorder.backward_code.callback_for(backward, attributes, saved)
    positions: list[int | None] = []
    targets: list[Handle] = []
    saved_handles = [recorder.handle_of(item) if isinstance(item, StandIn) else None for item in saved]
    for index, output in enumerate(outputs):
        if not isinstance(output, StandIn) or id(output) in constant or not is_differentiable(output.dtype):
            positions.append(None)
            continue
        handle = recorder.handle_of(output)
        if id(output) in dirty:
            _note_new_history(handle)
        elif handle.storage in made and any(output is later for later in outputs[index + 1 :]):
            positions.append(None)  # A tensor that is returned twice keeps its last place in the history.
            continue
        elif handle.storage not in made or handle in targets:
            # It shares an argument's memory, and must not share that argument's history.
            with torch.inference_mode(output.is_inference()):
                outputs[index] = recorder.standin_for(handle := aliases.detached(recorder, handle))
            aliases.restrict(recorder, handle)
        handle.family.requires_grad |= requires_grad
        positions.append(len(targets))
        targets.append(handle)
    if targets:
        rule = CustomBackward(
            function,
            callback,
            attributes,
            [handle is not None for handle in inputs],
            positions,
            [
                (output.shape, output.dtype, output.device) if isinstance(output, torch.Tensor) else None
                for output in outputs
            ],
            [targets.index(handle) if handle in targets else None for handle in (*saved_handles, *closure)],
            len(context.to_save),
            overwritten_later(recorder, saved_handles),
            materializes,
            node_hooks(context) if recorder.autograd else ({}, {}),
        )
        context.replays_hooks = True
        gradient_events.regrade(recorder, rule, targets, inputs, saved_handles, closure)
