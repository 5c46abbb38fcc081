"""Chooses a pure graph's outputs: the new values of written inputs, and results that share no memory."""

from typing import Any, NamedTuple

import torch

from torchpure._torch.symbols import key_of
from torchpure.ir.graph import Value
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import Access
from torchpure.tracing.trace import Handle, Storage

aten = torch.ops.aten


class WriteBack(NamedTuple):
    input: int
    output: int
    target: Handle
    """The input itself, or a window that reaches outside it."""


def written_targets(access: Access) -> list[Handle]:
    """Bytes outside an input are written back only through the windows that wrote them."""
    targets: dict[Any, Handle] = {}
    for handle in access.handle.storage.facts.written:
        step: Handle | None = handle if access.outside else None
        while step is not None and step not in access.outside:
            step = step.parent
        target = access.handle if step is None else handle
        targets[target.layout, key_of(target.offset), target.family] = target
    return list(targets.values())


class Outputs:
    """Adds outputs to a graph. A compiler's results must not share memory with its inputs or with each other."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.graph = lowering, lowering.graph
        self.inputs = {value for value in self.graph.inputs if isinstance(value, Value)}
        self.overwritten: set[Value] = set()
        """Inputs that the trace does not write, but its consumer will."""
        self.owners: dict[Value, Storage] = {}
        self.copies: dict[tuple[Value, Storage], Value] = {}

    def add(self, value: Any) -> int:
        self.graph.outputs.append(value)
        return len(self.graph.outputs) - 1

    def for_storage(self, value: Value, storage: Storage) -> Value:
        """A forwarded value still views the memory that it was copied from."""
        root = value.base or value
        root = root.base or root  # An export reads the memory around an input through that input.
        if root in self.inputs:
            own = self.lowering.values.get(storage.origin) is root and storage.space is not None
            shared = not own or bool(storage.facts.written) or root in self.overwritten
        else:
            shared = storage.space is None and self.owners.setdefault(root, storage) is not storage
        if not shared:
            return value
        if (value, storage) not in self.copies:
            self.copies[value, storage] = self.lowering.builder.call(aten.clone.default, value)
        return self.copies[value, storage]

    def of(self, handle: Handle) -> Value:
        return self.for_storage(self.lowering.read(handle), handle.storage)

    def add_writes(self) -> list[WriteBack]:
        writes, calls = [], self.lowering.trace.nodes
        for index, access in enumerate(self.lowering.accesses):
            for target in written_targets(access):
                noted = target.storage.facts
                self.lowering.builder.origin = calls[
                    min(max(noted.first_write, noted.last_write), len(calls) - 1)
                ].origin
                value = self.lowering.read(target) if target is access.handle else self.lowering.read_window(target)
                writes.append(WriteBack(index, self.add(self.for_storage(value, target.storage)), target))
        self.lowering.builder.origin = calls[-1].origin if calls else None
        return writes
