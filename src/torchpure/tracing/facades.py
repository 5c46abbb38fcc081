"""Subclasses that hold their own data and change Python's behaviour only, as by `__torch_function__`.

User code must see such a tensor under its own class, which no stand-in has. So it gets a facade: an object of that
class without data, which is swapped for a stand-in on the way to each operator, just as a real tensor is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure.errors import CaptureError
from torchpure.layout.layout import Layout
from torchpure.ops.shell import Shell
from torchpure.tracing.standin import StandIn
from torchpure.tracing.structure import Flattener, Structure, mismatch
from torchpure.tracing.subclasses import MAX_DEPTH, is_ordinary, is_wrapper, unflattenable

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


@dataclass(slots=True)
class Subclassed(Structure):
    """An argument or result of such a class, with its attributes. Also a plain result that was given some."""

    name: str
    kind: type[torch.Tensor]
    data: Structure
    attributes: dict[str, Structure]

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if type(value) is not self.kind:
            raise mismatch(self.name, f"a {self.kind.__name__}", f"a {type(value).__name__}")
        if vars(value).keys() != self.attributes.keys():
            raise mismatch(self.name, f"the attributes {sorted(self.attributes)}", sorted(vars(value)))
        self.data.gather(value, leaves)
        for name, attribute in self.attributes.items():
            attribute.gather(vars(value)[name], leaves)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        tensor = self.data.build(leaves, known)
        if type(tensor) is torch.Tensor:
            tensor.__class__ = self.kind  # The object is ours alone, and an alias would lack a history given later.
        elif type(tensor) is not self.kind:
            tensor = tensor.as_subclass(self.kind)
        for name, attribute in self.attributes.items():
            vars(tensor).setdefault(name, attribute.build(leaves, known))
        return tensor


def has_own_class(tensor: torch.Tensor) -> bool:
    return not (is_ordinary(type(tensor)) or is_wrapper(type(tensor)))


def without_own_class(tensor: torch.Tensor) -> torch.Tensor:
    """For a graph that has what the class's `__torch_function__` does in it already."""
    if not has_own_class(tensor):
        return tensor
    with tensors.no_subclass_functions():
        return tensor.as_subclass(torch.Tensor)


def with_own_class(tensor: torch.Tensor, data: Structure, name: str, flatten: Flattener) -> Structure:
    """Adds a tensor's class and attributes to the structure of its data, where it has any of its own."""
    if has_own_class(tensor):
        kind, attributes = type(tensor), vars(tensor)
    elif type(tensor) is StandIn and isinstance(tensor, torch.nn.Parameter):
        kind, attributes = torch.nn.Parameter, tensor.users_attributes()
    elif type(tensor) is StandIn and (attributes := tensor.users_attributes()):
        kind = torch.Tensor
    else:
        return data
    if name.count(".") > MAX_DEPTH:
        raise CaptureError(
            f"A tensor's attribute `{name.rpartition('.')[2]}` leads back to it.\nRemove that reference."
        )
    return Subclassed(name, kind, data, {key: flatten(value, f"{name}.{key}") for key, value in attributes.items()})


def argument_of_own_class(value: Any, name: str, flatten: Flattener) -> Structure | None:
    if not (isinstance(value, torch.Tensor) and has_own_class(value)):
        return None
    return with_own_class(value, flatten.leaf(value, name), name, flatten)


class Facades:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.made: dict[int, tuple[torch.Tensor, StandIn]] = {}
        """By the facade's id."""

    def as_subclass(self, tensor: torch.Tensor, kind: type) -> torch.Tensor:
        with no_function_modes():
            return self.dress(torch.ops.aten.alias.default(self.recorder.swap(tensor)), kind)

    def make_subclass(self, tensor: torch.Tensor, kind: type, requires_grad: bool) -> torch.Tensor:
        with tensors.no_subclass_functions():
            data = self.recorder.swap(tensor)
            if kind is torch.nn.Parameter:
                return torch.nn.Parameter(data, requires_grad)
            made = self.dress(data.detach(), kind)
            return made.requires_grad_() if requires_grad else made

    def dress(self, standin: Any, kind: type) -> torch.Tensor:
        """Gives a new stand-in this class, as far as user code can tell."""
        if is_ordinary(kind):
            return standin  # type: ignore[no-any-return]
        if is_wrapper(kind) and not tensors.can_be_flattened(kind):
            raise self.recorder.refusal(*unflattenable("A new tensor", kind))
        if type(standin) is not StandIn:
            raise self.recorder.refusal(
                f"A {type(standin).__name__}, or a tensor under a function transform, is made a {kind.__name__}.",
                "Convert a plain tensor, outside any transform.",
            )
        with no_function_modes(), torch.inference_mode(standin.is_inference()):
            facade: torch.Tensor = Shell.make(Layout.of(standin), standin.storage_offset())
        try:
            facade.__class__ = kind
        except TypeError:
            raise self.recorder.refusal(
                f"The program makes a {kind.__name__}, a tensor subclass with __slots__.", "Remove its __slots__."
            ) from None
        if not is_wrapper(kind):  # A wrapper has no data but its inner tensors'.
            twins = self.recorder.twins
            self.made[id(facade)] = facade, standin
            twins.by_tensor[id(facade)], twins.shown[id(standin)] = standin, facade
        return facade

    def release(self) -> None:
        """A facade that outlives the capture takes its value if there is one, and else fails as a stand-in does."""
        for facade, standin in self.made.values():
            kind, attributes = type(facade), vars(facade)
            facade.__class__ = StandIn
            computed = standin.computed if isinstance(standin, StandIn) else standin
            facade.__dict__ = {"recorder": self.recorder, "handle": None, "computed": computed}
            if computed is not None:
                with no_function_modes():
                    value = computed.as_subclass(kind)
                    value.__dict__ = attributes
                    tensors.become(facade, value)
