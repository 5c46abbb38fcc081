"""What runs after a pure graph, to give the caller the memory, strides and aliases that eager would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchpure._torch import tensors
from torchpure._torch.dispatch import is_batched, without_transforms
from torchpure._torch.symbols import Size
from torchpure.errors import CaptureError
from torchpure.layout.layout import Layout, inverse_permutation


def write_untracked(target: Tensor, value: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)


def write_unversioned(target: Tensor, value: Tensor) -> None:
    """As BatchNorm writes its statistics: a backward pass that has saved the target still runs."""
    if tensors.unwrapped(target) is not target or tensors.unwrapped(value).dim() != value.dim():
        return write_untracked(target, value)
    with without_transforms():  # They forbid a write to a tensor from outside, unless a kernel hides it.
        write_untracked(target.data, tensors.unwrapped(value))


def in_order(value: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with its dimensions in this order in memory."""
    permuted = value.permute(tuple(order))
    if permuted.is_contiguous():
        return value
    return permuted.contiguous().permute(inverse_permutation(order))


def contiguous(value: Tensor) -> Tensor:
    return value if value.is_contiguous() else value.contiguous()


def with_strides(value: Tensor, strides: Sequence[Size]) -> Tensor:
    layout = Layout.make(value.dtype, value.device, value.shape, strides)
    if is_batched(value) or Layout.of(value).has_strides_of(layout):
        return value
    once = layout.without_repeats
    return value.new_empty_strided(once.shape, strides).copy_(value[tuple(map(slice, once.shape))]).expand(value.shape)


def with_signs(value: Tensor, conjugate: bool, negative: bool) -> Tensor:
    """The same values, with these lazy bits."""
    value = value.resolve_conj().resolve_neg()
    value = value.conj_physical().conj() if conjugate else value
    return torch.ops.aten._neg_view(-value) if negative else value


def window(parent: Tensor, shape: Sequence[Size], strides: Sequence[Size], shift: Size) -> Tensor:
    return parent.as_strided(shape, strides, parent.storage_offset() + shift)


def data_of(tensor: Tensor) -> Tensor:
    return tensor.data


def untracked(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return op(*args, **kwargs)


def grow(tensor: Tensor, size: Size) -> None:
    """Makes the tensor's storage at least so many bytes long. That alone moves no version."""
    version = tensors.version_of(tensor)
    start = tensor.detach().as_strided([0], [1], 0)
    start = start.conj() if start.is_conj() else start
    start = torch.ops.aten._neg_view(start) if start.is_neg() else start
    start.view(torch.uint8).resize_(size)
    if version is not None:
        tensors.restore_version(tensor, version)


def change_metadata(op: Any, tensor: Tensor, /, *args: Any) -> None:
    with torch.set_grad_enabled(torch.is_grad_enabled() and not tensors.base_of(tensors.whole_batch(tensor)).is_leaf):
        op(tensor, *args)


def restride(tensor: Tensor, shape: Sequence[Size], strides: Sequence[Size], shift: Size) -> None:
    change_metadata(Tensor.as_strided_, tensor, shape, strides, tensor.storage_offset() + shift)


def rehome(tensor: Tensor, memory: Tensor, with_history: bool) -> None:
    """Gives the tensor other memory."""
    if with_history and memory.requires_grad and _takes_history(tensor):
        if tensor.shape != memory.shape:
            tensor.detach_()
        tensor.data = memory.detach().clone()
        tensor.copy_(memory)
    tensor.data = memory.detach()


def _takes_history(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and not (tensor.is_leaf and tensor.requires_grad)


def check_rehoming(tensor: Tensor) -> None:
    """Autograd would put the new history on a view's base, which is in the old memory."""
    if _takes_history(tensor) and tensors.base_of(tensor) is not tensor:
        raise CaptureError(
            "The program gives an argument that is a view other memory, and changes its history there. "
            "That gradient cannot be had. Pass a clone."
        )
