"""Autograd cannot rewrite the history of some views: the pieces of `split`, and those taken under `no_grad`.

So it forbids a write to one, and any later write to its memory spoils it. The stand-ins show that for the example,
unless the write goes through another input. This shows it for every call.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchpure._torch import OpOverload
from torchpure.ops.facts import facts_of
from torchpure.tracing.trace import Call, Handle, Storage, Trace, is_differentiable

_VIEW = "a view that `split`, `unbind` or a custom Function returned, or that was taken under no_grad"
WRITTEN = f"This is {_VIEW}, and it is being modified inplace. Autograd forbids that. Write a clone, or a slice."
SPOILT = f"This is {_VIEW}, and its base has been modified inplace since. Autograd forbids its use. Take it again."
SPOILT_BY_OTHER = (
    f"The program uses {_VIEW}, after a write through another input. Autograd may forbid that. Take it again."
)


class Offence(NamedTuple):
    message: str
    operands: list[Handle]
    """It is one only if some of them requires a gradient."""


class Restrictions:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.taken: dict[Handle, int] = {}
        """The position of each such view."""
        self.offences: dict[Call, list[Offence]] = {}
        self.exposed: set[Storage] = set()
        """The inputs with such a view that a write to another input would spoil, if the two shared a storage."""
        self.moving = [handle.storage for handle in trace.inputs if handle.storage.facts.version_moves]
        if not trace.has_restricted_views:
            return
        self.taken = {handle: -1 for handle in trace.inputs if handle.restricted}
        for position, call in enumerate(trace.nodes):
            if self.taken and call.tracked and _follows_history(call):
                self.offences[call] = list(self._offences_of(call, position))
            self.taken.update((h, position) for h in call.results if isinstance(h, Handle) and h.restricted)

    def _offences_of(self, call: Call, position: int) -> Iterator[Offence]:
        operands = [item for item in call.operands if isinstance(item, Handle)]
        for view in operands:
            if view not in self.taken or not is_differentiable(view.layout.dtype):
                continue
            if view in call.written:
                yield Offence(WRITTEN, operands)
            elif view.storage in (written := self.written_since(view, position)):
                yield Offence(SPOILT, [view])
            elif written:
                self.exposed.add(view.storage)
                if any(storage.place == view.storage.place for storage in written):
                    yield Offence(SPOILT_BY_OTHER, [view])

    def written_since(self, view: Handle, position: int) -> list[Storage]:
        """Among the memories that may share the view's version counter."""
        if view not in self.taken or not view.family.versioned:
            return []
        candidates = self.moving if view.storage.space is not None else [view.storage]
        moves = ((storage, storage.facts.version_moves) for storage in candidates)
        return [storage for storage, at in moves if bisect_left(at, self.taken[view]) < bisect_left(at, position)]

    def spoilt_by_other(self, results: Iterable[Handle]) -> bool:
        """Whether a view with a history is used, or is among the results, after a write through another input."""
        offences = (offence for found in self.offences.values() for offence in found)
        if any(o.message is SPOILT_BY_OTHER and o.operands[0].family.requires_grad for o in offences):
            return True
        end = len(self.trace.nodes)
        written = ((view.storage, storage) for view in results for storage in self.written_since(view, end))
        return any(own is not other and own.place == other.place for own, other in written)


def _follows_history(call: Call) -> bool:
    if not isinstance(call.op, OpOverload):
        return False
    facts, made = facts_of(call.op), [item for item in (*call.results, *call.written) if isinstance(item, Handle)]
    if not facts.builtin or facts.name.endswith("_like") or facts.name.startswith("new_"):
        return False
    detaches = facts.view and all(handle.family is not call.args[0].family for handle in made)
    return not detaches and any(is_differentiable(handle.layout.dtype) for handle in made)
