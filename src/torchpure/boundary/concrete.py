"""The numbers that a trace's symbols stand for in one call."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from torchpure._torch.symbols import SYMBOLIC, expression_of
from torchpure.errors import GuardError
from torchpure.ir.graph import map_nest
from torchpure.layout.layout import Layout
from torchpure.tracing.trace import Handle


def _is_symbol(number: Any) -> bool:
    return type(number) is torch.SymInt and bool(expression_of(number).is_Symbol)


class Concrete:
    def __init__(self, handles: Sequence[Handle], parts: Sequence[torch.Tensor]) -> None:
        self.handles, self.parts = handles, parts

    @cached_property
    def sizes(self) -> dict[Any, Any]:
        """A gap between rows has a symbol of its own. A size comes last, since a stride may be one of those too."""
        given = [(handle.layout, part) for handle, part in zip(self.handles, self.parts) if handle.layout.symbolic]
        strides = [pair for layout, part in given for pair in zip(layout.strides, part.stride())]
        sizes = [pair for layout, part in given for pair in zip(layout.shape, part.shape)]
        free = [(symbol, stride) for symbol, stride in strides if _is_symbol(symbol)]
        return {expression_of(symbol): number for symbol, number in free + sizes if type(symbol) is torch.SymInt}

    def __call__(self, nest: Any) -> Any:
        return map_nest(nest, SYMBOLIC, self._number)

    def layout(self, layout: Layout) -> Layout:
        return layout.reshaped(self(layout.shape), self(layout.strides)) if layout.symbolic else layout

    def _number(self, symbol: Any) -> Any:
        if not all(isinstance(size, int) for size in self.sizes.values()):
            return symbol  # The call is itself being traced, with these symbols.
        expression = expression_of(symbol).subs(self.sizes)
        if not expression.is_Integer:
            raise GuardError(f"The size {expression} does not follow from the inputs' sizes. Capture with static ones.")
        return int(expression)
