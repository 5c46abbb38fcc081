"""Records a function. One run is the rule; a second settles what one run leaves in doubt."""

import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure.ops.inference import Shapes
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.cleared_gradients import cleared_gradients
from torchpure.tracing.collector import fewer_collections
from torchpure.tracing.fingerprint import Fingerprints
from torchpure.tracing.grad_mode import NeedsAutograd
from torchpure.tracing.lazy_state import LazyState
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import Input, Recording, Run
from torchpure.tracing.session import session


@dataclass
class Tracer:
    function: Callable[..., Any]
    arguments: Arguments
    declare_sizes: Callable[[Recorder, Sequence[Any]], Sequence[Any]] | None = None
    """Gives symbols to the arguments' dynamic sizes, and returns their leaves with symbols for dynamic integers."""
    decompositions: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    assume_branches: bool = False
    autograd: bool = False
    afterwards: Callable[[Run], None] | None = None
    """Runs inside the session, once the function has returned."""
    shapes: Callable[[], Shapes] = Shapes

    @fewer_collections()
    def record(self) -> Recording:
        leaves = self.arguments.leaves
        recording = self._settled(leaves)
        recording.cleared_gradients = cleared_gradients(recording, lambda: self._settled(leaves))
        if not recording.identical or recording.trace.rebound or self.autograd:
            return recording
        # One tensor is passed twice, or is state too. A program that does not care serves distinct tensors as well.
        with undisturbed(), torch.enable_grad():
            seen = set(recording.state.slots)
            apart = [leaf.view_as(leaf) if _repeats(leaf, seen) else leaf for leaf in leaves]
        if all(first is second for first, second in zip(leaves, apart)):
            return recording
        try:
            general = self._settled(apart)
        except Exception:  # So the program does care.
            return recording
        originals, prints = {id(alias): id(leaf) for alias, leaf in zip(apart, leaves)}, Fingerprints()
        same = _fingerprint(prints, recording, {}) == _fingerprint(prints, general, originals)
        return general if same and not general.trace.rebound else recording

    def record_for[Lowered](self, lower: Callable[[Recording], Lowered]) -> Lowered:
        """Lowering may assume more of the sizes, and so call for another recording."""
        return lower(self.record())

    def notices_repeats(self, recording: Recording) -> bool:
        """Whether the function does something else when like inputs are one tensor, or might."""
        alike: dict[Hashable, list[Input]] = {}
        for given in recording.inputs:
            alike.setdefault((given.tensor.dtype, given.tensor.device, given.tensor.shape), []).append(given)
        groups = [group for group in alike.values() if len(group) > 1 and group[0].is_argument]
        if not groups or any(not group[-2].is_argument for group in groups):
            return bool(groups)  # An argument can be only one of several weights in a run.
        merged = {id(given.tensor): group[-1].tensor for group in groups for given in group}
        try:
            repeated = self._settled([merged.get(id(leaf), leaf) for leaf in self.arguments.leaves])
        except Exception:
            return True
        originals, prints = {key: id(tensor) for key, tensor in merged.items()}, Fingerprints()
        return _fingerprint(prints, recording, originals) != _fingerprint(prints, repeated, originals)

    def _settled(self, leaves: Sequence[Any]) -> Recording:
        """A lazy initialisation changes Python state once, and a counter changes it on every call."""
        run, lazy = self._run(leaves)
        if lazy is not None and threading.active_count() > 1:
            # What a run from the same state does not change again, another thread has changed, and must get back.
            own = {change.name for change in self._run(leaves)[0].state_changes}
            if foreign := [change for change in lazy.changes if change.name not in own]:
                for change in foreign:
                    change.holder.write({change.key: change.value})
                run, lazy = self._run(leaves)
        if lazy is None:
            return run.recording
        with lazy.installed():
            again, more = self._run(leaves)
            return lazy.confirm(run, again, more)

    def _run(self, leaves: Sequence[Any]) -> tuple[Run, LazyState | None]:
        try:
            return self._attempt(leaves)
        except NeedsAutograd:
            self.autograd = True
        return self._attempt(leaves)

    def _attempt(self, leaves: Sequence[Any]) -> tuple[Run, LazyState | None]:
        recorder = Recorder(
            self.shapes(), sys._getframe(), autograd=self.autograd, assume_branches=self.assume_branches
        )
        recorder.decompositions = self.decompositions
        recorder.made = None if self.afterwards is None else []
        try:
            run = Run(
                recorder,
                self.function,
                self.arguments,
                self.declare_sizes(recorder, leaves) if self.declare_sizes else leaves,
            )
            with run.leaving_no_change(), run.switches.kept(), session(recorder):
                run.call()
                lazy = LazyState(run) if run.state_changes else None
                if self.afterwards is not None and lazy is None:
                    self.afterwards(run)
            return run, lazy
        finally:
            recorder.close()


def _repeats(leaf: Any, seen: set[int]) -> bool:
    repeated = isinstance(leaf, torch.Tensor) and id(leaf) in seen
    seen.add(id(leaf))
    return repeated


def _fingerprint(prints: Fingerprints, recording: Recording, originals: dict[int, int]) -> Hashable:
    given: dict[Any, Hashable] = {
        h: originals.get(id(part), id(part)) for h, part in zip(recording.trace.inputs, recording.parts)
    }
    return prints.of(recording.trace, recording.leaves, given), repr(recording.result)
