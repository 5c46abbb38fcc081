"""Everything that a caller can observe of one run."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from torchpure._torch.dispatch import no_function_modes
from torchpure.inspection.copies import (
    Copies,
    gradient_of,
    has_memory,
    history_of,
    inner_tensors,
    is_flattenable,
    storage_key,
    window_on,
)
from torchpure.inspection.sandbox import Given, Sandbox, held_in
from torchpure.tracing.holders import MISSING
from torchpure.tracing.structure import Constant, Flattener, Instance, Leaf, Structure, Tree, same_constant

Kind = Literal["error", "value", "input", "state", "memory", "aliasing", "strides", "gradient", "random"]
Facts = dict[tuple[Kind, str], Any]


@dataclass(frozen=True)
class Phrase:
    """A fact that is compared and shown as text."""

    text: str


class Contents(NamedTuple):
    name: str
    before: torch.UntypedStorage
    after: torch.UntypedStorage
    dtype: torch.dtype


class Observation:
    def __init__(self, sandbox: Sandbox, run: Callable[..., Any], *, is_candidate: bool, gradients: bool) -> None:
        self.facts: Facts = {}
        self.traits: dict[tuple[Kind, str], str] = {}
        """Of the tensors among the facts. Where only one run has a tensor, that is the whole difference."""
        self.gradients: Facts = {}
        self.error: Exception | None = None
        self.backward_error: Exception | None = None
        self.memory: dict[Hashable, Contents] = {}
        self._frozen: dict[Hashable, torch.UntypedStorage] = {}
        self._sandbox, self._is_candidate = sandbox, is_candidate
        self._names: dict[int, str] = {}
        self._owners: dict[Hashable, tuple[str, int]] = {}
        self._roots: dict[str, torch.Tensor] = {}
        with sandbox.lent() as copies:
            given = self._given()
            sources = self._sources(given, copies)
            args, kwargs = sandbox.call_arguments()
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                self.error = error
                return
            self.facts.update({("random", name): state for name, state in sandbox.streams.positions().items()})
            with no_function_modes():
                self._note_memory()
                self._note_given(given, copies)
                self._note("value", "result", result)
                self._forget_unreachable_memory()
            if gradients:
                self._note_gradients(sources)

    def _given(self) -> list[Given]:
        """A module's own tensors stand for eager's of the same name."""
        sandbox = self._sandbox
        if not (self._is_candidate and sandbox.own_is_state):
            return sandbox.given
        own = {slot.name: (given.tensor, [slot]) for given in sandbox.given_to_candidate for slot in given.slots}
        return [
            Given(given.name, *own[given.name]) if given.name in own and self._kind_of(given.name) == "state" else given
            for given in sandbox.given
        ]

    def _kind_of(self, name: str) -> Kind:
        return "input" if name.partition(".")[0] in self._sandbox.arguments.names else "state"

    @staticmethod
    def _sources(given: list[Given], copies: Copies) -> dict[str, torch.Tensor]:
        with no_function_modes():
            return {name: copies.source_of(copies.of(tensor)) for name, tensor, _ in given if tensor.requires_grad}

    def _note_memory(self) -> None:
        for key, memory in self._sandbox.memories.items():
            contents = self._frozen[memory.key] = memory.contents()
            self.memory[key] = Contents(memory.name, memory.before, contents, memory.dtype)

    def _forget_unreachable_memory(self) -> None:
        """Nobody sees the old tensor of a buffer that was rebound, nor what only the candidate holds."""
        for key, memory in self._sandbox.memories.items():
            if memory.key not in self._owners and self._kind_of(memory.name) == "state":
                del self.memory[key]

    def _note_given(self, given: list[Given], copies: Copies) -> None:
        for name, tensor, slots in given:
            if (
                slots
                and isinstance(owner := slots[0].holder.owner, torch.Tensor)
                and slots[0].key in inner_tensors(owner)
            ):
                continue  # Noted with its wrapper.
            copy, held = copies.of(tensor), held_in(slots[0]) if slots else tensor
            self._note(self._kind_of(name), name, copy if held is tensor else held)
        for name, array in self._sandbox.arrays.items():
            self._note(self._kind_of(name), name, array)
        noted = {name for name, _, _ in given}
        for change in self._sandbox.assignments(self._is_candidate):
            if change.name not in noted and not same_constant(change.old, change.value):
                self._note(self._kind_of(change.name), change.name, change.value)

    def _note(self, kind: Kind, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._note_tensor(kind, name, value)
        elif value is MISSING:
            self.facts[kind, name] = Phrase("deleted")
        else:
            flatten = Flattener()
            self._note_structure(kind, flatten(value, name))
            for leaf, leaf_name in zip(flatten.leaves, flatten.names):
                self._note(kind, leaf_name, leaf if isinstance(leaf, torch.Tensor) else str(leaf))

    def _note_structure(self, kind: Kind, structure: Structure) -> None:
        if isinstance(structure, Constant):
            self.facts[kind, structure.name] = structure.value
        elif isinstance(structure, Tree | Instance):
            self.facts[kind, structure.name] = Phrase(f"a {structure.kind.__name__}")
            for child in structure.children if isinstance(structure, Tree) else structure.attributes.values():
                self._note_structure(kind, child)
        elif isinstance(structure, Leaf):
            self.facts[kind, structure.name] = None  # Holds the tensor's place in the order of the report.

    def _note_tensor(self, kind: Kind, name: str, tensor: torch.Tensor) -> None:
        first = self._names.setdefault(id(tensor), name)
        history = history_of(tensor)
        if first == name and history == "some":
            self._roots[name] = tensor
        self.traits["gradient", name] = (
            "a history that autograd refuses" if history == "spoiled" else f"requires_grad={tensor.requires_grad}"
        )
        self.traits["aliasing", name] = "a tensor of its own" if first == name else f"{first} itself"
        self.traits[kind, f"the type of {name}"] = (
            "Tensor" if type(tensor) is torch.nn.Parameter else type(tensor).__name__
        )
        if is_flattenable(tensor):
            self.facts[kind, name] = Phrase(f"{tensor.dtype} {'nested' if tensor.is_nested else list(tensor.shape)}")
            if not tensor.is_nested and tensor.numel():
                self.traits["strides", name] = _strides_of(tensor)
            for part, inner in inner_tensors(tensor).items():
                self._note_tensor(kind, f"{name}.{part}", inner)
        elif has_memory(tensor):
            frozen = self._frozen.get(storage_key(tensor))
            self.facts[kind, name] = tensor.detach().clone() if frozen is None else window_on(frozen, tensor)
            if tensor.numel() and first == name:
                self._note_layout(name, tensor)
        else:
            self.facts[kind, name] = tensor.detach().clone()
        if (gradient := gradient_of(tensor)) is not None:
            self._note_tensor("gradient", f"{name}.grad", gradient)

    def _note_layout(self, name: str, tensor: torch.Tensor) -> None:
        start = int(tensor.storage_offset()) * tensor.dtype.itemsize
        owner, origin = self._owners.setdefault(storage_key(tensor), (name, start))
        if owner != name:
            self.traits["aliasing", name] = f"memory of {owner}, {start - origin} bytes from its start"
        self.traits["strides", name] = _strides_of(tensor)

    def _note_gradients(self, sources: dict[str, torch.Tensor]) -> None:
        """Of a fixed, uneven weighting of every tensor that has a history after the run."""
        # A leaf that the run has frozen and then written no longer stands for the value that was passed in.
        sources = {name: source for name, source in sources.items() if source.requires_grad and source.is_leaf}
        if not (self._roots and sources):
            return
        try:
            with torch.enable_grad():
                terms = [_weighted_sum(root, name) for name, root in self._roots.items()]
            found = torch.autograd.grad(terms, list(sources.values()), allow_unused=True, materialize_grads=True)
        except Exception as error:
            self.backward_error = error
            return
        for name, gradient in zip(sources, found):
            for part, inner in (inner_tensors(gradient) or {"": gradient}).items():
                self.gradients["gradient", f"the gradient of {name}{part and '.'}{part}"] = inner.detach()


def _strides_of(tensor: torch.Tensor) -> str:
    """The stride of a dimension of one element means nothing."""
    strides = (str(stride) if size > 1 else "_" for size, stride in zip(tensor.shape, tensor.stride()))
    return f"({', '.join(strides)})"


def _weighted_sum(root: torch.Tensor, name: str) -> torch.Tensor:
    root = root.values() if root.is_nested else root.to_dense() if root.layout is not torch.strided else root
    phase = sum(name.encode())  # So that two results whose gradients are swapped do not pass.
    weights = torch.arange(phase, phase + root.numel(), device=root.device).remainder(7).add(1).view(root.shape)
    weighted = root * weights.to(root.dtype) / 8
    return (weighted * (1 + 2j)).sum().real if root.is_complex() else weighted.sum()
