"""Runs a graph so that a capture sees the lines that its nodes came from, and not generated code."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial, wraps
from types import FunctionType
from typing import Any

import torch

from torchpure._torch import OpOverload, dynamo
from torchpure.ir.graph import Graph, Node
from torchpure.ir.origin import Frame
from torchpure.ops.facts import SIZE_READS

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_PASS_THROUGH = (lambda call: call()).__code__


@lru_cache(maxsize=4096)
def _caller_at(frame: Frame) -> Callable[..., Any]:
    code = _PASS_THROUGH.replace(co_filename=frame.filename, co_firstlineno=frame.line or 1, co_name=frame.function)
    return FunctionType(code, {})


def _call_from(frames: Sequence[Frame], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(function, *args, **kwargs)
    for frame in reversed(frames):
        call = partial(_caller_at(frame), call)
    return call()


def with_original_lines(graph: Graph) -> Graph:
    def located(node: Node) -> Node:
        if node.origin is None or not isinstance(node.op, OpOverload) or node.op in SIZE_READS:
            return node
        op = partial(_call_from, node.origin.stack(), node.op)
        return Node(op, node.args, node.kwargs, node.result, node.origin, node.effect, node.bindings)

    return replace(graph, nodes=list(map(located, graph.nodes)))


class _Interpreter(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        frames = [Frame(filename, int(line), name) for filename, line, name in _FRAME.findall(node.stack_trace or "")]
        try:
            return _call_from(frames, getattr(self, node.op), node.target, *self.fetch_args_kwargs_from_env(node))
        except BaseException:  # A capture that stops here may start again, so no mode must stay switched on.
            for leave in dynamo.pending_exits(node):
                if all(operand in self.env for operand in leave.all_input_nodes):
                    super().run_node(leave)
            raise


def at_original_lines(module: torch.fx.GraphModule) -> Callable[..., Any]:
    @wraps(module.forward, updated=())
    def forward(*args: Any) -> Any:
        interpreter = _Interpreter(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args, enable_io_processing=False)

    return forward
