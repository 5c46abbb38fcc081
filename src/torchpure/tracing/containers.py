"""Finds again, in another call's arguments, the containers that a program assigns to or returns."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torchpure.tracing.holders import Holder
from torchpure.tracing.snapshot import Snapshot


class Use(NamedTuple):
    path: Hashable
    references: int
    """How often the arguments hold it. An assignment shows in each of those places."""


def path_of(holder: Holder) -> tuple[Any, ...]:
    """An object may have several holders, for its items and for its attributes."""
    return holder.parent and path_of(holder.parent), holder.key, type(holder)


def references_in(arguments: Snapshot) -> Counter[int]:
    return Counter(map(id, _outside_tuples(arguments.contents())))


def _outside_tuples(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _outside_tuples(value) if isinstance(value, tuple) else (value,)


def find_containers(uses: dict[int, Use], arguments: Snapshot) -> dict[int, Holder] | None:
    """None if the arguments share one of them otherwise than the example's did."""
    by_path, references = {path_of(holder): holder for holder in arguments.holders}, references_in(arguments)
    found = {position: by_path[use.path] for position, use in uses.items() if use.path in by_path}
    counts = {position: references[id(holder.owner)] for position, holder in found.items()}
    return found if counts == {position: use.references for position, use in uses.items()} else None
