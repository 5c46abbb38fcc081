"""Checks each input's dtype, device, shape and strides."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import is_transformed
from torchpure.tracing.structure import mismatch
from torchpure.tracing.trace import Handle

ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
Likeness = Callable[..., bool]
"""Tells, at the speed of C, whether its arguments are laid out as some tensors that have passed."""
_META_HINT = (
    " Weights on the meta device are captured for the device of the example's arguments; supply them with "
    "load_state_dict(assign=True)."
)


class LayoutGuard:
    def __init__(self, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self.handles, self.names = handles, names
        self.last: Likeness | None = None

    def check(self, parts: Sequence[torch.Tensor]) -> Likeness | None:
        """Symbolic sizes are checked by `SizeGuard`."""
        last = self.last
        if last is None or not last(*parts):
            for handle, name, tensor in zip(self.handles, self.names, parts):
                _check(handle, name, tensor)
            last = self.last = likeness_of(parts)
        return last


def likeness_of(parts: Sequence[torch.Tensor]) -> Likeness | None:
    if all(type(tensor) in ORDINARY and not is_transformed(tensor) for tensor in parts):
        checker: Likeness = tensors.layout_checker(list(parts))
        return checker
    return None


def _differs(expected: Sequence[Any], found: Sequence[Any], dims: Sequence[int]) -> bool:
    return any(isinstance(expected[dim], int) and expected[dim] != found[dim] for dim in dims)


def _check(handle: Handle, name: str, tensor: torch.Tensor) -> None:
    layout = handle.layout
    if tensor.layout != torch.strided or tensor.is_nested:
        raise mismatch(name, "a dense tensor", f"a {tensor.layout} one")
    if tensor.dtype != layout.dtype:
        raise mismatch(name, f"dtype {layout.dtype}", tensor.dtype)
    if tensor.device != layout.device:
        error = mismatch(name, f"device {layout.device}", tensor.device)
        raise type(error)(f"{error}{_META_HINT}") if "meta" in (tensor.device.type, layout.device.type) else error
    if tensor.dim() != len(layout.shape) or _differs(layout.shape, tensor.shape, range(tensor.dim())):
        raise mismatch(name, f"shape {layout.shape}", tuple(tensor.shape))
    if (tensor.is_conj(), tensor.is_neg()) != (layout.conjugate, layout.negative):
        raise mismatch(name, f"conjugate and negative bits {layout.conjugate, layout.negative}", "others")
    long_dims = [
        dim for dim in layout.long_dims if isinstance(tensor.shape[dim], torch.SymInt) or tensor.shape[dim] > 1
    ]
    if tensor.numel() != 0 and _differs(layout.strides, tensor.stride(), long_dims):
        raise mismatch(name, f"strides {layout.strides}", tensor.stride())
