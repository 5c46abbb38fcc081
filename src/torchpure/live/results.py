"""Turns what a function returned, or left behind in Python state, into real tensors."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from torchpure._torch import pytree, tensors
from torchpure.live.recorder import LiveRecorder
from torchpure.tracing.facades import with_own_class
from torchpure.tracing.refits import with_refits
from torchpure.tracing.standin import StandIn
from torchpure.tracing.structure import Constant, Flattener, Root, Structure
from torchpure.tracing.subclasses import take_apart


def flatten_result(
    recorder: LiveRecorder, result: Any, given: set[int], roots: list[Any] | None
) -> tuple[Structure, list[Any]]:
    """Only containers are rebuilt. Stand-ins inside other objects are made real where they are."""

    def special(value: Any, name: str) -> Structure | None:
        if not isinstance(value, torch.Tensor):
            return Constant(name, value) if id(value) in given or pytree.tree_is_leaf(value) else None
        if id(value) in recorder.twins.originals or not recorder.twins.is_traced(value):
            return Constant(name, recorder.twins.originals.get(id(value), value))
        twin = recorder.swap(value)
        structure = take_apart(twin, name, flatten)
        if roots is not None and twin.requires_grad:
            roots.extend([] if any(twin is root for root in roots) else [twin])
            structure = Root(next(index for index, root in enumerate(roots) if root is twin), structure)
        return with_own_class(value, structure, name, flatten)

    flatten = Flattener(special)
    structure = with_refits(flatten.result(result, ""), recorder.twins, flatten)
    leaves = [recorder.handle_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flatten.leaves]
    flatten.leaves.clear()  # The closure above keeps the flattener alive, and stand-ins must not seem to be in use.
    return structure, leaves


def make_real(references: list[weakref.ref[StandIn]]) -> None:
    """Stand-ins that the function left in Python state become their values. Views go first: they hold their bases."""
    for reference in reversed(references):
        standin = reference()
        if isinstance(standin, StandIn) and standin.computed is not None:
            value = standin.computed
            with torch.set_grad_enabled(value.requires_grad):
                own = value.view_as(value) if value.requires_grad else value.detach()
            tensors.become(standin, own)
