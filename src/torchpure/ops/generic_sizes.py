"""Infers a symbolic call as a static one, with a large prime for each symbol, and reads the symbols back by factoring.

That spares sympy's work. It is sound for operators whose results' sizes are products of their operands' sizes, and
that ask only whether sizes are equal or divide each other: what holds of distinct primes holds of any sizes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import expressions
from torchpure._torch.symbols import SYMBOLIC, Size, environment_of, example_of, expression_of
from torchpure.ir.graph import Node, Value, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.facts import Facts
from torchpure.ops.results import Body, Inference, Result

_PRIMES = (1013, 1019, 1031, 1039, 1051, 1063)
_MULTIPLYING = frozenset(
    {
        *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "expand", "unsqueeze", "alias", "detach"),
        *("permute", "transpose", "t", "contiguous", "to", "type_as", "_to_copy", "clone", "dropout", "repeat"),
        *("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "embedding", "scaled_dot_product_attention"),
        *("layer_norm", "rms_norm", "batch_norm", "softmax", "log_softmax", "_softmax", "sum", "mean", "cumsum"),
        *("empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full", "where", "masked_fill"),
    }
)


class NotGeneric(Exception):
    """A size is no product of symbols."""


def applies_to(facts: Facts) -> bool:
    return facts.builtin and (facts.pointwise or facts.name in _MULTIPLYING)


class Primes:
    """For the symbols of one environment."""

    def __init__(self) -> None:
        self.symbols: dict[Any, tuple[int, torch.SymInt]] = {}
        self.codes: dict[Any, int] = {}
        self.sizes: dict[int, Size] = {}

    def encoded(self, nest: Any) -> Any:
        return map_nest(nest, (Value, int, *SYMBOLIC), self._encode)

    def _encode(self, item: Any) -> Any:
        if isinstance(item, Value):
            layout = item.layout
            coded = layout.reshaped(self.encoded(layout.shape), self.encoded(layout.strides))
            if not coded.dense and coded.order != layout.order:  # Strides with gaps have symbols of their own.
                raise NotGeneric
            return Value(coded)
        if isinstance(item, int):
            if item and any(item % prime == 0 for prime in _PRIMES):
                raise NotGeneric
            return item
        if not isinstance(item, torch.SymInt) or environment_of(item) is None or example_of(item) is None:
            raise NotGeneric
        key = expression_of(item)
        if key not in self.codes:
            factors = expressions.factors_of(item)
            if factors is None:
                raise NotGeneric
            code = self._encode(factors[0])
            for symbol in factors[1]:
                if symbol not in self.symbols:
                    if len(self.symbols) == len(_PRIMES):
                        raise NotGeneric
                    self.symbols[symbol] = _PRIMES[len(self.symbols)], expressions.size_for(item, symbol)
                code *= self.symbols[symbol][0]
            self.codes[key] = code
        return self.codes[key]

    def _size(self, code: int) -> Size:
        if isinstance(code, bool) or code < _PRIMES[0]:
            return code
        if code not in self.sizes:
            rest, product = code, None
            for prime, symbol in self.symbols.values():
                while rest % prime == 0:
                    rest, product = rest // prime, symbol if product is None else product * symbol
            self.sizes[code] = rest if product is None else product if rest == 1 else product * rest
        return self.sizes[code]

    def _layout(self, layout: Layout) -> Layout:
        return layout.reshaped(list(map(self._size, layout.shape)), list(map(self._size, layout.strides)))  # type: ignore[arg-type]

    def decoded(self, inference: Inference) -> Inference:
        def result(coded: Result) -> Result:
            return Result(self._layout(coded.layout), coded.viewed, self._size(int(coded.offset)))

        def call(coded: Node) -> Node:
            args: Sequence[Any] = map_nest(coded.args, int, self._size)
            return Node(coded.op, args, map_nest(coded.kwargs, int, self._size), coded.result, None)

        body = inference.body and Body(
            inference.body.operands, list(map(call, inference.body.calls)), inference.body.result
        )
        return Inference(map_nest(inference.result, Result, result), inference.whole, inference.effect, body=body)
