"""Records a custom `autograd.Function`: its forward as plain operators, its backward as a rule."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from torchpure._torch import patches
from torchpure._torch.dispatch import no_function_modes
from torchpure.ops.gradient_rules import Callback, CustomBackward
from torchpure.tracing import aliases, gradient_events
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle, is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def record(recorder: Recorder, function: Any, context: Any, given: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad_mode = recorder.grad_mode
    tracked, args = grad_mode.wanted and not torch.is_inference_mode_enabled(), recorder.swap(given)
    if recorder.autograd and any(
        a is not b and isinstance(a, torch.Tensor) and needed
        for a, b, needed in zip(given, args, context.needs_input_grad)
    ):
        context.register_prehook(lambda _: _refuse_real_leaf(recorder, function))
    trace, start, draws, grad_mode.wanted = recorder.trace, len(recorder.trace.nodes), recorder.draws, False
    try:
        result = _run_forward(function, context, tuple(recorder.twins.shown.get(id(a), a) for a in args), kwargs)
    finally:
        grad_mode.wanted = tracked
    with no_function_modes():
        context.dirty_tensors = dirty = recorder.swap(context.dirty_tensors or ())
        context.to_save = recorder.swap(context.to_save or ())
        outputs = list(recorder.swap(result if isinstance(result, tuple) else (result,)))
        inputs = [recorder.handle_of(item) if isinstance(item, StandIn) else None for item in args]
        start = start if recorder.trace is trace else 0  # `functionalize` has computed some values in between.
        if tracked and (any(inputs) or function is CheckpointFunction):
            made = {
                handle.storage for call in recorder.trace.nodes[start:] for handle in call.results if not handle.view
            }
            _attach(recorder, function, context, inputs, outputs, made)
        # Autograd would rewrite the history of a real tensor, where only its twin may change.
        context.dirty_tensors = tuple(tensor for tensor in dirty if any(tensor is item for item in given)) or None
    if function is CheckpointFunction and recorder.draws != draws:
        recorder.trace.lost_gradient = "a reentrant checkpoint draws random numbers (pass use_reentrant=False)"
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _refuse_real_leaf(recorder: Recorder, function: Any) -> None:
    raise recorder.refusal(
        f"`backward()` reaches a weight that was given to an alias of {function.__name__}.apply.",
        f"Call {function.__name__}.apply by that name.",
    )


def _run_forward(function: Any, context: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward, setup = patches.static_member(function, "forward"), patches.own_setup_context(function)
    if setup is None:
        return forward(context, *args, **kwargs)
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    result = forward(*bound.args, **bound.kwargs)
    setup(context, bound.args, result)
    return result


def _attach(
    recorder: Recorder, function: Any, context: Any, inputs: list[Handle | None], outputs: list[Any], made: set[Any]
) -> None:
    constant = {id(tensor) for tensor in recorder.swap(context.non_differentiable or ())}
    dirty = {id(tensor) for tensor in context.dirty_tensors}
    requires_grad = recorder.grad_mode.ambient and any(handle and handle.family.requires_grad for handle in inputs)
    if dirty and requires_grad:
        recorder.need_autograd()
    saved = [*context.to_save, *recorder.swap(getattr(context, "saved_for_forward", None) or ())]
    attributes = {name: item for name, item in vars(context).items() if name != "saved_for_forward"}
    closure = gradient_events.enclosed(recorder, attributes, patches.static_member(function, "backward"))
    positions: list[int | None] = []
    targets: list[Handle] = []
    saved_handles = [recorder.handle_of(item) if isinstance(item, StandIn) else None for item in saved]
    for index, output in enumerate(outputs):
        if not isinstance(output, StandIn) or id(output) in constant or not is_differentiable(output.dtype):
            positions.append(None)
            continue
        handle = recorder.handle_of(output)
        if id(output) in dirty:
            handle.storage.noting().tracked_write |= handle.family is handle.storage.origin.family
        elif handle.storage not in made or handle in targets:
            # It shares an argument's memory, and must not share that argument's history.
            with torch.inference_mode(output.is_inference()):
                outputs[index] = recorder.standin_for(handle := aliases.detached(recorder, handle))
            handle.storage.noting().restricted = True
        handle.family.requires_grad |= requires_grad
        positions.append(len(targets))
        targets.append(handle)
    if targets:
        rule = CustomBackward(
            function,
            Callback(None, closure),
            attributes,
            positions,
            [
                (output.shape, output.dtype, output.device) if isinstance(output, torch.Tensor) else None
                for output in outputs
            ],
            [targets.index(handle) if handle in targets else None for handle in saved_handles],
            len(context.to_save),
        )
        enclosed = [recorder.handle_of(part) for part in closure]
        gradient_events.regrade(recorder, rule, targets, inputs, saved_handles, enclosed)
