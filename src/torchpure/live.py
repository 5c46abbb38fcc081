"""`functionalize`: Python runs on every call, and only its operators are deferred and made pure.

When Python needs a value, the trace so far is lowered and run, and a new trace starts from its results.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchpure._torch import patches, pytree, tensors
from torchpure._torch.dispatch import (
    Surroundings,
    forward_mode_is_active,
    no_autocast,
    no_function_modes,
    transforms_are_active,
)
from torchpure.boundary.overlap import OverlapGuard
from torchpure.errors import CaptureError
from torchpure.ir.graph import items_in, map_nest
from torchpure.ir.interpreter import as_function
from torchpure.layout.layout import Layout
from torchpure.ops.facts import Facts
from torchpure.ops.inference import Shapes
from torchpure.passes.pipeline import Passes
from torchpure.purify.epilogue import finish
from torchpure.purify.gradients import GradientLowering
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import accesses_of
from torchpure.runtime.execution import executable
from torchpure.runtime.training import Training
from torchpure.tracing.history import History
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import moved
from torchpure.tracing.session import session
from torchpure.tracing.standin import StandIn, computed_value
from torchpure.tracing.structure import Constant, Flattener, KnownObjects, Root, Structure
from torchpure.tracing.subclasses import take_apart
from torchpure.tracing.trace import Handle, Trace, is_differentiable


class LiveRecorder(Recorder):
    live = True
    announces_itself = False

    def __init__(self, passes: Passes, top: Any) -> None:
        super().__init__(Shapes(), top, autograd=True)
        self.passes, self.made = passes, []
        self.outside, self.outer_listener = Surroundings.now(), patches.current_listener()
        self.transformed = transforms_are_active() or forward_mode_is_active()
        self.segments = 0
        self.settled: list[weakref.ref[StandIn]] = []
        """The stand-ins that have been given values."""

    def existed_before(self, tensor: torch.Tensor) -> bool:
        return True

    def knows_values(self, tensor: torch.Tensor) -> bool:
        return True

    @contextmanager
    def as_caller(self, gradients: bool) -> Iterator[None]:
        """Under the caller's modes and transforms, from wherever in the program this is."""
        with (
            torch.inference_mode(self.grad_mode.ambient_inference),
            self.outside.entered(),
            patches.listening(self.outer_listener),
            no_autocast(),
        ):
            before = torch.is_grad_enabled()
            with no_function_modes():
                torch.set_grad_enabled(gradients)
            try:
                yield
            finally:
                with no_function_modes():
                    torch.set_grad_enabled(before)

    def compute(self, wanted: Sequence[Handle], gradients: bool = True) -> Sequence[Any]:
        """Runs the trace so far and writes back. Gives each stand-in that is in use its value, and returns `wanted`."""
        trace, twins = self.trace, self.twins
        in_use = [standin for standin in self.standins_in_use() if standin.handle is not None]
        given = [part for lifted in twins.lifted for part in lifted.parts if part.handle is not None]
        for twin in given:
            if moved(twins.first_handles[id(twin)], twin.handle):  # type: ignore[arg-type]
                trace.rebound[twins.first_handles[id(twin)]] = twin.handle  # type: ignore[assignment]
        parts, handles = twins.real_parts, [*wanted, *(standin.handle for standin in in_use)]
        self.trace = Trace(shapes=trace.shapes, has_subclasses=trace.has_subclasses)
        self.made, twins.real_parts, twins.families = [], [], {}
        self.storages.clear()
        self.segments += 1
        with self.as_caller(self.grad_mode.ambient and gradients and not trace.spent):
            results = self._run(trace, parts, handles)
        for standin, value in zip(in_use, results[len(wanted) :]):
            standin.handle, standin.computed = None, value
            self.settled.append(weakref.ref(standin))
        for twin in given:
            twin.handle, twin.computed = None, twins.originals[id(twin)]
        return results[: len(wanted)]

    def _run(self, trace: Trace, parts: list[torch.Tensor], handles: list[Any]) -> Sequence[Any]:
        accesses = accesses_of(trace, ())
        with no_function_modes():
            flags = [is_differentiable(part.dtype) if self.transformed else part.requires_grad for part in parts]
        differentiable = self.transformed or (torch.is_grad_enabled() and (any(flags) or trace.makes_leaves))
        if differentiable and trace.lost_gradient:
            raise CaptureError(f"This function has no gradient here, since {trace.lost_gradient}.")
        lowering = GradientLowering(trace, accesses, flags) if differentiable else Lowering(trace, accesses)
        lowering.run()
        lowered, overlap = finish(lowering, handles), OverlapGuard(accesses, ())
        around = overlap.surroundings(parts)
        inputs = overlap.protected(parts) if differentiable else parts
        graph = self.passes.apply(lowered.graph, trace.shapes)
        return as_function(lowered.epilogue)(*parts, *around, *as_function(graph)(*inputs, *around))

    def without_trace(self, call: Callable[..., Any], args: Any, kwargs: Any, cause: str, remedy: str) -> Any:
        given = items_in([args, list(kwargs.values())], torch.Tensor)
        twins = {id(tensor): self.swap(tensor) for tensor in given}
        gradients = torch.is_grad_enabled()
        self.compute(())
        values = {key: computed_value(twin) for key, twin in twins.items()}
        args, kwargs = (map_nest(nest, torch.Tensor, lambda tensor: values[id(tensor)]) for nest in (args, kwargs))
        with self.as_caller(gradients):
            result = call(*args, **kwargs)
        returned = {id(values[id(tensor)]): tensor for tensor in given}

        def standin_of(value: torch.Tensor) -> torch.Tensor:
            with no_function_modes():
                layout, offset = Layout.of(value), value.storage_offset()
            if id(value) in returned:
                twins[id(returned[id(value)])].take_layout(layout, offset)
                return returned[id(value)]
            standin = StandIn.make(layout, offset)
            standin.handle, standin.recorder, standin.computed = None, self, value
            self.settled.append(weakref.ref(standin))
            return standin

        return map_nest(result, torch.Tensor, standin_of)

    def needs_values(self, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, operands: list[Handle]) -> Any:
        return self.without_trace(facts.op, args, kwargs, "", "")

    def use_generator(self, method: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self.compute(())
        with self.as_caller(False):
            result = call(*(computed_value(item) if isinstance(item, StandIn) else item for item in args))
        return result


def _flatten_result(
    recorder: LiveRecorder, result: Any, given: set[int], roots: list[Any] | None
) -> tuple[Structure, list[Any]]:
    """Only containers are rebuilt. Stand-ins inside other objects are made real where they are."""

    def special(value: Any, name: str) -> Structure | None:
        nonlocal roots
        if not isinstance(value, torch.Tensor):
            return Constant(name, value) if id(value) in given or pytree.tree_is_leaf(value) else None
        if id(value) in recorder.twins.originals or not recorder.twins.is_traced(value):
            return Constant(name, recorder.twins.originals.get(id(value), value))
        structure = take_apart(value, name, flatten)
        if roots is None or not value.requires_grad:
            return structure
        roots += [] if any(value is root for root in roots) else [value]
        return Root(next(index for index, root in enumerate(roots) if root is value), structure)

    flatten = Flattener(special)
    structure = flatten(result, "")
    leaves = [recorder.handle_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flatten.leaves]
    flatten.leaves.clear()  # The closure above keeps the flattener alive, and stand-ins must not seem to be in use.
    return structure, leaves


def _call(recorder: LiveRecorder, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    twins, given = recorder.twins, {id(item) for item in (*args, *kwargs.values())}
    roots: list[Any] = []
    with session(recorder):
        if recorder.transformed:
            args, kwargs = pytree.tree_map_only(torch.Tensor, twins.keep_twin, (args, kwargs))
        try:
            result = fn(*args, **kwargs)
        except Exception:
            recorder.compute(())  # Eager would have made the writes before the error.
            raise
        with no_function_modes():
            by_history = recorder.trace.has_subclasses and recorder.grad_mode.ambient and not recorder.trace.spent
            by_history = by_history and any(lifted.tensor.requires_grad for lifted in twins.lifted)
            gradients = {
                lifted: lifted.twin.grad
                for lifted in twins.lifted
                if lifted.gradient_was_used and lifted.tensor.is_leaf
            }
            structure, leaves = _flatten_result(
                recorder, (result, list(gradients.values())), given, roots if by_history else None
            )
            owners = [lifted.tensor for lifted in gradients]
            if any(map(tensors.node_has_hooks, recorder.history_nodes)):
                recorder.trace.lost_gradient = "it puts a hook on a `grad_fn`, as a module's backward hook does"
        del result, gradients, recorder.history_nodes[:]
        recorder.callstack.open_scopes.clear()
        history = History(recorder, roots) if by_history else None
    if history is None:
        result, new_gradients = structure.build(iter(recorder.compute(leaves)), ())
    else:
        result, new_gradients = _call_with_history(recorder, history, structure, leaves)
    for owner, gradient in zip(owners, new_gradients):
        owner.grad = gradient
    return result


def _call_with_history(recorder: LiveRecorder, history: History, structure: Structure, leaves: list[Any]) -> Any:
    if recorder.segments:
        raise CaptureError(
            "Gradients through a tensor subclass cannot be had when Python also reads a tensor's value. "
            "Use torch.where or torch.cond for the branch, or call the function under no_grad."
        )

    def forward(known: KnownObjects) -> Any:
        results = recorder.compute([*leaves, *history.saved_handles], gradients=False)
        return structure.build(iter(results), known), results[len(leaves) :], ()

    training = Training(history, Passes(), functools.partial(executable, compiler=None, in_place=False))
    inputs, parts = [lifted.tensor for lifted in recorder.twins.lifted], recorder.twins.real_parts
    return training.call(inputs, parts, forward)


def _make_real(references: list[weakref.ref[StandIn]]) -> None:
    """Stand-ins that the function left in Python state become their values. Views go first: they hold their bases."""
    for reference in reversed(references):
        standin = reference()
        if isinstance(standin, StandIn) and standin.computed is not None:
            value = standin.computed
            with torch.set_grad_enabled(value.requires_grad):
                own = value.view_as(value) if value.requires_grad else value.detach()
            tensors.become(standin, own)


def functionalize(fn: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """A function that behaves as `fn` does, and calls only pure operators until it writes its inputs back."""
    passes = Passes(remove)

    @functools.wraps(fn, updated=())
    def functionalized(*args: Any, **kwargs: Any) -> Any:
        recorder = LiveRecorder(passes, sys._getframe())
        try:
            return _call(recorder, fn, args, kwargs)
        finally:
            settled = recorder.settled
            recorder.close()
            _make_real(settled)

    return functionalized
