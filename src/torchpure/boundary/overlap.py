"""Checks that inputs share memory as they did at capture, wherever that can change the result."""

from collections.abc import Hashable, Sequence
from operator import add, le
from typing import NamedTuple

import torch

from torchpure._torch import replay, tensors
from torchpure._torch.dispatch import has_no_tracers
from torchpure._torch.symbols import surely
from torchpure.boundary.concrete import Concrete
from torchpure.errors import CaptureError, GuardError
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window, may_overlap
from torchpure.ops import handover
from torchpure.ops.gradient_rules import graft, is_hooked_view
from torchpure.purify.edges import SIGNED_WRITE, SIGNED_WRITE_REMEDY
from torchpure.purify.hooks import HOOKED_VIEW, HOOKED_VIEW_REMEDY
from torchpure.purify.memory import holds
from torchpure.purify.sharing import Access, neighbours
from torchpure.tracing.addresses import storage_of, window_of
from torchpure.tracing.structure import mismatch
from torchpure.tracing.trace import Handle

_REMEDY = "Capture again with such arguments, or clone one of the two."
_WINDOW_UNDER_VMAP = (
    "Under vmap, the program writes, and reaches outside an argument that is a view with `as_strided`. "
    "That gradient cannot be had. Pass the base, and take the view inside."
)
_FROZEN_BASE = (
    "The program writes memory in which a view requires a gradient that its base has stopped requiring. "
    "That gradient cannot be had. Detach the view."
)
_address_of = torch.Tensor.data_ptr


class Reaches(NamedTuple):
    """For each input: its space, and the bytes that it covers, from its first element."""

    spaces: tuple[Hashable, ...]
    lows: tuple[int, ...]
    highs: tuple[int, ...]


def _with_history_around(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor through which a gradient reaches the elements beside this one's."""
    return tensor if _is_replayed(tensor) else tensors.base_of(tensor)


def _is_replayed(tensor: torch.Tensor) -> bool:
    """Whether autograd takes its stale views again by their calls, and not by their strides."""
    base = tensors.base_of(tensor)
    return (base.dtype, base.is_conj(), base.is_neg()) != (tensor.dtype, tensor.is_conj(), tensor.is_neg())


def _has_doubtful_window(given: Handle, has_hooks: bool) -> bool:
    """Whether `as_strided` meets a hook, or reaches outside some view of this input."""
    windows = given.storage.facts.windows
    if windows and (has_hooks or given.storage.facts.hooked):
        return True
    return any(w.parent not in (None, given) and not holds(w.parent.window, w.window, surely) for w in windows)


def _is_view_with_history(tensor: torch.Tensor) -> bool:
    return tensors.base_of(tensor) is not tensor and not tensors.is_spoilt(tensor) and tensor.grad_fn is not None


def from_bases(parts: Sequence[torch.Tensor], views: Sequence[int]) -> list[torch.Tensor]:
    """Copies of these views, with the history that autograd gives a stale one."""
    again = (replay.replay_view(parts[index], tensors.base_of(parts[index])) for index in views)
    return [_copy(parts[index] if view is None else view) for index, view in zip(views, again)]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which a compiler has been promised."""
    copy = handover.with_strides(tensor.clone(), tensor.stride())
    # A hook on the tensor tells apart the gradients of elements that the copy holds once.
    repeats = tensor.requires_grad and has_no_tracers() and Layout.of(tensor).overlaps_itself
    return graft(copy, tensor) if repeats else copy


class OverlapGuard:
    def __init__(self, accesses: list[Access], names: Sequence[str]) -> None:
        self.accesses, self.names = accesses, names
        self.written = [index for index, access in enumerate(accesses) if access.first_write >= 0]
        self.moving = [index for index, access in enumerate(accesses) if access.moves_version]
        self.merged = [(access.group, index) for index, access in enumerate(accesses) if access.group != index]
        self.placed = [
            index
            for index, access in enumerate(accesses)
            if access.around or access.handle.storage.facts.offset_matters
        ]
        """Inputs whose place in their storage is part of the program."""
        hooked = (
            index for index, access in enumerate(accesses) if access.handle.storage.facts.hooked.get(access.handle)
        )
        self.hooked_bases = list(hooked) if self.written else []
        # A write to any view of a base changes the way that a gradient takes through a window or a hook.
        noted = [access.handle.storage.facts for access in accesses]
        self.no_leaves = [index for index, facts in enumerate(noted) if facts.tracked_write or facts.forbids_leaf]
        watching = [i for i, facts in enumerate(noted) if facts.windows or facts.hooked or accesses[i].has_exposed_view]
        self.relatives = [*self.merged, *((i, j) for i in watching for j in self.moving if i != j)]
        """Pairs of inputs for which it matters whether they are views of one tensor."""
        self._last: tuple[Reaches | None, list[int], bool] = None, [], True
        """The last addresses that passed only on a closer look, and the answer."""

    def check_places(self, parts: Sequence[torch.Tensor]) -> None:
        for index in self.placed:
            access, tensor, name = self.accesses[index], parts[index], self.names[index]
            handle, noted = access.handle, access.handle.storage.facts
            if (noted.offset_matters or noted.grown_from is not None) and tensor.storage_offset() != handle.offset:
                raise mismatch(name, f"storage offset {handle.offset}", tensor.storage_offset())
            if access.around is not None:
                first, count = self._around(parts, index)
                needed, capacity = (first + count) * tensor.dtype.itemsize, storage_of(tensor)[2]
                if first < 0 or (capacity is not None and capacity < needed):
                    raise mismatch(name, "a storage that holds the elements around it that the program uses", "less")
                if noted.grown_from is not None and capacity != noted.grown_from:
                    raise mismatch(name, f"a storage of {noted.grown_from} bytes, which the program enlarges", capacity)

    def _around(self, parts: Sequence[torch.Tensor], index: int) -> tuple[int, int]:
        """The first element and the length of the memory that the program uses around an input."""
        access, concrete = self.accesses[index], Concrete([access.handle for access in self.accesses], parts)
        assert access.around is not None
        shift, count = concrete([access.around.offset - access.handle.offset, access.around.layout.count])
        return parts[index].storage_offset() + shift, count

    def surroundings(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's inputs of the kind "memory"."""
        found = []
        for index in self.placed:
            if self.accesses[index].around is not None:
                first, count = self._around(parts, index)
                batch = tensors.whole_batch(parts[index])
                if batch is not parts[index] and self.moving and _is_view_with_history(batch):
                    raise CaptureError(_WINDOW_UNDER_VMAP)
                found.append(_with_history_around(parts[index]).as_strided([count], (1,), first))
        return found

    def reaches_of(self, parts: Sequence[torch.Tensor]) -> Reaches | None:
        """For later calls with inputs like these. None if there are no addresses to go by, or no need."""
        reaches = self._reaches([window_of(tensor) for tensor in parts]) if self.written else None
        if any(tensor.numel() == 0 for tensor in parts) and (self.merged or self.placed):
            return None  # An empty tensor has a place in its storage, but no address.
        has_addresses = reaches and all(isinstance(s, torch.device) for s, low, high in zip(*reaches) if low < high)
        return reaches if has_addresses else None

    def check(self, parts: Sequence[torch.Tensor], reaches: Reaches | None) -> bool:
        """Returns whether all written inputs are apart from the other inputs, so that they can be written early."""
        if not self.written or len(parts) == 1:
            return True
        if reaches is None:
            located = [window_of(tensor) for tensor in parts]
            return self._compare(parts, [int(w.in_example().start) for _, w in located], self._reaches(located))
        starts = list(map(_address_of, parts))
        if not (self.merged or self.placed):
            # Ranges are disjoint if the nth end comes before the next start.
            if all(map(le, sorted(map(add, starts, reaches.highs, strict=False)), sorted(starts)[1:], strict=False)):
                return True
        last = self._last
        if last[0] is not reaches or last[1] != starts:
            last = self._last = reaches, starts, self._compare(parts, starts, reaches)
        return last[2]

    def _reaches(self, located: list[tuple[Hashable, Window]]) -> Reaches:
        return Reaches(*zip(*(self._reach(access, *found) for access, found in zip(self.accesses, located))))

    def _reach(self, access: Access, space: Hashable, window: Window) -> tuple[Hashable, int, int]:
        if access.around is not None:
            reach = access.reach_from(window)
            return space, int(reach.start - window.start), int(reach.stop - window.start)
        window = window.in_example()
        return space, 0, 0 if window.layout.empty else int(window.stop - window.start)

    def _compare(self, parts: Sequence[torch.Tensor], starts: list[int], reaches: Reaches) -> bool:
        accesses = self.accesses
        for first, second in self.merged:
            distance = accesses[second].handle.window.start - accesses[first].handle.window.start
            if reaches.spaces[first] != reaches.spaces[second] or starts[second] - starts[first] != distance:
                raise GuardError(
                    f"{self.names[second]}: expected it to start {distance} bytes from {self.names[first]} in one "
                    f"memory, but it does not. Capture again with such arguments."
                )
        apart = not self.merged
        extents = [(space, start + low, start + high) for start, space, low, high in zip(starts, *reaches)]
        for pair in neighbours(extents):
            for writer, other in (pair, pair[::-1]):
                if accesses[writer].first_write >= 0 and accesses[writer].group != accesses[other].group:
                    apart &= self._check_pair(parts, writer, other)
        return apart

    def _check_pair(self, parts: Sequence[torch.Tensor], writer: int, other: int) -> bool:
        first, second = self.accesses[writer], self.accesses[other]
        own, theirs = self._extent(parts, writer), self._extent(parts, other)
        if not may_overlap(own, theirs):
            return True
        if first.matters_to(second):
            exact = (
                second.first_write < 0
                and not first.handle.layout.symbolic
                and tensors.unwrapped(parts[writer]) is parts[writer]
            )
            shift = window_of(parts[writer])[1].start - first.handle.window.start
            written = [Window(w.layout, w.start + shift) for w in first.written_windows()] if exact else [own]
            if any(may_overlap(window, theirs) for window in written):
                raise GuardError(
                    f"{self.names[other]}: expected memory apart from {self.names[writer]}, which the program "
                    f"writes, but the two overlap. {_REMEDY}"
                )
        return False

    def _extent(self, parts: Sequence[torch.Tensor], index: int) -> Window:
        return self.accesses[index].reach_from(window_of(parts[index])[1])

    def _moving(self, parts: Sequence[torch.Tensor]) -> list[int]:
        """The inputs whose version the epilogue moves."""
        storages = [storage_of(tensor)[:2] for tensor in parts] if self.moving else []
        moving = {storages[index] for index in self.moving}
        return [index for index, storage in enumerate(storages) if storage in moving]

    def moving_views(self, parts: Sequence[torch.Tensor]) -> tuple[int, ...]:
        """Those of them that have a base's history. A tracer or transform cannot take them from it again."""
        if not any(part.requires_grad for part in filter(tensors.is_view, parts)):
            return ()
        views = tuple(index for index in self._moving(parts) if _is_view_with_history(parts[index]))
        can_take = has_no_tracers()
        for index in views:
            if not tensors.base_of(parts[index]).requires_grad:
                raise CaptureError(_FROZEN_BASE)
            has_hooks = bool(tensors.hooks_of(parts[index])[0])
            is_reshaped = bool(self.accesses[index].handle.storage.facts.reshaped)
            if is_hooked_view(parts[index]) or (has_hooks and (is_reshaped or not can_take)):
                raise CaptureError(f"{HOOKED_VIEW} {HOOKED_VIEW_REMEDY}")
            if has_hooks and self.accesses[index].handle.storage.facts.signed_write:
                raise CaptureError(f"{SIGNED_WRITE} {SIGNED_WRITE_REMEDY}")
            if _is_replayed(parts[index]) and _has_doubtful_window(self.accesses[index].handle, has_hooks):
                raise CaptureError(f"{SIGNED_WRITE} {SIGNED_WRITE_REMEDY}")
        return views if can_take else ()

    def protected(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """With copies of those whose version moves, so that a backward pass can save them."""
        copies = {index: _copy(parts[index]) for index in self._moving(parts) if not tensors.is_spoilt(parts[index])}
        return [copies.get(index, tensor) for index, tensor in enumerate(parts)]

    def check_inference(self, parts: Sequence[torch.Tensor]) -> None:
        """What eager would say to the first write."""
        for index in () if torch.is_inference_mode_enabled() else self.written:
            if self.accesses[index].handle.storage.facts.versioned_write and tensors.is_inference(parts[index]):
                raise RuntimeError(
                    f"{self.names[index]}: Inplace update to inference tensor outside InferenceMode is not allowed."
                )

    def check_unseen_writes(self) -> None:
        """For a call that needs gradients, and in which a written input overlaps another."""
        for access, name in zip(self.accesses, self.names):
            if access.handle.storage.facts.written_unseen and not access.reaches_backward:
                raise GuardError(
                    f"{name}: expected no gradients or no shared memory, since the program writes it through `.data`, "
                    "which a backward pass would see. Capture again with such arguments."
                )

    def check_relatives(self, parts: Sequence[torch.Tensor]) -> None:
        for first, second in self.relatives:
            one, other = tensors.whole_batch(parts[first]), tensors.whole_batch(parts[second])
            related = self.accesses[first].handle.family is self.accesses[second].handle.family
            one_base = tensors.base_of(one) is tensors.base_of(other)
            if one_base != related and (one.requires_grad or other.requires_grad):
                expected = "views of one tensor" if related else "unrelated in autograd"
                raise GuardError(f"{self.names[first]} and {self.names[second]}: expected them {expected}. {_REMEDY}")

    def check_gradients(self, parts: Sequence[torch.Tensor]) -> None:
        """What autograd would say to the writes, before any is made."""
        for first, second in self.relatives[len(self.merged) :]:
            one, other = (self.accesses[index].handle.storage for index in (first, second))
            together = one.place == other.place
            if (storage_of(parts[first])[:2] == storage_of(parts[second])[:2]) != together:
                expected = "in one storage" if together else "in two storages"
                raise GuardError(f"{self.names[first]} and {self.names[second]}: expected them {expected}. {_REMEDY}")
        for index in self.hooked_bases:
            if tensors.base_of(parts[index]) is not parts[index]:
                raise mismatch(self.names[index], "a tensor that is no view, since the program hooks it", "a view")
        for index in self.no_leaves:
            if (tensor := parts[index]).requires_grad and tensors.base_of(tensor).is_leaf:
                raise RuntimeError(
                    f"{self.names[index]}: a leaf Variable that requires grad is being used in an in-place operation."
                )
