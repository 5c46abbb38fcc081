"""Chooses how one call runs, and keeps what it has built for later calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchpure._torch.dispatch import no_autocast
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.errors import GuardError
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.symbols import bind_symbols
from torchpure.runtime.execution import Compiler, Function, executable, plain_function
from torchpure.runtime.training import Training
from torchpure.stages import Stages
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.structure import KnownObjects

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
            runner = self._through_history()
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
            pure = self._split(pure, lowered.graph.inputs, inputs_of(entry))
        return lambda entry: leave(entry, epilogue(*entry.inputs, *pure(*inputs_of(entry))))

    def _split(self, pure: Function, declared: list[Any], example: list[Any]) -> Function:
        names = [given.name for given in self.stages.signature.inputs]
        distinct = [item.view_as(item) if isinstance(item, torch.Tensor) else item for item in example]
        function = _Opaque(pure)
        arguments = Arguments(function, distinct, {}, names, numbers=True)

        def declare(recorder: Recorder, leaves: Sequence[Any]) -> Sequence[Any]:
            pairs = list(zip(leaves, declared))
            recorder.twins.declared.update((id(t), (v.layout, 0)) for t, v in pairs if isinstance(t, torch.Tensor))
            return [leaf if isinstance(leaf, torch.Tensor) else symbol for leaf, symbol in pairs]

        tracer = Tracer(function, arguments, declare, shapes=lambda: self.stages.shapes)
        stages = self.stages.with_history(tracer)
        tensor_count = sum(map(torch.is_tensor, example))
        constants = stages.recording.parts[tensor_count:]
        step = _TrainingStep(stages, self.compiler)

        def run(*inputs: Any) -> Any:
            parts = [*inputs[:tensor_count], *constants]

            def build(results: Sequence[Any], known: KnownObjects) -> Any:
                known += parts
                return stages.recording.result.build(iter(results), known)

            return step.call(parts, parts, [*parts, *inputs[tensor_count:]], build)

        return run

    def _through_history(self) -> Runner:
        stages = self.stages.training
        if stages is None:
            raise GuardError("Expected a call that needs no gradient, as at capture. Capture again, or use no_grad.")
        stages.trace.reads_requires_grad = True
        boundary, step = Boundary(stages.recording, stages.accesses), _TrainingStep(stages, self.compiler)

        def run(outer: Entry) -> Any:
            entry = boundary.enter(*boundary.arguments.split(outer.values))
            with no_autocast():
                return step.call(entry.tensors, entry.parts, entry.inputs, partial(boundary.leave, entry))

        return run


def _without_autocast(runner: Runner, entry: Entry) -> Any:
    """The graph already has autocast's casts."""
    with no_autocast():
        return runner(entry)


class _Opaque:
    """A function of ours, in which a capture has no state to look for."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)


class _TrainingStep:
    """Runs a recording that kept its history."""

    def __init__(self, stages: Stages, compiler: Compiler | str | None) -> None:
        self.stages, self.compiler = stages, compiler
        history = stages.recording.backward
        self.saved, self.symbols = len(history.saved), len(history.symbols)
        self.training = Training(history, stages.passes, partial(executable, compiler=compiler, in_place=False))
        self.forward: Function | None = None

    def call(self, tensors: Any, parts: Any, inputs: list[Any], build: Callable[[Any, KnownObjects], Any]) -> Any:
        def forward(known: KnownObjects) -> Any:
            detached = [item.detach() if isinstance(item, torch.Tensor) else item for item in inputs]
            if self.forward is None:
                self.forward = executable(self.stages, detached, self.compiler, in_place=False)
            results = self.forward(*inputs)
            end = len(results) - self.symbols
            return build(results, known), results[end - self.saved : end], results[end:]

        return self.training.call(tensors, parts, forward)
