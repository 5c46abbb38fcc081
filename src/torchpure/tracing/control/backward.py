"""Gives the results of a branch or loop their history, where real autograd runs above the recorder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torchpure.ir.graph import map_nest
from torchpure.tracing.control.bodies import Parts
from torchpure.tracing.trace import Call, Handle

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def results_of(recorder: Recorder, call: Call, used: Sequence[Any]) -> list[Any]:
    if recorder.autograd and torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in used):
        raise recorder.refusal("A backward pass through a branch or loop cannot be recorded.", "Use torch.where.")
    return list(map_nest(call.result, Handle, recorder.standin_for))


def wrapped(recorder: Recorder, parts: Parts, leaves: Sequence[Any], used: Sequence[Any]) -> list[Any]:
    return parts.rebuilt(recorder, leaves)
