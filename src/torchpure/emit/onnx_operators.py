"""Leaves only operators that PyTorch can translate to ONNX."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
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


def _squeeze(base: Tensor, dim: int) -> Any:
    """ONNX rejects a dimension that is longer than 1."""
    return base.clone() if base.dim() == 0 or base.shape[dim] != 1 else NotImplemented


def _logical(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """ONNX has no arithmetic on booleans."""

    def rule(first: Any, second: Any, **options: Any) -> Any:
        are_masks = all(isinstance(item, Tensor) and item.dtype is torch.bool for item in (first, second))
        return function(first, second) if are_masks and not options else NotImplemented

    return rule


def _index_put(base: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """The translator takes a mask only as the sole index."""
    masks = [index is not None and index.dtype is torch.bool for index in indices]
    if len(indices) == 1 or not any(masks):
        return NotImplemented
    groups = (
        index.nonzero().unbind(1) if mask and index is not None else [index] for index, mask in zip(indices, masks)
    )
    return aten.index_put.default(base, list(chain.from_iterable(groups)), values, accumulate)


def _element(item: Any, index: int) -> Any:
    """A tensor with a dimension holds one number for each tensor of the lists."""
    is_shared = item.dim() == 0 if isinstance(item, Tensor) else not isinstance(item, list | tuple)
    return item if is_shared else item[index]


def _one_by_one(op: OpOverload) -> Callable[..., Any] | None:
    """A foreach operator, as the same operator on each tensor."""
    name = facts_of(op).name.removeprefix("_foreach_")
    single = _FOREACH_FORMS.get(name) or getattr(torch, name, None)
    if name == facts_of(op).name or single is None:
        return None

    def rule(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = next(len(item) for item in args if isinstance(item, list | tuple))
        return [single(*(_element(item, index) for item in args), **kwargs) for index in range(count)]

    return rule


def _copy(old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    return new.to(old.dtype).expand(old.shape).clone()


_FOREACH_FORMS: dict[str, Callable[..., Tensor]] = {
    "addcmul": lambda base, first, second, value=1: base + value * first * second,
    "addcdiv": lambda base, first, second, value=1: base + value * first / second,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda base, order=2, dtype=None: torch.linalg.vector_norm(base, order, dtype=dtype),
    "zero": torch.zeros_like,
    "copy": _copy,
}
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
    aten.copy.default: _copy,
    # ONNX Runtime's `MatMulInteger` saturates on some processors.
    aten._int_mm.default: lambda first, second: first.int() @ second.int(),
    aten.cross_entropy_loss.default: aten.cross_entropy_loss.default.decompose,
    aten.index_put.default: _index_put,
    **dict.fromkeys([aten.squeeze.dim, aten.squeeze_copy.dim], _squeeze),
    **dict.fromkeys([aten.add.Tensor, aten.maximum.default], _logical(torch.logical_or)),
    **dict.fromkeys([aten.mul.Tensor, aten.minimum.default], _logical(torch.logical_and)),
    aten.scatter.src: _scatter_of_equal_shapes(aten.scatter.src),
    aten.scatter_add.default: _scatter_of_equal_shapes(aten.scatter_add.default),
    aten.scatter_reduce.two: _scatter_reduce,
}
_IGNORED_ARGUMENTS = {
    aten.avg_pool2d.default: "divisor_override",
    aten.avg_pool3d.default: "divisor_override",
    aten._upsample_bilinear2d_aa.default: "align_corners",
    aten._upsample_bicubic2d_aa.default: "align_corners",
}
"""The translator accepts these, and computes something else."""


class _Table(Mapping[Any, Callable[..., Any]]):
    """Finds a rule when it is asked for one. Listing them all takes longer than a small export."""

    def __getitem__(self, op: OpOverload) -> Callable[..., Any]:
        rule = _OWN_RULES.get(op)
        if rule is None and not onnx.translates(op):
            rule = _one_by_one(op) or onnx.decomposition_of(op) or (op.decompose if facts_of(op).composite else None)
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
        argument = _IGNORED_ARGUMENTS.get(node.op)
        is_ignored = argument is not None and facts_of(node.op).argument(argument, node.args, node.kwargs)
        is_known = onnx.translates(node.op) or onnx.is_assertion(node.op)
        # Lowering leaves `as_strided` only to read the memory around an input.
        if is_ignored or not is_known or node.op is aten.as_strided.default:
            cause = f"ONNX has no form of {node.op}{f' with `{argument}`' if is_ignored else ''}."
            raise CaptureError(
                f"{located(cause, node.origin)}\nWrite it with other operators, or use torchpure.export."
            )
        for body in items_in(node.args, Graph):
            _check(body)
