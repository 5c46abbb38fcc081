"""Records `torch.cond`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import higher_order
from torchpure._torch.higher_order import new_size, path_to_size, symbols_in
from torchpure._torch.symbols import Size, expression_of, key_of, surely_equal
from torchpure.layout.layout import Layout
from torchpure.ops import control
from torchpure.tracing.control.bodies import (
    Function,
    add_call,
    close_over,
    forbid_writes,
    new_handle,
    record_body,
    storages_made_by,
)
from torchpure.tracing.control.numbers import Boxes, is_number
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
    if first.spec == second.spec and (positions := _differing_numbers(first.items, second.items)):
        boxes = Boxes(positions)
        one, other = (lambda *args, run=run: boxes.packed(run(*args)) for run in (if_true, if_false))
        return boxes.unpacked(cond(recorder, predicate, one, other, operands))
    if first.spec != second.spec or not first.result.is_like(second.result):
        raise recorder.refusal("The branches of torch.cond return different things.", "Give them one structure.")
    # What both branches return from outside needs no result of the operator.
    pairs = list(zip(first.result.handles, second.result.handles))
    differing = [(one, other) for one, other in pairs if one is not other]
    first.body.outputs, second.body.outputs = ([pair[side] for pair in differing] for side in (0, 1))
    merger = _Merger(recorder, close_over(first, second))
    results = [merger.merge(position, one.layout, other.layout) for position, (one, other) in enumerate(differing)]
    args = (_operand(recorder, predicate), first.body, second.body, merger.free)
    call = add_call(recorder, higher_order.cond, args, results, merger.bindings)
    for branch in (first, second):
        for output, result in zip(branch.body.outputs, results):
            if not branch.is_fresh(output, branch.body.outputs):
                forbid_writes(branch.body, [output, result])
    merged = iter(results)
    handles = [one if one is other else next(merged) for one, other in pairs]
    return results_of(recorder, call, first, handles, [*first.used, *second.used])


def under_vmap(recorder: Recorder, *args: Any) -> Any:
    """Each sample has its own predicate, so both branches run."""
    start = len(recorder.trace.nodes)
    result = control.cond(*args)
    calls = recorder.trace.nodes[start:]
    made = storages_made_by(calls)
    if any(handle.storage not in made for call in calls for handle in call.written):
        raise recorder.refusal("Under vmap, a branch writes to a tensor from outside it.", "Return the new value.")
    return result


def _differing_numbers(first: Sequence[Any], second: Sequence[Any]) -> set[int]:
    return {
        position
        for position, (one, other) in enumerate(zip(first, second))
        if is_number(one) and is_number(other) and (type(one), key_of(one)) != (type(other), key_of(other))
    }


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


class _Merger:
    """Describes a result that may be either branch's. A size on which they disagree gets a new symbol."""

    def __init__(self, recorder: Recorder, free: list[Any]) -> None:
        self.recorder, self.free = recorder, free
        self.bindings: dict[Any, Any] = {}

    def merge(self, position: int, one: Layout, other: Layout) -> Handle:
        if (one.dtype, one.device, len(one.shape)) != (other.dtype, other.device, len(other.shape)):
            raise self.recorder.refusal(
                f"One branch of torch.cond returns {one} on {one.device} where the other returns {other} on "
                f"{other.device}.",
                "Give them one dtype, rank and device.",
            )
        if one is not other:
            sizes = enumerate(zip(one.shape, other.shape))
            shape = [a if surely_equal(a, b) else self._new_size(position, dim) for dim, (a, b) in sizes]
            one = Layout.make(one.dtype, one.device, shape)
        return new_handle(self.recorder, one, self.free)

    def _new_size(self, position: int, dim: int) -> Size:
        symbol = new_size(self.recorder.trace.shapes.environment)
        self.bindings[expression_of(symbol)] = path_to_size(position, dim)
        return symbol
