"""The state of an exported program: the module's own parameters and buffers, and each other tensor that it uses."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind

from torchpure._torch.dispatch import undisturbed
from torchpure._torch.modules import is_persistent
from torchpure.emit.exported_program import AttributeNames, Member
from torchpure.layout.layout import Layout
from torchpure.tracing.facades import without_own_class
from torchpure.tracing.structure import Flattener
from torchpure.tracing.subclasses import take_apart


def parts_of(tensor: torch.Tensor, name: str) -> list[tuple[str, torch.Tensor]]:
    """The plain tensors that a tensor is or holds."""
    flatten = Flattener()
    take_apart(tensor, name, flatten)
    pairs = zip(flatten.names, flatten.leaves)
    return [(path, without_own_class(part)) for path, part in pairs if isinstance(part, torch.Tensor)]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    with undisturbed():
        copy = tensor.detach().clone()
        return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


class Members:
    """A tied tensor is listed under each of its names, as in a state dict, and the graph uses the first."""

    def __init__(self, module: Any) -> None:
        self.listed: list[Member] = []
        self.names = AttributeNames()
        self._first: dict[tuple[int, int], Member] = {}
        """By the outer tensor's id, and the position of the part in it."""
        for path, owner in module.named_modules(remove_duplicate=False) if isinstance(module, torch.nn.Module) else ():
            prefix = f"{path}." if path else ""
            self.names.reserve_module(path)
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                self._register(prefix + name, parameter, InputKind.PARAMETER, None)
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
                self._register(prefix + name, buffer, InputKind.BUFFER, is_persistent(owner, name))

    def _register(self, name: str, tensor: torch.Tensor, kind: InputKind, persistent: bool | None) -> None:
        for position, (path, part) in enumerate(parts_of(tensor, name)):
            if kind is InputKind.PARAMETER and not isinstance(part, torch.nn.Parameter):
                part = torch.nn.Parameter(part.detach(), requires_grad=False)
            self.names.reserve(path)
            self.listed.append(Member(path, kind, part, persistent))
            self._first.setdefault((id(tensor), position), self.listed[-1])

    def of(self, outer: torch.Tensor, position: int, name: str, part: torch.Tensor) -> Member:
        """A tensor that the module has not registered becomes a constant."""
        if (id(outer), position) not in self._first:
            kind = InputKind.PARAMETER if isinstance(part, torch.nn.Parameter) else InputKind.CONSTANT_TENSOR
            member = self._first[id(outer), position] = Member(self.names.fresh(name), kind, part)
            self.listed.append(member)
            if part.requires_grad:
                member.promote()  # `.module()` would detach a constant.
        return self._first[id(outer), position]

    def write(self, written: list[Member]) -> None:
        for member in written:
            member.promote()
        self._separate(written)

    def _separate(self, written: list[Member]) -> None:
        """PyTorch's own passes reject state that shares a written storage.

        The graph spells out what the sharing means, so such buffers get a storage object each, on the same memory.
        """
        owners = {_storage_of(member.tensor): member for member in reversed(written)}
        for member in self.listed if owners else ():
            tensor = member.tensor
            is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_meta)
            if is_plain and owners.get(_storage_of(tensor), member).tensor is not tensor:
                with undisturbed():
                    place = tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride()
                    member.tensor = Layout.of(tensor).marked(tensor.new_empty(0).set_(*place))


def _storage_of(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None
