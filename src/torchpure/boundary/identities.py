"""Checks which of a call's tensors and containers are one object, wherever the function could tell."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch

from torchpure.boundary.assignments import OTHER_SHARING, containers_in
from torchpure.errors import GuardError
from torchpure.tracing.ancestry import DESCENDS, DESCENDS_REMEDY, descends
from torchpure.tracing.holders import Holder
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import mismatch


class IdentityGuard:
    def __init__(self, recording: Recording, names: list[str], count: int) -> None:
        """`names` are those of the trace's inputs, and so many of them are arguments."""
        self.recording, self.names, self.count = recording, names, count
        trace = recording.trace
        self.rebound = [position for position, handle in enumerate(trace.inputs) if handle in trace.rebound]
        self.watches_parts = bool(recording.identical or recording.needs_distinct or self.rebound)
        self.differentiated = list({*recording.gradients, *chain(*chain(*trace.differentiations))})
        self._distinct = len({id(recording.inputs[position].tensor) for position in self.differentiated})
        slots = [slot for given in recording.inputs for slot in given.slots] if recording.containers else []
        used = [*(slot.holder for slot in slots), *(update.holder for update in recording.updates)]
        self._state_objects = {id(holder.owner) for holder in used if isinstance(holder, Holder)}

    def check_parts(self, parts: list[torch.Tensor]) -> None:
        for first, second in self.recording.identical:
            if parts[first] is not parts[second]:
                raise mismatch(self.names[second], f"the same tensor as {self.names[first]}", "another")
        for position in self.rebound:
            self._check_passed_once(parts, position, "whose metadata the program changes")
        if self.recording.needs_distinct and len(set(map(id, parts))) < len(parts):
            for position in range(self.count):
                self._check_passed_once(parts, position, "since the function compares identities")

    def _check_passed_once(self, parts: list[torch.Tensor], position: int, reason: str) -> None:
        same = [index for index, part in enumerate(parts) if part is parts[position]]
        firsts = {second: first for first, second in self.recording.identical}
        others = (index for index in same if firsts.get(index, index) != firsts.get(position, position))
        if (other := next(others, None)) is not None:
            raise mismatch(self.names[other], f"a tensor other than {self.names[position]}, {reason}", "the same")

    def check_differentiated(self, tensors: list[torch.Tensor]) -> None:
        """A gradient must not reach one input through another, nor one tensor get those of two."""
        for sources, targets in self.recording.trace.differentiations:
            if descends(tensors, sources, targets):
                raise GuardError(f"{DESCENDS} {DESCENDS_REMEDY}")
        if len({id(tensors[position]) for position in self.differentiated}) < self._distinct:
            names = ", ".join(self.recording.inputs[position].name for position in self.differentiated[:5])
            raise mismatch(names, "distinct tensors, since the function differentiates", "one of them twice")

    def containers_in(self, values: Sequence[Any]) -> dict[int, Holder]:
        """An assignment to one must not reach the state either."""
        found = containers_in(self.recording, values)
        if any(id(holder.owner) in self._state_objects for holder in found.values()):
            raise GuardError(OTHER_SHARING)
        return found
