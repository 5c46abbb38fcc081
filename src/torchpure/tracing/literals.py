"""`torch.tensor` of data that holds symbols or tensors. C++ would ask for their values."""

from collections.abc import Callable
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed

_BLANKS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_Variables = dict[tuple[int, ...], Any]


def make(constructor: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """The constructor gets blanks in their places, so that it decides the shape and dtype and raises its errors."""
    variables: _Variables = {}
    given = (item if isinstance(item, torch.Tensor) else _with_blanks(item, (), variables) for item in args)
    result = constructor(*given, **kwargs)
    if type(result) is torch.Tensor and constructor is torch.asarray:
        result = torch.ops.aten.lift_fresh.default(result)  # For a buffer, it does not say that the tensor is new.
    for index, item in variables.items():
        if isinstance(item, torch.Tensor):
            result[index].copy_(item.detach().reshape(()))
        else:
            result[index].fill_(item)
    return result


def _with_blanks(data: Any, index: tuple[int, ...], variables: _Variables) -> Any:
    if isinstance(data, list | tuple):
        return [_with_blanks(item, (*index, position), variables) for position, item in enumerate(data)]
    if type(data) in _BLANKS:
        variables[index] = data
        return _BLANKS[type(data)]
    if isinstance(data, torch.Tensor):
        variables[index] = data
        shape = [int(size) for size in data.shape]
        with undisturbed():
            return torch.zeros((), dtype=data.dtype, device="cpu").expand(shape)
    return data
