"""Chooses how one call runs, and keeps what it has built for later calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchpure._torch.dispatch import no_autocast
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.symbols import bind_symbols
from torchpure.runtime.execution import Compiler, executable, plain_function
from torchpure.runtime.splitting import split, through_history
from torchpure.stages import Stages

Runner = Callable[[Entry], Any]


class Runners:
    def __init__(self, stages: Stages, boundary: Boundary, compiler: Compiler | str | None = None) -> None:
        self.stages, self.boundary, self.compiler = stages, boundary, compiler
        self.built: dict[Any, Runner] = {}

    def run(self, entry: Entry) -> Any:
        runner = self.built.get((entry.wanted, entry.apart)) or self.build(entry)
        return runner(entry)

    def build(self, entry: Entry) -> Runner:
        if entry.wanted is not None and self.stages.needs_history:
            runner = through_history(self.stages, self.compiler)
        else:
            with no_autocast():
                runner = self._for_values(entry) if entry.wanted is None else self._for_gradients(entry)
            if self.boundary.autocast is not None:
                runner = partial(_without_autocast, runner)
        self.built[entry.wanted, entry.apart] = runner
        return runner

    def _for_values(self, entry: Entry) -> Runner:
        function = executable(self.stages, entry.inputs, self.compiler, in_place=entry.apart)
        leave = self.boundary.leave
        if self.stages.trace.spent:
            function = torch.no_grad()(function)
        return lambda entry: leave(entry, function(*entry.inputs))

    def _for_gradients(self, entry: Entry) -> Runner:
        """The graph is differentiable as it stands. A compiler gets it split into a forward and a backward graph."""
        assert entry.wanted is not None
        stages, protected, leave = self.stages, self.boundary.overlap.protected, self.boundary.leave
        lowered = stages.for_gradients(entry.wanted)
        pure = plain_function(bind_symbols(remove_dead_code(lowered.graph), stages.shapes))
        epilogue = plain_function(lowered.epilogue)

        def inputs_of(entry: Entry) -> list[Any]:
            return protected(entry.parts) + entry.inputs[len(entry.parts) :]

        if self.compiler is not None:
            pure = split(stages, pure, lowered.graph.inputs, inputs_of(entry), self.compiler)
        return lambda entry: leave(entry, epilogue(*entry.inputs, *pure(*inputs_of(entry))))


def _without_autocast(runner: Runner, entry: Entry) -> Any:
    """The graph already has autocast's casts."""
    with no_autocast():
        return runner(entry)
