"""The way that a gradient takes from a view to its base, in memories where the way shows.

Usually it is enough that each element's gradient arrives. But a hook sees what passes through its tensor, and
`as_strided` passes on nothing for elements outside its operand. Autograd's rules are these: a view's gradient goes
through its parent until the next write, and straight to the base after it. A write itself always joins the base.
"""

import copy
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import torch

from torchpure._torch import HigherOrderOperator, OpOverload
from torchpure._torch.symbols import Size, surely
from torchpure.ir.graph import Value, map_variables, variables_in
from torchpure.ops import gradient_rules
from torchpure.ops.facts import facts_of
from torchpure.purify.log import Log, derive
from torchpure.purify.memory import Memory, holds
from torchpure.tracing.trace import Call, Family, Handle, autograd_sees

if TYPE_CHECKING:
    from torchpure.purify.gradients import GradientLowering

aten = torch.ops.aten
SIGNED_WRITE = (
    "A write meets a conjugate, negative or complex view with a hook, or with `as_strided` outside it. "
    "That gradient cannot be had."
)
SIGNED_WRITE_REMEDY = "Use resolve_conj() or clone() first."


class Edge(NamedTuple):
    value: Value
    """Its `grad_fn` stands for the tensor's in eager."""
    version: int
    writes: int
    """How often the memory had been written, counting the writes that move no version."""


class Edges:
    def __init__(self, lowering: GradientLowering) -> None:
        self.lowering = lowering
        self.versions: Counter[Family] = Counter()
        self.writes: Counter[Memory] = Counter()
        self.taken: dict[Handle, int] = {}
        """The version at which each view was taken."""
        self.diverted: dict[Handle, int] = {}
        """The version at which each handle last got a hook, or was reshaped behind one."""
        self.views: dict[Handle, Edge] = {}
        self.hooked_bases = {h.family: h for h in lowering.trace.inputs if h.storage.facts.hooked.get(h)}
        self.bases: dict[Family, tuple[Handle, Value]] = {}
        """For each of those that has a history: the value that its family's log descends from."""
        self.on_storage: dict[tuple[Hashable, Size], set[Family]] = {}
        for given in lowering.trace.inputs:
            self.on_storage.setdefault(given.storage.place, set()).add(given.family)
        self._shown: dict[Memory, bool] = {}

    def show_in(self, memory: Memory) -> bool:
        if memory not in self._shown:
            noted = [member.storage.facts for member in memory.members]
            comes_twice = any(member in self.lowering.from_bases for member in memory.members)
            self._shown[memory] = (
                comes_twice
                or any(map(self.is_repeating, memory.members))
                or any(facts.hooked for facts in noted)
                or any(
                    window.parent is not None and not holds(window.parent.window, window.window, surely)
                    for facts in noted
                    for window in facts.windows
                )
            )
        return self._shown[memory]

    def is_repeating(self, handle: Handle) -> bool:
        """Whether the handle's input shows an element twice and may be a leaf, which has a gradient for each place."""
        given = handle.storage.origin
        if given.storage.space is None or not given.layout.overlaps_itself or given in self.lowering.from_bases:
            return False
        members = self.lowering.memories[given.storage].members
        return not any(member.family is given.family and member.storage.facts.tracked_write for member in members)

    def _version(self, handle: Handle) -> int:
        return sum(self.versions[family] for family in {handle.family, handle.storage.origin.family})

    def read(self, memory: Memory, handle: Handle) -> Value:
        if self._is_base(handle) or not (edge := self._edge(memory, handle)).value.differentiable:
            return self._from_log(memory, handle)
        if edge.writes == self.writes[memory]:
            return edge.value
        return self.lowering.graft(self._from_log(memory, handle), edge.value, True)

    def for_hook(self, memory: Memory, handle: Handle) -> Value:
        """A hook also sees the uses that came before a write which autograd did not see."""
        self.diverted[handle] = self._version(handle)
        return self.bases[handle.family][1] if self._is_base(handle) else self._edge(memory, handle).value

    def is_diverted(self, view: Handle, by_windows: bool = False) -> bool:
        """Whether the view's gradient meets a hook on its way to the base."""
        while view.view is not None and view.parent is not None and not self._is_base(view):
            if self.diverted.get(view) == self._version(view):
                return True
            if not self._follows_parent(view):
                break
            if by_windows and view.view.op is aten.as_strided.default:
                return True
            view = view.parent
        return False

    def is_untouched(self, handle: Handle) -> bool:
        return not self._version(handle)

    def is_stale(self, view: Handle) -> bool:
        return self.taken.get(view, self._version(view)) != self._version(view)

    def _is_base(self, handle: Handle) -> bool:
        return handle.family in self.bases and self.bases[handle.family][0] is handle

    def _from_log(self, memory: Memory, handle: Handle) -> Value:
        return memory.read(memory.logs[handle.family], handle)

    def _edge(self, memory: Memory, handle: Handle) -> Edge:
        version, writes, given = self._version(handle), self.writes[memory], self.lowering.values
        missing, step = [], handle
        while step not in self.views or self.views[step].version != version:
            if step in given and (not version or self.is_repeating(step)) and step.family not in self.bases:
                self.views[step] = Edge(given[step], version, 0)
                break
            missing.append(step)
            if not self._follows_parent(step):
                break
            step = step.parent  # type: ignore[assignment]
        for step in reversed(missing):
            if self.is_stale(step) and _is_replayed_unlike_strides(step, self.is_repeating(step)):
                self._give_up(step)
            value = self._from_parent(memory, step) if self._follows_parent(step) else self._from_log(memory, step)
            self.views[step] = Edge(self._apart(value) if step in step.storage.facts.hooked else value, version, writes)
        return self.views[handle]

    def _follows_parent(self, handle: Handle) -> bool:
        related = handle.parent is not None and handle.parent.family is handle.family and not handle.layout.empty
        return related and not self._is_base(handle) and self.taken.get(handle) == self._version(handle)

    def _from_parent(self, memory: Memory, handle: Handle) -> Value:
        assert handle.parent is not None and handle.view is not None
        builder, parent = self.lowering.builder, self.read(memory, handle.parent)
        if handle.view.op is not aten.as_strided.default:
            return derive(builder, memory.place_of(handle), {memory.place_of(handle.parent): parent})
        if handle.parent.layout.overlaps_itself and (handle.storage.facts.hooked or self.is_repeating(handle)):
            parent = self.lowering.shared_evenly(parent, handle.parent)
        return memory.read(self._through(memory, handle.parent, parent), handle)

    def _through(self, memory: Memory, handle: Handle, value: Value) -> Log:
        """The memory's contents, with a gradient for this handle's elements only."""
        rest = self.lowering.without_gradient(memory.logs[handle.family].read(memory.root))
        log = Log(self.lowering.builder, memory.root, rest)
        memory.write(log, handle, value)
        log.flush()  # The other elements have a history too.
        return log

    def _apart(self, value: Value) -> Value:
        """Other tensors may have the same value, and must not share its hooks."""
        if self.lowering.portable or not value.differentiable:
            return value
        return self.lowering.rule(gradient_rules.with_own_version, value)

    def with_targets_on_base(self, call: Call) -> Call:
        """The call, with a stale view for its target. The same tensor as another operand keeps its own way."""
        if not isinstance(call.op, OpOverload) or facts_of(call.op).written[:1] != ["self"]:
            return call
        targets = variables_in(call.args[:1])
        if not any(map(self.lowering.tells_views_apart, targets)):
            return call
        for target in targets:
            # Below autograd, a write through a sign is a clone, a write to that, and a copy back.
            if target.layout.has_sign and self.is_diverted(target, by_windows=True):
                self._give_up(target)
        call = copy.copy(call)
        call.args = (map_variables(call.args[0], self.stale), *call.args[1:])
        call.written = [*variables_in(call.args[:1]), *call.written[len(targets) :]]
        return call

    def _give_up(self, handle: Handle) -> None:
        memory = self.lowering.memories[handle.storage]
        self.lowering.log_of(memory)
        if handle.family in memory.logs and (value := self._from_log(memory, handle)).differentiable:
            self.lowering.give_up(value, SIGNED_WRITE, SIGNED_WRITE_REMEDY)

    def stale(self, handle: Handle) -> Handle:
        """A like view, whose gradient goes straight to the base."""
        if handle.layout.empty:
            return handle
        memory, stale = self.lowering.memories[handle.storage], copy.copy(handle)
        memory.places[stale] = memory.place_of(handle)
        return stale

    def note(self, call: Call) -> None:
        """Once the call is lowered."""
        for handle in call.written:
            if (memory := self.lowering.memories.get(handle.storage)) is not None:
                self._note_write(call, memory, handle)
        for handle in call.results:
            if self.lowering.tells_views_apart(handle):
                self._note_result(self.lowering.memories[handle.storage], handle)
            elif isinstance(handle, Handle) and handle in handle.storage.facts.reshaped and handle.family.versioned:
                self._move_version([handle.storage.origin])

    def _note_write(self, call: Call, memory: Memory, handle: Handle) -> None:
        self.writes[memory] += 1
        if isinstance(call.op, OpOverload | HigherOrderOperator) and handle.family.versioned:
            self._move_version(memory.members)
        else:
            self.versions[handle.family] += 1  # A rule, or a write through `.data`, changes one family's history.
        if call.tracked and (not isinstance(call.op, OpOverload) or autograd_sees(facts_of(call.op), call.written)):
            if handle.family in self.hooked_bases:
                self._rebase(memory, self.hooked_bases[handle.family])

    def _note_result(self, memory: Memory, handle: Handle) -> None:
        self.taken[handle] = self._version(handle)
        if handle in handle.storage.facts.reshaped and handle.family.versioned:
            self._note_reshaped(memory, handle)
        if handle.storage.facts.hooked.get(handle):
            self.hooked_bases[handle.family] = handle
            self.lowering.log_of(memory)
            self._rebase(memory, handle)

    def _note_reshaped(self, memory: Memory, handle: Handle) -> None:
        """After `t_`, the tensor's gradient goes the way that it went, and every other view is stale."""
        self.lowering.log_of(memory)
        edge = self._edge(memory, handle) if handle.family in memory.logs else None
        is_diverted = self.is_diverted(handle, by_windows=True)
        self._move_version(memory.members)
        self.taken[handle] = version = self._version(handle)
        if edge is not None:
            self.views[handle] = edge._replace(version=version)
            if handle.is_base and handle.storage.space is None:
                memory.logs[handle.family] = self._through(memory, handle, edge.value)
        if is_diverted:
            self.diverted[handle] = version

    def _move_version(self, members: list[Handle]) -> None:
        """Inputs on one storage share a counter even as other families, after `detach` or a dtype view."""
        storages = [member.storage for member in members]
        others = (self.on_storage.get(storage.place, ()) for storage in storages if storage.space)
        self.versions.update({member.family for member in members}.union(*others))

    def _rebase(self, memory: Memory, base: Handle) -> None:
        if base.family in memory.logs and base.storage in {member.storage for member in memory.members}:
            value = self._from_log(memory, base)
            # A call may save its own result, and a second derivative then meets the hooks through that.
            is_result = value.base is None and not any(value is given for given in self.lowering.graph.inputs)
            self.bases[base.family] = base, value if is_result else self._apart(value)
            memory.logs[base.family] = self._through(memory, *self.bases[base.family])


def stale_views(lowering: GradientLowering) -> set[Handle]:
    """Those that are older than a write."""

    def memory_of(handle: Handle) -> Hashable:
        return handle.storage.origin.family, lowering.memories.get(handle.storage, handle.storage)

    edges = lowering.edges
    watched = (v for v in edges.taken if v.storage.facts.windows or v.storage.facts.hooked or edges.is_repeating(v))
    stale = set(filter(edges.is_stale, watched))
    written: set[Hashable] = set()
    for call in reversed(lowering.trace.nodes if lowering.memories else ()):
        views = [handle for handle in call.results if handle.view is call]
        for view in views:
            # A piece of `split` is spoilt by being stale, so for that a write to a mere relative does not count.
            if (memory_of(view) if view.storage.facts.restricted else view.storage.origin.family) in written:
                stale.add(view)
        changed = [*(view for view in views if view in view.storage.facts.reshaped), *call.written]
        for handle in changed if isinstance(call.op, OpOverload | HigherOrderOperator) else ():
            written.update((memory_of(handle), handle.storage.origin.family) if handle.family.versioned else ())
    return stale


def _is_replayed_unlike_strides(view: Handle, repeats: bool) -> bool:
    """Autograd takes a stale view again by its calls, `as_strided` included, if one of them changes a sign or dtype."""
    kinds, leaves_parent = {(False, view.layout.dtype)}, False
    while view.view is not None and view.parent is not None and view.parent.family is view.family:
        kinds |= {(step.layout.has_sign, step.layout.dtype) for step in (view, view.parent)}
        leaves_parent |= view.view.op is aten.as_strided.default and not holds(view.parent.window, view.window, surely)
        view = view.parent
    return (leaves_parent or repeats) and len(kinds) > 1
