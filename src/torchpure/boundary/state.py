"""Finds a program's state again on each call, and checks that the Python around it is as it was."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from torchpure.errors import GuardError
from torchpure.tracing.facades import has_own_class
from torchpure.tracing.holders import MISSING, AttributeHolder, OrderedHolder, StandsForFunction, ThreadHolder
from torchpure.tracing.recording import Input, Recording, rebinds_tensors
from torchpure.tracing.snapshot import Change, Snapshot
from torchpure.tracing.structure import ATOMS, same_constant
from torchpure.tracing.subclasses import is_wrapper, same_metadata

_LISTINGS = ("parameters", "named_parameters")


class State:
    def __init__(self, recording: Recording) -> None:
        self.snapshot = recording.state
        self.inputs = [given for given in recording.inputs if not given.is_argument]
        self.first = len(recording.inputs) - len(self.inputs)
        self.tensors = [given.tensor for given in self.inputs]
        self.setup = recording.setup
        self.lock = threading.Lock()
        owners = {given.gradient_of: position for position, given in enumerate(self.inputs)}
        used = [index for index in recording.gradients if index not in recording.cleared_gradients]
        self.gradients = [(index, recording.inputs[index].name, owners.get(index)) for index in used]
        """Each input whose `.grad` is used, with that gradient's position among the state if it had one."""
        self.had_gradient = {index for index in recording.gradients if recording.inputs[index].tensor.grad is not None}

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Applies a lazy initialisation that eager has not made in the meantime, unless the call is refused."""
        due = [change for change in self.setup if change.holder.get(change.key) is change.old]
        for change in due:
            change.holder.write({change.key: change.value})
        try:
            yield
        except GuardError:
            self.snapshot.undo(due)
            raise
        self.setup = []

    def _refresh(self) -> None:
        with self.lock:
            changes = self.snapshot.changes()
            for change in changes:
                _check(change, self.snapshot)
            tensors = [_find(given) for given in self.inputs]
            if self.snapshot.compares_identities or not self.snapshot.names.isdisjoint(_LISTINGS):
                _check_ties(self.inputs, tensors)
            self.tensors = tensors
            self.snapshot.accept(changes)

    def fetch(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        if not self.snapshot.unchanged():
            self._refresh()
        if not self.gradients:
            return self.tensors
        tensors = list(self.tensors)
        for index, name, position in self.gradients:
            gradient = (arguments[index] if index < self.first else tensors[index - self.first]).grad
            if (gradient is not None) != (index in self.had_gradient):
                expected, found = ("a tensor", "None") if gradient is None else ("None", "a tensor")
                raise GuardError(f"{name}.grad: expected {expected}, but got {found}. Clear gradients as at capture.")
            if position is not None and gradient is not None:
                tensors[position] = gradient
        return tensors


def _find(given: Input) -> torch.Tensor:
    found = [slot.get() for slot in given.slots] or [given.tensor]
    for slot, tensor in zip(given.slots, found):
        if tensor is not found[0]:
            raise GuardError(f"{slot.name}: expected the same tensor as {given.name}, but got another. Capture again.")
    present: torch.Tensor = found[0]
    given.tensor = present
    return present


def _check_ties(inputs: list[Input], tensors: list[torch.Tensor]) -> None:
    """`parameters()` lists a tied weight once."""
    names: dict[int, str] = {}
    for given, tensor in zip(inputs, tensors):
        if isinstance(tensor, torch.nn.Parameter) and (first := names.setdefault(id(tensor), given.name)) != given.name:
            raise GuardError(f"{given.name}: expected another weight than {first}, but they are tied. Capture again.")


def _check(change: Change, code: Snapshot) -> None:
    old, new, holder = change.old, change.value, change.holder
    if (
        isinstance(old, torch.Tensor)
        and has_own_class(old)
        and not same_metadata(vars(old), getattr(new, "__dict__", None))
    ):
        raise GuardError(
            f"{change.name}: expected the attributes {vars(old)}, but got others. Capture again in this state."
        )
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not is_wrapper(type(old)):
        _check_attributes(change, vars(old).keys() & (code.names & vars(new).keys() | code.probed))
    if rebinds_tensors(old, new) or (_is_immutable(old) and same_constant(old, new)):
        return
    if change.key is OrderedHolder.ORDER:
        raise GuardError(
            f"{holder.name('')}: expected its entries in the example's order. Capture again in this state."
        )
    if isinstance(holder, ThreadHolder) and change.key not in code.names | code.probed:
        return  # Each thread has others.
    if holder.is_derived(change.key) or (isinstance(new, StandsForFunction) and new.function == code.roots.get("")):
        return
    if old is MISSING and change.key not in code.probed and _is_new_attribute(change, code):
        return  # The capture could not read an attribute that was not there.
    raise GuardError(f"{change.name}: expected {_show(old)}, but got {_show(new)}. Capture again in this state.")


def _check_attributes(change: Change, names: set[str]) -> None:
    """The program would go on finding them on the tensor that was replaced."""
    for name in names:
        old, new = vars(change.old)[name], vars(change.value).get(name, MISSING)
        if old is not new and not (_is_immutable(old) and same_constant(old, new)):
            raise GuardError(f"{change.name}.{name}: expected {_show(old)}, but got {_show(new)}. Capture again.")


def _is_new_attribute(change: Change, code: Snapshot) -> bool:
    """False if it hides one of a class that may have been used, or might hide a built-in function."""
    holder = change.holder
    if isinstance(holder, AttributeHolder | ThreadHolder):
        return not callable(change.value)
    if holder.owner is holder.target:
        return False
    hidden = inspect.getattr_static(type(holder.owner), str(change.key), MISSING)
    may_be_used = callable(change.value) or change.key in code.names
    return hidden is MISSING or isinstance(hidden, cached_property) or not may_be_used


def _is_immutable(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is tuple and all(map(_is_immutable, value)))


def _show(value: Any) -> str:
    if value is MISSING:
        return "nothing"
    return repr(value)[:80] if _is_immutable(value) else f"the {type(value).__name__} at {id(value):#x}"
