"""Trains through a pure forward graph and a pure backward graph.

Real autograd ran above the recorder, so the forward graph returns just what eager would save. The backward graph is
recorded when gradients first arrive, since only then are their types known, and which of them are missing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_autocast
from torchpure._torch.symbols import SYMBOLIC
from torchpure.layout.layout import Layout
from torchpure.passes.pipeline import Passes
from torchpure.stages import Stages
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.history import History
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.structure import Flattener, KnownObjects
from torchpure.tracing.subclasses import is_wrapper, take_apart

Function = Callable[..., Sequence[Any]]
Prepare = Callable[[Stages, list[Any]], Function]
"""Turns a recording's graph and epilogue into a function, given example inputs."""
Forward = Callable[[KnownObjects], tuple[Any, Sequence[torch.Tensor], Sequence[Any]]]
"""Returns the result, the saved tensors and the values of the symbols. Leaves the roots in its argument."""


class Training:
    def __init__(self, history: History, passes: Passes, prepare: Prepare) -> None:
        self.history, self.passes, self.prepare = history, passes, prepare
        self.backwards: dict[Hashable, _Backward] = {}

    def call(self, inputs: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], forward: Forward) -> Any:
        """`inputs` are the tensors that the forward pass lifted, and `parts` the plain tensors in them."""
        step = _Step(self, [inputs[position] for position in self.history.rewritten], parts, forward)
        outputs = _Joint.apply(step, *(inputs[position] for position in self.history.targets))
        for tensor, token in zip(step.rewritten, outputs[len(outputs) - len(step.rewritten) :]):
            version = tensors.version_of(tensor)
            _Rewritten.apply(tensor, token)
            tensors.restore_version(tensor, version or 0)  # The write itself has moved it already.
        result, step.result, step.rewritten = step.result, None, []
        return result

    def backward(self, tangents: Sequence[Any], step: _Step, saved: Sequence[torch.Tensor]) -> Sequence[Any]:
        tangents = [t if t is None or is_wrapper(type(t)) else t.resolve_conj().contiguous() for t in tangents]
        flatten = Flattener()
        structures = [None if tangent is None else take_apart(tangent, "", flatten) for tangent in tangents]
        parts = [leaf for leaf in flatten.leaves if isinstance(leaf, torch.Tensor)]
        wrapped = any(is_wrapper(type(tangent)) for tangent in tangents)
        key = (repr(structures), *map(Layout.of, parts)) if wrapped else tuple(tangent is None for tangent in tangents)
        kept = [*step.parts, *saved]
        if key not in self.backwards:
            self.backwards[key] = _Backward(self, tangents, kept, step.numbers)
        return self.backwards[key].run(tangents, parts, kept, step)


class _Step:
    """One call, from its forward pass to its backward pass."""

    def __init__(self, training: Training, rewritten: list[Any], parts: Sequence[Any], forward: Forward) -> None:
        self.training, self.rewritten, self.forward = training, rewritten, forward
        self.parts = [part.detach() for part in parts]
        self.versions: list[int | None] = []
        self.numbers: Sequence[Any] = ()
        self.result: Any = None


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: _Step, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        known = KnownObjects()
        step.result, saved, step.numbers = step.forward(known)
        del step.forward
        step.versions = [tensors.version_of(part) for part in step.parts]
        context.step = step
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        return *(root for _, root in sorted(known.roots.items())), *(tensor.detach() for tensor in step.rewritten)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *tangents: Any) -> Any:
        with no_autocast():
            return None, *context.step.training.backward(tangents, context.step, context.saved_tensors)


class _Rewritten(torch.autograd.Function):
    """Gives a written input its new history. Autograd allows that for a view only in a Function with one output."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return torch.zeros_like(gradient), gradient


class _Backward:
    def __init__(
        self, training: Training, tangents: list[Any], kept: list[torch.Tensor], numbers: Sequence[Any]
    ) -> None:
        history = training.history
        standins = history.standins()
        roots, targets, hooks = history.roots, list(history.targets.values()), history.hooks

        def backward(*given: Any) -> Any:
            assert hooks is not None  # Named here, so that their side effects are noticed.
            pairs = [(root, tangent) for root, tangent in zip(roots, given) if tangent is not None]
            with torch.autograd.set_multithreading_enabled(False):
                starts, gradients = zip(*pairs)
                return torch.autograd.grad(starts, targets, gradients, retain_graph=True, allow_unused=True)

        def declare(recorder: Recorder, leaves: Sequence[Any]) -> Sequence[Any]:
            recorder.twins.declared.update((id(s), (handle.layout, handle.offset)) for s, handle in standins)
            recorder.trace.numbers += history.symbols
            for index, tangent in enumerate(given):
                flatten = Flattener()
                take_apart(tangent, "", flatten) if tangent is not None else None
                parts = [leaf for leaf in flatten.leaves if isinstance(leaf, torch.Tensor)]
                for part, layout in zip(parts, history.tangent_layouts(index, parts)):
                    recorder.twins.declared.update({id(part): (layout, 0)} if layout else {})
            return leaves

        given = [tangent if tangent is None or is_wrapper(type(tangent)) else tangent.detach() for tangent in tangents]
        tracer = Tracer(backward, Arguments(backward, given, {}), declare, autograd=True, shapes=lambda: history.shapes)
        before = [standin.computed for standin, _ in standins]
        try:
            for (standin, _), tensor in zip(standins, kept):
                standin.computed = tensor
            recording = tracer.record()
        finally:
            for (standin, _), tensor in zip(standins, before):
                standin.computed = tensor
        positions = {id(standin): position for position, (standin, _) in enumerate(standins)}
        others = [item for item in recording.inputs if not item.is_argument]
        self.sources: list[Any] = [positions.get(id(item.tensor), item.tensor) for item in others]
        """For each input after the tangents: its position among the kept tensors, or a tensor that a hook uses."""
        self.structures = [item.structure for item in others]
        self.result = recording.result
        example = [*recording.parts, *numbers]
        self.function = training.prepare(Stages(tracer, recording, training.passes), example)
        recording.parts, recording.inputs, recording.arguments.values, recording.arguments.leaves = [], [], [], []

    def run(self, tangents: list[Any], parts: list[torch.Tensor], kept: list[torch.Tensor], step: _Step) -> Any:
        inputs, known = list(parts), [tangent for tangent in tangents if tangent is not None]
        for source, structure in zip(self.sources, self.structures):
            if not isinstance(source, int):
                structure.gather(source, inputs)
                continue
            if source < len(step.versions) and tensors.version_of(kept[source]) != step.versions[source]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"an input of shape {tuple(kept[source].shape)} was written after the forward pass"
                )
            inputs.append(kept[source].detach())
        inputs = [item for item in inputs if not isinstance(item, SYMBOLIC)]
        return self.result.build(iter(self.function(*inputs, *step.numbers)), known)
