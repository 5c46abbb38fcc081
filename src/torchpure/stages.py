"""The pipeline for one recording. Each stage is worked out when it is first needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from torchpure._torch import fakes
from torchpure._torch.dispatch import undisturbed
from torchpure.boundary.signature import Signature, signature_of
from torchpure.emit.fx import to_fx
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph
from torchpure.passes.pipeline import Passes
from torchpure.passes.symbols import bind_symbols, pin_strides
from torchpure.purify.epilogue import Lowered, finish
from torchpure.purify.gradients import GradientLowering
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import accesses_of
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.collector import fewer_collections
from torchpure.tracing.history import keep_history
from torchpure.tracing.record import Tracer
from torchpure.tracing.recording import Recording


class Stages:
    def __init__(self, tracer: Tracer, recording: Recording, passes: Passes) -> None:
        self.tracer, self.recording, self.passes = tracer, recording, passes
        self.trace, self.shapes = recording.trace, recording.trace.shapes
        self.accesses = accesses_of(self.trace, ())
        self.lowered = self._finish(Lowering(self.trace, self.accesses))
        self.graph = passes.simplify(self.lowered.graph, self.shapes)
        """The pure graph, with its symbols still implicit."""
        pin_strides(self.graph, self.shapes)
        self.training: Stages | None = None
        """The same function with autograd's history kept, where `needs_history` and the example is differentiable."""

    @property
    def needs_history(self) -> bool:
        """Whether gradients come from a recorded backward pass. Autograd sees a subclass only from outside."""
        return self.trace.has_subclasses or self.trace.lost_gradient is not None

    def with_history(self, tracer: Tracer) -> Stages:
        tracer = replace(tracer, autograd=True, afterwards=keep_history)
        return Stages(tracer, tracer.record(), self.passes)

    def _finish(self, lowering: Lowering) -> Lowered:
        lowering.run()
        return finish(lowering, self.recording.leaves)

    def for_gradients(self, wanted: Sequence[bool], views: Sequence[int] = ()) -> Lowered:
        return self._finish(GradientLowering(self.trace, self.accesses, wanted, views))

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.recording, self.accesses, self.lowered)

    @cached_property
    def fake_mode(self) -> fakes.FakeTensorMode:
        return fake_mode_for(self.recording)

    def to_fx(self, graph: Graph) -> torch.fx.GraphModule:
        names = [given.name for given in self.signature.inputs]
        return to_fx(bind_symbols(graph, self.shapes), names, self.fake_mode, self.tracer.function)

    @cached_property
    def graph_module(self) -> torch.fx.GraphModule:
        return self.to_fx(self.graph)


def given_fake_mode(recording: Recording) -> fakes.FakeTensorMode | None:
    """The mode of the example's own fake tensors, if it has any."""
    names = [name for given in recording.inputs for name in given.part_names]
    modes = {mode: name for name, part in zip(names, recording.parts) if (mode := fakes.mode_of(part)) is not None}
    if len(modes) > 1:
        first, second, *_ = modes.values()
        raise CaptureError(f"`{first}` and `{second}` are fake tensors of two different modes. Make both in one mode.")
    return next(iter(modes), None)


def fake_mode_for(recording: Recording) -> fakes.FakeTensorMode:
    mode, shapes = given_fake_mode(recording), recording.trace.shapes
    if mode is not None and (not shapes.has_symbols or mode.shape_env is shapes.environment):
        return mode
    with undisturbed():
        return fakes.new_fake_mode(shapes.environment if shapes.has_symbols else None)


def tracer_for(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    decompositions: Mapping[Any, Callable[..., Any]] | None,
    assume_branches: bool,
) -> Tracer:
    if not callable(fn):
        raise TypeError(f"Expected a function or a module to capture, but got a {type(fn).__name__}")
    table = {} if decompositions is None else decompositions  # Asking torch's table for its length fills it in.
    arguments = Arguments(fn, args, dict(kwargs or {}))
    if dynamic_shapes is None and any(
        leaf.layout is torch.jagged for leaf in arguments.leaves if torch.is_tensor(leaf)
    ):
        dynamic_shapes = {}  # The lengths of a jagged tensor's rows always vary.
    if dynamic_shapes is None:
        return Tracer(fn, arguments, None, table, assume_branches)
    # These import sympy, which takes half a second.
    from torchpure.tracing.declarations import declarations_of
    from torchpure.tracing.dynamic import DynamicTracer

    declarations = declarations_of(fn, arguments, dynamic_shapes)
    arguments.flatten(declarations.__contains__)
    return DynamicTracer(fn, arguments, None, table, assume_branches, declarations=declarations)


@fewer_collections()
def record(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    remove: str,
    decompositions: Mapping[Any, Callable[..., Any]] | None,
    assume_branches: bool,
) -> Stages:
    passes = Passes(remove, decompositions)
    tracer = tracer_for(fn, args, kwargs, dynamic_shapes, decompositions, assume_branches)
    stages = tracer.record_for(lambda recording: Stages(tracer, recording, passes))
    given_fake_mode(stages.recording)
    if stages.recording.state.compares_identities:
        stages.recording.needs_distinct = tracer.notices_repeats(stages.recording)
    tensors = [*(given.tensor for given in stages.recording.inputs), *stages.recording.parts]
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if stages.needs_history and differentiable and not stages.trace.spent:
        stages.training = stages.with_history(tracer)
    return stages
