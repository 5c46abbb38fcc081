"""Python's own `max`, `min`, `math.pow` and `math.sqrt` ask a symbol for its value. These forms keep it a symbol."""

import builtins
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from torchpure._torch.symbols import SYMBOLIC

_SYMBOLS, _SEQUENCES = frozenset(SYMBOLIC), (list, tuple, torch.Size)
_INTEGERS, _FLOATS = {int, torch.SymInt}, {float, torch.SymFloat}


def _extreme(of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Among integers and floats together, the values would decide the result's type."""

    def extreme(*numbers: Any) -> Any:
        kinds = set(map(type, numbers))
        return reduce(of_two, numbers) if kinds <= _INTEGERS or kinds <= _FLOATS else NotImplemented

    return extreme


def _power(base: Any, exponent: Any) -> Any:
    return torch.sym_float(base) ** exponent


def _replacement(original: Callable[..., Any], symbolic: Callable[..., Any], wanted: Callable[[], Any]) -> Any:
    takes_a_sequence = original.__module__ == "builtins"

    def replacement(*args: Any, **kwargs: Any) -> Any:
        numbers = args[0] if takes_a_sequence and len(args) == 1 and type(args[0]) in _SEQUENCES else args
        if _SYMBOLS.isdisjoint(map(type, numbers)) or kwargs or not wanted():
            return original(*args, **kwargs)
        result = symbolic(*numbers)
        return original(*args) if result is NotImplemented else result

    replacement.__name__ = original.__name__
    return replacement


_FORMS: list[tuple[Any, str, Callable[..., Any]]] = [
    (builtins, "max", _extreme(torch.sym_max)),
    (builtins, "min", _extreme(torch.sym_min)),
    (math, "pow", _power),
    (math, "sqrt", torch.sym_sqrt),
]


def replacements(wanted: Callable[[], Any]) -> list[tuple[Any, str, Any]]:
    """`wanted` says whether the call at hand is the captured program's."""
    return [(owner, name, _replacement(getattr(owner, name), form, wanted)) for owner, name, form in _FORMS]
