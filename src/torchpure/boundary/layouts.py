"""Checks each input's dtype, device, shape and strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import is_transformed
from torchpure.tracing.structure import mismatch
from torchpure.tracing.trace import Handle

_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})


class LayoutGuard:
    """Remembers the last tensors that passed, and lets tensors like those through at the speed of C."""

    def __init__(self, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self.handles, self.names = handles, names
        self.is_like_last: Any = _never
        self.requires_grad: tuple[bool, ...] = ()

    def check(self, parts: Sequence[torch.Tensor]) -> None:
        """Symbolic sizes are checked by `SizeGuard`."""
        self.is_like_last = _never
        for handle, name, tensor in zip(self.handles, self.names, parts):
            _check(handle, name, tensor)

    def remember(self, parts: Sequence[torch.Tensor]) -> None:
        self.requires_grad = tuple(tensor.requires_grad for tensor in parts)
        if all(type(tensor) in _ORDINARY and not is_transformed(tensor) for tensor in parts):
            self.is_like_last = tensors.layout_checker(list(parts))


def _never(*parts: torch.Tensor) -> bool:
    return False


def _differs(expected: Sequence[Any], found: Sequence[Any], dims: Sequence[int]) -> bool:
    return any(isinstance(expected[dim], int) and expected[dim] != found[dim] for dim in dims)


def _check(handle: Handle, name: str, tensor: torch.Tensor) -> None:
    layout = handle.layout
    if tensor.layout != torch.strided or tensor.is_nested:
        raise mismatch(name, "a dense tensor", f"a {tensor.layout} one")
    if tensor.dtype != layout.dtype:
        raise mismatch(name, f"dtype {layout.dtype}", tensor.dtype)
    if tensor.device != layout.device:
        raise mismatch(name, f"device {layout.device}", tensor.device)
    if tensor.dim() != len(layout.shape) or _differs(layout.shape, tensor.shape, range(tensor.dim())):
        raise mismatch(name, f"shape {layout.shape}", tuple(tensor.shape))
    if (tensor.is_conj(), tensor.is_neg()) != (layout.conjugate, layout.negative):
        raise mismatch(name, f"conjugate and negative bits {layout.conjugate, layout.negative}", "others")
    long_dims = [
        dim for dim in layout.long_dims if isinstance(tensor.shape[dim], torch.SymInt) or tensor.shape[dim] > 1
    ]
    if tensor.numel() != 0 and _differs(layout.strides, tensor.stride(), long_dims):
        raise mismatch(name, f"strides {layout.strides}", tensor.stride())
