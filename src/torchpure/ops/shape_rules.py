"""Our fake kernels, where PyTorch's fail on values or symbols, or are slow. One that returns None adds nothing."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from torchpure._torch.operators import NeedsValuesError, fake_view, new_size
from torchpure._torch.symbols import Size, example_of, surely
from torchpure.layout.layout import Layout, contiguous_strides

aten = torch.ops.aten


def _from_data(*numbers: Size | None) -> bool:
    return any(number is not None and example_of(number) is None for number in numbers)


def wrapped(index: Size, size: Size) -> Size:
    """A negative index counts from the end."""
    if surely(index >= 0):
        return index
    moved: Size = index + (size if surely(index < 0) else size * _at_most(_at_least(-index, 0), 1))
    return moved


def _at_least(number: Size, low: Size) -> Size:
    return number if surely(number >= low) else low if surely(number <= low) else torch.sym_max(number, low)


def _at_most(number: Size, high: Size) -> Size:
    return number if surely(number <= high) else high if surely(number >= high) else torch.sym_min(number, high)


def _slice(tensor: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Any:
    """PyTorch's rule makes a new symbol each time, so two equal slices would not be known to be equal."""
    shape: list[Size] = list(tensor.shape)
    strides: list[Size] = list(tensor.stride())
    if not shape or not _from_data(start, end, shape[dim]) or not surely(step > 0):
        return None
    size = shape[dim]
    unbounded = end is None or (isinstance(end, int) and end >= torch.iinfo(torch.int64).max)
    end = size if unbounded else _at_most(_at_least(wrapped(end, size), 0), size)
    start = 0 if start is None else _at_most(_at_least(wrapped(start, size), 0), end)
    offset = tensor.storage_offset() + start * strides[dim]
    shape[dim], strides[dim] = (end - start + step - 1) // step, strides[dim] * step
    return fake_view(tensor, shape, strides, offset)


def _select(tensor: torch.Tensor, dim: int, index: Size) -> Any:
    shape, strides = list(tensor.shape), list(tensor.stride())
    if not shape or not _from_data(index):
        return None
    offset = tensor.storage_offset() + wrapped(index, shape.pop(dim)) * strides.pop(dim)
    return fake_view(tensor, shape, strides, offset)


def _view(tensor: torch.Tensor, shape: list[Size]) -> Any:
    """PyTorch's rule can fail to match up sizes that are quotients, though any view of a contiguous tensor exists."""
    try:
        return aten.view.default(tensor, shape)
    except ValueError as error:  # The kernel raises another type.
        raise RuntimeError(*error.args) from None
    except RuntimeError:
        if not Layout.of(tensor).contiguous or any(surely(size < 0) for size in shape) or prod(shape) != tensor.numel():
            raise
    return fake_view(tensor, shape, contiguous_strides(shape), tensor.storage_offset())


def _scatter(base: torch.Tensor, *others: Any) -> Any:
    """PyTorch's rule copies the whole span, whose expression is negative where the base is empty."""
    layout = Layout.of(base)
    if not layout.symbolic or layout.dense or layout.repeated_dims:
        return None
    return base.new_empty_strided(layout.shape, layout.strides)


def _item(tensor: torch.Tensor) -> None:
    if tensor.is_complex():
        raise NeedsValuesError(aten._local_scalar_dense.default)  # No symbol stands for a complex number.


def _one_hot(indices: torch.Tensor, num_classes: Size = -1) -> torch.Tensor:
    inferred = isinstance(num_classes, int) and num_classes == -1
    return indices.new_empty(*indices.shape, new_size(aten.one_hot.default, indices) if inferred else num_classes)


def _ctc_loss(log_probs: torch.Tensor, targets: Any, input_lengths: Any, lengths: Any, *rest: Any, **named: Any) -> Any:
    steps, batch, _ = log_probs.shape
    known = not isinstance(lengths, torch.Tensor)
    states = 2 * max(lengths, default=0) + 1 if known else new_size(aten._ctc_loss.Tensor, log_probs)
    return log_probs.new_empty(batch), log_probs.new_empty(batch, steps, states)


def _max_pool1d(tensor: torch.Tensor, size: Any, stride: Any = (), padding: Any = (0,), *rest: Any) -> Any:
    """Its own body would pin symbolic sizes."""
    if all(isinstance(length, int) for length in tensor.shape):
        return None
    dilation, *ceil_mode = rest or [(1,)]
    window = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation]
    pooled = aten.max_pool2d_with_indices.default(tensor.unsqueeze(-2), *window, *ceil_mode)[0]
    return tensor.new_empty(*tensor.shape[:-1], pooled.shape[-1])


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """PyTorch's rule bounds the count by the tensor's size, which a larger mask exceeds."""
    return aten.masked_select.default(*torch.broadcast_tensors(tensor, mask))  # type: ignore[no-any-return]


def _unique(op: Any, position: int, *args: Any, **kwargs: Any) -> Any:
    """The kernels keep the dimension that they search outermost in memory."""
    dim = args[position] if position < len(args) else kwargs.get("dim")
    if dim is None:
        return None
    values, *others = op(*args, **kwargs)
    moved = values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim)
    return values.new_empty_strided(values.shape, moved.stride()), *others


def _like_each(tensors: list[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    """PyTorch's rules for these read their tensor of scalars."""
    return [torch.empty_like(tensor) for tensor in tensors]


def _batch_norm(tensor: torch.Tensor, *arguments: Any) -> Any:
    """The plain case in evaluation. PyTorch's rule traces the whole formula, which takes most of a ResNet's export."""
    *vectors, training, _, _ = arguments
    layout = Layout.of(tensor)
    if training or layout.symbolic or layout.empty or len(layout.shape) < 2 or not layout.contiguous:
        return None
    vector = Layout.make(torch.float32, torch.device("cpu"), [layout.shape[1]])
    layouts = [None if other is None else Layout.of(other) for other in vectors]
    if (layout.dtype, layout.device) != (vector.dtype, vector.device) or any(other != vector for other in layouts):
        return None
    return tensor.new_empty(tensor.shape), tensor.new_empty(0), tensor.new_empty(0)


def _addmm(bias: torch.Tensor, first: torch.Tensor, second: torch.Tensor, **scales: Any) -> Any:
    """As a linear layer calls it. PyTorch's rule traces two scalings, a product and a sum."""
    layouts = shift, left, right = Layout.of(bias), Layout.of(first), Layout.of(second)
    if scales or any(item.symbolic or (item.dtype, item.device) != (left.dtype, left.device) for item in layouts):
        return None
    if not (left.dtype.is_floating_point and len(left.shape) == 2 and len(shift.shape) == 1):
        return None
    return first.new_empty(left.shape[0], *shift.shape) if right.shape == (left.shape[1], *shift.shape) else None


RULES: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.view.default: _view,
    aten.slice_scatter.default: _scatter,
    aten.select_scatter.default: _scatter,
    aten._local_scalar_dense.default: _item,
    aten.max_pool1d.default: _max_pool1d,
    aten.masked_select.default: _masked_select,
    aten._foreach_addcdiv.Tensor: _like_each,
    aten._foreach_addcmul.Tensor: _like_each,
    aten.native_batch_norm.default: _batch_norm,
    aten.addmm.default: _addmm,
    aten.unique_dim.default: partial(_unique, aten.unique_dim.default, 1),
    aten.unique_consecutive.default: partial(_unique, aten.unique_consecutive.default, 3),
    aten.rrelu_with_noise.default: lambda tensor, *_, **__: tensor.new_empty(tensor.shape),
    aten.one_hot.default: _one_hot,
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss.Tensor: _ctc_loss,
}
