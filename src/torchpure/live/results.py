"""Turns what a function returned, or left behind in Python state, into real tensors."""

from functools import cache
from typing import Any

import torch

from torchpure._torch import pytree, tensors
from torchpure._torch.dispatch import has_no_tracers
from torchpure.ir.graph import map_nest
from torchpure.live.recorder import LiveRecorder
from torchpure.tracing.facades import with_own_class
from torchpure.tracing.recording import is_root
from torchpure.tracing.refits import with_refits
from torchpure.tracing.standin import StandIn, computed_value
from torchpure.tracing.structure import Constant, Flattener, Root, Structure
from torchpure.tracing.subclasses import take_apart


def flatten_result(
    recorder: LiveRecorder, result: Any, given: set[int], roots: list[Any] | None
) -> tuple[Structure, list[Any]]:
    """Only containers are rebuilt. Stand-ins inside other objects are made real where they are."""
    filled_later = cache(recorder.backward_code.containers) if roots is None else set

    def special(value: Any, name: str) -> Structure | None:
        if not isinstance(value, torch.Tensor):
            is_kept = (
                id(value) in given
                or pytree.tree_is_leaf(value)
                or (isinstance(value, dict | list) and id(value) in filled_later())
            )
            return Constant(name, value) if is_kept else None
        if id(value) in recorder.twins.originals or not recorder.twins.is_traced(value):
            return Constant(name, recorder.twins.originals.get(id(value), value))
        twin = recorder.swap(value)
        structure = take_apart(twin, name, flatten)
        if roots is not None and is_root(recorder, twin):
            roots.extend([] if any(twin is root for root in roots) else [twin])
            structure = Root(next(index for index, root in enumerate(roots) if root is twin), structure)
        return with_own_class(value, structure, name, flatten)

    flatten = Flattener(special)
    structure = with_refits(flatten.result(result, ""), recorder.twins, flatten)
    leaves = [recorder.handle_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flatten.leaves]
    flatten.leaves.clear()  # The closure above keeps the flattener alive, and stand-ins must not seem to be in use.
    return structure, leaves


def make_real(recorder: LiveRecorder) -> dict[int, torch.Tensor]:
    """Stand-ins that the function left in Python state become their values. Returns each by its value's old id."""
    callers = set(map(id, recorder.twins.originals.values()))
    replaced: dict[int, torch.Tensor] = {}
    # Of the stand-ins for one value, the first gets the value itself and the others a view.
    recorder.settled.sort(key=lambda reference: not getattr(reference(), "is_autograds", True))
    while recorder.settled:
        standin = recorder.settled.pop()()
        if type(standin) is not StandIn or (value := standin.computed) is None:
            continue
        # Only the value itself has its place in autograd and in the result. But the caller or a tracer may know it.
        if type(value) is torch.Tensor and id(value) not in callers and has_no_tracers():
            if _become(standin, value):
                replaced[id(value)] = standin
            continue
        value = replaced.get(id(value), value)
        with torch.set_grad_enabled(value.requires_grad):
            _become(standin, value.view_as(value) if value.requires_grad else value.detach())
    return replaced


def _become(standin: StandIn, value: torch.Tensor) -> bool:
    attributes, is_parameter = standin.users_attributes(), isinstance(standin, torch.nn.Parameter)
    if not tensors.become(standin, value):
        standin.__class__ = Forwarder
        return False
    # A hook or the stand-ins' history may still hold the other object.
    value.__class__, value.computed = Forwarder, standin  # type: ignore[attr-defined]
    vars(standin).update(attributes)
    if is_parameter and type(standin) is torch.Tensor and standin.is_leaf:
        standin.__class__ = torch.nn.Parameter  # type: ignore[assignment]
    return True


class Forwarder(StandIn):
    """Passes every use on to its value: a stand-in that could not become that, or the object that it changed with."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map_nest(args, Forwarder, computed_value), **map_nest(kwargs or {}, Forwarder, computed_value))
