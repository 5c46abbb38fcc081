"""Leaves only operators that PyTorch can translate to ONNX."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchpure._torch import OpOverload, onnx
from torchpure._torch.symbols import surely_same_shape
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, items_in
from torchpure.ir.origin import located
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.decompose import decompose
from torchpure.passes.portable import OUTSIDE_CORE, diagonal_indices

aten = torch.ops.aten


def _diagonal(base: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return base.movedim((dim1, dim2), (0, 1))[diagonal_indices(base, offset, dim1, dim2)].movedim(0, -1)


def _scatter_of_equal_shapes(op: OpOverload) -> Callable[..., Any]:
    def rule(base: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        if surely_same_shape(index.shape, source.shape) or 0 in (index.dim(), source.dim()):
            return NotImplemented
        return op(base, dim, index, source[tuple(map(slice, index.shape))], *args, **kwargs)

    return rule


def _scatter_reduce(base: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Any:
    """ONNX has no mean, and the translator would keep the last element instead."""
    if reduce != "mean":
        return _scatter_of_equal_shapes(aten.scatter_reduce.two)(base, dim, index, source, reduce, **options)
    source = source[tuple(map(slice, index.shape))]
    total = base.scatter_reduce(dim, index, source, "sum", **options)
    count = torch.ones_like(base).scatter_reduce(dim, index, torch.ones_like(source), "sum", **options)
    return total.div(count, rounding_mode=None if base.is_floating_point() else "floor")


def _decomposed_in_training(op: OpOverload) -> Callable[..., Any]:
    """The translator normalises with the running statistics, whatever `training` says."""

    def rule(*args: Any, **kwargs: Any) -> Any:
        decomposition = onnx.decomposition_of(op) if facts_of(op).argument("training", args, kwargs) else None
        return NotImplemented if decomposition is None else decomposition(*args, **kwargs)

    return rule


_BATCH_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm.default,
)
# PyTorch's own forms of these go through strides, need special sizes, or let a NaN spread from other elements.
_OWN_RULES: dict[Any, Callable[..., Any]] = {
    aten.diagonal.default: _diagonal,
    **OUTSIDE_CORE,
    **{op: _decomposed_in_training(op) for op in _BATCH_NORMS},
    aten.copy.default: lambda old, new, non_blocking=False: new.to(old.dtype).expand(old.shape).clone(),
    aten.scatter.src: _scatter_of_equal_shapes(aten.scatter.src),
    aten.scatter_add.default: _scatter_of_equal_shapes(aten.scatter_add.default),
    aten.scatter_reduce.two: _scatter_reduce,
}


class _Table(Mapping[Any, Callable[..., Any]]):
    """Finds a rule when it is asked for one. Listing them all takes longer than a small export."""

    def __getitem__(self, op: OpOverload) -> Callable[..., Any]:
        rule = _OWN_RULES.get(op)
        if rule is None and not onnx.translates(op):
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
