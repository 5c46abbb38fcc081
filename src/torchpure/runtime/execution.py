"""Turns a recording's pure graph and epilogue into one Python function."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from torchpure._torch import HigherOrderOperator
from torchpure._torch.dispatch import has_no_tracers, without_bookkeeping, without_dispatch_modes
from torchpure.emit.python import Function, to_python
from torchpure.ir.graph import Graph, Node, map_variables
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.scalars import prebuild_scalars
from torchpure.passes.symbols import bind_symbols
from torchpure.runtime.inplace import plain_write_backs, with_writes
from torchpure.runtime.replay import replay_for_values
from torchpure.stages import Stages

Compiler = Callable[[torch.fx.GraphModule, list[Any]], Function]
MANY_CALLS = 16
"""From so many, it pays to switch off what autograd does for a call even when it has no gradient to record."""


def executable(stages: Stages, example: list[Any], compiler: Compiler | str | None, in_place: bool) -> Function:
    """From the graph's inputs to the caller's results. `in_place` says that no written input overlaps another."""
    if compiler is None:
        return _in_python(stages, in_place)
    if compiler == "inductor":
        from torchpure.emit import inductor

        return inductor.executable(stages, example, in_place)
    if isinstance(compiler, str):
        raise ValueError(f'There is no built-in compiler named {compiler!r}. Pass "inductor", or a function.')
    pure, finish = compiler(stages.to_fx(stages.graph), list(example)), to_python(stages.lowered.epilogue)
    return lambda *inputs: finish(*inputs, *pure(*inputs))


def _in_python(stages: Stages, in_place: bool) -> Function:
    graph, epilogue = with_writes(stages, in_place, bodies=True)
    if (replayed := replay_for_values(stages, graph, epilogue)) is not None:
        return replayed
    has_bodies = any(isinstance(node.op, HigherOrderOperator) for node in stages.graph.nodes)

    @cache
    def traceable() -> Function:
        with without_dispatch_modes():
            body, finish = with_writes(stages, in_place) if has_bodies else (graph, epilogue)
            return to_python(followed_by(bind_symbols(body, stages.shapes), finish))

    if len(stages.graph.nodes) < MANY_CALLS and not has_bodies:
        return traceable()
    quickest = _for_real_tensors(stages, in_place, graph, epilogue)
    return lambda *inputs: quickest(*inputs) if has_no_tracers() else traceable()(*inputs)


def _for_real_tensors(stages: Stages, in_place: bool, graph: Graph, epilogue: Graph) -> Function:
    """Branches on values, holds numbers as real tensors, and spares each call the bookkeeping of autograd."""
    body, finish = to_python(prebuild_scalars(bind_symbols(graph, stages.shapes))), to_python(epilogue)
    written = [position for _, position in plain_write_backs(stages).values()] if in_place else []

    def run(*inputs: Any) -> Sequence[Any]:
        torch.autograd.graph.increment_version([inputs[position] for position in written])
        with without_bookkeeping():
            outputs = body(*inputs)
        return finish(*inputs, *outputs)

    return run


def followed_by(graph: Graph, epilogue: Graph) -> Graph:
    """One graph for both, without the outputs that the epilogue ignores."""
    given = dict(zip(epilogue.inputs, [*graph.inputs, *graph.outputs]))

    def actual(nest: Any) -> Any:
        return map_variables(nest, lambda variable: given.get(variable, variable))

    steps = [Node(n.op, actual(n.args), actual(n.kwargs), n.result, n.origin, n.effect) for n in epilogue.nodes]
    return remove_dead_code(Graph(graph.inputs, graph.nodes + steps, actual(epilogue.outputs), graph.constants))
