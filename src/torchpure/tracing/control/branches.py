"""Records `torch.cond`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import higher_order
from torchpure._torch.higher_order import Path, new_integer, path_to, symbols_in
from torchpure._torch.symbols import Size, expression_of, key_of, surely_equal
from torchpure.layout.layout import Layout
from torchpure.tracing.control.bodies import (
    Function,
    Recorded,
    add_call,
    close_over,
    forbid_writes,
    new_handle,
    record_body,
)
from torchpure.tracing.control.results import results_of
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def cond(recorder: Recorder, predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, torch.SymInt | torch.SymFloat):
        predicate = predicate != 0
    if not isinstance(predicate, torch.Tensor | torch.SymBool) or _is_settled(predicate):
        return (if_true if predicate else if_false)(*operands)
    predicate = as_predicate(recorder, predicate)
    first, second = (record_body(recorder, function, operands) for function in (if_true, if_false))
    if (first.spec, first.result.structure) != (second.spec, second.result.structure):
        raise recorder.refusal("The branches of torch.cond return different things.", "Give them one structure.")
    pairs = list(zip(first.result.leaves, second.result.leaves))
    differing = [position for position, pair in enumerate(pairs) if not _is_shared(*pair)]
    for branch in (first, second):
        branch.body.outputs = [branch.body.outputs[position] for position in differing]
    merger = _Merger(recorder, first, second)
    results = [merger.merge(index, *pairs[position]) for index, position in enumerate(differing)]
    args = (_operand(recorder, predicate), first.body, second.body, merger.free)
    call = add_call(recorder, higher_order.cond, args, results, merger.bindings)
    for branch in (first, second):
        for output, result in zip(branch.body.outputs, results):
            if isinstance(output, Handle) and not branch.is_fresh(output, branch.body.outputs):
                forbid_writes(branch.body, [output, result])
    leaves = dict(enumerate(first.result.leaves)) | dict(zip(differing, results))
    return results_of(recorder, call, first, list(leaves.values()), [*first.used, *second.used])


def _is_settled(predicate: Any) -> bool:
    return isinstance(predicate, torch.SymBool) and not symbols_in([predicate])


def as_predicate(recorder: Recorder, predicate: Any) -> Any:
    """A symbol, or a plain tensor of one bool."""
    if not isinstance(predicate, torch.Tensor):
        return predicate
    if predicate.numel() != 1:
        raise RuntimeError(f"Expected a predicate with one element, but got one of shape {tuple(predicate.shape)}")
    predicate = predicate if predicate.dtype is torch.bool else predicate != 0
    predicate = predicate.reshape(()) if predicate.dim() else predicate
    return predicate if isinstance(recorder.swap(predicate), StandIn) else predicate.item()


def _operand(recorder: Recorder, item: Any) -> Any:
    return recorder.handle_of(item) if isinstance(item, torch.Tensor) else item


def _is_shared(one: Any, other: Any) -> bool:
    """Whether both branches return one thing from outside, which then needs no result of the operator."""
    if isinstance(one, Handle) or isinstance(other, Handle):
        return one is other
    return type(one) is type(other) and key_of(one) == key_of(other)


class _Merger:
    """Describes a result that may be either branch's. Where they disagree on a number, it gets a new symbol."""

    def __init__(self, recorder: Recorder, first: Recorded, second: Recorded) -> None:
        self.recorder, self.free = recorder, close_over(first, second)
        self.bindings: dict[Any, Path] = {}

    def merge(self, position: int, one: Any, other: Any) -> Any:
        if isinstance(one, int | torch.SymInt) and isinstance(other, int | torch.SymInt):
            return self._new_symbol(position)
        if not isinstance(one, Handle) or not isinstance(other, Handle) or _kind(one) != _kind(other):
            one, other = (item.layout if isinstance(item, Handle) else item for item in (one, other))
            raise self.recorder.refusal(
                f"One branch of torch.cond returns {one} where the other returns {other}.",
                "Return tensors of one dtype, device and rank, or integers.",
            )
        layout = one.layout
        if layout is not other.layout:
            sizes = enumerate(zip(layout.shape, other.layout.shape))
            shape = [a if surely_equal(a, b) else self._new_symbol(position, dim) for dim, (a, b) in sizes]
            layout = Layout.make(layout.dtype, layout.device, shape)
        return new_handle(self.recorder, layout, self.free)

    def _new_symbol(self, position: int, dim: int | None = None) -> Size:
        symbol = new_integer(self.recorder.trace.shapes.environment, size=dim is not None)
        self.bindings[expression_of(symbol)] = path_to(position, dim)
        return symbol


def _kind(handle: Handle) -> tuple[Any, ...]:
    return handle.layout.dtype, handle.layout.device, len(handle.layout.shape)
