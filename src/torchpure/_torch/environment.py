"""A `ShapeEnv` that remembers what user code asked of its symbols, and can answer as if a size were 0 or 1."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.export import dynamic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRangeError, ValueRanges

from torchpure.ir.branches import answer_that_goes_on
from torchpure.ir.origin import Frame, is_machinery

IntegerWrapper: Any = dynamic_shapes._IntWrapper
GENERIC = 2
"""A trace takes each size to be at least this, so that no size broadcasts or empties a tensor."""
MOST_COMPARISONS = 4
_REMEMBERING = [m for m in vars(ShapeEnv).values() if hasattr(m, "cache_info") and m.cache_info().maxsize is None]
"""These would keep every environment alive."""


class Environment(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(duck_shape=False, prefer_deferred_runtime_asserts_over_guards=False)
        for method in _REMEMBERING:
            method.cache_clear()
        self.decisions: dict[Any, Any] = {}
        """What user code was told, also where that needed no guard."""
        self.lines: dict[Any, Frame] = {}
        """For a guard: the user's line that led to it."""
        self.smallest: dict[Any, int] = {}
        """The sizes below `GENERIC` that the trace has been shown to serve."""
        self.strides: list[Any] = []
        """The symbols that stand for gaps between an input's rows."""
        self._pretended: dict[Any, Any] | None = None

    def new_size(self, name: str, example: int, low: int, high: int | None, may_be_zero: bool = False) -> Any:
        source = ConstantSource(f"{name}_{len(self.var_to_range)}")
        positive = None if may_be_zero else True
        symbol = self.create_symbol(
            example, source, DimDynamic.DYNAMIC, None, positive, do_not_specialize_zero_one=True
        )
        self.var_to_range[symbol] = ValueRanges(-int_oo if low < 0 else low, int_oo if high is None else high)
        return self.create_symintnode(symbol, hint=example)

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        asker: FrameType = sys._getframe(1)
        while asker.f_back is not None and asker.f_globals.get("__name__") in _SYMBOL_MODULES:
            asker = asker.f_back
        # A norm layer raises for a size of 1, in Python, as user code might.
        from_user = not is_machinery(asker.f_code.co_filename) or asker.f_code.co_name.startswith("_verify_")
        if from_user and self._pretended is not None and sym_node.hint is not None:
            return sym_node._expr.xreplace(self._pretended)
        if sym_node.hint is None and sym_node.pytype is bool and _is_plain_test(*args, **kwargs):
            claim = answer_that_goes_on(asker)
            if claim is not None:
                expression = sym_node.expr if claim else sympy.Not(sym_node.expr)
                return claim == bool(self.guard_or_defer_runtime_assert(expression, "the program would raise"))
        count = len(self.guards)
        answer = super().evaluate_sym_node(sym_node, *args, **kwargs)
        if from_user:
            self.decisions[sym_node._expr] = answer
        for guard in self.guards[count:]:
            user = _user_frame(asker)
            self.lines[guard.expr] = Frame(user.f_code.co_filename, user.f_lineno, user.f_code.co_name)
        return answer

    def get_implications(self, claim: Any) -> Any:  # type: ignore[override]
        """PyTorch brings a claim into conjunctive form, which takes exponential time."""
        if len(claim.atoms(sympy.Rel)) > MOST_COMPARISONS:
            return (claim, sympy.true), (sympy.Not(claim), sympy.false)
        return super().get_implications(claim)

    def _refine_ranges(self, guard: Any) -> None:
        """PyTorch may solve a guard for a range that is empty. The guard is checked without that too."""
        with suppress(ValueRangeError):
            super()._refine_ranges(guard)

    def _update_var_to_range(self, symbol: Any, *args: Any, **kwargs: Any) -> None:
        """An example of size 1 lies outside the range that the trace assumes."""
        example = self.backed_var_to_val.get(symbol)
        if example is None or not example.is_Integer or example in self.var_to_range.get(symbol, [example]):
            return super()._update_var_to_range(symbol, *args, **kwargs)
        del self.backed_var_to_val[symbol]
        try:
            super()._update_var_to_range(symbol, *args, **kwargs)
        finally:
            self.backed_var_to_val[symbol] = example

    def at(self, sizes: dict[Any, int]) -> dict[Any, Any]:
        """A value for every symbol: these, those that follow from them, and otherwise the trace's examples."""
        values = {**self.backed_var_to_val, **{symbol: sympy.Integer(size) for symbol, size in sizes.items()}}
        return values | {symbol: self.replace(symbol).xreplace(values) for symbol in self.replacements}

    @contextmanager
    def pretending(self, values: dict[Any, Any]) -> Iterator[None]:
        """User code gets its answers from these values, and nothing new may be assumed."""
        with _PRETENDING:
            comparisons = {name: getattr(torch.SymInt, name) for name in _COMPARISONS}
            self._pretended, self._error_on_new_guards = values, True
            for name, compare in comparisons.items():
                setattr(torch.SymInt, name, self._answering_at_once(compare))
            try:
                yield
            finally:
                self._pretended, self._error_on_new_guards = None, False
                for name, compare in comparisons.items():
                    setattr(torch.SymInt, name, compare)

    def _answering_at_once(self, compare: Any) -> Any:
        """`size > 1 and other` would hand on a false SymBool, where an integer gives a bool."""

        def answer(size: Any, other: Any) -> Any:
            result = compare(size, other)
            ours = isinstance(result, torch.SymBool) and getattr(result.node, "shape_env", None) is self
            if ours and result.node.hint is not None and not is_machinery(sys._getframe(1).f_code.co_filename):
                return bool(result.node._expr.xreplace(self._pretended))
            return result

        return answer


_PRETENDING = threading.RLock()
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_SYMBOL_MODULES = ("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.recording")


def _is_plain_test(size_oblivious: bool = False, fallback_value: bool | None = None) -> bool:
    return not size_oblivious and fallback_value is None


def _user_frame(frame: FrameType) -> FrameType:
    while frame.f_back is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def kind_of_hint(declared: Any) -> str | None:
    """ "AUTO", "DYNAMIC" or "STATIC" for `Dim.AUTO` and its kin."""
    return declared.type.name if isinstance(declared, dynamic_shapes._DimHint) else None


def bounds_of(declared: Any) -> tuple[int, int | None]:
    return declared.min or 0, None if declared.max is None or declared.max is int_oo else int(declared.max)
