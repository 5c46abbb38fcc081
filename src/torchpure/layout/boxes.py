"""Rectangular regions of a tensor, and an index that finds those that meet."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

Box = tuple[tuple[int, int], ...]
"""The start and stop along each dimension."""


def boxes_meet(first: Box, second: Box) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(first, second))


def box_holds(outer: Box, inner: Box) -> bool:
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner))


def volume(box: Box) -> int:
    total = 1
    for start, stop in box:
        total *= stop - start
    return total


def with_range(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], (start, stop), *box[dim + 1 :])


class BoxIndex[Item]:
    """Boxes in one tensor, sorted along the dimension where the first was thinnest."""

    def __init__(self, whole: Box) -> None:
        self.whole = whole
        self.dim = 0
        self.widest = 0
        self.starts: list[int] = []
        self.entries: list[tuple[Box, Item]] = []

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[tuple[Box, Item]]:
        return iter(self.entries)

    def _range(self, box: Box) -> tuple[int, int]:
        return box[self.dim] if box else (0, 1)

    def add(self, box: Box, item: Item) -> None:
        if not self.entries and box:
            shares = [(stop - start) / max(1, size) for (start, stop), (_, size) in zip(box, self.whole)]
            self.dim, self.widest = shares.index(min(shares)), 0
        start, stop = self._range(box)
        self.widest = max(self.widest, stop - start)
        position = bisect_right(self.starts, start)
        self.starts.insert(position, start)
        self.entries.insert(position, (box, item))

    def _near(self, box: Box) -> range:
        start, stop = self._range(box)
        return range(bisect_right(self.starts, start - self.widest), bisect_left(self.starts, stop))

    def meeting(self, box: Box) -> list[tuple[Box, Item]]:
        return [entry for index in self._near(box) if boxes_meet((entry := self.entries[index])[0], box)]

    def remove_within(self, box: Box) -> None:
        for index in reversed(self._near(box)):
            if box_holds(box, self.entries[index][0]):
                del self.starts[index], self.entries[index]
