"""From a recording to a pure graph whose first outputs are copied into its inputs, and the interface around that."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch

from torchpure._torch import expressions
from torchpure.emit.exported_program import Interface, Member
from torchpure.emit.flat_form import flat_arguments, flat_results
from torchpure.exporting.limits import check_limits, decline
from torchpure.exporting.members import Members, copy_of, parts_of
from torchpure.ir.graph import Node, Value, items_in
from torchpure.layout.layout import Layout
from torchpure.purify.outputs import Outputs
from torchpure.purify.portable import PortableLowering
from torchpure.purify.sharing import accesses_of
from torchpure.tracing.addresses import storage_of
from torchpure.tracing.holders import Holder
from torchpure.tracing.recording import Recording
from torchpure.tracing.structure import Flattener
from torchpure.tracing.trace import Handle, is_differentiable

aten = torch.ops.aten


class Plan:
    def __init__(self, module: Any, recording: Recording, *, differentiable: bool) -> None:
        """Unless `differentiable`, the graph is for a runtime that has no backward pass."""
        self.recording, self.trace = recording, recording.trace
        self.count = sum(len(given.part_names) for given in recording.inputs if given.is_argument)
        """How many of the trace's inputs are arguments."""
        # The next call reads the state again, and a saved program forgets that some of it shared memory.
        read_at_end = [leaf for leaf in recording.leaves if isinstance(leaf, Handle)] + self.trace.inputs[self.count :]
        self.accesses = accesses_of(self.trace, read_at_end)
        check_limits(recording, self.accesses, self.count)
        truncated = _truncated_state(recording)
        wanted = [
            differentiable
            and is_differentiable(part.dtype)
            and (index < self.count or part.requires_grad or handle in truncated)
            for index, (handle, part) in enumerate(zip(self.trace.inputs, recording.parts))
        ]
        self.lowering = PortableLowering(self.trace, self.accesses, wanted)
        self.lowering.run()
        self.graph, self.builder = self.lowering.graph, self.lowering.builder
        self._read_surroundings()
        self.outputs = Outputs(self.lowering)
        self.members = Members(module)
        self.interface = self._interface()

    def _interface(self) -> Interface:
        recording, trace = self.recording, self.trace
        arguments, results = flat_arguments(recording), flat_results(recording)
        written = self._add_outputs([slot.constant if slot.index is None else slot.source for slot in results.slots])
        sizes = items_in([trace.numbers, [handle.layout.shape for handle in trace.inputs]], torch.SymInt)
        ranges = expressions.range_constraints(trace.shapes.environment, sizes) if trace.shapes.has_symbols else {}
        return Interface(
            self.members.listed, self.members.names, arguments, recording.arguments.names, written, results, ranges
        )

    def _read_surroundings(self) -> None:
        """The memory around an input can be no input of its own here, so it is read through that input."""
        for given, access in zip(self.graph.inputs[:], self.accesses):
            if (around := access.around) is not None:
                value = self.lowering.values[around]
                value.base = given
                offset = [] if around.offset == access.handle.offset else [around.offset]
                args = (given, list(around.layout.shape), [1], *offset)
                self.graph.inputs.remove(value)
                self.graph.nodes.insert(0, Node(aten.as_strided.default, args, {}, value, None))

    def _add_outputs(self, results: list[Any]) -> list[Value]:
        """Returns the inputs that the first outputs go back to."""
        members = dict(self._state())
        groups = {access.group for access in self.accesses if access.first_write >= 0}
        last = {
            value: access.handle
            for value, access in zip(self.graph.inputs, self.accesses)
            if access.group in groups and not self._repeats_another(access.handle)
        }
        in_place = dict(last)
        for member, new in self._rebindings():
            assert member.value is not None
            members[member.value], last[member.value] = member, new
            in_place.pop(member.value, None)
        self.members.write([members[value] for value in last if value in members])
        self.outputs.overwritten.update(last)
        # The signature tells writes apart by their output, and `.module()` returns the input in that output's place.
        writes: dict[Value, Value] = {}
        for given, handle in last.items():
            writes[self._apart_from(writes, self._new_contents(given, handle))] = given
        returned = {in_place[given]: value for value, given in writes.items() if given in in_place}
        self.graph.outputs = [
            *writes,
            *(
                (returned.get(item) or self._result(item, writes)) if isinstance(item, Handle) else item
                for item in results
            ),
        ]
        return list(last)

    def _state(self) -> Iterator[tuple[Value, Member]]:
        parts = (
            (given.tensor, position, name)
            for given in self.recording.inputs
            if not given.is_argument
            for position, name in enumerate(given.part_names)
        )
        for index, place in enumerate(parts, self.count):
            member = self.members.of(*place, self.recording.parts[index])
            member.value = self.graph.inputs[index]
            yield self.graph.inputs[index], member

    def _repeats_another(self, handle: Handle) -> bool:
        """Nothing can be copied into an expanded tensor. It need not be, if the graph reads its base instead."""
        if not handle.layout.repeated_dims:
            return False
        if self.lowering.memories[handle.storage].root_member is None:
            cause = "An expanded buffer shares memory with a written one."
            raise decline(cause, "expand it inside the function", self.trace.nodes[-1])
        return True

    def _rebindings(self) -> Iterator[tuple[Member, Handle]]:
        """State that is rebound is stated as a write into the old tensor."""
        recording = self.recording
        setup = {(change.holder, change.key): change.value for change in recording.setup}
        news = dict(zip(recording.leaf_names[recording.result_count :], recording.leaves[recording.result_count :]))
        sharers = Counter(access.group for access in self.accesses)
        shared = {value for value, access in zip(self.graph.inputs, self.accesses) if sharers[access.group] > 1}
        written = {value for value, access in zip(self.graph.inputs, self.accesses) if access.first_write >= 0}
        holders = Counter(new.storage for new in news.values() if isinstance(new, Handle))
        reachable = (slots[0].get() for slots in recording.state.slots.values()) if recording.updates else ()
        dense = (item for item in reachable if torch.is_tensor(item) and item.layout is torch.strided)
        storages = Counter(storage_of(tensor)[:2] for tensor in dense)
        for holder, key, _, name in recording.updates:
            if not isinstance(holder, Holder):
                continue
            olds = Flattener()
            olds(setup.get((holder, key), holder.get(key)), name)
            for old, old_name in zip(olds.leaves, olds.names):
                slots = recording.state.slots.get(id(old), ())
                places = {(id(s.holder.target), s.key) for s in slots if not s.holder.is_derived(s.key)}
                for position, (path, part) in enumerate(parts_of(old, old_name)):
                    member, new = self.members.of(old, position, path, part), news.get(path)
                    if not isinstance(new, Handle) or not _fits(new, part):
                        cause = f"The program rebinds `{path}` to a tensor of another shape, dtype or kind."
                        raise decline(cause, "return the tensor", self._maker_of(new))
                    if len(places) > 1 or member.value in shared:
                        cause = f"The program rebinds `{path}`, which shares its memory."
                        raise decline(cause, "write it in place", self._maker_of(new))
                    if holders[new.storage] > 1 and member.value in written:
                        cause = f"The program writes `{path}`, and rebinds it to memory that other state gets too."
                        raise decline(cause, "assign a clone", self._maker_of(new))
                    # The write must not reach other state, and a tensor with a history would be loaded as a leaf.
                    if storages[storage_of(part)[:2]] > 1 or (member.value is None and not part.is_leaf):
                        member.tensor = copy_of(member.tensor)
                    if member.value is None:
                        member.value = Value(Layout.of(part))
                        self.graph.inputs.append(member.value)
                    yield member, new

    def _maker_of(self, handle: Handle | None) -> Node | None:
        return next((call for call in reversed(self.trace.nodes) if handle is None or handle in call.results), None)

    def _new_contents(self, given: Value, handle: Handle) -> Value:
        value = self.outputs.of(handle)
        if value.differentiable and handle.layout.overlaps_itself:
            self.lowering.doubtful.append(value)  # The copy into it would count a shared element's gradient twice.
        if value.differentiable or handle.storage.facts.tracked_write:
            return self.lowering.with_failing_gradient(value, self.count)
        if given.differentiable:
            # Eager keeps the old history, which `copy_` would cut. `aten.copy` has no derivative, so backward raises.
            value = self.builder.call(aten.copy.default, given, value)
        return value

    def _apart_from(self, taken: Container[Value], value: Value) -> Value:
        result: Value = self.builder.call(aten.clone.default, value) if value in taken else value
        return result

    def _result(self, handle: Handle, writes: Container[Value]) -> Value:
        value = self._apart_from(writes, self.outputs.of(handle))
        if handle.layout.dense and handle.storage.space is None:
            value = self.builder.with_strides(value, handle.layout)
        return self.lowering.with_failing_gradient(value, self.count)


def _truncated_state(recording: Recording) -> set[Handle]:
    """What the program detaches, and may leave with a history that the next call then meets."""
    trace = recording.trace
    detached = {call.args[0].storage for call in trace.nodes if call.op is aten.detach.default}
    olds = [holder.get(key) for holder, key, _, _ in recording.updates if isinstance(holder, Holder)]
    rebound = set(map(id, items_in(olds, torch.Tensor)))
    return {
        handle
        for handle, part in zip(trace.inputs, recording.parts)
        if (handle.storage in detached or handle.storage.facts.detached_in_place)
        and (id(part) in rebound or handle.storage.facts.tracked_write)
    }


def _fits(new: Handle, old: torch.Tensor) -> bool:
    return not new.layout.symbolic and (new.layout.shape, new.layout.dtype) == (old.shape, old.dtype)
