"""The function's own tensors, once Python has needed a value and they have been computed.

To the next trace they are inputs, and a write to an input is written back. So before the first write, every tensor in
such a memory moves to a copy that the trace has made, and the write stays pure.
"""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from torchpure.ir.graph import map_variables
from torchpure.ops.gradient_rules import expire
from torchpure.tracing.aliases import restrict
from torchpure.tracing.standin import StandIn
from torchpure.tracing.trace import Handle, Storage

if TYPE_CHECKING:
    from torchpure.live.recorder import LiveRecorder

aten = torch.ops.aten


@dataclass(eq=False)
class Temporary:
    """One such memory."""

    origin: Handle
    value: torch.Tensor
    """The origin's."""
    members: dict[int, weakref.ref[StandIn]] = field(default_factory=dict)
    earlier: dict[Handle, Handle] = field(default_factory=dict)
    """For an input of a later trace, the handle that it was computed from."""
    can_move: bool = True
    """False once something else has its address, or has written it."""

    def lineage(self, handle: Handle) -> list[Handle]:
        steps = [handle]
        while (before := steps[-1].parent or self.earlier.get(steps[-1])) is not None:
            steps.append(before)
        return steps

    def note_hook(self, handle: Handle) -> None:
        """A hook on a base sees later writes too, and a copy descends only from the origin."""
        made = next(step for step in self.lineage(handle) if step not in self.earlier)
        self.can_move &= made is self.origin or not made.is_base

    def has_one_history(self, standin: StandIn, handle: Handle) -> bool:
        """A copy of the origin would not carry a leaf's history, nor one that began after `detach`."""
        families = [step.family for step in self.lineage(handle)]
        return not any(family.leaf or (family.detached and standin.requires_grad) for family in families)


def is_temporary(storage: Storage) -> bool:
    layout = storage.origin.layout
    whole = layout.dense and storage.facts.grown_from is None
    return storage.space is None and whole and not layout.has_sign


class Temporaries:
    def __init__(self, recorder: LiveRecorder) -> None:
        self.recorder = recorder
        self.lifted: dict[Storage, Temporary] = {}
        """By the inputs of the present trace."""
        self.overwritten: list[torch.Tensor] = []
        """Values that eager would have written in the present trace."""

    def note(self, standin: StandIn, temporary: Temporary) -> None:
        assert standin.handle is not None
        standin.temporary = temporary, standin.handle
        temporary.members[id(standin)] = weakref.ref(standin)

    def note_handle(self, standin: StandIn, handle: Handle) -> None:
        if handle.storage in self.lifted:
            self.note(standin, self.lifted[handle.storage])

    def origins(self, standins: list[StandIn], twins: list[StandIn]) -> list[Handle]:
        """Of the new memories that these are in, except those that `set_` has given to one of the caller's tensors."""
        own, callers = ({s.handle.storage: None for s in group if s.handle} for group in (standins, twins))
        for storage in callers.keys() & self.lifted.keys():
            self.lifted[storage].can_move = False
        return [storage.origin for storage in own if storage not in callers and is_temporary(storage)]

    def note_computed(self, standins: list[StandIn], origins: dict[Handle, torch.Tensor]) -> None:
        """At the end of a trace, while the stand-ins still have their handles."""
        found = self.lifted | {origin.storage: Temporary(origin, value) for origin, value in origins.items()}
        for standin in standins:
            standin.temporary = None
            if standin.handle is not None and standin.handle.storage in found:
                self.note(standin, found[standin.handle.storage])
        expire(self.overwritten)
        self.lifted, self.overwritten = {}, []

    def note_lifted(self, standin: StandIn) -> None:
        if standin.temporary is not None and standin.handle is not None:
            temporary, computed_from = standin.temporary
            temporary.earlier[standin.handle] = computed_from
            self.lifted[standin.handle.storage] = temporary

    def move(self, target: Handle, writes: bool) -> None:
        """Before a write, or a view that counts from the start of the storage, where a value need not lie."""
        temporary = self.lifted.get(target.storage)
        if temporary is None or not temporary.can_move:
            return
        temporary.can_move = False
        if self.recorder.open_bodies or self.recorder.trace.has_subclasses:
            return
        alive = (reference() for reference in temporary.members.values())
        members = [
            (standin, standin.handle or standin.temporary[1])
            for standin in alive
            if standin is not None and standin.temporary is not None and standin.temporary[0] is temporary
        ]
        if all(temporary.has_one_history(*member) for member in members):
            self._move(temporary, members, writes and target.family.versioned)

    def _move(self, temporary: Temporary, members: list[tuple[StandIn, Handle]], versioned: bool) -> None:
        recorder = self.recorder
        source = recorder.twins.add_input(temporary.value)
        call = recorder.add(aten.clone.default, (source,), {})
        call.tracked = call.tangents = True
        call.result = Handle.new(temporary.origin.layout, requires_grad=source.family.requires_grad)
        moved = {temporary.origin: call.result}
        for standin, handle in members:
            steps = temporary.lineage(handle)
            if steps[-1] is temporary.origin:  # Else `set_` has given it other memory.
                for step in reversed(steps):
                    if step not in moved:
                        moved |= self._again(step, moved) if step.parent else {step: moved[temporary.earlier[step]]}
                recorder.resume(standin, moved[handle])
        self.overwritten += [temporary.value] if versioned else []

    def _again(self, view: Handle, moved: dict[Handle, Handle]) -> dict[Handle, Handle]:
        """Takes a view, and its siblings, of the moved parent."""
        assert view.view is not None and view.parent is not None
        old, parent = view.parent, moved[view.parent]
        call = self.recorder.add(view.view.op, (parent, *view.view.args[1:]), view.view.kwargs)
        call.tracked, noted = view.view.tracked, parent.storage.noting()

        def again(handle: Handle) -> Handle:
            start = handle.window.start - old.window.start + parent.window.start
            family = parent.family if handle.family is old.family else parent.family.for_view(call.op, False)
            family.versioned &= handle.family.versioned
            new = Handle(handle.layout, start // handle.layout.dtype.itemsize, parent.storage, family)
            new.parent, new.view, new.tangled = parent, call, handle.tangled
            if handle.restricted:
                restrict(self.recorder, new)
            noted.windows += [new] if call.op is aten.as_strided.default else []
            if handle in handle.storage.facts.reshaped:
                noted.reshaped[new] = handle.storage.facts.reshaped[handle]
            return new

        call.result = map_variables(view.view.result, again)
        return dict(zip(view.view.results, call.results))
