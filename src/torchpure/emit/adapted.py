"""An ExportedProgram whose `.module()` takes and returns the user's subclasses and objects, not their flat form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from torchpure._torch import pytree
from torchpure._torch.modules import MEMBER_TABLES
from torchpure.boundary.assignments import build_result
from torchpure.emit.flat_form import Slot
from torchpure.errors import GuardError
from torchpure.tracing.recording import Recording


def flat_leaves(recording: Recording, values: Sequence[Any]) -> tuple[list[Any], list[torch.Tensor]]:
    """The plain tensors and numbers in the arguments, and the outer tensors."""
    outer: list[Any] = []
    for structure, value in zip(recording.arguments.structures, values):
        structure.gather(value, outer)
    leaves: list[Any] = []
    inputs = iter(recording.inputs)
    for leaf in outer:
        if isinstance(leaf, torch.Tensor):
            parts: list[Any] = []
            next(inputs).structure.gather(leaf, parts)
            leaves += [part for part in parts if isinstance(part, torch.Tensor)]
        else:
            leaves.append(leaf)
    return leaves, [leaf for leaf in outer if isinstance(leaf, torch.Tensor)]


def flat_arguments(leaves: Sequence[Any], slots: Sequence[Slot], in_spec: pytree.TreeSpec) -> Any:
    return pytree.tree_unflatten(
        [slot.constant if slot.index is None else leaves[slot.index] for slot in slots], in_spec
    )


class Adapter:
    """Stands between a caller and the flat module."""

    def __init__(self, recording: Recording, inputs: list[Slot], outputs: list[Slot], in_spec: pytree.TreeSpec) -> None:
        self.recording, self.inputs, self.outputs, self.in_spec = recording, inputs, outputs, in_spec

    def __deepcopy__(self, memo: dict[int, Any]) -> Adapter:
        return self

    def _is_users_form(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            flat_leaves(self.recording, self.recording.arguments.match(args, kwargs))
        except GuardError:
            return False
        return True

    def call(self, flat: Any, *args: Any, **kwargs: Any) -> Any:
        recording = self.recording
        if pytree.tree_structure((args, kwargs)) == self.in_spec and not self._is_users_form(args, kwargs):
            return flat(*args, **kwargs)  # PyTorch's own consumers pass `example_inputs`, which are flat.
        values = recording.arguments.match(args, kwargs)
        leaves, tensors = flat_leaves(recording, values)
        flat_args, flat_kwargs = flat_arguments(leaves, self.inputs, self.in_spec)
        results = list(recording.leaves)
        for slot, item in zip(self.outputs, pytree.tree_leaves(flat(*flat_args, **flat_kwargs))):
            if slot.index is not None and slot.index < len(results):
                results[slot.index] = item
        known = tensors + [given.tensor for given in recording.inputs[len(tensors) :]]
        assigned = [update for update in recording.updates if isinstance(update.holder, int)]
        return build_result(recording, assigned, values, iter(results), known)


class AdaptedModule(torch.nn.Module):
    """Has the flat module's parameters and buffers under the same names, and its `graph`."""

    def __init__(self, flat: torch.fx.GraphModule, adapter: Adapter) -> None:
        super().__init__()
        vars(self).update(
            {name: vars(flat)[name] for name in MEMBER_TABLES}, flat=flat, adapter=adapter, graph=flat.graph
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.adapter.call(self.flat, *args, **kwargs)  # type: ignore[union-attr,operator]


class AdaptedProgram(ExportedProgram):
    adapter: Adapter

    def module(self, *args: Any, **kwargs: Any) -> Any:
        return AdaptedModule(super().module(*args, **kwargs), self.adapter)
