"""Numbers pass through a branch or loop as tensors, which every consumer of PyTorch's operators can take."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torchpure._torch import pytree

_DTYPES: dict[type, torch.dtype] = {
    **dict.fromkeys([bool, torch.SymBool], torch.bool),
    **dict.fromkeys([int, torch.SymInt], torch.int64),
    **dict.fromkeys([float, torch.SymFloat], torch.float64),
}


def is_number(item: Any) -> bool:
    return type(item) in _DTYPES


class Boxes:
    """Puts the numbers at some positions of a flat sequence into tensors, and takes them out again."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions

    def pack(self, items: Sequence[Any]) -> list[Any]:
        return [
            torch.full((), item, dtype=_DTYPES[type(item)], device="cpu")
            if position in self.positions and is_number(item)
            else item
            for position, item in enumerate(items)
        ]

    def unpack(self, items: Sequence[Any]) -> list[Any]:
        return [item.item() if position in self.positions else item for position, item in enumerate(items)]

    def packed(self, result: Any) -> Any:
        return _on_leaves(self.pack, result)

    def unpacked(self, result: Any) -> Any:
        return _on_leaves(self.unpack, result)


def _on_leaves(function: Callable[[Sequence[Any]], Sequence[Any]], nest: Any) -> Any:
    items, spec = pytree.tree_flatten(nest)
    return pytree.tree_unflatten(function(items), spec)
