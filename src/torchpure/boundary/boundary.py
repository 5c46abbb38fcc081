"""From a caller's arguments to a graph's inputs, and from its results back to the caller's objects."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchpure._torch.dispatch import has_no_tracers, is_under_transform, settings_checker
from torchpure._torch.tensors import has_own_functions
from torchpure.boundary.assignments import build_result
from torchpure.boundary.identities import IdentityGuard
from torchpure.boundary.layouts import LayoutGuard, Likeness, likeness_of
from torchpure.boundary.overlap import OverlapGuard, Reaches
from torchpure.boundary.settings import SettingsGuard
from torchpure.boundary.sizes import SizeGuard
from torchpure.boundary.state import State
from torchpure.boundary.strides import Restriding, in_orders, other_orders, restriding_for
from torchpure.errors import GuardError
from torchpure.purify.sharing import Access
from torchpure.tracing.holders import Holder
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import Leaf, mismatch, same_constant
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import is_differentiable

REMEMBERED = 8


def _never(*parts: torch.Tensor) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the guards made of one kind of call. A call that is like it needs only those that depend on addresses."""

    wanted: tuple[bool, ...] | None
    restriding: Restriding | None
    reaches: Reaches | None = None
    same_settings: Callable[[], bool] = _never
    like_arguments: Likeness = _never
    like_state: Likeness = _never
    numbers: Sequence[Any] = ()


class Entry:
    """One call whose guards have passed."""

    __slots__ = ("apart", "containers", "inputs", "parts", "restriding", "tensors", "values", "wanted")
    values: Sequence[Any]
    """The arguments."""
    containers: dict[int, Holder]
    """Those in the arguments, if the program assigns to one or returns it."""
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
    restriding: Restriding | None


class Boundary:
    """Threads may share one: a call changes it only by replacing a verdict or a cache in one step."""

    def __init__(self, recording: Recording, accesses: list[Access]) -> None:
        self.recording, self.trace, self.arguments = recording, recording.trace, recording.arguments
        self.names = [name for given in recording.inputs for name in given.part_names]
        self.state, self.settings = State(recording), SettingsGuard(self.trace)
        self.count = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
        handles, count = self.trace.inputs, self.count
        self.argument_layouts = LayoutGuard(handles[:count], self.names[:count])
        self.state_layouts = LayoutGuard(handles[count:], self.names[count:])
        self.sizes = SizeGuard(self.trace, self.names) if self.trace.shapes.has_symbols else None
        self.overlap = OverlapGuard(accesses, self.names)
        self.plain = all(isinstance(given.structure, Leaf) for given in recording.inputs)
        self.required_grad = tuple(given.tensor.requires_grad for given in recording.inputs)
        self.verdicts: tuple[Verdict, ...] = ()
        self.lock = threading.RLock()
        self._gatherers = list(enumerate(structure.gather for structure in self.arguments.structures))
        self.identities = IdentityGuard(recording, self.names, count)
        self._has_places = self.identities.watches_parts or bool(self.overlap.placed)
        self._follows_addresses = self._has_places or bool(self.overlap.written or self.overlap.relatives)
        self._only_returns = not (recording.updates or recording.returns_arguments or recording.gradients)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        if self.state.setup:
            with self.lock, self.state.setting_up():
                return self._enter(args, kwargs)
        return self._enter(args, kwargs)

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        entry = Entry()
        entry.values = values = self.arguments.match(args, kwargs)
        given: list[Any] = []
        for position, gather in self._gatherers:
            gather(values[position], given)
        numbers = []
        if self.trace.numbers:
            numbers = [leaf for leaf in given if not isinstance(leaf, torch.Tensor)]
            given = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
        state = self.state.fetch(given)
        entry.tensors = parts = given + state
        if not self.plain:
            parts = self._parts_of(parts)
            given, state = parts[: self.count], parts[self.count :]
        for verdict in self.verdicts if has_no_tracers() else ():
            if verdict.like_arguments(*given) and verdict.same_settings() and verdict.numbers == numbers:
                if not state or verdict.like_state(*state):
                    break
        else:
            verdict = self._judge(entry.tensors, parts, numbers)
        for position, name, ask, value in self.recording.answers:
            if not same_constant(value, ask(entry.tensors[position])):
                raise mismatch(f"{self.recording.inputs[position].name}.{name}", "the example's value", "another")
        for position, tensor in () if verdict.wanted is None else self.recording.pinned.items():
            if entry.tensors[position] is not tensor:
                expected = "the example's tensor, since a hook or a context keeps it without `save_for_backward`"
                raise mismatch(self.recording.inputs[position].name, expected, "another")
        if self.identities.differentiated:
            self.identities.check_differentiated(entry.tensors)
        entry.wanted, entry.restriding, entry.apart = verdict.wanted, verdict.restriding, True
        if self._follows_addresses:
            if self._has_places:
                numbers = self._check_places(parts) + numbers
            entry.apart = self.overlap.check(parts, verdict.reaches)
            if verdict.wanted is not None:
                self.overlap.check_relatives(parts)
                if not is_under_transform():
                    self.overlap.check_gradients(parts)
        entry.containers = self.identities.containers_in(values) if self.recording.containers else {}
        entry.parts = parts = parts if verdict.restriding is None else verdict.restriding.for_graph(parts)
        entry.inputs = parts + numbers if numbers else parts
        return entry

    def _parts_of(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        leaves: list[Any] = []
        for given, tensor in zip(self.recording.inputs, tensors):
            given.structure.gather(tensor, leaves)
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def _judge(self, tensors: list[torch.Tensor], parts: list[torch.Tensor], numbers: list[Any]) -> Verdict:
        """Runs the guards on all but addresses, and remembers a call that passes."""
        self._check_types(tensors)
        self.settings.check()
        restriding = None
        try:
            like_arguments, like_state = self._check_layouts(parts, numbers)
        except GuardError:
            if (restriding := self._restriding(parts, numbers)) is None:
                raise
            like_arguments, like_state = likeness_of(parts[: self.count]), likeness_of(parts[self.count :])
        wanted = self._wanted(tensors, parts)
        self.overlap.check_inference(parts)
        # Equal numbers of two types, and the two zeros, would pass for each other.
        repeatable = self.plain and has_no_tracers() and all(type(number) is int for number in numbers)
        if not (repeatable and like_arguments and like_state):
            return Verdict(wanted, restriding)
        reaches = self.overlap.reaches_of(parts)
        verdict = Verdict(wanted, restriding, reaches, settings_checker(), like_arguments, like_state, numbers)
        self.verdicts = (verdict, *self.verdicts[: REMEMBERED - 1])
        return verdict

    def _check_layouts(self, parts: list[torch.Tensor], numbers: list[Any]) -> tuple[Likeness | None, Likeness | None]:
        found = self.argument_layouts.check(parts[: self.count]), self.state_layouts.check(parts[self.count :])
        if self.sizes is not None:
            self.sizes.check(parts, numbers)
        return found

    def check_sizes_again(self, entry: Entry) -> None:
        """Building another graph from the trace may have assumed more of its symbols."""
        if self.sizes is not None:
            self.verdicts = ()
            self.sizes.check(entry.parts, entry.inputs[len(entry.inputs) - len(self.trace.numbers) :])

    def _restriding(self, parts: list[torch.Tensor], numbers: list[Any]) -> Restriding | None:
        orders = other_orders(self.trace.inputs, parts) if self.plain else {}
        if not orders:
            return None
        self._check_layouts(in_orders(parts, orders), numbers)
        return restriding_for(self.recording, self.overlap.accesses, parts, orders)

    def _check_types(self, tensors: list[torch.Tensor]) -> None:
        for given, tensor in zip(self.recording.inputs, tensors):
            expected, found = type(given.tensor), type(tensor)
            if expected is not found and any(is_wrapper(kind) or has_own_functions(kind) for kind in (expected, found)):
                raise mismatch(given.name, f"a {expected.__name__}", f"a {found.__name__}")

    def _wanted(self, tensors: list[torch.Tensor], parts: list[torch.Tensor]) -> tuple[bool, ...] | None:
        trace, flags = self.trace, tuple(part.requires_grad for part in parts)
        outer = flags if self.plain else tuple(tensor.requires_grad for tensor in tensors)
        if trace.reads_requires_grad and outer != self.required_grad:
            index = next(i for i, pair in enumerate(zip(outer, self.required_grad)) if pair[0] != pair[1])
            raise mismatch(self.recording.inputs[index].name, f"requires_grad={not outer[index]}", outer[index])
        reads_mode = trace.reads_grad_mode or (trace.reads_requires_grad and any(outer))
        if reads_mode and torch.is_grad_enabled() != trace.grad_enabled:
            raise mismatch("torch.is_grad_enabled()", trace.grad_enabled, not trace.grad_enabled)
        if is_under_transform():
            return tuple(is_differentiable(part.dtype) for part in parts)
        if trace.spent or not torch.is_grad_enabled() or not (any(outer) or any(flags) or trace.makes_leaves):
            return None
        return flags

    def _check_places(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the graph's inputs of the kind "memory"."""
        self.identities.check_parts(parts)
        self.overlap.check_places(parts)
        return self.overlap.surroundings(parts)

    def leave(self, entry: Entry, results: Sequence[Any], known: list[Any] | None = None) -> Any:
        """Builds the result, and makes the program's assignments."""
        if entry.restriding is not None:
            results = entry.restriding.for_caller(results, entry.tensors)
        if known is None and self._only_returns:
            return self.recording.result.build(iter(results), entry.tensors)
        known = [] if known is None else known
        known += entry.tensors
        return build_result(self.recording, self.recording.updates, entry.containers, iter(results), known)
