"""Whether two windows on one memory meet, and how one is cut from the other."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torchpure._torch.symbols import Size, example_of, guarded, surely, surely_equal
from torchpure.layout.layout import Layout

SEARCH_LIMIT = 20_000


class Window(NamedTuple):
    layout: Layout
    start: Size
    """The address of the first element, in bytes."""

    @property
    def stop(self) -> Size:
        return self.start + self.layout.span * self.layout.dtype.itemsize

    @property
    def static(self) -> bool:
        return not self.layout.symbolic and isinstance(self.start, int)

    def in_example(self) -> Window:
        """With the example's sizes for the symbols."""
        if self.static:
            return self
        layout = self.layout
        shape, strides = ([example_of(number) or 0 for number in numbers] for numbers in (layout.shape, layout.strides))
        return Window(layout.reshaped(shape, strides), example_of(self.start) or 0)

    def same_elements(self, other: Window) -> bool:
        mine, theirs = self.layout, other.layout
        return (
            surely_equal(self.start, other.start)
            and mine.dtype == theirs.dtype
            and mine.has_shape_of(theirs)
            and mine.has_strides_of(theirs)
        )

    def spans(self, other: Window, decide: Callable[[Any], bool] = guarded) -> bool:
        return other.layout.empty or (decide(self.start <= other.start) and decide(other.stop <= self.stop))


def may_overlap(first: Window, second: Window) -> bool:
    """False only if no byte lies in both."""
    if first.layout.empty or second.layout.empty:
        return False
    if surely(first.stop <= second.start) or surely(second.stop <= first.start):
        return False
    if not (first.static and second.static):
        return True
    # Count the second window from its last byte backwards: a shared byte is then a sum of strides.
    steps: Counter[int] = Counter()
    for layout in (first.layout, second.layout):
        steps[1] += layout.dtype.itemsize - 1
        for size, stride in zip(layout.shape, layout.strides):
            steps[int(stride) * layout.dtype.itemsize] += int(size) - 1
    terms = sorted(((stride, most) for stride, most in steps.items() if stride and most), reverse=True)
    return _can_sum_to(int(second.stop - 1 - first.start), terms)


def _can_sum_to(target: int, terms: list[tuple[int, int]]) -> bool:
    """Whether each stride, taken up to its count of times, can give the target. True when the search is too long."""
    reach = [sum(stride * most for stride, most in terms[index:]) for index in range(len(terms) + 1)]
    targets = {target}
    for index, (stride, most) in enumerate(terms):
        remaining: set[int] = set()
        for value in targets:
            counts = range(max(0, -((reach[index + 1] - value) // stride)), min(most, value // stride) + 1)
            if len(counts) + len(remaining) > SEARCH_LIMIT:
                return True
            remaining.update(value - count * stride for count in counts)
        targets = remaining
    return 0 in targets


class Cut(NamedTuple):
    """A window as `outer[slices]`, with its long dimensions taken from `dims` of that."""

    slices: list[tuple[int, int, int]]
    dims: list[int]


def cut_from(outer: Window, inner: Window) -> Cut | None:
    """Finds the slices of `outer` that give the elements of `inner`, if there are any."""
    whole, part = outer.layout, inner.layout
    if not (outer.static and inner.static) or whole.overlaps_itself or whole.empty or part.empty:
        return None
    if (whole.dtype, whole.conjugate, whole.negative) != (part.dtype, part.conjugate, part.negative):
        return None
    offset, misaligned = divmod(int(inner.start - outer.start), whole.dtype.itemsize)
    if misaligned or offset < 0:
        return None
    widest_first = [dim for dim in whole.order if dim in whole.long_dims]
    slices = [(0, 1, 1)] * len(whole.shape)
    for dim in widest_first:
        index, offset = divmod(offset, int(whole.strides[dim]))
        slices[dim] = (index, index + 1, 1)
    dims: list[int] = []
    for own in part.long_dims:
        stride = int(part.strides[own])
        found = next((dim for dim in widest_first if whole.strides[dim] <= stride), None)
        if found is None or found in dims or stride % int(whole.strides[found]):
            return None
        step, first = stride // int(whole.strides[found]), slices[found][0]
        slices[found] = (first, first + (int(part.shape[own]) - 1) * step + 1, step)
        dims.append(found)
    if offset or any(stop > size for (_, stop, _), size in zip(slices, whole.shape)):
        return None
    return Cut(slices, dims)
