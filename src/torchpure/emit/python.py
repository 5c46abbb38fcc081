"""A graph as a Python function: one statement for each call, and each temporary freed after its last use."""

import keyword
from collections.abc import Callable, Sequence
from typing import Any

from torchpure.emit.bindings import fastest_callable
from torchpure.emit.subscripts import with_subscripts
from torchpure.ir.graph import Graph, Node, Number, Value, items_in
from torchpure.ir.interpreter import last_uses, with_fresh_constants
from torchpure.ir.tracebacks import lead_to_origin

Function = Callable[..., Sequence[Any]]
_REFERENCES = (Value, Number, Graph)
_FIRST_LINE = 3


def to_python(graph: Graph) -> Function:
    """For a graph whose symbols are bound. Constants are reached by name, so none of the user's text becomes code."""
    writer = _Writer(with_subscripts(with_fresh_constants(graph)))
    exec(compile(writer.source(), "<torchpure program>", "exec"), writer.namespace)
    function: Function = writer.namespace.pop("program")
    return function


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        calls = [(node.op, node.origin) for node in graph.nodes]

        def explain(error: Exception) -> None:
            assert error.__traceback__ is not None
            lead_to_origin(error, *calls[error.__traceback__.tb_lineno - _FIRST_LINE])

        self.namespace: dict[str, Any] = {"explain": explain}
        self.constants: dict[int, str] = {}
        self.names: dict[Any, str] = {value: self.constant(tensor) for value, tensor in graph.constants.items()}
        self.temporaries: set[Any] = set()

    def source(self) -> str:
        graph = self.graph
        parameters = [f"given{position}" for position in range(len(graph.inputs))]
        self.names.update(zip(graph.inputs, parameters))
        statements = [self.statement(node, dying) for node, dying in zip(graph.nodes, last_uses(graph))]
        return "\n".join(
            [
                f"def program({', '.join(parameters)}):",
                "    try:",
                *(f"        {statement}" for statement in statements or ["pass"]),
                "    except Exception as error:",
                "        explain(error)",
                "        raise",
                f"    return {self.expression(graph.outputs[0] if graph.bare else tuple(graph.outputs))}",
            ]
        )

    def statement(self, node: Node, dying: list[Any]) -> str:
        call = self.call(node)
        text = f"{self.target(node.result)} = {call}" if node.results else call
        freed = [self.names[item] for item in dying if item in self.temporaries]
        return f"{text}; del {', '.join(freed)}" if freed else text

    def call(self, node: Node) -> str:
        arguments = list(map(self.expression, node.args))
        for name, item in node.kwargs.items():
            plain = name.isidentifier() and not keyword.iskeyword(name)
            text = self.expression(item)
            arguments.append(f"{name}={text}" if plain else f"**{{{self.constant(name)}: {text}}}")
        return f"{self.constant(fastest_callable(node.op, node.args, node.kwargs))}({', '.join(arguments)})"

    def target(self, result: Any) -> str:
        if isinstance(result, list | tuple) and result:
            return f"[{', '.join(map(self.target, result))}]"
        if not isinstance(result, Value | Number):
            return "_"
        self.names[result] = f"v{len(self.names)}"
        if isinstance(result, Value):
            self.temporaries.add(result)
        return self.names[result]

    def expression(self, item: Any) -> str:
        if isinstance(item, Value | Number):
            return self.names[item]
        if isinstance(item, Graph):
            return self.constant(to_python(item))
        if isinstance(item, list | tuple) and (not item or items_in(item, _REFERENCES)):
            items = "".join(f"{self.expression(part)}, " for part in item)
            return f"[{items}]" if isinstance(item, list) else f"({items})"
        return self.constant(item)

    def constant(self, item: Any) -> str:
        if id(item) not in self.constants:
            self.constants[id(item)] = name = f"c{len(self.constants)}"
            self.namespace[name] = item
        return self.constants[id(item)]
