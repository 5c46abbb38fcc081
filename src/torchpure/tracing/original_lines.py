"""Runs an fx graph so that a capture sees the lines that its nodes came from, and not its generated code."""

import functools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_PASS_THROUGH = (lambda call: call()).__code__


@functools.lru_cache(maxsize=4096)
def _frames_of(stack_trace: str) -> list[Callable[..., Any]]:
    """For each line, innermost first, a function that calls its argument from there."""
    return [
        FunctionType(_PASS_THROUGH.replace(co_filename=filename, co_firstlineno=int(line), co_name=name), {})
        for filename, line, name in reversed(_FRAME.findall(stack_trace))
    ]


class _Interpreter(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        call = functools.partial(getattr(self, node.op), node.target, *self.fetch_args_kwargs_from_env(node))
        for frame in _frames_of(node.stack_trace or ""):
            call = functools.partial(frame, call)
        return call()


def at_original_lines(module: torch.fx.GraphModule) -> Callable[..., Any]:
    @functools.wraps(module.forward, updated=())
    def forward(*args: Any) -> Any:
        interpreter = _Interpreter(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args, enable_io_processing=False)

    return forward
