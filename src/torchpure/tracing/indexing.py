"""Indexing by symbols. PyTorch's own code asks for their values, which pins a size or fails on one from data."""

from typing import Any

import torch

from torchpure._torch.dispatch import is_batched
from torchpure.tracing import literals
from torchpure.tracing.standin import StandIn

aten = torch.ops.aten
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


def _is_number_tensor(item: Any) -> bool:
    return type(item) is StandIn and item.dim() == 0 and item.dtype in _INTEGERS


def _is_list_of_symbols(item: Any) -> bool:
    return type(item) is list and set(map(type, item)) - {int} == {torch.SymInt}


def _is_symbolic(item: Any) -> bool:
    if type(item) is slice:
        return _is_symbolic(item.start) or _is_symbolic(item.stop) or _is_symbolic(item.step)
    return type(item) is torch.SymInt or _is_number_tensor(item) or _is_list_of_symbols(item)


def has_symbols(index: Any) -> bool:
    return any(map(_is_symbolic, index)) if type(index) is tuple else _is_symbolic(index)


def is_batched_number(item: Any) -> bool:
    """Under `vmap` such an index has no one value, so eager takes it as a tensor."""
    return _is_number_tensor(item) and item.recorder.without_trace(is_batched, (item,), {}, "", "")


def _resolved(item: Any) -> Any:
    if type(item) is slice:
        return slice(*map(_resolved, (item.start, item.stop, item.step)))
    if _is_list_of_symbols(item):
        return literals.make(torch.tensor, item)
    return item.item() if _is_number_tensor(item) else item


def _dims_taken_by(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, list) or hasattr(item, "__array_interface__"):
        item = torch.as_tensor(item, device="meta")
    is_mask = isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)
    return int(item.dim()) if is_mask else 1


def _dims_of_each(tensor: torch.Tensor, items: list[Any]) -> list[int]:
    taken = list(map(_dims_taken_by, items))
    if sum(taken) > tensor.dim():
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    return [tensor.dim() - sum(taken) if item is Ellipsis else count for item, count in zip(items, taken)]


def items_of(index: Any) -> list[Any]:
    return list(index) if type(index) is tuple else [index]


def by_operator(tensor: torch.Tensor, index: Any, *assigned: Any) -> Any:
    """Reads or assigns. For an index with a batched number, whose value C++ would ask a stand-in for."""
    items = [item if is_batched_number(item) else _resolved(item) for item in items_of(index)]
    basic: list[Any] = []
    indices: list[torch.Tensor | None] = []
    for item, count in zip(items, _dims_of_each(tensor, items)):
        if item is None or item is Ellipsis or isinstance(item, slice | int | torch.SymInt):
            basic.append(item)
            indices += [None] * (1 if item is None else 0 if isinstance(item, int | torch.SymInt) else count)
        else:
            basic += [slice(None)] * count
            indices.append(torch.as_tensor(item))
    view = tensor[tuple(basic)]
    if not assigned:
        return aten.index.Tensor(view, indices)
    aten.index_put_.default(view, indices, torch.as_tensor(assigned[0], dtype=tensor.dtype, device=tensor.device))
    return None


def without_symbols(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A view and an index that select the same elements. The view has taken each symbolic integer and slice."""
    items = list(map(_resolved, items_of(index)))
    taken = _dims_of_each(tensor, items)
    for position, item in reversed(list(enumerate(items))):
        dim = sum(taken[:position])
        if type(item) is torch.SymInt:
            tensor = aten.select.int(tensor, dim, items.pop(position))
        elif type(item) is slice and _is_symbolic(item):
            tensor = aten.slice.Tensor(tensor, dim, item.start, item.stop, 1 if item.step is None else item.step)
            items[position] = slice(None)
    return tensor, tuple(items)
