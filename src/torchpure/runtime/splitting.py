"""The two ways in which a program comes to train through a pure forward and a pure backward graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from torchpure._torch import OpOverload, patches
from torchpure._torch.autograd import without_dynamo
from torchpure._torch.dispatch import forward_mode_is_active, no_autocast, transforms_are_active
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.emit.python import Function, to_python
from torchpure.errors import CaptureError, GuardError
from torchpure.ir.graph import Graph, Node
from torchpure.layout.layout import Layout
from torchpure.ops.callbacks import CustomBackward, Hook
from torchpure.ops.facts import facts_of
from torchpure.ops.gradient_rules import Saving, with_own_version
from torchpure.passes.saving import gather_saving_blocks
from torchpure.passes.symbols import bind_symbols
from torchpure.passes.unused_calls import remove_unused_calls
from torchpure.runtime.assumptions import where_sizes_allow
from torchpure.runtime.execution import Compiler, executable
from torchpure.runtime.training import Training, accesses_for
from torchpure.stages import Stages
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.original_lines import with_original_lines
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.structure import KnownObjects

aten = torch.ops.aten


def differentiable(stages: Stages, graph: Graph, compiler: Compiler | str | None) -> Function:
    """Runs a graph that is built for gradients: under autograd as it stands, or split in two for a compiler."""
    graph = remove_unused_calls(graph)
    whole = to_python(gather_saving_blocks(bind_symbols(graph, stages.shapes)))
    if compiler is None:
        return whole
    compiled: Function | None = None

    def run(*inputs: Any) -> Sequence[Any]:
        nonlocal compiled
        if transforms_are_active() or forward_mode_is_active() or patches.current_listener() is not None:
            return whole(*inputs)
        if compiled is None:
            try:
                compiled = where_sizes_allow(stages, partial(_split, stages, graph, inputs, compiler), lambda: whole)
            except CaptureError as error:
                warnings.warn(f"torchpure trains this program without its compiler. {error}", stacklevel=2)
                compiled = whole
        return compiled(*inputs)

    return run


@without_dynamo
def _split(outer: Stages, graph: Graph, example: Sequence[Any], compiler: Compiler | str) -> Function:
    """Records the graph again, with real autograd running."""
    if any(node.op is aten.mkldnn_rnn_layer.default for node in graph.nodes):
        raise CaptureError(
            "MKL-DNN's LSTM, which autocast has chosen, saves what its backward needs only in grad mode."
        )
    if any(map(_has_sparse_gradient, graph.nodes)):
        raise CaptureError("The gradient of an embedding with sparse=True is a sparse tensor.")
    named = outer.recording.state.names | outer.recording.state.probed
    attributes = {name for tensor in filter(torch.is_tensor, example) for name in vars(tensor)} & named
    if attributes and any(isinstance(node.op, CustomBackward) for node in graph.nodes):
        raise CaptureError(f"A custom backward may read the attribute `{min(attributes)}` of a saved tensor.")

    def declare(recorder: Recorder, leaves: Sequence[Any]) -> Sequence[Any]:
        pairs = list(zip(leaves, graph.inputs))
        recorder.twins.declared.update((id(t), (v.layout, 0)) for t, v in pairs if isinstance(t, torch.Tensor))
        return [leaf if isinstance(leaf, torch.Tensor) else symbol for leaf, symbol in pairs]

    located = with_original_lines(bind_symbols(graph, outer.shapes))
    function, names = _Opaque(to_python(gather_saving_blocks(located))), [item.name for item in outer.signature.inputs]
    cut = len(names) - len(outer.trace.numbers)
    names[cut:cut] = [f"from_base_{index}" for index in range(len(example) - len(names))]
    arguments = Arguments(function, list(map(_unrelated, example)), {}, names, numbers=True)
    stages = outer.with_history(Tracer(function, arguments, declare, shapes=lambda: outer.shapes))
    tensor_count = sum(map(torch.is_tensor, example))
    constants, result = stages.recording.parts[tensor_count:], stages.recording.result
    user_code = list(_user_code(graph))
    stages.recording.backward.user_code += [*user_code, outer.tracer.function] if user_code else []
    step = _TrainingStep(stages, compiler)
    if user_code or stages.shapes.has_symbols:
        step.rehearse()

    def run(*inputs: Any) -> Any:
        parts = [*inputs[:tensor_count], *constants]

        def build(results: Sequence[Any], known: KnownObjects) -> Any:
            known += parts
            return result.build(iter(results), known)

        return step.call(parts, parts, [*parts, *inputs[tensor_count:]], build)

    return run


def _has_sparse_gradient(node: Node) -> bool:
    facts = facts_of(node.op) if isinstance(node.op, OpOverload) else None
    return (
        facts is not None and "sparse" in facts.positions and facts.argument("sparse", node.args, node.kwargs) is True
    )


def _unrelated(item: Any) -> Any:
    """Without data, and with a history of its own. As a leaf it would seem to be saved for backward."""
    if not isinstance(item, torch.Tensor):
        return item
    return with_own_version(Layout.of(item).on_meta_device().requires_grad_(item.requires_grad))


def _user_code(graph: Graph) -> Iterator[Any]:
    for node in graph.nodes:
        if isinstance(node.op, Hook | CustomBackward) and node.op.callback is not None:
            yield node.op.callback.function
        elif isinstance(node.op, Saving) and node.op.hooks is not None:
            yield node.op.hooks.unpack_hook


def through_history(outer: Stages, compiler: Compiler | str | None) -> Callable[[Entry], Any]:
    """For a program whose graph is not differentiable as it stands, and that was recorded with its history."""
    stages = outer.training
    if stages is None:
        raise GuardError("Expected a call that needs no gradient, as at capture. Capture again, or use no_grad.")
    stages.trace.reads_requires_grad = True
    step = _TrainingStep(stages, compiler)
    if stages.shapes.has_symbols and not stages.trace.has_subclasses:
        step.rehearse()
    boundary = Boundary(stages.recording, accesses_for(stages.recording.backward))

    def run(given: Entry) -> Any:
        if transforms_are_active() and (cause := outer.trace.lost_gradient):
            raise CaptureError(
                f"This program has no gradient under a function transform, since {cause}. Use backward()."
            )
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

    def rehearse(self) -> None:
        try:
            self.training.rehearse()
        except CaptureError:
            raise
        except Exception:
            pass  # Eager's own errors are due in the backward pass, if there is one.

    def call(self, tensors: Any, parts: Any, inputs: list[Any], build: Callable[[Any, KnownObjects], Any]) -> Any:
        def forward(known: KnownObjects) -> Any:
            if self.forward is None:
                detached = [item.detach() if isinstance(item, torch.Tensor) else item for item in inputs]
                self.forward = executable(self.stages, detached, self.compiler, in_place=False)
            results = self.forward(*inputs)
            end = len(results) - self.symbols
            return build(results, known), results[end - self.saved : end], results[end:]

        return self.training.call(tensors, parts, forward)
