"""What inference says of a call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchpure._torch.symbols import Size
from torchpure.ir.graph import Node, Value
from torchpure.layout.layout import Layout


class Result(NamedTuple):
    layout: Layout
    viewed: int | None
    """The position, among the tensor operands, of the one whose memory this result shares."""
    offset: Size
    """From that operand's first element, or else from the storage's, in this result's elements."""


class Body(NamedTuple):
    operands: Sequence[Value]
    calls: Sequence[Node]
    result: Any


@dataclass(slots=True)
class Inference:
    result: Any = None
    """The call's result, with a `Result` for each tensor."""
    whole: bool = True
    """False for a composite that writes, aliases or looks at values: the calls in its body stand for it."""
    effect: bool = False
    bindings: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    body: Body | None = None
    """For a composite that is not whole: its calls, where those depend on nothing but layouts."""


class NeedsValues(Exception):
    """The result's shape, or the result itself, depends on the operands' values."""


class NoShapeRule(Exception):
    """Nothing says what this operator returns, short of running it."""
