"""Chooses how one call runs, and keeps what it has built for later calls."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import (
    forward_mode_is_active,
    is_under_transform,
    no_autocast,
    transforms_are_active,
    vmap_randomness,
    without_dispatch_modes,
)
from torchpure.boundary.boundary import Boundary, Entry
from torchpure.boundary.overlap import from_bases
from torchpure.boundary.settings import without_users_modes
from torchpure.emit.python import Function, to_python
from torchpure.runtime.execution import Compiler, executable
from torchpure.runtime.replay import replay_for_gradients
from torchpure.runtime.splitting import differentiable, through_history
from torchpure.stages import Stages
from torchpure.tracing.trace import Call, Handle

aten = torch.ops.aten
Runner = Callable[[Entry], Any]


class Runners:
    def __init__(self, stages: Stages, boundary: Boundary, compiler: Compiler | str | None = None) -> None:
        self.stages, self.boundary, self.compiler = stages, boundary, compiler
        self.built: dict[Any, Runner] = {}
        self._for_values: dict[bool, Function] = {}

    def run(self, entry: Entry) -> Any:
        wanted = entry.wanted
        key: Hashable = entry.apart
        if wanted is not None:
            key = wanted, entry.apart, is_under_transform() and _transforms(), self._moving_views(entry)
        if key not in self.built:
            with self.boundary.lock, without_dispatch_modes():
                self.built[key] = self.built.get(key) or self._build(entry)
                self.boundary.check_sizes_again(entry)
        return self.built[key](entry)

    def _moving_views(self, entry: Entry) -> tuple[int, ...]:
        overlap = self.boundary.overlap
        return overlap.moving_views(entry.parts) if overlap.moving else ()

    def needs_gradients(self, entry: Entry) -> bool:
        if entry.wanted is None:
            return False
        return is_under_transform() or self.stages.needs_history or _tracks_gradients(self.stages, entry.wanted)

    def for_values(self, entry: Entry) -> Function:
        """From the graph's inputs to the results."""
        with self.boundary.lock, no_autocast():
            if entry.apart not in self._for_values:
                self._for_values[entry.apart] = executable(self.stages, entry.inputs, self.compiler, entry.apart)
            return self._for_values[entry.apart]

    def _build(self, entry: Entry) -> Runner:
        settings, leave = self.boundary.settings, self.boundary.leave
        if entry.wanted is not None and self.stages.needs_history:
            return through_history(self.stages, self.compiler)
        if self.needs_gradients(entry):
            if not entry.apart:
                self.boundary.overlap.check_unseen_writes()
            function = self._for_gradients(entry)
        elif entry.wanted is not None or self.stages.trace.spent:
            function = partial(_within, torch.no_grad, self.for_values(entry))
        else:
            function = self.for_values(entry)
        # The graph already has what autocast and the caller's modes do.
        if settings.autocast is not None:
            function = partial(_within, no_autocast, function)
        if settings.modes:
            function = partial(_within, without_users_modes, function)
        return lambda entry: leave(entry, function(*entry.inputs))

    def _for_gradients(self, entry: Entry) -> Function:
        """The graph is differentiable as it stands. A compiler gets it split into a forward and a backward graph."""
        assert entry.wanted is not None
        stages, protected, count = self.stages, self.boundary.overlap.protected, len(entry.parts)
        may_replay = self.compiler is None and not is_under_transform()
        if may_replay and (replayed := replay_for_gradients(stages)) is not None:
            return replayed
        views, cut = self._moving_views(entry), len(entry.inputs) - len(stages.trace.numbers)
        with no_autocast():
            lowered = stages.for_gradients(entry.wanted, views)
            pure, epilogue = differentiable(stages, lowered.graph, self.compiler), to_python(lowered.epilogue)

        def run(*inputs: Any) -> Any:
            parts, rest = inputs[:count], (*inputs[count:cut], *from_bases(inputs, views), *inputs[cut:])
            return epilogue(*parts, *rest, *pure(*protected(parts), *rest))

        return run


def _transforms() -> Hashable:
    """What a graph for gradients depends on."""
    return transforms_are_active(), forward_mode_is_active(), vmap_randomness()


def _tracks_gradients(stages: Stages, wanted: Sequence[bool]) -> bool:
    """False for an optimizer's step, which touches what requires a gradient only where autograd does not look."""
    trace = stages.trace
    storages = {handle.storage for handle, flag in zip(trace.inputs, wanted) if flag}
    if any(
        isinstance(leaf, Handle) and leaf.restricted and leaf.storage in storages for leaf in stages.recording.leaves
    ):
        return True

    def is_watched(call: Call) -> bool:
        if not isinstance(call.op, OpOverload):
            return True
        handles = [operand for operand in call.operands if isinstance(operand, Handle) and not operand.family.detached]
        return call.tracked and call.op is not aten.detach.default and any(h.storage in storages for h in handles)

    return trace.makes_leaves or bool(trace.rebound) or any(map(is_watched, trace.nodes))


def _within(context: Callable[[], AbstractContextManager[Any]], function: Function, *inputs: Any) -> Any:
    with context():
        return function(*inputs)
