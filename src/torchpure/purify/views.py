"""Views in a pure graph, where no value may depend on a stride: how each is read, and how it is undone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import vmap_randomness
from torchpure._torch.symbols import Size, surely_equal
from torchpure.ir.graph import Value
from torchpure.layout.layout import Layout, inverse_permutation
from torchpure.ops.builder import Builder
from torchpure.ops.shape_rules import wrapped

aten = torch.ops.aten
MOST_ELEMENTS = 1 << 62
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default, aten.reshape.default)
IDENTITIES = (aten.alias.default, aten.detach.default, aten.lift_fresh.default)
_SIGN_FLIPS = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
_REINTERPRETATIONS = (aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
_NOT_INDEXED = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    torch.float8_e8m0fnu: torch.int8,
}
"""`index_put` has no kernel for these, and moves their bits as those."""
SPECIAL = frozenset({*RESHAPES, *IDENTITIES, *_SIGN_FLIPS, *_REINTERPRETATIONS, aten.as_strided.default})


def read_view(builder: Builder, op: OpOverload, parent: Value, args: Sequence[Any], shape: Sequence[Size]) -> Any:
    """`as_strided` takes a flat parent, and the window's layout and first index."""
    if op in RESHAPES:
        return builder.reshape(parent, shape, args[0] if args else None)
    if op in IDENTITIES:
        return parent
    if op in _SIGN_FLIPS:
        return _flip_signs(builder, op, parent)
    if op is aten.as_strided.default:
        return _read_window(builder, parent, *args)
    if op in _REINTERPRETATIONS:
        return _reinterpret(builder, op, parent, args)
    return builder.call(op, parent, *args)


def _flip_signs(builder: Builder, op: OpOverload, value: Value) -> Value:
    if op is aten._neg_view.default and value.layout.dtype.is_complex:  # Complex `neg` may lose the sign of a zero.
        parts = _flip_signs(builder, op, _reinterpret(builder, aten.view_as_real.default, value, ()))
        return _reinterpret(builder, aten.view_as_complex.default, parts, ())
    result: Value = builder.call(_SIGN_FLIPS[op], value)
    return result


def _reinterpret(builder: Builder, op: OpOverload, value: Value, args: Sequence[Any]) -> Value:
    layout = value.layout
    if args and args[0] == layout.dtype:
        return value
    regroups = op is aten.view_as_complex.default or (bool(args) and args[0].itemsize != layout.dtype.itemsize)
    if regroups and args and surely_equal(layout.count, 0):  # No copy would give it the strides that `view` asks for.
        shape = [*layout.shape[:-1], layout.shape[-1] * layout.dtype.itemsize // args[0].itemsize]
        empty: Value = builder.call(aten.zeros.default, shape, dtype=args[0], device=layout.device)
        return empty
    # Regrouping bytes needs adjacent, aligned elements. Even a value that is no view can have an offset.
    if layout.has_sign or regroups:
        value = builder.packed(value)
    if op is aten.view_as_complex.default and value.differentiable:
        value = builder.call(aten.cat.default, [value], -1)  # As below, for the second derivative.
    result: Value = builder.call(op, value, *args)
    if op is aten.view_as_real.default and result.differentiable:
        # Its derivative rejects some offsets and strides of a gradient, and that of a slice makes a new one.
        result = builder.call(aten.slice_copy.Tensor, result, -1, 0, 2)
    return result


def _read_window(builder: Builder, flat: Value, layout: Layout, first: Size) -> Value:
    """Each `unfold` splits off one dimension, and leaves beside each index the span that the others need."""
    if layout.symbolic:  # `unfold` takes no symbols.
        gathered: Value = builder.call(aten.index.Tensor, flat, [_indices(builder, layout, first)])
        return gathered
    dims = [dim for dim in layout.order if dim in layout.long_dims]
    span = layout.span
    value = builder.slice(flat, 0, first, first + span)
    for position, dim in enumerate(dims):
        span = span - (layout.shape[dim] - 1) * layout.strides[dim]
        if position == len(dims) - 1:
            value = builder.slice(value, position, 0, value.layout.shape[-1], layout.strides[dim])
        else:
            value = builder.call(aten.unfold.default, value, position, span, layout.strides[dim])
    return builder.reshape(builder.permute(value, inverse_permutation(dims)), layout.shape)


def _numbered(builder: Builder, count: Size, device: torch.device) -> Value:
    numbers: Value = builder.call(aten.arange.default, count, dtype=torch.int64, device=device)
    return numbers


def _indices(builder: Builder, layout: Layout, first: Size) -> Value:
    """Where each element of a window lies in a flat tensor."""
    indices: Value = builder.call(
        aten.full.default, [1] * len(layout.shape), first, dtype=torch.int64, device=layout.device
    )
    for dim in layout.long_dims:
        steps = builder.call(aten.mul.Tensor, _numbered(builder, layout.shape[dim], layout.device), layout.strides[dim])
        shape = [size if other == dim else 1 for other, size in enumerate(layout.shape)]
        indices = builder.call(aten.add.Tensor, indices, builder.reshape(steps, shape))
    return indices


def _write_window(builder: Builder, old: Value, new: Value, layout: Layout, first: Size) -> Value:
    count, dtype = old.layout.shape[0], old.layout.dtype
    if dtype in _NOT_INDEXED and not (old.differentiable or new.differentiable):
        old, new = (_reinterpret(builder, aten.view.dtype, value, (_NOT_INDEXED[dtype],)) for value in (old, new))
        return _reinterpret(builder, aten.view.dtype, _write_window(builder, old, new, layout, first), (dtype,))
    indices = builder.reshape(_indices(builder, layout, first), [layout.count])
    values = builder.reshape(new, [layout.count])
    if not (layout.overlaps_itself and new.differentiable):
        result: Value = builder.call(aten.index_put.default, old, [indices], values)
        return result
    # Several elements land on one place, and only one of them may get its gradient.
    nobody = builder.call(aten.full.default, [count], -1, dtype=torch.int64, device=layout.device)
    owners = builder.call(aten.index_put.default, nobody, [indices], _numbered(builder, layout.count, layout.device))
    chosen = builder.call(aten.index.Tensor, values, [owners])
    merged: Value = builder.call(aten.where.self, builder.call(aten.ge.Scalar, owners, 0), chosen, old)
    return merged


def _write_slice(builder: Builder, old: Value, new: Value, dim: int, start: Any, stop: Any, step: Size) -> Value:
    if isinstance(stop, int) and stop > MOST_ELEMENTS and vmap_randomness():  # There it would list every index.
        stop = old.layout.shape[dim]
    arguments = (dim, start, stop) if surely_equal(step, 1) else (dim, start, stop, step)
    result: Value = builder.call(aten.slice_scatter.default, old, new, *arguments)
    return result


def _write_select(builder: Builder, old: Value, new: Value, dim: int, index: Size) -> Value:
    if vmap_randomness():  # There `select_scatter` multiplies the gradient by the size.
        index = wrapped(index, old.layout.shape[dim])
        return _write_slice(builder, old, builder.call(aten.unsqueeze.default, new, dim), dim, index, index + 1, 1)
    result: Value = builder.call(aten.select_scatter.default, old, new, dim, index)
    return result


def scatter(builder: Builder, op: OpOverload, old: Value, new: Value, args: Sequence[Any]) -> Value:
    """The parent's value once a view of a part of it is written."""
    layout = old.layout
    if not (layout.dtype.is_complex and (old.differentiable or new.differentiable)) or op is aten.as_strided.default:
        return SCATTERS[op](builder, old, new, *args)
    # The scatter operators have no derivative for complex numbers.
    numbers = _numbered(builder, layout.count, layout.device)
    indices = builder.call(op, builder.reshape(numbers, layout.shape), *args)
    flat: Value = builder.call(aten.index_put.default, builder.reshape(old, [layout.count]), [indices], new)
    return builder.reshape(flat, layout.shape)


SCATTERS: dict[OpOverload, Callable[..., Value]] = {
    aten.select.int: _write_select,
    aten.diagonal.default: lambda builder, *args: builder.call(aten.diagonal_scatter.default, *args),
    aten.slice.Tensor: _write_slice,
    aten.as_strided.default: _write_window,
}
"""Views of a part. Each takes the parent's old value, the view's new value and the view's arguments."""


def undo_view(
    builder: Builder, op: OpOverload, new: Value, args: Sequence[Any], shape: Sequence[Size], dtype: torch.dtype
) -> Value:
    """For a view of a whole parent of this shape and dtype: the parent's new value."""
    if op is aten.permute.default:
        return builder.permute(new, inverse_permutation(args[0]))
    if op is aten.view.dtype:
        return _reinterpret(builder, op, new, (dtype,))
    result: Value = read_view(builder, _INVERSES[op], new, (), shape)
    return result


_INVERSES = {
    aten.reshape.default: aten.reshape.default,
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    **{op: op for op in _SIGN_FLIPS},
}
INVERTIBLE = frozenset({*SCATTERS, *_INVERSES, aten.permute.default, aten.view.dtype})
