"""Lets go of a capture's example arguments, and stands in for them when a compiler asks."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure.boundary.layouts import ORDINARY
from torchpure.layout.layout import Layout
from torchpure.tracing.recording import Recording


class Example:
    """Replaces each plain argument tensor in a recording by one without data."""

    def __init__(self, recording: Recording) -> None:
        arguments = recording.arguments
        self.arguments = arguments
        self.originals: dict[int, tuple[weakref.ref[torch.Tensor], torch.device]] = {}
        if arguments.cyclic or recording.gradients:
            return
        with undisturbed():
            hollow = {id(leaf): self._hollow(leaf) for leaf in arguments.leaves if type(leaf) in ORDINARY}

        def replaced(items: Sequence[Any]) -> list[Any]:
            return [hollow.get(id(item), item) for item in items]

        count = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
        recording.parts[:count] = replaced(recording.parts[:count])
        for given in recording.inputs:
            given.tensor = hollow.get(id(given.tensor), given.tensor) if given.is_argument else given.tensor
        arguments.values = arguments.with_leaves(replaced(arguments.leaves))
        arguments.leaves = replaced(arguments.leaves)

    def _hollow(self, tensor: torch.Tensor) -> torch.Tensor:
        hollow = Layout.of(tensor).on_meta_device().requires_grad_(tensor.requires_grad)
        self.originals[id(hollow)] = weakref.ref(tensor), tensor.device
        return hollow

    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's tensors where they still exist, and zeros for the others."""
        tensors = {id(leaf): self._revived(leaf) for leaf in self.arguments.leaves}
        return self.arguments.split(self.arguments.with_leaves([tensors[id(leaf)] for leaf in self.arguments.leaves]))

    def _revived(self, leaf: Any) -> Any:
        if id(leaf) not in self.originals:
            return leaf
        reference, device = self.originals[id(leaf)]
        if (tensor := reference()) is not None:
            return tensor
        layout = Layout.of(leaf)
        memory = torch.zeros(int(layout.span), dtype=layout.dtype, device=device)
        return layout.marked(memory.as_strided(layout.shape, layout.strides)).requires_grad_(leaf.requires_grad)
