"""Which of a trace's tensors share memory, which bytes each one covers, and which lines write them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torchpure._torch import OpOverload
from torchpure.inspection.listing import Listing
from torchpure.ir.graph import Graph, items_in
from torchpure.ir.origin import Frame
from torchpure.layout.windows import Window
from torchpure.stages import Stages
from torchpure.tracing.trace import Call, Handle


@dataclass
class View:
    name: str
    window: Window
    frame: Frame | None
    """None for an input."""
    written: bool = False


@dataclass
class SharedMemory:
    name: str
    views: dict[Hashable, View] = field(default_factory=dict)
    """One for each distinct window, in the order they are made."""
    escapes: bool = False
    """Whether the caller holds or receives a tensor in it."""

    @property
    def written(self) -> bool:
        return any(view.written for view in self.views.values())

    @property
    def extent(self) -> tuple[int, int]:
        windows = [view.window for view in self.views.values()]
        return min(int(window.start) for window in windows), max(int(window.stop) for window in windows)


def size_of(window: Window) -> int:
    return int(window.layout.count) * window.layout.dtype.itemsize


def calls_of(trace: Graph) -> Iterator[Call]:
    """In order, with the bodies of branches and loops."""
    for call in trace.nodes:
        for body in () if isinstance(call.op, OpOverload) else items_in(call.args, Graph):
            yield from calls_of(body)
        if isinstance(call, Call):
            yield call


class Storages:
    """Sizes are the example's."""

    def __init__(self, stages: Stages, listing: Listing) -> None:
        """`listing` is the trace's, whose names the views take."""
        self._groups = {
            access.handle.storage: stages.accesses[access.group].handle.storage for access in stages.accesses
        }
        self._memories: dict[Hashable, SharedMemory] = {}
        self.writes: dict[tuple[Frame | None, str], list[int]] = {}
        """For a line and the name of a memory: the bytes of each write."""
        for handle, given in zip(stages.trace.inputs, stages.signature.inputs):
            self._add(handle, given.name, None, is_input=True)
            self._memory_of(handle).escapes = True
        for call in calls_of(stages.trace):
            frame = listing.frame_of(call.origin)
            for handle in call.results:
                if isinstance(handle, Handle):
                    self._add(handle, listing.names.get(handle, "tensor"), frame)
            for handle in call.written if isinstance(call.op, OpOverload) else ():
                view = self._add(handle, listing.names.get(handle, "tensor"), frame)
                view.written = True
                self.writes.setdefault((frame, self._memory_of(handle).name), []).append(size_of(view.window))
        for leaf in stages.recording.leaves:
            if isinstance(leaf, Handle):
                self._memory_of(leaf).escapes = True

    def _memory_of(self, handle: Handle, name: str = "") -> SharedMemory:
        storage = self._groups.get(handle.storage, handle.storage)
        key = storage if storage.space is None else (storage.space, str(storage.address))
        if key not in self._memories:
            self._memories[key] = SharedMemory(name)
        return self._memories[key]

    def _add(self, handle: Handle, name: str, frame: Frame | None, is_input: bool = False) -> View:
        window, views = handle.window.in_example(), self._memory_of(handle, name).views
        key = handle if is_input and any(view.window == window for view in views.values()) else window
        return views.setdefault(key, View(name, window, frame))

    def shared(self) -> list[SharedMemory]:
        """Those that are written come first, and among them those that the caller can see."""
        shared = [memory for memory in self._memories.values() if len(memory.views) > 1]
        return sorted(shared, key=lambda memory: (not memory.written, not memory.escapes))


def coverage(window: Window, extent: tuple[int, int], cells: int) -> list[tuple[float, float]]:
    """The runs of bytes in a window, as (start, length) in fractions of the extent. Gaps under one cell are closed."""
    layout, total = window.layout, extent[1] - extent[0]
    if layout.empty or not total:
        return []
    run, cell = layout.dtype.itemsize, total / cells
    starts = [int(window.start) - extent[0]]
    for stride, size in sorted((int(s) * layout.dtype.itemsize, int(n)) for s, n in zip(layout.strides, layout.shape)):
        if stride <= max(run, cell):
            run += stride * (size - 1)
        else:
            spread = (start + stride * index for start in starts for index in range(size))
            starts = list({int(start / cell): start for start in spread}.values())
    return [(start / total, run / total) for start in sorted(starts)]
