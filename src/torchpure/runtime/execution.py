"""Turns a recording's pure graph and epilogue into one Python function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure.ir.graph import Graph
from torchpure.ir.interpreter import as_function
from torchpure.passes.symbols import bind_symbols
from torchpure.stages import Stages

Function = Callable[..., Sequence[Any]]
Compiler = Callable[[torch.fx.GraphModule, list[Any]], Function]


def plain_function(graph: Graph) -> Function:
    """Runs a graph whose symbols are bound, call by call."""
    return as_function(graph)


def executable(stages: Stages, example: list[Any], compiler: Compiler | str | None, in_place: bool) -> Function:
    """From the graph's inputs to the caller's results. `in_place` says that no written input overlaps another."""
    if compiler is None:
        pure = plain_function(bind_symbols(stages.graph, stages.shapes))
    elif compiler == "inductor":
        from torchpure.emit import inductor

        return inductor.executable(stages, example, in_place)
    elif isinstance(compiler, str):
        raise ValueError(f'There is no built-in compiler named {compiler!r}. Pass "inductor", or a function.')
    else:
        pure = compiler(stages.to_fx(stages.graph), list(example))
    epilogue = plain_function(stages.lowered.epilogue)
    return lambda *inputs: epilogue(*inputs, *pure(*inputs))
