"""An ExportedProgram whose `.module()` takes and returns the user's subclasses and objects, not their flat form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from torchpure._torch import pytree
from torchpure._torch.export import after_hooks
from torchpure.boundary.assignments import build_result, containers_in
from torchpure.emit.flat_form import Flat, values_for
from torchpure.emit.late_weights import follow_weights
from torchpure.emit.wrapper_gradients import with_failing_gradients
from torchpure.errors import GuardError
from torchpure.tracing.recording import Recording
from torchpure.tracing.subclasses import is_ordinary

_NONE = object()
"""A hook that returned None would leave the flat result."""


class _Keywords(dict[str, Any]):
    """Flat keyword arguments, which carry the user's own arguments from the first hook to the last."""

    arguments: Sequence[Any]
    tensors: list[torch.Tensor]


class Adapter:
    """Two hooks around the flat module, which so stays the GraphModule that consumers expect."""

    def __init__(self, recording: Recording, arguments: Flat, results: Flat) -> None:
        self.recording, self.arguments, self.results = recording, arguments, results

    def __deepcopy__(self, memo: dict[int, Any]) -> Adapter:
        return self

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            given = self.recording.arguments.match(args, kwargs)
            values, tensors = values_for(self.arguments.slots, self.recording, given)
        except GuardError:
            leaves, spec = pytree.tree_flatten((args, kwargs))
            is_plain = all(is_ordinary(type(leaf)) for leaf in leaves if isinstance(leaf, torch.Tensor))
            if self.arguments.differs and is_plain and spec == self.arguments.spec:
                return None  # A flat call gets flat results.
            raise
        args, kwargs = pytree.tree_unflatten(values, self.arguments.spec)
        keywords = _Keywords(kwargs)
        keywords.arguments, keywords.tensors = given, tensors
        return args, keywords

    def after(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> Any:
        if not isinstance(keywords, _Keywords):
            return None
        recording, leaves = self.recording, {}
        for slot, item in zip(self.results.slots, pytree.tree_leaves(result)):
            leaves[slot.index] = item
        known = keywords.tensors + [given.tensor for given in recording.inputs[len(keywords.tensors) :]]
        assigned = [update for update in recording.updates if isinstance(update.holder, int)]
        inputs, ordered = list(known), map(leaves.get, range(len(recording.leaves)))
        result = build_result(recording, assigned, containers_in(recording, keywords.arguments), ordered, known)
        if result is None:
            return _NONE if assigned else None
        return with_failing_gradients(result, inputs) if recording.trace.has_subclasses else result


class AdaptedProgram(ExportedProgram):
    adapter: Adapter

    def module(self, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
        module = super().module(*args, **kwargs)
        module.register_forward_pre_hook(torch.compiler.disable(self.adapter.before), prepend=True, with_kwargs=True)
        module.register_forward_hook(torch.compiler.disable(self.adapter.after), with_kwargs=True)
        if self.adapter.recording.updates and not self.adapter.recording.result_count:
            after_hooks(module, lambda result: None if result is _NONE else result)
        if any(part.is_meta for part in self.adapter.recording.parts):
            module.register_load_state_dict_post_hook(follow_weights)
        return module

    def run_decompositions(self, *args: Any, **kwargs: Any) -> ExportedProgram:
        return adapted(_as(ExportedProgram, self).run_decompositions(*args, **kwargs), self.adapter)


def adapted(program: ExportedProgram, adapter: Adapter) -> AdaptedProgram:
    result: AdaptedProgram = _as(AdaptedProgram, program)
    result.adapter = adapter
    return result


def _as(kind: type[ExportedProgram], program: ExportedProgram) -> Any:
    twin = object.__new__(kind)
    vars(twin).update(vars(program))
    return twin
