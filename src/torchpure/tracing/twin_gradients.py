"""Gives a twin its tensor's place in autograd: `requires_grad`, a history, hooks and `.grad`."""

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import GradientEdge

from torchpure._torch import tensors
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder
    from torchpure.tracing.twins import Lifted, Twins


class _NonLeaf(torch.autograd.Function):
    """Gives a twin a history, as its tensor has."""

    runs_unobserved = True

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, made: list[Any], recorder: Recorder) -> Any:
        context.recorder = recorder
        return made.pop()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        raise context.recorder.refusal(
            "`backward()` reaches a tensor that was computed outside the captured function, or lies in a subclass.",
            "Compute that tensor inside the function, pass it by itself, or detach it.",
        )


def _is_old(tensor: torch.Tensor) -> bool:
    """Autograd may hold the lock of an earlier capture's stand-in, which `is_leaf` would take."""
    return isinstance(tensor, StandIn) and tensor.recorder.closed


def mirror_autograd(recorder: Recorder, lifted: Lifted) -> None:
    if lifted.tensor.requires_grad:
        if not _is_old(lifted.tensor) and lifted.tensor.is_leaf:
            with torch.inference_mode(lifted.twin.is_inference()):
                lifted.twin.requires_grad = True  # Inside a function transform, `requires_grad_` would raise.
        else:
            lifted.edge = _give_history(recorder, lifted.twin)
    for index, part in enumerate(lifted.parts):
        if part is not lifted.twin and recorder.twins.originals[id(part)].requires_grad:
            lifted.inner_edges[index] = _give_history(recorder, part)


def _give_history(recorder: Recorder, twin: torch.Tensor) -> GradientEdge:
    with recorder.unobserved():
        _NonLeaf.apply(torch.empty(0, device="cpu", requires_grad=True), [twin], recorder)
        assert twin.grad_fn is not None
        return GradientEdge(twin.grad_fn, 0)


def attach_hooks(twins: Twins) -> None:
    """Before the program runs a backward pass of its own."""
    for position, lifted in enumerate(twins.lifted):
        if lifted.twin.requires_grad and not lifted.has_hooks and not _is_old(lifted.tensor):
            lifted.has_hooks = True
            twins.recorder.questions[position, "hooks"] = tensors.hooks_of
            on_gradient, on_accumulation = hooks = tensors.hooks_of(lifted.tensor)
            if on_gradient or on_accumulation:
                twins.recorder.watch("hooks", tuple(map(tuple, hooks)))
            for hook in () if lifted.has_new_history else on_gradient:
                lifted.twin.register_hook(hook)
            for hook in on_accumulation:
                lifted.twin.register_post_accumulate_grad_hook(lambda twin, hook=hook: hook(twins.show(twin)))


def attach_gradient(twins: Twins, twin: torch.Tensor) -> None:
    """Gives a twin its tensor's `.grad`, which from then on is state of the program."""
    position = twins.position_of(twin)
    lifted = None if position is None else twins.lifted[position]
    if lifted is not None and not lifted.gradient_was_used:
        lifted.gradient_was_used = True
        lifted.gradient = lifted.tensor.grad if lifted.tensor.is_leaf else None
        if lifted.gradient is not None:
            twin.grad = twins.by_tensor.get(id(lifted.gradient))
            if twin.grad is None:
                twin.grad = twins.lift(lifted.gradient).twin
