"""Consults PyTorch's shape rules. Where one is known to err, or raises, the real kernel has the last word."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from torchpure._torch import fakes
from torchpure._torch.symbols import is_data_dependent_branch
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.layout.layout import Layout, contiguous_strides, inverse_permutation
from torchpure.ops import exceptions, rehearsal
from torchpure.ops.facts import Facts
from torchpure.ops.shape_rules import RULES


def fake_result(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Takes and returns fake tensors, inside their mode."""
    if facts.op in RULES and (result := RULES[facts.op](*args, **kwargs)) is not None:
        return result
    if not facts.builtin or facts.view or facts.written:
        return facts.op(*args, **kwargs)
    try:
        result = facts.op(*args, **kwargs)
    except Exception as error:
        return _instead_of(error, facts, *_described(args, kwargs))
    has_gaps = facts.name in exceptions.FOLLOW_STRIDES and torch.is_tensor(args[0]) and not Layout.of(args[0]).dense
    if facts.name in exceptions.DOUBTFUL_LAYOUTS or (
        (facts.pointwise or has_gaps) and _strides_can_differ(args, result)
    ):
        return _as_the_kernel_has_it(result, facts, *_described(args, kwargs))
    return result


def _described(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def describe(tensor: torch.Tensor) -> Value:
        return Value(Layout.of(tensor))

    return map_nest(args, torch.Tensor, describe), map_nest(kwargs, torch.Tensor, describe)


def _strides_can_differ(args: Sequence[Any], result: Any) -> bool:
    """Rules for pointwise operators agree with kernels where all operands are contiguous, and have elements."""
    return any(
        layout.empty or not layout.contiguous for layout in map(Layout.of, items_in([args, result], torch.Tensor))
    )


def _instead_of(error: Exception, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """The kernel's result, or eager's own error."""
    if isinstance(error, fakes.NEEDS_VALUES) or is_data_dependent_branch(error):
        possible = rehearsal.is_possible(facts, args, kwargs, rehearsal.LARGE)
        if not (possible and _is_sized_without_values(facts, args, kwargs)):
            raise error
    elif facts.depends_on_values or not rehearsal.is_possible(facts, args, kwargs):
        raise RuntimeError(*error.args) if type(error) is AssertionError else error
    try:
        real = rehearsal.rehearse(facts, args, kwargs)
    except rehearsal.KERNEL_ERRORS as eager_error:
        raise eager_error from None
    return map_nest(real, torch.Tensor, lambda tensor: _fake(Layout.of(tensor)))


def _is_sized_without_values(facts: Facts, args: Any, kwargs: dict[str, Any]) -> bool:
    if facts.name != "linalg_lstsq":
        return facts.name == "istft"
    # These drivers return residuals only for a tall matrix of full rank.
    rows, columns = (0, 0, *args[0].layout.shape)[-2:]
    return facts.argument("driver", args, kwargs) not in ("gelsd", "gelss") or bool(rows <= columns)


def _as_the_kernel_has_it(result: Any, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
    """A small call is rehearsed as it is. A miniature of any other gives the order of dimensions."""
    tensors = items_in([result], torch.Tensor)
    if any(tensor.device.type != "cpu" for tensor in tensors):
        return result
    exact = rehearsal.is_possible(facts, args, kwargs) and sum(t.numel() for t in tensors) <= rehearsal.SMALL
    if not exact and any(v.layout.without_repeats.overlaps_itself for v in rehearsal.operands_of(args, kwargs)):
        return result  # A miniature has no equal strides.
    try:
        real = rehearsal.rehearse(facts, *((args, kwargs) if exact else rehearsal.in_miniature(args, kwargs)))
    except rehearsal.KERNEL_ERRORS:
        return result

    def correct(fake: torch.Tensor, tensor: torch.Tensor | None) -> torch.Tensor:
        if fake is None or tensor is None:
            return fake
        ours, theirs = Layout.of(fake), Layout.of(tensor)
        if exact:
            return _fake(theirs)
        if ours.long_dims != theirs.long_dims or ours.order == theirs.order:
            return fake
        return _fake(_in_order(ours, theirs.order))

    return tuple(map(correct, result, real, strict=False)) if len(facts.returns) > 1 else correct(result, real)


def resized_layouts(facts: Facts, args: Any, kwargs: dict[str, Any], results: list[Layout]) -> list[Layout]:
    """What outs are resized to. Some kernels give them their twin's strides, and some make them contiguous."""
    if all(result.contiguous for result in results):
        return results
    args, kwargs = rehearsal.in_miniature(args, kwargs)
    kwargs |= {name: map_nest(kwargs[name], Value, lambda out: Value(out.layout.reshaped([0]))) for name in facts.outs}
    real: list[Layout] = []
    if rehearsal.is_possible(facts, args, kwargs):
        with suppress(*rehearsal.KERNEL_ERRORS):
            real = list(map(Layout.of, items_in([rehearsal.rehearse(facts, args, kwargs)], torch.Tensor)))
    if [layout.long_dims for layout in real] != [layout.long_dims for layout in results]:
        return results
    return [_in_order(result, other.order) for result, other in zip(results, real)]


def _in_order(layout: Layout, order: Sequence[int]) -> Layout:
    strides = contiguous_strides([layout.shape[dim] for dim in order])
    return layout.reshaped(layout.shape, [strides[dim] for dim in inverse_permutation(order)])


def _fake(layout: Layout) -> torch.Tensor:
    return layout.marked(torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device))
