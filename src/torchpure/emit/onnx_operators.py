"""Leaves only operators that PyTorch can translate to ONNX."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchpure._torch import OpOverload, onnx
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, items_in
from torchpure.ir.origin import located
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.decompose import decompose

aten = torch.ops.aten


def _diagonal_indices(base: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Tensor, Tensor]:
    steps = torch.arange(base.diagonal(offset, dim1, dim2).shape[-1], device=base.device)
    return steps + max(-offset, 0), steps + max(offset, 0)


def _diagonal(base: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return base.movedim((dim1, dim2), (0, 1))[_diagonal_indices(base, offset, dim1, dim2)].movedim(0, -1)


def _diagonal_scatter(base: Tensor, new: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    indices = _diagonal_indices(base, offset, dim1, dim2)
    return base.movedim((dim1, dim2), (0, 1)).index_put(indices, new.movedim(-1, 0)).movedim((0, 1), (dim1, dim2))


def _unfold(base: Tensor, dim: int, size: int, step: int) -> Tensor:
    if base.dim() == 0:
        return base.reshape(1)[:size]
    dim %= base.dim()
    starts = torch.arange(0, base.shape[dim] - size + 1, step, device=base.device)
    indices = starts[:, None] + torch.arange(size, device=base.device)
    return base.index_select(dim, indices.flatten()).unflatten(dim, indices.shape).movedim(dim + 1, -1)


# PyTorch's own forms of these go through strides, need static sizes, or let a NaN spread from other elements.
_OWN_RULES: dict[Any, Callable[..., Any]] = {
    aten.diagonal.default: _diagonal,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.unfold.default: _unfold,
    aten.copy.default: lambda old, new, non_blocking=False: new.to(old.dtype).expand(old.shape).clone(),
}
# The translator gives these the running statistics, whatever `training` says.
_TRAINING_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm.default,
)


class _Table(Mapping[Any, Callable[..., Any]]):
    """Finds a rule when it is asked for one. Listing them all takes longer than a small export."""

    def __getitem__(self, op: OpOverload) -> Callable[..., Any]:
        rule = _OWN_RULES.get(op)
        if rule is None and (op in _TRAINING_NORMS or not onnx.translates(op)):
            rule = onnx.decomposition_of(op) or (op.decompose if facts_of(op).composite else None)
        if rule is None:
            raise KeyError(op)
        return rule

    def __iter__(self) -> Iterator[Any]:
        return iter(_OWN_RULES)

    def __len__(self) -> int:
        return len(_OWN_RULES)


def with_onnx_operators(graph: Graph, shapes: Shapes) -> Graph:
    graph = remove_dead_code(decompose(remove_dead_code(graph), shapes, _Table()))
    _check(graph)
    return graph


def _check(graph: Graph) -> None:
    for node in graph.nodes:
        # Lowering leaves `as_strided` only to read the memory around an input.
        if node.op is aten.as_strided.default or not (onnx.translates(node.op) or onnx.is_assertion(node.op)):
            cause = f"ONNX has no form of {node.op}."
            raise CaptureError(
                f"{located(cause, node.origin)}\nWrite it with other operators, or use torchpure.export."
            )
        for body in items_in(node.args, Graph):
            _check(body)
