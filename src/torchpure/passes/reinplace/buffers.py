"""The memory of the rewritten graph: where each pure value is held, and which later writes have damaged it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torchpure.ir.graph import Value
from torchpure.layout.boxes import BoxIndex
from torchpure.purify.places import Place, lineage, meet

RECENT = 8
"""Up to so many writes are compared one by one. More are looked up by their boxes."""


class Write(NamedTuple):
    place: Place
    number: int
    """Among the buffer's writes."""
    choice: Hashable
    """What to forbid, so that this write is not made."""
    builds_on: int
    """The writes that had been made when the value that this one updates came to be."""


@dataclass(eq=False, slots=True)
class Buffer:
    temporary: bool = False
    """Whether the graph allocated it, so that nobody else can see a write."""
    target: int | None = None
    """The position of the written input that it is."""
    immutable: bool = False
    """Whether it may be one of autograd's zero tensors, which operators pass on and none may write."""
    writes: list[Write] = field(default_factory=list)
    _index: dict[Place, dict[Place | None, BoxIndex[Write]]] = field(default_factory=dict)
    """By frame, then by the frame below it that the writes went through."""

    def write(self, place: Place, choice: Hashable, builds_on: int = 0) -> None:
        write = Write(place, len(self.writes), choice, builds_on)
        self.writes.append(write)
        for frame, box, below in lineage(place):
            indices = self._index.setdefault(frame, {})
            if below not in indices:
                indices[below] = BoxIndex(frame.box)
            indices[below].add(box, write)

    def writes_to(self, place: Place, since: int) -> list[Write]:
        if len(self.writes) - since <= RECENT:
            return [write for write in self.writes[since:] if meet(write.place, place)]
        return [
            write
            for frame, box, below in lineage(place)
            for through, index in self._index.get(frame, {}).items()
            if through is None or through is not below
            for _, write in index.meeting(box)
            if write.number >= since and meet(write.place, place)
        ]


@dataclass(frozen=True, slots=True)
class Held:
    """A pure value in the rewritten graph."""

    value: Value
    buffer: Buffer
    place: Place
    since: int = 0
    """The buffer's writes so far when the value came to be."""
    inherited: tuple[Write, ...] = ()
    """Earlier damage. A scatter may still cover it, and a view may miss it."""
    certain: bool = True
    """False behind a `reshape`, which may have been a copy."""
    same_strides: bool = True
    """Whether its strides are those that it has in the pure graph."""
    may_alias: tuple[Held, ...] = ()
    """The operands of a call that does not say whether it returns them."""

    def damage(self) -> list[Write]:
        if self.since == len(self.buffer.writes) and not self.inherited:
            return []
        earlier = [write for write in self.inherited if meet(write.place, self.place)]
        return earlier + self.buffer.writes_to(self.place, self.since)

    def culprits(self) -> list[Hashable]:
        """The writes to forbid so that this value can be read. One that builds on another moves away with that."""
        damage = self.damage()
        first = [write for write in damage if write.builds_on <= self.since] or damage
        return [write.choice for write in first] + [choice for held in self.may_alias for choice in held.culprits()]

    def may_meet(self, other: Held) -> bool:
        return any(held.buffer is other.buffer and meet(held.place, other.place) for held in (self, *self.may_alias))

    def is_at(self, other: Held) -> bool:
        return self.buffer is other.buffer and self.place is other.place
