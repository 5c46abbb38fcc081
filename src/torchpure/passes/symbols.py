"""Makes symbols explicit: each size that a call needs is computed by calls before it, and checks become assertions."""

import operator
from typing import Any

import torch

from torchpure._torch import expressions
from torchpure._torch.symbols import SYMBOLIC, expression_of
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Node, Number, Value, items_in, map_nest
from torchpure.ir.origin import Origin, located
from torchpure.ops.inference import Shapes

aten = torch.ops.aten


def bind_symbols(graph: Graph, shapes: Shapes) -> Graph:
    return _Binder(graph, shapes.environment, None).run() if shapes.has_symbols else graph


class _Binder:
    def __init__(self, graph: Graph, environment: Any, outer: _Binder | None) -> None:
        self.source, self.environment = graph, environment
        self.graph = Graph(constants=graph.constants, bare=graph.bare)
        self.known: dict[Any, Any] = {}
        """By sympy expression."""
        self.readable: dict[Any, tuple[Any, tuple[Any, ...], Any]] = {}
        """Expressions that one call reads off a tensor."""
        self.defined: set[Any] = set()
        self.assertions: list[Any] = outer.assertions if outer else expressions.deferred_assertions(environment)
        self.is_body = outer is not None
        self.origin: Origin | None = None

    def run(self) -> Graph:
        for item in self.source.inputs:
            self.graph.inputs.append(item if isinstance(item, Value) else self._given(item))
        values = [item for item in self.source.inputs if isinstance(item, Value) and item.layout.symbolic]
        for value in values:
            for dim, size in enumerate(value.layout.shape):
                self._offer(size, aten.sym_size.int, (value, dim))
        # The size of the memory around an input may hold a stride's symbol, and cannot be solved for it.
        shown = self.defined - {expression_of(stride) for stride in getattr(self.environment, "strides", ())}
        for value in values:
            for dim, stride in enumerate(value.layout.strides):
                # A back end may change strides, so one is read only for a symbol that no size shows.
                if isinstance(stride, torch.SymInt) and not expression_of(stride).free_symbols <= shown:
                    self._offer(stride, aten.sym_stride.int, (value, dim))
        if self.is_body:
            self._assert_what_is_ready()  # No call defines a loop's carried integer.
        for node in self.source.nodes:
            self.origin = node.origin
            args, kwargs = (map_nest(nest, (*SYMBOLIC, Graph), self._argument) for nest in (node.args, node.kwargs))
            result = map_nest(node.result, SYMBOLIC, Number)
            self.graph.nodes.append(Node(node.op, args, kwargs, result, node.origin, node.effect, node.bindings))
            for symbol, path in (node.bindings or {}).items():
                self._define(symbol, path, result)
            if node.bindings:
                self._assert_what_is_ready()
        self.graph.outputs = map_nest(self.source.outputs, SYMBOLIC, self._argument)
        return self.graph

    def _given(self, symbol: Any) -> Number:
        number = Number(symbol)
        if isinstance(symbol, SYMBOLIC):
            for expression in expressions.forms_of(symbol):
                self.known.setdefault(expression, number)
                self.defined |= expression.free_symbols
        return number

    def _offer(self, size: Any, op: Any, args: tuple[Any, ...]) -> None:
        if isinstance(size, torch.SymInt):
            for expression in expressions.forms_of(size):
                self.readable.setdefault(expression, (op, args, size))
                self.defined |= expression.free_symbols

    def _emit(self, op: Any, *args: Any, symbol: Any = None) -> Number:
        if symbol is None:
            symbol = op(*(arg.symbol if isinstance(arg, Number) else arg for arg in args))
        self.graph.nodes.append(Node(op, args, {}, number := Number(symbol), self.origin))
        return number

    def _define(self, symbol: Any, path: tuple[Any, ...], result: Any) -> None:
        """Follows torch's path from a call's result to a symbol that the call made."""
        item, steps = result, list(path)
        while steps:
            step = steps.pop(0)
            kind = type(step).__name__
            if kind == "CallMethodKey" and step.name in ("size", "stride"):
                dim, numbers = steps.pop(0).idx, item.layout.shape if step.name == "size" else item.layout.strides
                op = aten.sym_size.int if step.name == "size" else aten.sym_stride.int
                item = self._emit(op, item, dim, symbol=numbers[dim])
            elif kind == "CallMethodKey":
                item = self._emit(
                    aten.sym_storage_offset.default, item, symbol=expressions.wrap(self.environment, symbol)
                )
            elif kind == "ConvertIntKey":
                item = self._emit(torch.sym_ite, item, 1, 0)
            elif kind == "DivideByKey":
                item = self._emit(operator.floordiv, item, self._argument(step.divisor))
            else:
                item = item[step.idx]
        self.known[symbol] = item
        self.defined.add(symbol)
        if isinstance(result, Number):
            self.known.setdefault(expressions.forms_of(result.symbol)[-1], result)

    def _assert_what_is_ready(self) -> None:
        ready = [condition for condition in self.assertions if condition.free_symbols <= self.defined]
        self.assertions = [condition for condition in self.assertions if not condition.free_symbols <= self.defined]
        for condition in ready:
            message = located(f"Runtime assertion failed for expression {condition}", self.origin)
            node = Node(aten._assert_scalar.default, (self._compute(condition), message), {}, None, self.origin, True)
            self.graph.nodes.append(node)

    def _argument(self, item: Any) -> Any:
        if isinstance(item, Graph):
            return _Binder(item, self.environment, self).run()
        expression = expression_of(item)
        return self._compute(expression if expression.free_symbols <= self.defined else expressions.forms_of(item)[-1])

    def _compute(self, expression: Any) -> Any:
        if expression not in self.known:
            self.known[expression] = self._work_out(expression)
        return self.known[expression]

    def _work_out(self, expression: Any) -> Any:
        if not expression.free_symbols:
            return expressions.as_number(expression)
        if expression in self.readable:
            op, args, size = self.readable[expression]
            return self._emit(op, *args, symbol=size)
        if not expression.is_Symbol:
            return expressions.evaluate(expression, self._compute, self._emit)
        for whole in [*self.readable, *self.known]:
            if (line := expressions.as_line(whole)) is not None and line[0] == expression and whole != expression:
                shifted = self._emit(operator.sub, self._compute(whole), line[2]) if line[2] else self._compute(whole)
                return self._emit(operator.floordiv, shifted, line[1]) if line[1] != 1 else shifted
        cause = f"The size {expression} cannot be computed from the program's inputs."
        raise CaptureError(f"{located(cause, self.origin)}\nPass it as an argument, or as a size of one.")


def pin_strides(graph: Graph, shapes: Shapes) -> None:
    """Guards each input stride that a graph would have to read, since a back end may give its inputs others."""
    strides = getattr(shapes.environment, "strides", ()) if shapes.has_symbols else ()
    if strides:
        nests = [graph.outputs, *([node.args, list(node.kwargs.values())] for node in graph.nodes)]
        used = {symbol for number in items_in(nests, SYMBOLIC) for symbol in expression_of(number).free_symbols}
        for stride in strides:
            if expression_of(stride) in used:
                int(stride)
