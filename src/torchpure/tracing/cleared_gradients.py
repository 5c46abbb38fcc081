"""Finds out whether a training step that starts without gradients also serves the next call, which has them."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure.tracing.fingerprint import Fingerprints
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import Constant


def cleared_gradients(recording: Recording, record_again: Callable[[], Recording]) -> set[int]:
    """The inputs that gain a `.grad`, if the program computes the same when they have one already."""
    gaining = {
        position: recording.inputs[position].tensor
        for position, gradient in recording.gradients.items()
        if gradient is not None
        and not isinstance(gradient, Constant)
        and recording.inputs[position].tensor.grad is None
    }
    if not gaining or recording.setup:
        return set()
    try:
        with undisturbed():
            for tensor in gaining.values():
                tensor.grad = torch.empty_like(tensor)
        again = record_again()
    finally:
        for tensor in gaining.values():
            tensor.grad = None
    prints = Fingerprints()
    return set(gaining) if _fingerprint(prints, recording) == _fingerprint(prints, again) else set()


def _fingerprint(prints: Fingerprints, recording: Recording) -> Hashable:
    given: dict[Any, Hashable] = dict(zip(recording.trace.inputs, map(id, recording.parts)))
    return prints.of(recording.trace, recording.leaves, given), repr(recording.result)
