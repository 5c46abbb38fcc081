"""Builds the steps that write a pure graph's outputs back, and restore their aliasing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchpure._torch.symbols import SYMBOLIC
from torchpure.ir.graph import Graph, Node, Number, Value, bind, map_nest, map_variables
from torchpure.ops import gradient_rules, handover
from torchpure.purify.lowering import Lowering
from torchpure.purify.outputs import Outputs, WriteBack
from torchpure.tracing.trace import Handle, Storage

aten = torch.ops.aten
FAR = 1 << 20
"""More versions than a caller's later writes are likely to add."""


@dataclass(eq=False)
class Lowered:
    graph: Graph
    """Its outputs are the write-backs, then one for each result, then whatever else the epilogue needs."""
    epilogue: Graph
    """From the graph's inputs and outputs to the results."""
    writes: list[WriteBack]


class _Epilogue:
    def __init__(self, lowering: Lowering, results: Sequence[Any]) -> None:
        self.lowering, self.outputs, self.trace = lowering, Outputs(lowering), lowering.trace
        self.nodes: list[Node] = []
        self.given: list[Any] = [
            Value(item.layout) if isinstance(item, Value) else Number(item) for item in lowering.graph.inputs
        ]
        self.received: dict[int, Any] = {}
        self.replayed: dict[Handle, Value] = dict(zip(self.trace.inputs, self.given))
        self.returned: dict[Handle, Value] = {}
        self.flat_roots: dict[Handle, Value] = {}
        self.stale = lowering.stale_views()
        replaced = {handle.family for handle in self.trace.successors.values()}
        self.moves = {
            old: new for old, new in self.trace.rebound.items() if new.family in replaced or not _same_memory(old, new)
        }
        """The inputs that get their last window as by `.data =`."""
        self.writes = self.outputs.add_writes()
        self.position_of: dict[Handle, int] = {}
        self.result_outputs = [self._add_output(item) for item in results]
        self.on_storage: dict[Storage, set[Handle]] = defaultdict(set)
        for handle in (*results, *self.trace.rebound.values()):
            if isinstance(handle, Handle):
                self.on_storage[handle.storage].add(handle)

    def _add_output(self, item: Any) -> int:
        if not isinstance(item, Handle):
            return self.outputs.add(item)
        position = self.outputs.add(value := self.outputs.of(item))
        self.lowering.note_result(item, value)
        self.position_of.setdefault(item, position)
        return position

    def receive(self, position: int) -> Any:
        if position not in self.received:
            output = self.lowering.graph.outputs[position]
            self.received[position] = Value(output.layout) if isinstance(output, Value) else Number(output)
        return self.received[position]

    def value_of(self, handle: Handle) -> Value:
        value: Value = self.receive(
            self.position_of[handle] if handle in self.position_of else self._add_output(handle)
        )
        return value

    def step(self, op: Any, *args: Any, like: Any = None, **kwargs: Any) -> Any:
        """Symbols among the arguments are computed by the graph."""
        args, kwargs = (
            map_nest(nest, SYMBOLIC, lambda s: self.receive(self.outputs.add(s))) for nest in (args, kwargs)
        )
        result = map_variables(like, lambda value: Value(value.layout))
        self.nodes.append(Node(op, args, kwargs, result, None, effect=like is None))
        return result

    def laid_out(self, value: Value, handle: Value) -> Value:
        layout = handle.layout
        if layout.has_sign:
            value = self.step(handover.with_signs, value, layout.conjugate, layout.negative, like=handle)
        elif value.layout.has_sign:
            value = self.step(handover.with_signs, value, False, False, like=handle)
        if layout.contiguous:
            return self.step(handover.contiguous, value, like=handle)  # type: ignore[no-any-return]
        function, how = (handover.in_order, layout.order) if layout.dense else (handover.with_strides, layout.strides)
        return self.step(function, value, how, like=handle)  # type: ignore[no-any-return]

    def result(self, handle: Handle) -> Value:
        if handle not in self.returned:
            self.returned[handle] = self._result(handle)
        return self.returned[handle]

    def _result(self, handle: Handle) -> Value:
        storage = handle.storage
        natural = handle.layout.dense or storage not in self.lowering.memories
        leaves = self.lowering.leaves
        natural &= not leaves or handle in leaves or handle.family_base not in leaves  # Else it would be the leaf.
        natural &= not self.lowering.gradients or handle.family.tangents is handle.family  # Else it would be no view.
        if handle in self.replayed or storage.space is not None or len(self.on_storage[storage]) > 1 or not natural:
            return self._from_base(handle)
        self.replayed[handle] = self._fresh(handle)
        return self.replayed[handle]

    def _regraded_base(self, view: Handle) -> Handle | None:
        """The tensor that a view must be taken of, if that one has another history than its memory's first tensor."""
        base, noted = view.family_base, view.storage.facts
        while base.parent is not None and base.family.tangents is not base.family:
            base = base.parent.family_base
        is_plain = base.family is not view.family or not (noted.windows or noted.hooked)
        regraded = base is not view and is_plain and self.lowering.history_rule(base) is gradient_rules.graft
        return base if regraded else None

    def _from_base(self, handle: Handle) -> Value:
        rule = self.lowering.history_rule(handle)
        if rule is not gradient_rules.as_detached and (base := self._regraded_base(handle)) is not None:
            self.result(base)  # A later write through one of its views must reach the history of the others.
            return self._replay_into(self.returned, handle)
        value = self.replay(handle)
        if rule is not None:
            if handle in self.lowering.leaves and handle.family is not handle.storage.origin.family:
                return self._as_leaf(handle, value)
            return self.step(rule, value, self.value_of(handle), like=handle)  # type: ignore[no-any-return]
        return value

    def _fresh(self, handle: Handle) -> Value:
        value = self.laid_out(self.value_of(handle), handle)
        leaf = self.lowering.leaves.get(handle)
        is_other = leaf is not None and (handle.storage.facts.written or self.lowering.read(handle) is not leaf)
        return self._as_leaf(handle, value) if is_other else value

    def _as_leaf(self, handle: Handle, value: Value) -> Value:
        """The graph's own leaf, which collects the gradient of the other results, on this value's memory."""
        leaf = self.receive(self.outputs.add(self.lowering.leaves[handle]))
        return self.step(gradient_rules.with_data, leaf, value, like=handle)  # type: ignore[no-any-return]

    def replay(self, handle: Handle) -> Value:
        """Takes the handle's views again, from the caller's input or from a new tensor's whole memory."""
        return self._replay_into(self.replayed, handle)

    def _replay_into(self, known: dict[Handle, Value], handle: Handle) -> Value:
        missing, step = [], handle
        while step not in known:
            if step.parent is None:
                known[step] = self._whole(step)
                break
            missing.append(step)
            step = step.parent
        for step in reversed(missing):
            call, parent = step.view, step.parent
            assert call is not None and parent is not None
            op, args = call.op, (known[parent], *call.args[1:])
            if op in (aten.as_strided.default, aten._reshape_alias.default):
                origin = step.storage.origin
                is_stale = step in self.stale and not step.restricted
                if is_stale and origin.family is parent.family and _same_memory(origin, parent):
                    parent = origin  # After a write, autograd takes a view's gradient straight to its base.
                source = self.flat_roots.get(parent, known[parent])
                op, args = (
                    handover.window,
                    (source, step.layout.shape, step.layout.strides, step.offset - parent.offset),
                )
            elif op is aten.view_as_real.default and step.layout.empty:
                op = gradient_rules.parts_of_empty
            elif op is aten._unsafe_view.default:
                op = aten.view.default
            elif op is aten.detach.default and not step.family.versioned:
                op = handover.data_of
            if step.family not in (parent.family, step.family.tangents) and self.lowering.gradients:
                op, args = handover.untracked, (op, *args)
            bind(call.result, self.step(op, *args, like=call.result, **call.kwargs), known)
        return known[handle]

    def _whole(self, origin: Handle) -> Value:
        memory = self.lowering.memories.get(origin.storage)
        if memory is None or memory.root_member is not None:
            return self._fresh(origin)
        root = self.outputs.for_storage(self.lowering.read_whole(origin), origin.storage)
        flat = self.step(handover.contiguous, self.receive(self.outputs.add(root)), like=root)
        if flat.layout.dtype != origin.layout.dtype:
            flat = self.step(aten.view.dtype, flat, origin.layout.dtype, like=origin)
        self.flat_roots[origin] = flat
        return self.step(handover.window, flat, origin.layout.shape, origin.layout.strides, 0, like=origin)  # type: ignore[no-any-return]

    def _target_of(self, handle: Handle) -> Value:
        """Straight from the input where that can be, since autograd forbids a write to some views."""
        origin, layout = handle.storage.origin, handle.layout
        if handle is origin or handle.family is not origin.family or not _same_memory(origin, handle):
            return self.replay(handle)
        place = layout.shape, layout.strides, handle.offset - origin.offset
        return self.step(handover.window, self.replayed[origin], *place, like=handle)  # type: ignore[no-any-return]

    def _is_tracked(self, write: WriteBack) -> bool:
        storage, lowering = write.target.storage, self.lowering
        if storage not in lowering.with_new_history and lowering.graph.outputs[write.output].differentiable:
            return False  # That history is from a write through another input, and autograd may forbid it on this one.
        return storage.facts.tracked_write and write.target.family is storage.origin.family

    def write_back(self, write: WriteBack) -> None:
        noted, layout = write.target.storage.facts, write.target.layout
        target, value = self._target_of(write.target), self.receive(write.output)
        for dim in layout.repeated_dims:
            once = Value(layout.without_repeats)
            target, value = (self.step(aten.slice.Tensor, item, dim, 0, 1, like=once) for item in (target, value))
        if not noted.versioned_write:
            self.step(handover.write_unversioned, target, value)
        elif self.lowering.gradients and (
            not self._is_tracked(write) or write.target.storage.origin in self.lowering.leaves
        ):
            self.step(handover.write_untracked, target, value)
        elif self.lowering.gradients:
            self.step(_write_with_history, target, value)
        else:
            self.step(aten.copy_.default, target, value)

    def take_spoilt_views(self, results: list[Handle]) -> None:
        """Whether an input shares its version counter with a written one shows only at the call."""
        for view in results:
            if not (written := self.lowering.spoiling(view)):
                continue
            if (base := self._regraded_base(view)) is not None or view not in self.replayed:
                bases = [self.replay(storage.origin) for storage in written]
                if view.storage in written and base is not None:
                    bases.append(self.result(base))
                self.step(gradient_rules.shift_versions, bases, FAR)
                self.returned[view] = self._from_base(view)
                self.step(gradient_rules.shift_versions, bases, -FAR)

    def change_metadata(self) -> None:
        """Within each input's own memory. It moves the version, so views are taken afterwards, of a view."""
        for old, given in zip(self.trace.inputs, self.given):
            if any(new.family.versioned for new in old.storage.facts.reshaped):
                self.step(gradient_rules.expire, [given])
            if (new := self.trace.rebound.get(old)) is not None and old not in self.moves:
                self.returned[old], self.replayed[old] = given, self.step(torch.Tensor.view_as, given, given, like=old)
                self.reshape_in_place(given, old, new)

    def reshape_in_place(self, given: Value, old: Handle, new: Handle) -> None:
        """By the program's own calls where they do not name strides, which mean nothing under `vmap`."""
        calls, step, reshaped = [], new, new.storage.facts.reshaped
        while step.view is not None and reshaped.get(step, aten.as_strided_.default) is not aten.as_strided_.default:
            calls.append((reshaped[step], *step.view.args[1:]))
            step = step.view.args[0]
        if step is not old:
            self.step(handover.restride, given, new.layout.shape, new.layout.strides, new.offset - old.offset)
        for op, *args in reversed(calls) if step is old else ():
            self.step(handover.change_metadata, op, given, *args)

    def changes_history(self, old: Handle) -> bool:
        """Whether more has happened to an input that moves than `.data =`, which leaves its history alone."""
        step = old
        while step in self.trace.successors:
            step = self.trace.successors[step]
            if any(handle.family is step.family for handle in step.storage.facts.written):
                return True
        return step is not self.moves[old]

    def move_inputs(self, results: list[Handle]) -> None:
        """Results in an input's old memory are taken before, and those that view the moved input after."""
        moved = {new.family_base for new in self.moves.values() if new.is_base}
        later = {
            handle: None
            for handle in (results if moved else ())
            if handle.family_base in moved and not (handle.storage.facts.windows or handle.storage.facts.hooked)
        }
        for handle in results:
            if handle not in later:
                self.result(handle)
        memories = [self.step(aten.alias.default, self.result(new), like=new) for new in self.moves.values()]
        views: dict[Handle, Value] = {}
        for (old, new), memory in zip(self.moves.items(), memories):
            self.step(handover.rehome, self.replayed[old], memory, self.changes_history(old))
            for view in (new.family_base, new) if later and new.is_base else ():
                place = view.layout.shape, view.layout.strides, view.offset - new.offset
                views[view] = self.step(handover.window, self.replayed[old], *place, like=view)
        for handle in later:
            if handle not in self.moves.values():
                self.returned[handle] = self._replay_into(views, handle)

    def build(self, results: Sequence[Any]) -> Lowered:
        for old, new in self.moves.items() if self.lowering.gradients else ():
            if self.changes_history(old) and self.lowering.read(new).differentiable:
                self.step(handover.check_rehoming, self.replayed[old])
        for handle, given in zip(self.trace.inputs, self.given):
            if handle.storage.facts.grown_from is not None:
                self.step(handover.grow, given, handle.storage.capacity)
        for hook, handle, closure in self.lowering.outside_hooks:
            self.step(hook, self.replayed[handle], [self.receive(self.outputs.add(value)) for value in closure])
        if self.stale:
            # Autograd treats a view that is older than a write in its own way, so such views are taken first.
            for item in results:
                step = item if isinstance(item, Handle) and item.storage.space is not None else None
                while step is not None and step not in self.stale:
                    step = step.parent
                if step is not None:
                    self.replay(step)
        # A write that autograd does not see must not undo one that it does.
        for write in sorted(
            self.writes, key=lambda item: (self._is_tracked(item), item.target.storage.facts.first_write)
        ):
            self.write_back(write)
        for handle, leaf in self.lowering.flagged.items():
            self.step(gradient_rules.collect_for, self.replayed[handle], self.receive(self.outputs.add(leaf)))
        self.change_metadata()
        handles = [item for item in results if isinstance(item, Handle)]
        self.take_spoilt_views(handles)
        self.move_inputs(handles)
        returned = [
            self.result(item) if isinstance(item, Handle) else self.receive(position)
            for item, position in zip(results, self.result_outputs)
        ]
        if self.trace.makes_leaves and not self.lowering.gradients:
            for call in self.trace.nodes:
                if call.op is gradient_rules.require_gradients:
                    self.step(call.op, [self.result(handle) for handle in call.written])
        self.lowering.finish_graph()
        graph = self.lowering.graph
        inputs = self.given + [self.receive(position) for position in range(len(graph.outputs))]
        return Lowered(graph, Graph(inputs, self.nodes, returned), self.writes)


def _write_with_history(target: torch.Tensor, value: torch.Tensor) -> None:
    # Until its history is read, a view passes for a leaf if its base has just got one.
    _ = target.grad_fn
    target.copy_(gradient_rules.once_each(value, target))


def _same_memory(old: Handle, new: Handle) -> bool:
    first, second = old.layout, new.layout
    same_kind = (first.dtype, first.conjugate, first.negative) == (second.dtype, second.conjugate, second.negative)
    return old.storage is new.storage and same_kind


def finish(lowering: Lowering, results: Sequence[Any]) -> Lowered:
    """`results` are the handles and symbols that the caller gets."""
    return _Epilogue(lowering, results).build(results)
