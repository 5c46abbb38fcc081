"""Lends the user's arguments and state to a run, and then puts everything back."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from torchpure._torch import replay
from torchpure._torch.dispatch import no_function_modes
from torchpure.inspection.copies import (
    Copies,
    Kept,
    Memory,
    can_keep,
    gradient_of,
    has_memory,
    inner_tensors,
    storage_key,
)
from torchpure.inspection.streams import Streams
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.holders import MISSING
from torchpure.tracing.recording import rebinds_tensors, snapshot_of_arguments
from torchpure.tracing.snapshot import Change, Slot, Snapshot
from torchpure.tracing.structure import ATOMS
from torchpure.tracing.switches import Switches


class Given(NamedTuple):
    """A tensor that exists before a run."""

    name: str
    tensor: torch.Tensor
    slots: list[Slot]


class Sandbox:
    """State stays where it is, because a candidate may hold it out of our sight. Arguments are copied."""

    def __init__(self, function: Any, arguments: Arguments, candidate: Any) -> None:
        self.arguments = arguments
        self.state = Snapshot([*zip(arguments.names, arguments.values), ("", function)])
        self.own = Snapshot([("", candidate)], skip={id(holder.owner) for holder in self.state.holders})
        """What only the candidate reaches, such as the buffers of a module that was loaded from a file."""
        self.own_is_state = isinstance(candidate, torch.nn.Module)
        self.given, self.given_to_candidate = _tensors_in(self.state), _tensors_in(self.own)
        self.memories: dict[Hashable, Memory] = {}
        self.kept: dict[int, Kept] = {}
        passed = snapshot_of_arguments(arguments.names, arguments.values).slots
        objects = _objects_in(self.state)
        self.arrays = _arrays_among(objects)
        with no_function_modes():
            for name, tensor, slots in self.given:
                only_passed = 0 < len(slots) <= len(passed.get(id(tensor), ()))
                self._protect(name, tensor, in_place=not only_passed or any(map(_is_attached, slots)))
            for name, tensor, _ in self.given_to_candidate:
                self._protect(name, tensor, in_place=True)
            for name, tensor in self.arrays.items():
                self._protect(name, tensor, in_place=True)
        if not all(memory.original.resizable() for memory in self.memories.values()):
            for memory in self.memories.values():  # Borrowed memory, such as NumPy's, can overlap any other.
                memory.back_up()
        self.streams = Streams({memory.original.device for memory in self.memories.values()}, objects)
        self._placed: dict[tuple[int, Any], Any] = {}

    def _protect(self, name: str, tensor: torch.Tensor, in_place: bool) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} belongs to a lazy module, whose first call cannot be undone. Call it once first.")
        if has_memory(tensor):
            memory = self.memories.setdefault(storage_key(tensor), Memory(name, tensor))
            if in_place:
                memory.back_up()
        if in_place and can_keep(tensor):
            self.kept[id(tensor)] = Kept(tensor)
        for part, inner in inner_tensors(tensor).items():
            self._protect(f"{name}.{part}", inner, in_place)
        if (gradient := gradient_of(tensor)) is not None:
            self._protect(f"{name}.grad", gradient, in_place)

    @contextmanager
    def lent(self) -> Iterator[Copies]:
        try:
            for memory in self.memories.values():
                memory.lend()
            copies = Copies(self.memories, (kept.tensor for kept in self.kept.values()))
            with no_function_modes():
                for _, tensor, slots in self.given + self.given_to_candidate:
                    if (copy := copies.of(tensor)) is not tensor:
                        for slot in slots:
                            self._place(slot, copy)
            with Switches(["set_default_dtype"]).kept():
                yield copies
        finally:
            self._restore()

    def _place(self, slot: Slot, copy: torch.Tensor) -> None:
        if not isinstance(slot.holder.owner, torch.Tensor):  # The copy of a wrapper has its own parts.
            value = _replaced(slot.holder.get(slot.key), slot.indices, copy)
            with suppress(AttributeError):  # A partial function's arguments are read-only.
                slot.holder.write({slot.key: value})
                self._placed[id(slot.holder), slot.key] = value

    def call_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.arguments.split([self.state.roots.get(name) for name in self.arguments.names])

    def assignments(self, by_candidate: bool) -> list[Change]:
        changes = self.state.changes() + (self.own.changes() if by_candidate and self.own_is_state else [])
        made = (
            change for change in changes if self._placed.get((id(change.holder), change.key), self) is not change.value
        )
        return [change for change in made if not replay.is_compiler_mark(change.key)]

    def _restore(self) -> None:
        self._placed.clear()
        self.state.roots.write(self.state.roots.before)
        self.state.undo(self.state.changes())
        # A candidate that is a function keeps its own notes, such as a cache of compiled code.
        self.own.undo(c for c in self.own.changes() if self.own_is_state or rebinds_tensors(c.old, c.value))
        with no_function_modes():
            for memory in self.memories.values():
                memory.restore()
            for kept in self.kept.values():
                kept.restore()
        self.streams.rewind()


def _is_attached(slot: Slot) -> bool:
    """Whether a slot is an attribute that someone gave a tensor. The tensor's copy has the very same."""
    owner = slot.holder.owner
    return isinstance(owner, torch.Tensor) and slot.key not in inner_tensors(owner)


def held_in(slot: Slot) -> Any:
    """What a slot holds now, even if its tuple is gone."""
    try:
        return slot.get()
    except LookupError, TypeError:
        return MISSING


def _tensors_in(snapshot: Snapshot) -> list[Given]:
    found = []
    for key, slots in snapshot.slots.items():
        if holding := [slot for slot in slots if id(held_in(slot)) == key]:
            found.append(Given(holding[0].name, holding[0].get(), holding))
        elif id(owner := getattr(held_in(slots[0]), "__self__", None)) == key:  # A tensor's bound method.
            found.append(Given(slots[0].name or "self", owner, []))  # type: ignore[arg-type]
    return found


def _objects_in(snapshot: Snapshot) -> list[tuple[str, Any]]:
    """Generators and arrays: they change with no assignment to show for it."""
    return [
        (holder.name(key), value)
        for holder in (snapshot.roots, *snapshot.holders)
        for key, value in holder.before.items()
        if type(value) not in ATOMS and type(value).__name__ in ("Generator", "Random", "ndarray")
    ]


def _arrays_among(objects: list[tuple[str, Any]]) -> dict[str, torch.Tensor]:
    found = {}
    for name, value in objects:
        if hasattr(value, "__array_interface__") and value.flags.writeable:
            with suppress(TypeError, ValueError):  # No tensor can stand for an array of objects.
                found[name] = torch.from_numpy(value)
    return found


def _replaced(value: Any, indices: tuple[int, ...], tensor: torch.Tensor) -> Any:
    if not indices:
        return tensor
    items = list(value)
    items[indices[0]] = _replaced(items[indices[0]], indices[1:], tensor)
    kind: Any = type(value)
    return kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
