"""A graph as lines of Python, each with the place in the user's program that it came from."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchpure._torch import HigherOrderOperator, OpOverload
from torchpure._torch.symbols import SYMBOLIC
from torchpure.emit.names import Names
from torchpure.ir.graph import Graph, Node, Number, Value, items_in
from torchpure.ir.origin import Frame, Origin
from torchpure.layout.layout import Layout

_LITERAL_ELEMENTS = 8
_NUMBER_TYPES = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


class Line(NamedTuple):
    depth: int
    code: str
    comment: str = ""
    frame: Frame | None = None
    """Set on the lines that run something."""


def printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Listing:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.names: dict[Any, str] = {}
        self._namer = Names()
        self._types: dict[Layout, str] = {}
        self._operators: dict[Any, str] = {}
        self._frames: dict[Origin | None, Frame | None] = {None: None}
        for module in ("aten", "operator", "math", "torch"):
            self._namer.fresh(module)

    def frame_of(self, origin: Origin | None) -> Frame | None:
        if origin not in self._frames:
            assert origin is not None
            self._frames[origin] = origin.user_frame()
        return self._frames[origin]

    def note_on(self, node: Node) -> str:
        return ""

    def add_function(
        self,
        name: str,
        graph: Graph,
        inputs: Sequence[tuple[str, str]] = (),
        outputs: Sequence[str] = (),
        depth: int = 0,
    ) -> str:
        """`inputs` holds a name and a comment for each, and `outputs` a comment. Returns the function's name."""
        name = self._namer.fresh(name)
        self.lines.append(Line(depth, f"def {name}("))
        for index, variable in enumerate(graph.inputs):
            wanted, comment = inputs[index] if inputs else ("operand", "")
            # In a trace, a body's inputs are the very tensors that its caller passes.
            known = self.names.get(variable) if isinstance(variable, Value) else None
            declared = self._declare(variable, known or self._namer.fresh(wanted))
            self.lines.append(Line(depth + 1, f"{declared},", printable(comment)))
        self.lines.append(Line(depth, "):"))
        for value, tensor in graph.constants.items():
            self.lines.append(
                Line(depth + 1, f"{self._declare(value, self._namer.fresh('constant'))} = {_literal(tensor)}")
            )
        for node in graph.nodes:
            self._add_node(node, depth + 1)
        self.lines.append(Line(depth + 1, "return ("))
        for index, output in enumerate(graph.outputs):
            self.lines.append(
                Line(depth + 2, f"{self._expression(output)},", printable(outputs[index]) if outputs else "")
            )
        self.lines.append(Line(depth + 1, ")"))
        return name

    def _add_node(self, node: Node, depth: int) -> None:
        if not isinstance(node.op, OpOverload):
            for body in items_in((node.args, tuple(node.kwargs.values())), Graph):
                self.names[body] = self.add_function("body", body, depth=depth)
        arguments = [*map(self._expression, node.args), *(f"{k}={self._expression(v)}" for k, v in node.kwargs.items())]
        code, types = f"{self._operator(node.op)}({', '.join(arguments)})", ""
        new = [result for result in node.results if result not in self.names]
        if new and node.result is new[0]:
            code = f"{self._declare(node.result, self._namer.for_call(node.op))} = {code}"
        elif new:
            self.names.update((result, self._namer.for_call(node.op)) for result in new)
            code, kinds = f"{self._pattern(node.result)} = {code}", list(map(self._type, node.results))
            types = f"each {kinds[0]}" if len(kinds) > 1 == len(set(kinds)) else ", ".join(kinds)
        comment = "; ".join(filter(None, (types, self.note_on(node))))
        self.lines.append(Line(depth, code, comment, self.frame_of(node.origin)))

    def _declare(self, variable: Any, name: str) -> str:
        if isinstance(variable, Value | Number):
            self.names[variable] = name
        return f"{name}: {self._type(variable)}"

    def _type(self, variable: Any) -> str:
        if not isinstance(variable, Value):
            kind = type(variable.symbol if isinstance(variable, Number) else variable)
            return _NUMBER_TYPES.get(kind, kind.__name__)
        layout = variable.layout
        if layout not in self._types:
            self._types[layout] = repr(layout).removesuffix("[]")
        return self._types[layout]

    def _pattern(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._pattern, result))}]"
        return self.names[result] if isinstance(result, Value | Number) else "_"

    def _operator(self, op: Any) -> str:
        if op not in self._operators:
            self._operators[op] = _name_of(op)
        return self._operators[op]

    def _expression(self, item: Any) -> str:
        if isinstance(item, Value | Number | Graph):
            # A trace makes some handles without a call, as when a program asks for `.data`.
            return self.names.get(item) or self.names.setdefault(item, self._namer.fresh("tensor"))
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self._expression, item))}]"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{key!r}: {self._expression(value)}' for key, value in item.items())}}}"
        return _constant(item)


def _constant(item: Any) -> str:
    if isinstance(item, float) and not math.isfinite(item):
        return f"float('{item}')"
    if item is None or isinstance(item, (int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)):
        return repr(item)
    if isinstance(item, SYMBOLIC):
        return str(item)
    if isinstance(item, torch.device):
        return f"torch.device('{item}')"
    return _name_of(item) if callable(item) else f"{Names().fresh(type(item).__name__)}(...)"


def _name_of(op: Any) -> str:
    if isinstance(op, OpOverload):
        return str(op) if op.namespace == "aten" else f"torch.ops.{op}"
    if isinstance(op, HigherOrderOperator):
        return f"torch.ops.higher_order.{op.name()}"
    name = getattr(op, "__name__", type(op).__name__)
    module = next((module for module in (operator, math, torch) if vars(module).get(name) is op), None)
    return Names().fresh(name) if module is None else f"{module.__name__}.{name}"


def _literal(tensor: torch.Tensor) -> str:
    if tensor.numel() > _LITERAL_ELEMENTS or type(tensor) is not torch.Tensor or tensor.is_meta:
        return "torch.tensor(...)"
    return f"torch.tensor({Listing()._expression(tensor.tolist())}, dtype={tensor.dtype})"
