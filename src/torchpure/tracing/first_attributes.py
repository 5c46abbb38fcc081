"""Attributes that appear on weights and Python modules while a program runs. No holder was watching for them."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from torchpure._torch.tensors import is_mark
from torchpure.tracing.holders import AttributeHolder, Holder


class FirstAttributes:
    def __init__(self) -> None:
        self.tensors: list[tuple[torch.Tensor, Holder, Any]] = []
        """Those without an attribute, each with where it was found."""
        self.modules: dict[ModuleType, tuple[str, set[str]]] = {}
        """Each with its name, and the attributes that are accounted for."""

    def holders(self) -> Iterator[Holder]:
        """Each shows the new attributes as its changes."""
        for tensor, parent, key in self.tensors:
            if tensor.__dict__:
                holder = Holder(tensor, vars(tensor), parent, key)
                holder.before = {name: value for name, value in holder.before.items() if is_mark(name)}
                yield holder
        for module, (prefix, known) in self.modules.items():
            scope = vars(module)
            # An import adds a submodule, and a warning adds its registry.
            new = (n for n in scope.keys() - known if not (isinstance(scope[n], ModuleType) or n.startswith("__")))
            holder = AttributeHolder(scope, sorted(new), None, prefix)
            holder.before = {}
            yield holder
