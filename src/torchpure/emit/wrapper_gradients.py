"""Autograd sees a wrapper subclass from outside, and an exported graph sees only the tensors inside it."""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import pytree
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import is_differentiable


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, made: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return made.pop().detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("An exported program has no gradient through a tensor subclass. Use torchpure.capture.")


def with_failing_gradients(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    """A result that would silently lack a gradient raises on backward instead."""
    sources = [tensor for tensor in inputs if tensor.requires_grad] if torch.is_grad_enabled() else []
    from_wrapper = any(is_wrapper(type(tensor)) for tensor in sources)
    given = set(map(id, inputs))

    def lacks_gradient(item: Any) -> bool:
        is_new = isinstance(item, torch.Tensor) and is_differentiable(item.dtype) and id(item) not in given
        return is_new and (from_wrapper or is_wrapper(type(item)))

    if not (sources and any(map(lacks_gradient, pytree.tree_leaves(result)))):
        return result
    refusing: Any = _NoGradient.apply
    return pytree.tree_map_only(lacks_gradient, lambda tensor: refusing([tensor], *sources), result)
