"""What the pass may assume of the program that a pure graph came from."""

import torch

from torchpure._torch import OpOverload
from torchpure.ir.graph import Node, Value
from torchpure.ops.facts import facts_of
from torchpure.passes.reinplace.regions import SCATTERED_VIEWS

# Beside views and elementwise calls: operators that no values of their operands can make fail.
_INFALLIBLE = frozenset(
    [
        "cat",
        "stack",
        "clone",
        "_to_copy",
        "to",
        "empty",
        "empty_like",
        "zeros",
        "zeros_like",
        "ones",
        "ones_like",
        "full",
        "full_like",
        "arange",
        "scalar_tensor",
        "fill",
        "zero",
        "copy",
        "linear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "mv",
        "dot",
        "sum",
        "mean",
        "amax",
        "amin",
        "linalg_vector_norm",
        "softmax",
        "_softmax",
        "layer_norm",
        "scaled_dot_product_attention",
        "convolution",
        "conv1d",
        "conv2d",
    ]
)
_DIVISIONS = ("div", "remainder", "fmod")


class Eager:
    """Knowing only the graph: every update was a write, and assertions are guards that come before all writes."""

    def is_write(self, node: Node) -> bool:
        """Whether a pure twin, a scatter or a join stands for a write."""
        return True

    def had_written(self, node: Node, position: int) -> bool:
        """Whether an error after this node would have left its write in the input at this position."""
        return True

    def out_operator(self, node: Node) -> OpOverload | None:
        """The overload by which eager put this call's result into an `out=`."""
        return None

    def is_guard(self, node: Node) -> bool:
        return isinstance(node.op, OpOverload) and "assert" in facts_of(node.op).name


def may_fail(node: Node) -> bool:
    if not isinstance(node.op, OpOverload):
        return any(isinstance(operand, Value) for operand in node.operands)
    facts = facts_of(node.op)
    if any(word in facts.name for word in _DIVISIONS):
        return not all(_is_inexact(value.layout.dtype) for value in node.results)
    harmless = facts.view or facts.pointwise or facts.foreach or facts.name in _INFALLIBLE
    return (facts.seeded and node.effect) or not (harmless or node.op in SCATTERED_VIEWS)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
