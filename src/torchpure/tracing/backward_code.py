"""Finds what hooks, custom backwards and checkpointed functions can reach. They run during the backward pass."""

import sys
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.autograd import is_multi_gradient_hook
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import items_in
from torchpure.ops.callbacks import Callback, Overwritten
from torchpure.tracing.holders import AttributeHolder, Holder
from torchpure.tracing.snapshot import Snapshot
from torchpure.tracing.standin import StandIn, parts_of
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def overwritten_later(recorder: Recorder, handles: Sequence[Handle | None]) -> Overwritten:
    """To be asked once the program has been recorded."""
    now, storages = len(recorder.trace.nodes), [None if handle is None else handle.storage for handle in handles]
    return lambda position: (storage := storages[position]) is not None and storage.facts.last_write >= now


class BackwardCode:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.objects: list[Any] = []
        """The code, and what it may change."""
        self.callbacks: list[tuple[Callback, dict[str, Any]]] = []
        """Each with its context's attributes."""
        self.cells: list[Holder] = []
        """The variables that checkpointed functions close over."""
        self.pinned: dict[int, torch.Tensor] = {}
        """State that the code keeps for itself, by its position among the inputs."""
        self.unmarked_start = sys.maxsize
        """The position of the first checkpoint that has left no marks, since the caller has turned gradients off."""

    def callback_for(
        self, function: Any, attributes: dict[str, Any], saved: Sequence[Any] = ()
    ) -> tuple[Callback, list[Handle]]:
        """With the stand-ins and arguments that the code can reach. Each call has its own."""
        recorder, reached = self.recorder, _reached_by(function, attributes, set())
        enclosed = self._tensors_in(reached)
        handles = [recorder.handle_of(tensor) for tensor in enclosed]
        differentiates = {"autograd", "grad"} <= reached.names or "backward" in reached.names
        if is_multi_gradient_hook(function) or (differentiates and any(map(_has_own_history, (*enclosed, *saved)))):
            recorder.need_history("a hook or a custom backward uses the history of another tensor")
        self.objects.append((function, attributes))
        self.callbacks.append((Callback(function, enclosed, overwritten_later(recorder, handles)), attributes))
        return self.callbacks[-1][0], handles

    def _tensors_in(self, reached: Snapshot) -> list[Any]:
        recorder, found = self.recorder, [slot[0].get() for slot in reached.slots.values()]
        with no_function_modes():
            standins = [part for tensor in found for part in parts_of(tensor) if part.recorder is recorder]
        return standins + [item for item in found if id(item) in recorder.argument_ids and not is_wrapper(type(item))]

    def note_checkpointed(self, function: Any) -> None:
        if not torch.is_grad_enabled() and self.recorder.grad_mode.tracks():
            self.unmarked_start = min(self.unmarked_start, len(self.recorder.trace.nodes))
        for cell in (function.__closure__ or ()) if isinstance(function, FunctionType) else ():
            self.cells.append(AttributeHolder(cell, ("cell_contents",), None, ""))

    def settle_checkpoints(self) -> None:
        """Once the function has returned."""
        if any(key in cell.before for cell in self.cells for key in cell.changes()):
            self.recorder.need_history("a checkpointed function closes over a variable that is assigned again")
        self.cells.clear()

    def settle(self, lasting: set[int]) -> None:
        """Once a captured function has returned. `lasting` has the ids of the objects that all calls share."""
        self.settle_checkpoints()
        later = self.recorder.trace.nodes[self.unmarked_start :]
        if any(handle.storage.space is not None for call in later for handle in call.written):
            self.recorder.need_history("a checkpointed function may write its inputs or state, as backward does again")
        for callback, attributes in self.callbacks:
            reached = _reached_by(callback.function, attributes, lasting)
            if not set(map(id, self._tensors_in(reached))) <= set(map(id, callback.enclosed)):
                self.recorder.need_history("a hook or a custom backward keeps a tensor that is computed after it")
            if self.recorder.trace.shapes.has_symbols and items_in(reached.contents(), SYMBOLIC):
                self.recorder.need_history("a hook or a custom backward keeps a number that differs from call to call")
            for slots in reached.slots.values():
                if any(_is_made_by_call(slot.holder) for slot in slots):
                    self._pin(slots[0].get())
            reached.watch_only(_is_made_by_call)
            callback.undo_changes = reached.undo_changes

    def _pin(self, tensor: torch.Tensor) -> None:
        """Each call's backward pass would use this very tensor, though the state may have another by then."""
        recorder = self.recorder
        if recorder.existed_before(tensor) and id(tensor) not in recorder.argument_ids:
            if (position := recorder.twins.position_of(recorder.swap(tensor))) is not None:
                self.pinned[position] = tensor

    def containers(self) -> set[int]:
        """The ids of those that the code can reach."""
        reached = (_reached_by(callback.function, attributes, set()) for callback, attributes in self.callbacks)
        return {id(holder.owner) for snapshot in reached for holder in snapshot.holders}


def _reached_by(function: Any, attributes: dict[str, Any], skip: set[int]) -> Snapshot:
    if isinstance(owner := getattr(function, "__self__", None), torch.Tensor):
        function = owner
    return Snapshot([("", function), *attributes.items()], skip=skip)


def _is_made_by_call(holder: Holder) -> bool:
    """False for what is reached through a global or a class."""
    while holder.parent is not None:
        holder = holder.parent
    return holder.owner is None or isinstance(holder.owner, CellType)


def _has_own_history(tensor: torch.Tensor) -> bool:
    """Whether it was computed from a leaf that the program has made."""
    with no_function_modes():
        return isinstance(tensor, StandIn) and tensor.recorder.trace.makes_leaves and tensor.grad_fn is not None
