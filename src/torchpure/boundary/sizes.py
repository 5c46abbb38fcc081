"""Checks a call's sizes against all that the trace assumed of its symbols."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchpure._torch import expressions
from torchpure.errors import GuardError
from torchpure.tracing.trace import Trace

Reader = Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]


class _Seen(NamedTuple):
    """A number that a call supplies, and the expression that it must equal."""

    name: str
    read: Reader
    expression: Any


class SizeGuard:
    def __init__(self, trace: Trace, names: Sequence[str]) -> None:
        seen = [
            _Seen(f"argument {index}", lambda parts, numbers, index=index: numbers[index], _form(number))  # type: ignore[misc]
            for index, number in enumerate(trace.numbers)
        ]
        for describe in (_size, _stride):
            for index, (handle, name) in enumerate(zip(trace.inputs, names)):
                seen += filter(
                    None, (describe(index, name, handle.layout, dim) for dim in range(len(handle.layout.shape)))
                )
        self.sources: list[tuple[str, Reader, int, int]] = []
        self.names: dict[str, str] = {}
        for name, read, expression in seen:
            line = expressions.as_line(expression)
            if line is not None and str(line[0]) not in self.names:
                self.names[str(line[0])] = name if expression.is_Symbol else f"{name}, which is {expression}"
                self.sources.append((str(line[0]), read, line[1], line[2]))
        self.equalities = [(name, read, expression, _compiled(expression)) for name, read, expression in seen]
        self.environment = trace.shapes.environment
        self.known_guards = -1
        self.conditions: list[tuple[Any, Any, str]] = []

    def _update(self) -> None:
        """A compiler, or the trace of a backward pass, may assume more of the same symbols."""
        conditions = expressions.assumptions(self.environment, set(self.names))
        self.conditions = [(condition, _compiled(condition), line) for condition, line in conditions]
        self.known_guards = len(self.environment.guards)

    def check(self, parts: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        if self.known_guards != len(self.environment.guards):
            self._update()
        sizes: dict[str, Any] = {}
        for symbol, read, slope, constant in self.sources:
            found = read(parts, numbers)
            sizes[symbol] = (
                1 if found is None else found if (slope, constant) == (1, 0) else (found - constant) // slope
            )
        for name, read, expression, code in self.equalities:
            found = read(parts, numbers)
            if found is not None and found != (expected := eval(code, _FUNCTIONS, sizes)):
                raise GuardError(f"{name}: expected {expected}, but got {found}{self._legend(expression, sizes)}.")
        for condition, code, line in self.conditions:
            if not _holds(code, sizes):
                raise GuardError(
                    f"Expected {expressions.as_python(condition)}{self._legend(condition, sizes)}.{line} "
                    "Capture again with such sizes."
                )

    def _legend(self, expression: Any, sizes: dict[str, Any]) -> str:
        symbols = sorted(map(str, expression.free_symbols))
        return "".join(f", where {symbol} is {self.names[symbol]} and got {sizes[symbol]}" for symbol in symbols)


_FUNCTIONS = {"math": math, "torch": torch}


def _holds(code: Any, sizes: dict[str, Any]) -> bool:
    try:
        return bool(eval(code, _FUNCTIONS, sizes))
    except ZeroDivisionError:  # The trace never met a divisor of zero.
        return False


def _compiled(expression: Any) -> Any:
    return compile(expressions.as_python(expression), "<size guard>", "eval")


def _form(number: Any) -> Any:
    return expressions.forms_of(number)[-1]


def _size(index: int, name: str, layout: Any, dim: int) -> _Seen | None:
    if isinstance(layout.shape[dim], int):
        return None
    return _Seen(f"{name}.shape[{dim}]", lambda parts, _: parts[index].shape[dim], _form(layout.shape[dim]))


def _stride(index: int, name: str, layout: Any, dim: int) -> _Seen | None:
    """A stride means nothing along a dimension of one element, or in an empty tensor."""
    if isinstance(layout.strides[dim], int):
        return None

    def read(parts: Sequence[torch.Tensor], _: Any) -> Any:
        tensor = parts[index]
        return tensor.stride(dim) if tensor.shape[dim] > 1 and tensor.numel() else None

    return _Seen(f"{name}.stride({dim})", read, _form(layout.strides[dim]))
