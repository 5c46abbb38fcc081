"""Which inputs share memory in a way that changes the result."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from torchpure._torch.symbols import Size
from torchpure.errors import CaptureError
from torchpure.ir.origin import located
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window, may_overlap
from torchpure.ops import gradient_rules
from torchpure.purify.memory import holds
from torchpure.purify.restrictions import Restrictions
from torchpure.tracing.trace import Handle, Storage, Trace

MOST_WINDOWS = 8
"""An input with more written windows counts as written all over."""


@dataclass(eq=False, slots=True)
class Access:
    """When and where a trace touches one input."""

    handle: Handle
    last_read: int = -1
    reaches_backward: bool = False
    """Whether it is written through `.data`, so that a backward pass would use the new values."""
    has_exposed_view: bool = False
    """Whether a write to another input on its storage would spoil a view that is used afterwards."""
    outside: set[Handle] = field(default_factory=set)
    """Windows that leave the input's own elements."""
    around: Handle | None = None
    """The memory that those cover, as one more input."""
    group: int = -1
    """The position of the first input that this one was merged with, or its own."""

    @property
    def first_write(self) -> int:
        return self.handle.storage.facts.first_write

    @property
    def moves_version(self) -> bool:
        return self.first_write >= 0 or bool(self.handle.storage.facts.reshaped)

    def matters_to(self, other: Access) -> bool:
        """Whether the result would change if this input's writes reached the other."""
        since = 0 if self.reaches_backward else self.first_write
        return self.first_write >= 0 and (other.first_write >= 0 or other.last_read >= since)

    def written_windows(self) -> list[Window]:
        windows = {
            (handle.layout, id(handle.storage), str(handle.offset)): handle.window
            for handle in self.handle.storage.facts.written
        }
        exact = len(windows) <= MOST_WINDOWS and all(window.static for window in windows.values())
        return list(windows.values()) if exact else [self.extent]

    @property
    def extent(self) -> Window:
        return (self.around or self.handle).window

    def reach_from(self, window: Window) -> Window:
        """The extent of a call's own tensor, which under `vmap` is a whole batch."""
        if self.around is None:
            return window
        own, extent = self.handle.window, self.around.window
        is_batch = len(window.layout.shape) > len(own.layout.shape)
        count = extent.layout.count + (window.layout.span - own.layout.span if is_batch else 0)
        return Window(extent.layout.reshaped([count]), window.start + extent.start - own.start)


def accesses_of(trace: Trace, read_at_end: Sequence[Handle]) -> list[Access]:
    accesses = {handle.storage: Access(handle, group=index) for index, handle in enumerate(trace.inputs)}
    for access in accesses.values():
        if access.handle.storage.facts.windows:
            _find_surroundings(access)
    if any(access.moves_version for access in accesses.values()):
        for storage in Restrictions(trace).exposed:
            accesses[storage].has_exposed_view = True
    if any(access.first_write >= 0 for access in accesses.values()):
        _find_reads(trace, accesses, read_at_end)
        if not trace.spent and (trace.makes_leaves or any(handle.family.requires_grad for handle in trace.inputs)):
            for storage, access in accesses.items():
                access.reaches_backward = storage.facts.written_unseen
        _merge(trace, list(accesses.values()))
    return list(accesses.values())


def _find_surroundings(access: Access) -> None:
    own, storage = access.handle, access.handle.storage
    access.outside = {handle for handle in storage.facts.windows if not holds(own.window, handle.window)}
    if not access.outside:
        return
    windows = [window for handle in (own, *access.outside) if not (window := handle.window).layout.empty]
    size, grown_from = own.layout.dtype.itemsize, storage.facts.grown_from
    first: Size = (min(window.start for window in windows) - storage.address) // size
    stop: Size = -((storage.address - max(window.stop for window in windows)) // size)
    stop = stop if grown_from is None else min(stop, grown_from // size)
    layout = own.layout.reshaped([max(stop - first, 0)])
    access.around = Handle.new(layout, first, Storage(*storage.place))
    access.around.family = own.family


def _find_reads(trace: Trace, accesses: dict[Storage, Access], read_at_end: Sequence[Handle]) -> None:
    flagged: list[Handle] = []
    for position, call in enumerate(trace.nodes):
        if call.op is gradient_rules.require_gradients:
            flagged += call.written  # A later write may meet a leaf.
        results = call.results
        if not (results and results[0].view is call) or _keeps_history(results[0]):
            for operand in call.operands:
                if isinstance(operand, Handle) and (access := accesses.get(operand.storage)) is not None:
                    access.last_read = position
    for handle in (*read_at_end, *flagged):
        if handle.storage in accesses:
            accesses[handle.storage].last_read = len(trace.nodes)


def _keeps_history(view: Handle) -> bool:
    """After `t_`, a window's gradient goes through what its memory held at that moment."""
    noted = view.storage.facts
    return view in noted.reshaped and bool(noted.windows)


def neighbours(extents: Sequence[tuple[Hashable, int, int]]) -> Iterator[tuple[int, int]]:
    """The pairs among (space, start, stop) whose ranges meet."""
    reaching: dict[Hashable, list[int]] = {}
    for index in sorted(range(len(extents)), key=lambda index: extents[index][1]):
        space, start, stop = extents[index]
        earlier = reaching[space] = [other for other in reaching.get(space, ()) if extents[other][2] > start]
        if start < stop:
            yield from ((other, index) for other in earlier)
            earlier.append(index)


def _merge(trace: Trace, accesses: list[Access]) -> None:
    windows = [a.reach_from(a.handle.storage.facts.batched or a.handle.window).in_example() for a in accesses]
    extents = [(a.handle.storage.space, int(w.start), int(w.stop)) for a, w in zip(accesses, windows)]

    def leader(index: int) -> int:
        while accesses[index].group != index:
            index = accesses[index].group
        return index

    for first, second in neighbours(extents):
        one, other = accesses[first], accesses[second]
        if (one.matters_to(other) or other.matters_to(one)) and may_overlap(windows[first], windows[second]):
            _check_batches(trace, one, other)
            low, high = sorted((leader(first), leader(second)))
            accesses[high].group = low
    for index, access in enumerate(accesses):
        access.group = leader(index)


def _in_bytes(layout: Layout) -> set[Size]:
    return {stride * layout.dtype.itemsize for stride in layout.strides}


def _check_batches(trace: Trace, one: Access, other: Access) -> None:
    """Under `vmap` each sample's windows tell the truth only if the batches advance together."""
    strides = [
        batch and _in_bytes(batch.layout) - _in_bytes(access.handle.layout)
        for access in (one, other)
        for batch in [access.handle.storage.facts.batched]
    ]
    if strides[0] != strides[1]:
        origin = trace.nodes[max(one.first_write, other.first_write)].origin
        cause = "Under vmap, a written input shares memory with an input that is batched differently."
        raise CaptureError(f"{located(cause, origin)}\nClone one of the two.")
