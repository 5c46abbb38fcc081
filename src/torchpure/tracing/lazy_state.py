"""Accepts a change of Python state that only the first call makes, and declines any other."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchpure.errors import CaptureError
from torchpure.ir.graph import map_nest, map_variables
from torchpure.tracing.fingerprint import Fingerprints
from torchpure.tracing.recording import Recording, Run
from torchpure.tracing.snapshot import Change, Snapshot
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle, Trace
from torchpure.tracing.values import Replay


class LazyState:
    """What a first run left in Python state, with real tensors in place of its stand-ins."""

    def __init__(self, run: Run) -> None:
        recorder = run.recorder
        self.state, self.names = run.state, [change.name for change in run.state_changes]
        self.made: dict[Handle, torch.Tensor] = {}
        self.first_values: dict[Handle, torch.Tensor] = {}
        """For a constant: its value before any write. The made tensor holds the one after all constant writes."""
        self.settled: list[Handle] = []
        values = {str(index): change.value for index, change in enumerate(run.state_changes)}
        found = Snapshot(values.items(), skip=[id(holder.owner) for holder in run.state.holders])
        slots = [slot for slots in found.slots.values() for slot in slots if isinstance(slot.get(), StandIn)]
        handles = list(dict.fromkeys(recorder.handle_of(slot.get()) for slot in slots))
        replay = Replay(recorder, with_inputs=False)
        for handle in sorted(
            (h for h in handles if h.storage.facts.written), key=lambda h: h.storage.facts.first_write
        ):
            if (first := replay.values_of([handle], handle.storage.facts.first_write)) is not None:
                with recorder.unobserved():
                    self.first_values[handle] = first[0].clone()
        for handle in handles:
            last, layout = replay.values_of([handle]), handle.layout
            self.settled += [handle] if last is not None else []
            with recorder.unobserved():
                example = handle.window.in_example().layout
                blank = torch.empty_strided(example.shape, example.strides, dtype=layout.dtype, device=layout.device)
                self.made[handle] = blank if last is None else last[0]
        for slot in slots:
            real = map_nest(slot.holder.get(slot.key), StandIn, lambda standin: self.made[recorder.handle_of(standin)])
            slot.holder.write({slot.key: real})
        self.changes = [Change(c.holder, c.key, found.roots.get(key)) for key, c in zip(values, run.state_changes)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            for change in self.changes:
                change.holder.write({change.key: change.value})
            yield
        finally:
            self.state.undo(self.changes)

    def confirm(self, first: Run, second: Run, more: LazyState | None) -> Recording:
        """The second run's recording serves the first call too, if both runs compute the same."""
        if more is not None:
            raise _decline(first, more.names)
        one, other = first.recording, second.recording
        written = {id(part) for handle, part in zip(other.trace.inputs, other.parts) if handle.storage.facts.written}
        given: dict[Handle, Hashable] = dict(zip(one.trace.inputs, map(id, one.parts)))
        for handle, tensor in self.made.items():
            if id(tensor) in written and handle in self.first_values:
                tensor.copy_(self.first_values[handle])
                given[handle] = id(tensor)
            elif handle in self.settled and id(tensor) not in written:
                given[handle] = id(tensor)
        settled = [handle for handle in self.settled if id(self.made[handle]) not in written]
        # An attribute that was empty at first and takes a result is an ordinary rebinding the second time.
        stored = [h for h in self.made if h not in given]
        prints = Fingerprints()
        mine = prints.of(_with_present_counts(one), [*one.leaves, *stored], given, settled)
        theirs = prints.of(
            _with_present_counts(other), other.leaves, dict(zip(other.trace.inputs, map(id, other.parts)))
        )
        if not _same(mine, theirs, one.result_count) or repr(one.result) != repr(other.result):
            raise _decline(first, self.names)
        other.setup = self.changes
        return other


def _with_present_counts(recording: Recording) -> Trace:
    """The trace as the first call runs it, with a number for each integer scalar of the state until that is written.

    A cache says that its length is 0 before it is initialised, and afterwards hands out a tensor that holds 0.
    """
    trace = copy.copy(recording.trace)
    first = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
    counts = {
        handle: int(part)
        for handle, part in zip(trace.inputs[first:], recording.parts[first:])
        if type(part) is torch.Tensor and part.is_cpu and part.dtype is torch.int64 and part.dim() == 0
    }
    trace.nodes = list(trace.nodes)
    for position, call in enumerate(trace.nodes):
        known = {
            h: counts[h] for h in call.operands if h in counts and not 0 <= h.storage.facts.first_write <= position
        }
        if known and not any(result.view is call for result in call.results):
            trace.nodes[position] = copy.copy(call)
            trace.nodes[position].args = map_variables(call.args, lambda h, known=known: known.get(h, h))  # type: ignore[misc]
    return trace


def _same(first: Any, second: Any, count: int) -> bool:
    """The results agree in order, and the stored values in any."""
    return first[0][:count] == second[0][:count] and set(first[0]) == set(second[0]) and first[1:] == second[1:]


def _decline(run: Run, names: list[str]) -> CaptureError:
    listed = ", ".join(f"`{name}`" for name in list(dict.fromkeys(names))[:5])
    return run.decline(
        f"The program changes {listed} in Python, and a graph cannot do that again on each call.",
        "Keep such state in a buffer, call the function once before capturing if this is a first-call setup "
        "(for an optimizer, run one step first), or use torchpure.functionalize.",
    )
