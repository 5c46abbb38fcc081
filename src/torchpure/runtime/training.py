"""Trains through a pure forward graph and a pure backward graph.

Real autograd ran above the recorder, so the forward graph returns just what eager would save. The backward graph is
recorded when gradients first arrive, since only then are their types known, and which of them are missing.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from torchpure._torch import OpOverload, tensors
from torchpure._torch.autograd import keeps_graph, without_dynamo
from torchpure._torch.dispatch import is_batched_by_autograd, no_autocast
from torchpure._torch.operators import python_derivative_of
from torchpure.boundary.state import State
from torchpure.emit.python import Function
from torchpure.errors import CaptureError, GuardError
from torchpure.layout.layout import Layout
from torchpure.ops.callbacks import overwritten_error
from torchpure.passes.pipeline import Passes
from torchpure.purify.restrictions import SPOILT_BY_OTHER, Restrictions
from torchpure.purify.sharing import Access, accesses_of
from torchpure.stages import Stages
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.history import History
from torchpure.tracing.record import Tracer
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import Flattener, KnownObjects
from torchpure.tracing.subclasses import is_wrapper, take_apart

Prepare = Callable[[Stages, list[Any]], Function]
"""Turns a recording's graph and epilogue into a function, given example inputs."""
Forward = Callable[[KnownObjects], tuple[Any, Sequence[torch.Tensor], Sequence[Any]]]
"""Returns the result, the saved tensors and the values of the symbols. Leaves the roots in its argument."""


class Training:
    def __init__(self, history: History, passes: Passes, prepare: Prepare) -> None:
        _check(history)
        self.history, self.passes, self.prepare = history, passes, prepare
        self.backwards: dict[Hashable, _Backward] = {}
        self.lock = threading.RLock()

    def call(self, inputs: Sequence[torch.Tensor], parts: Sequence[torch.Tensor], forward: Forward) -> Any:
        """`inputs` are the tensors that the forward pass lifted, and `parts` the plain tensors in them."""
        step = _Step(self, [inputs[position] for position in self.history.rewritten], parts, forward)
        targets = [inputs[position] for position in self.history.targets]
        targets += [parts[position] for position in self.history.inner_targets]
        # Results may descend from a leaf that the program has made, and from no input.
        outputs = _Joint.apply(step, *(targets or [torch.empty(0, requires_grad=True)]))
        for tensor, token in zip(step.rewritten, outputs[len(outputs) - len(step.rewritten) :]):
            version = tensors.version_of(tensor)
            _Rewritten.apply(tensor, token)
            if not is_wrapper(type(tensor)):  # The write itself has moved a plain tensor's version already.
                tensors.restore_version(tensor, version or 0)
        result, step.result, step.rewritten = step.result, None, []
        return result

    def rehearse(self) -> None:
        """Records a backward pass early, for its `CaptureError` and for what it assumes of sizes."""
        history = self.history
        if history.roots and all(len(layouts) == 1 for layouts in history.root_layouts):
            like = [Layout.make(root.dtype, root.device, root.shape) for (root,) in history.root_layouts]
            kept = [handle.layout for _, handle in history.standins()]
            _record(history, *([layout.on_meta_device() for layout in layouts] for layouts in (like, kept)))

    def backward(self, tangents: Sequence[Any], step: _Step, saved: Sequence[torch.Tensor]) -> Any:
        if not (self.history.targets or self.history.inner_targets):
            return [None]
        tangents = [t if t is None or is_wrapper(type(t)) else t.resolve_conj().contiguous() for t in tangents]
        key: Hashable = tuple(tangent is None for tangent in tangents)
        parts = [tangent for tangent in tangents if tangent is not None]
        if any(is_wrapper(type(tangent)) for tangent in parts):
            structures, declared = _take_apart(self.history, tangents)
            parts = [part for part, _ in declared]
            key = (repr(structures), *(layout or Layout.of(part) for part, layout in declared))
        kept = [*step.inputs, *saved]
        with self.lock:  # A recording lends the history's stand-ins this call's tensors.
            if key not in self.backwards or not self.backwards[key].follows_state():
                self.backwards[key] = _Backward(self, tangents, kept, step.numbers)
        return self.backwards[key].run(tangents, parts, kept, step)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """Integers keep their identity, which is the ragged size of a jagged gradient."""
    return tensor.detach() if tensor.is_floating_point() or tensor.is_complex() else tensor


def _take_apart(history: History, tangents: Sequence[Any]) -> tuple[list[Any], list[tuple[Any, Layout | None]]]:
    """Each tangent's structure, and each plain tensor in them with the layout to trace it with."""
    structures, declared = [], []
    for index, tangent in enumerate(tangents):
        flatten = Flattener()
        structures.append(None if tangent is None else take_apart(tangent, "", flatten))
        parts = [leaf for leaf in flatten.leaves if isinstance(leaf, torch.Tensor)]
        declared += list(zip(parts, history.tangent_layouts(index, parts)))
    return structures, declared


def accesses_for(history: History) -> list[Access]:
    """Once a write changes an input's history, taking a view of another input counts as reading it."""
    views = [handle for call in history.trace.nodes for handle in call.results if handle.view is call]
    return accesses_of(history.trace, views if history.rewritten else ())


def _check(history: History) -> None:
    if history.gap is not None:
        raise CaptureError(history.gap)
    if history.obstacle is not None:
        raise CaptureError(
            f"The program {history.obstacle}, and a forward and a backward graph cannot. Do that outside the function."
        )
    if Restrictions(history.trace).spoilt_by_other(chain(*history.root_handles)):
        raise CaptureError(SPOILT_BY_OTHER)
    accesses = accesses_for(history) if history.rewritten else []
    # A hook on a view tells even inputs apart that have no element in common.
    keys = [a.handle.storage.place if history.user_code else a.group for a in accesses]
    members = Counter(keys)
    if any(members[key] > 1 for key, access in zip(keys, accesses) if access.handle in history.rewritten_handles):
        raise CaptureError(
            "Two inputs share memory that the program writes, and a recorded backward pass would take them for "
            "unrelated tensors. Pass their base and take the views inside the function, or call it under no_grad."
        )


class _Step:
    """One call, from its forward pass to its backward pass."""

    def __init__(self, training: Training, rewritten: list[Any], parts: Sequence[Any], forward: Forward) -> None:
        self.training, self.rewritten, self.forward = training, rewritten, forward
        self.inputs = [
            _without_history(part) if needed else None for part, needed in zip(parts, training.history.needs_input)
        ]
        """Kept by hand, since only those that the backward graph reads must stay unchanged."""
        self.versions: list[int | None] = []
        self.numbers: Sequence[Any] = ()
        self.result: Any = None


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: _Step, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        known = KnownObjects()
        step.result, saved, step.numbers = step.forward(known)
        del step.forward
        step.versions = [None if part is None else tensors.version_of(part) for part in step.inputs]
        context.step = step
        context.set_materialize_grads(False)
        context.save_for_backward(None, *saved)  # With nothing saved, autograd would allow a second backward pass.
        return *(root for _, root in sorted(known.roots.items())), *(tensor.detach() for tensor in step.rewritten)

    @staticmethod
    @without_dynamo
    def backward(context: Any, *tangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A recorded backward graph has no second derivative, so create_graph=True cannot pass through it. "
                "Use the program without `compile`, or take the first derivative inside the captured function."
            )
        if any(is_batched_by_autograd(tangent) for tangent in tangents if tangent is not None):
            raise RuntimeError(
                "A recorded backward graph takes one gradient at a time, so is_grads_batched cannot pass through it. "
                "Use the program without `compile`, or loop over the gradients."
            )
        step, saved = context.step, context.saved_tensors[1:]
        with no_autocast():
            gradients = step.training.backward(tangents, step, saved)
        if not keeps_graph():
            context.step = None
        return None, *gradients


class _Rewritten(torch.autograd.Function):
    """Gives a written input its new history. Autograd allows that for a view only in a Function with one output."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return torch.zeros_like(gradient), gradient


def _record(history: History, tangents: list[Any], kept: Sequence[Any]) -> tuple[Tracer, Recording]:
    operators = {call.op for call in history.trace.nodes if isinstance(call.op, OpOverload)}
    user_code, differentiate = [*history.user_code, *map(python_derivative_of, operators)], history.differentiate

    def backward(*given: Any) -> Any:
        assert user_code is not None  # Named here, so that its side effects are noticed.
        return differentiate(given)

    def declare(recorder: Recorder, leaves: Sequence[Any]) -> Sequence[Any]:
        declared = recorder.twins.declared
        for tensor, handle in (*history.standins(), *zip(history.examples, history.input_handles)):
            declared[id(tensor)] = handle.layout, handle.offset
        declared.update((id(part), (layout, 0)) for part, layout in _take_apart(history, given)[1] if layout)
        for index, tangent in enumerate(given):
            if is_wrapper(type(tangent)) and (outside := history.tangent_outside(index, tangent)):
                declared[id(tangent)] = outside, 0
        recorder.trace.numbers += history.symbols
        return leaves

    given = [tangent if tangent is None or is_wrapper(type(tangent)) else tangent.detach() for tangent in tangents]
    tracer = Tracer(backward, Arguments(backward, given, {}), declare, autograd=True, shapes=lambda: history.shapes)
    standins = [standin for standin, _ in history.standins()]
    before = [standin.computed for standin in standins]
    try:
        for standin, tensor in zip(standins, kept):
            standin.computed = tensor
            if standin.retains_grad:
                standin.grad = None  # An earlier recording has left a stand-in of its own there.
        with torch.autograd.set_detect_anomaly(False):  # It would ask for values.
            recording = tracer.record()
    finally:
        for standin, tensor in zip(standins, before):
            standin.computed = tensor
    assigned = [change.name for change in recording.updates] + [change.name for change in recording.setup]
    assigned += [f"{recording.inputs[position].name}.grad" for position in recording.gradients]
    assigned += [f"{name}.data" for handle, name in _named_parts(recording) if handle in recording.trace.rebound]
    if assigned:
        name = assigned[0].removeprefix("user_code.")
        raise CaptureError(
            f"A hook or a custom backward assigns `{name}`, and a backward graph cannot. "
            "Copy into a tensor that exists beforehand."
        )
    return tracer, recording


def _named_parts(recording: Recording) -> Iterator[tuple[Any, str]]:
    return zip(recording.trace.inputs, (name for given in recording.inputs for name in given.part_names))


class _Backward:
    def __init__(self, training: Training, tangents: list[Any], kept: list[Any], numbers: Sequence[Any]) -> None:
        history = training.history
        kept = [None if tensor is None else _without_history(tensor) for tensor in kept]
        tracer, recording = _record(history, tangents, kept)
        positions = {id(tensor): position for position, tensor in enumerate(kept)}
        positions |= {id(example): position for position, example in enumerate(history.examples)}
        first = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
        self.sources: list[Any] = [positions.get(id(part), part) for part in recording.parts[first:]]
        """For each input after the tangents: its position among the kept tensors, or a tensor that a hook uses."""
        self.result, self.state = recording.result, State(recording)
        example = [*recording.parts[:first], *self._inputs(kept), *numbers]
        self.function = training.prepare(Stages(tracer, recording, training.passes), example)

    def follows_state(self) -> bool:
        """Finds again the tensors that backward code uses. False if it may now compute something else."""
        if self.state.snapshot.unchanged():
            return True
        leaves: list[Any] = []
        try:
            for given, tensor in zip(self.state.inputs, self.state.fetch([])):
                given.structure.gather(tensor, leaves)
        except GuardError:
            return False
        pairs = list(zip(self.sources, filter(torch.is_tensor, leaves)))
        self.sources = [old if isinstance(old, int) else new for old, new in pairs]
        return all(isinstance(old, int) or Layout.of(old) is Layout.of(new) for old, new in pairs)

    def _inputs(self, kept: list[Any]) -> list[torch.Tensor]:
        return [_without_history(kept[source] if isinstance(source, int) else source) for source in self.sources]

    def run(self, tangents: list[Any], parts: list[torch.Tensor], kept: list[Any], step: _Step) -> Any:
        for source in self.sources:
            if isinstance(source, int) and source < len(step.versions) and step.training.history.is_saved[source]:
                if tensors.version_of(kept[source]) != step.versions[source]:
                    raise overwritten_error(f"an input of shape {tuple(kept[source].shape)}")
        known = [tangent for tangent in tangents if tangent is not None]
        return self.result.build(iter(self.function(*parts, *self._inputs(kept), *step.numbers)), known)
