"""Takes wrapper subclasses apart into plain tensors, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchpure._torch import tensors
from torchpure._torch.fakes import FakeTensor
from torchpure._torch.symbols import Size
from torchpure.errors import CaptureError
from torchpure.ops.shell import Shell
from torchpure.tracing.structure import Constant, Flattener, Structure, mismatch

MAX_DEPTH = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this type do their work through other tensors."""
    if kind in _PLAIN or issubclass(kind, (Shell, FakeTensor, tensors.FunctionalTensor)):
        return False
    return issubclass(kind, torch.Tensor) and tensors.has_own_dispatch(kind)


@dataclass(slots=True)
class Wrapper(Structure):
    name: str
    kind: Any
    context: Any
    parts: dict[str, Structure]
    geometry: Structure
    """The outer shape, strides and offset. Symbols among them are leaves."""

    def gather(self, value: Any, leaves: list[Any]) -> None:
        if type(value) is not self.kind:
            raise mismatch(self.name, f"a {self.kind.__name__}", f"a {type(value).__name__}")
        names, context = value.__tensor_flatten__()
        if list(names) != list(self.parts):
            raise mismatch(self.name, f"the inner tensors {list(self.parts)}", list(names))
        if not _same_context(self.kind, self.context, context):
            raise mismatch(self.name, f"the metadata {self.context}", context)
        for name, part in self.parts.items():
            part.gather(getattr(value, name), leaves)
        self.geometry.gather(_geometry_of(value), leaves)

    def build(self, leaves: Iterator[Any], known: Sequence[Any]) -> Any:
        parts = {name: part.build(leaves, known) for name, part in self.parts.items()}
        geometry = self.geometry.build(leaves, known)
        shape, strides, offset = geometry["shape"], geometry["strides"], geometry["offset"]
        wrapper = self.kind.__tensor_unflatten__(parts, self.context, torch.Size(shape), tuple(strides))
        if not wrapper.is_nested and _geometry_of(wrapper) != geometry:
            tensors.set_outer_geometry(wrapper, shape, strides, offset)
        return wrapper


def _geometry_of(wrapper: torch.Tensor) -> dict[str, Any]:
    offset: Size = 0 if wrapper.is_nested else wrapper.storage_offset()
    return {"shape": list(wrapper.shape), "strides": list(wrapper.stride()), "offset": offset}


def _same_context(kind: Any, first: Any, second: Any) -> bool:
    if hasattr(kind, "__metadata_guard__"):
        return bool(kind.__metadata_guard__(first, second))
    return first is second or bool(first == second)


def take_apart(tensor: torch.Tensor, name: str, flatten: Flattener, around: tuple[int, ...] = ()) -> Structure:
    """Adds the plain tensors inside a tensor to the flattener's leaves."""
    kind = type(tensor)
    if not is_wrapper(kind):
        return flatten.leaf(tensor, name)
    if not tensors.is_traceable_wrapper_subclass(tensor):
        raise CaptureError(
            f"{name or 'A tensor'} is a {kind.__name__}, a subclass with __torch_dispatch__ that cannot be flattened. "
            f"Implement __tensor_flatten__ and __tensor_unflatten__ on {kind.__name__}."
        )
    if id(tensor) in around or len(around) > MAX_DEPTH:
        raise CaptureError(
            f"{name or 'A tensor'} is a {kind.__name__} that contains itself, or is nested over {MAX_DEPTH} deep. "
            f"Fix {kind.__name__}.__tensor_flatten__ so that it names only the tensors inside it."
        )
    names, context = tensor.__tensor_flatten__()
    parts = {
        part: take_apart(inner, f"{name}.{part}", flatten, (*around, id(tensor)))
        if isinstance(inner := getattr(tensor, part), torch.Tensor)
        else Constant(f"{name}.{part}", inner)
        for part in names
    }
    return Wrapper(name, kind, context, parts, flatten(_geometry_of(tensor), name))
