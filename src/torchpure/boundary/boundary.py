"""From a caller's arguments to a graph's inputs, and from its results back to the caller's objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch.dispatch import autocast_is_on, autocast_settings, forward_mode_is_active, transforms_are_active
from torchpure._torch.tensors import has_own_functions
from torchpure.boundary.assignments import build_result
from torchpure.boundary.layouts import LayoutGuard
from torchpure.boundary.overlap import OverlapGuard
from torchpure.boundary.sizes import SizeGuard
from torchpure.boundary.state import State
from torchpure.errors import GuardError
from torchpure.purify.sharing import Access
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import Leaf, mismatch
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import is_differentiable


class Entry:
    """One call whose guards have passed."""

    __slots__ = ("apart", "inputs", "parts", "tensors", "values", "wanted")
    values: Sequence[Any]
    """The arguments."""
    tensors: list[torch.Tensor]
    """One for each of the recording's inputs."""
    parts: list[torch.Tensor]
    """One for each of the trace's inputs."""
    inputs: list[Any]
    """One for each of the graph's inputs."""
    apart: bool
    """Whether written inputs overlap no other, so that they can be written in place."""
    wanted: tuple[bool, ...] | None
    """The parts that a gradient may flow to, or None if this call needs no gradient."""


class Boundary:
    def __init__(self, recording: Recording, accesses: list[Access]) -> None:
        self.recording, self.trace, self.arguments = recording, recording.trace, recording.arguments
        self.names = [name for given in recording.inputs for name in given.part_names]
        self.state = State(recording)
        self.count = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
        handles, count = self.trace.inputs, self.count
        self.argument_layouts = LayoutGuard(handles[:count], self.names[:count])
        self.state_layouts = LayoutGuard(handles[count:], self.names[count:])
        self.sizes = SizeGuard(self.trace, self.names) if self.trace.shapes.has_symbols else None
        self.overlap = OverlapGuard(accesses, self.names)
        self.plain = all(isinstance(given.structure, Leaf) for given in recording.inputs)
        self.autocast = autocast_settings() if autocast_is_on() else None
        self.required_grad = tuple(given.tensor.requires_grad for given in recording.inputs)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        if not self.state.setup:
            return self._enter(args, kwargs)
        applied = self.state.apply_setup()
        try:
            entry = self._enter(args, kwargs)
        except GuardError:
            self.state.snapshot.undo(applied)
            raise
        self.state.setup = []
        return entry

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        entry = Entry()
        entry.values = self.arguments.match(args, kwargs)
        leaves: list[Any] = []
        for structure, value in zip(self.arguments.structures, entry.values):
            structure.gather(value, leaves)
        numbers = []
        if self.trace.numbers:
            numbers = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
            leaves = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        entry.tensors = leaves + self.state.fetch(leaves)
        entry.parts = parts = entry.tensors if self.plain else self._parts_of(entry.tensors)
        like_last = self._check_layouts(entry, numbers)
        self._check_settings()
        for first, second in self.recording.identical:
            if parts[first] is not parts[second]:
                raise mismatch(self.names[second], f"the same tensor as {self.names[first]}", "another")
        overlap = self.overlap
        entry.inputs = parts + numbers
        if overlap.placed:
            overlap.check_places(parts)
            entry.inputs = parts + overlap.surroundings(parts) + numbers
        entry.apart = overlap.check(parts, like_last) if overlap.written and len(parts) > 1 else True
        entry.wanted = self._wanted(entry)
        return entry

    def _parts_of(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        leaves: list[Any] = []
        for given, tensor in zip(self.recording.inputs, tensors):
            given.structure.gather(tensor, leaves)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _check_layouts(self, entry: Entry, numbers: list[Any]) -> bool:
        """Returns whether all inputs are laid out as in the last call."""
        groups = (self.argument_layouts, entry.parts[: self.count]), (self.state_layouts, entry.parts[self.count :])
        changed = [(guard, parts) for guard, parts in groups if not guard.is_like_last(*parts)]
        if changed:
            self._check_types(entry.tensors)
        for guard, parts in changed:
            guard.check(parts)
        if self.sizes is not None and (changed or numbers):
            self.sizes.check(entry.parts, numbers)
        for guard, parts in changed:
            guard.remember(parts)
        return not changed

    def _check_types(self, tensors: list[torch.Tensor]) -> None:
        for given, tensor in zip(self.recording.inputs, tensors):
            kinds = type(given.tensor), type(tensor)
            if kinds[0] is not kinds[1] and any(is_wrapper(kind) or has_own_functions(kind) for kind in kinds):
                raise mismatch(given.name, f"a {kinds[0].__name__}", f"a {kinds[1].__name__}")

    def _check_settings(self) -> None:
        if torch.get_default_dtype() is not self.trace.default_dtype:
            raise mismatch("The default dtype", self.trace.default_dtype, torch.get_default_dtype())
        autocast = autocast_settings() if autocast_is_on() else None
        if autocast != self.autocast:
            raise mismatch("Autocast", self.autocast or "off", autocast or "off")

    def _wanted(self, entry: Entry) -> tuple[bool, ...] | None:
        flags = self.argument_layouts.requires_grad + self.state_layouts.requires_grad
        outer = flags if self.plain else tuple(tensor.requires_grad for tensor in entry.tensors)
        if self.trace.reads_requires_grad and outer != self.required_grad:
            index = next(i for i, pair in enumerate(zip(outer, self.required_grad)) if pair[0] != pair[1])
            raise mismatch(self.recording.inputs[index].name, f"requires_grad={not outer[index]}", outer[index])
        if transforms_are_active() or forward_mode_is_active():
            return tuple(is_differentiable(part.dtype) for part in entry.parts)
        if self.trace.spent or not torch.is_grad_enabled() or not (any(outer) or any(flags) or self.trace.makes_leaves):
            return None
        self.overlap.check_gradients(entry.parts)
        return flags

    def leave(self, entry: Entry, results: Sequence[Any], known: list[Any] | None = None) -> Any:
        """Builds the result, and makes the program's assignments."""
        known = [] if known is None else known
        known += entry.tensors
        return build_result(self.recording, self.recording.updates, entry.values, iter(results), known)
