"""Decompositions that PyTorch's core table lacks, of operators that are not core ATen and that our graphs hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure.layout.layout import inverse_permutation

aten = torch.ops.aten


def _batch_norm(tensor: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float) -> Any:
    """In a pure graph, a call that trains has no running statistics."""
    if training:
        return aten._native_batch_norm_legit.no_stats(tensor, weight, bias, training, *rest)
    return aten._native_batch_norm_legit_no_training.default(tensor, weight, bias, mean, variance, *rest)


def _empty_permuted(shape: Sequence[int], order: Sequence[int], **options: Any) -> torch.Tensor:
    empty = torch.empty([shape[dim] for dim in order], **options)
    return empty if list(order) == sorted(order) else empty.permute(inverse_permutation(order))


def _diagonal_scatter(tensor: torch.Tensor, source: torch.Tensor, *args: int, **kwargs: int) -> torch.Tensor:
    places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).diagonal(*args, **kwargs)
    return tensor.flatten().index_put([places.flatten()], source.to(tensor.dtype).flatten()).view(tensor.shape)


def _unfold(tensor: torch.Tensor, dimension: int, size: int, step: int) -> Any:
    if tensor.dim() == 0:
        return tensor.expand(size)
    dim = dimension % tensor.dim()
    starts = torch.arange((tensor.shape[dim] - size) // step + 1, device=tensor.device) * step
    places = starts.unsqueeze(1) + torch.arange(size, device=tensor.device)
    return aten.index.Tensor(tensor, [*[None] * dim, places]).movedim(dim + 1, -1)


CORE_RULES: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten.empty_permuted.default: _empty_permuted,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.unfold.default: _unfold,
    aten.reshape.default: aten.reshape.default.decompose,
}
