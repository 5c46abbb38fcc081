"""The two ways in which a program comes to train through a pure forward and a pure backward graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchpure._torch.dispatch import no_autocast
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.errors import GuardError
from torchpure.runtime.execution import Compiler, Function, executable
from torchpure.runtime.training import Training
from torchpure.stages import Stages
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.structure import KnownObjects


def split(outer: Stages, pure: Function, declared: list[Any], example: list[Any], compiler: Compiler | str) -> Function:
    names = [given.name for given in outer.signature.inputs]
    distinct = [item.view_as(item) if isinstance(item, torch.Tensor) else item for item in example]
    function = _Opaque(pure)
    arguments = Arguments(function, distinct, {}, names, numbers=True)

    def declare(recorder: Recorder, leaves: Sequence[Any]) -> Sequence[Any]:
        pairs = list(zip(leaves, declared))
        recorder.twins.declared.update((id(t), (v.layout, 0)) for t, v in pairs if isinstance(t, torch.Tensor))
        return [leaf if isinstance(leaf, torch.Tensor) else symbol for leaf, symbol in pairs]

    tracer = Tracer(function, arguments, declare, shapes=lambda: outer.shapes)
    stages = outer.with_history(tracer)
    tensor_count = sum(map(torch.is_tensor, example))
    constants = stages.recording.parts[tensor_count:]
    step = _TrainingStep(stages, compiler)

    def run(*inputs: Any) -> Any:
        parts = [*inputs[:tensor_count], *constants]

        def build(results: Sequence[Any], known: KnownObjects) -> Any:
            known += parts
            return stages.recording.result.build(iter(results), known)

        return step.call(parts, parts, [*parts, *inputs[tensor_count:]], build)

    return run


def through_history(outer: Stages, compiler: Compiler | str | None) -> Callable[[Entry], Any]:
    stages = outer.training
    if stages is None:
        raise GuardError("Expected a call that needs no gradient, as at capture. Capture again, or use no_grad.")
    stages.trace.reads_requires_grad = True
    boundary, step = Boundary(stages.recording, stages.accesses), _TrainingStep(stages, compiler)

    def run(given: Entry) -> Any:
        entry = boundary.enter(*boundary.arguments.split(given.values))
        with no_autocast():
            return step.call(entry.tensors, entry.parts, entry.inputs, partial(boundary.leave, entry))

    return run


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
