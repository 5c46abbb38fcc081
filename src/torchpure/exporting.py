"""`export`: decides what an ExportedProgram can state of a recording, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torchpure._torch import expressions
from torchpure._torch.dispatch import undisturbed
from torchpure.emit.adapted import AdaptedProgram, Adapter, flat_arguments, flat_leaves
from torchpure.emit.exported_program import Interface, Member, attribute_name, members_of, to_exported_program
from torchpure.emit.flat_form import FlatForm, Slot, leaves_of, specification
from torchpure.emit.fx import Metadata
from torchpure.errors import CaptureError
from torchpure.ir.graph import Node, Value, items_in
from torchpure.ir.origin import located
from torchpure.passes.pipeline import Passes
from torchpure.purify.epilogue import Outputs, written_targets
from torchpure.purify.gradients import PortableLowering
from torchpure.purify.sharing import accesses_of
from torchpure.stages import fake_mode_for, tracer_for
from torchpure.tracing.holders import Holder
from torchpure.tracing.recording import Recording, snapshot_of_arguments
from torchpure.tracing.structure import Flattener
from torchpure.tracing.subclasses import take_apart
from torchpure.tracing.trace import Handle, is_differentiable

aten = torch.ops.aten
_USE_CAPTURE = "An ExportedProgram cannot state that. Use torchpure.capture"


class Export:
    def __init__(self, module: Any, recording: Recording, gradients: bool = True) -> None:
        """Without `gradients`, the graph is for a runtime that never differentiates it."""
        self.module, self.recording, self.trace = module, recording, recording.trace
        self.names = [name for given in recording.inputs for name in given.part_names]
        self.from_user = [given.is_argument for given in recording.inputs for _ in given.part_names]
        self.accesses = accesses_of(self.trace, [leaf for leaf in recording.leaves if isinstance(leaf, Handle)])
        self._check()
        wanted = [
            gradients and is_differentiable(part.dtype) and (from_user or part.requires_grad)
            for part, from_user in zip(recording.parts, self.from_user)
        ]
        self.lowering = PortableLowering(self.trace, self.accesses, wanted)
        self.lowering.run()
        self.graph = self.lowering.graph
        self._read_surroundings()
        self.outputs = Outputs(self.lowering)
        self.members, self.first_members = members_of(module) if isinstance(module, torch.nn.Module) else ([], {})
        self.taken = {member.name for member in self.members}
        self.written: dict[Value, Value] = {}
        """Each written input's new value."""

    def _decline(self, cause: str, remedy: str, position: int = -1) -> CaptureError:
        origin = self.trace.nodes[position].origin if self.trace.nodes else None
        return CaptureError(f"{located(cause, origin)}\n{_USE_CAPTURE}, or {remedy}.")

    def _check(self) -> None:
        recording = self.recording
        if recording.gradients:
            raise self._decline("The program reads or sets `.grad`.", "return the results of torch.autograd.grad")
        for first, second in recording.identical:
            if self.from_user[first] or self.from_user[second]:
                self.accesses[second].group = self.accesses[first].group
        for index, (access, name) in enumerate(zip(self.accesses, self.names)):
            handle, leader = access.handle, access.group
            if handle in self.trace.rebound:
                position = self.trace.nodes.index(view) if (view := self.trace.rebound[handle].view) else -1
                raise self._decline(f"The program changes the metadata of `{name}`.", "work on a view", position)
            if any(target is not handle for target in written_targets(access)):
                position = self.trace.nodes.index(next(iter(access.outside)).view)  # type: ignore[arg-type]
                raise self._decline(f"The program writes memory outside `{name}`.", "pass the whole base", position)
            if leader != index and (self.from_user[index] or self.from_user[leader]):
                position = max(access.first_write, self.accesses[leader].first_write)
                cause = f"`{name}` and `{self.names[leader]}` share memory that the program relies on."
                raise self._decline(cause, "pass their common base and take the views inside", position)
            if access.first_write >= 0 and handle.layout.repeated_dims:
                raise self._decline(
                    f"The program writes `{name}`, which is expanded.", "pass its base", access.first_write
                )

    def _read_surroundings(self) -> None:
        """The memory around an input can be no input of its own here, so it is read through that input."""
        for given, access in zip(self.graph.inputs[:], self.accesses):
            if (around := access.around) is not None:
                value, offset = (
                    self.lowering.values[around],
                    [] if around.offset == access.handle.offset else [around.offset],
                )
                value.base = given
                self.graph.inputs.remove(value)
                args = (given, list(around.layout.shape), [1], *offset)
                self.graph.nodes.insert(0, Node(aten.as_strided.default, args, {}, value, None))

    def _find_state(self) -> None:
        """A tensor that is no parameter or buffer becomes a constant, or a buffer if it is written."""
        written_groups = {access.group for access in self.accesses if access.first_write >= 0}
        index = 0
        for given in self.recording.inputs:
            for part_index, name in enumerate(given.part_names):
                value, access = self.graph.inputs[index], self.accesses[index]
                if access.group in written_groups:
                    self.written[value] = self.outputs.of(access.handle)
                if not given.is_argument:
                    member = self._member(given.tensor, part_index, name, self.recording.parts[index])
                    member.value = value
                    if value in self.written:
                        self._make_writable(member)
                index += 1

    def _member(self, outer: torch.Tensor, part_index: int, name: str, part: torch.Tensor) -> Member:
        if (id(outer), part_index) not in self.first_members:
            kind = InputKind.PARAMETER if isinstance(part, torch.nn.Parameter) else InputKind.CONSTANT_TENSOR
            self.members.append(Member(attribute_name(name, self.taken), kind, part))
            self.first_members[id(outer), part_index] = self.members[-1]
        return self.first_members[id(outer), part_index]

    def _make_writable(self, member: Member) -> None:
        if member.kind is InputKind.CONSTANT_TENSOR:
            member.kind, member.persistent = InputKind.BUFFER, False

    def _find_rebindings(self, leaves: list[Any]) -> None:
        """A rebound tensor is stated as a write into the old one. `leaves` are those of the rebindings, in order."""
        remaining, setup = iter(leaves), {(change.holder, change.key): change.value for change in self.recording.setup}
        for holder, key, structure, name in self.recording.updates:
            if not isinstance(holder, Holder) or structure is None:
                continue
            olds = Flattener()
            olds(setup.get((holder, key), holder.get(key)), name)
            for old, old_name in zip(olds.leaves, olds.names):
                parts = Flattener()
                take_apart(old, old_name, parts)
                for index, (part, part_name) in enumerate(zip(parts.leaves, parts.names)):
                    self._rebind(self._member(old, index, part_name, part), next(remaining, None), old)

    def _rebind(self, member: Member, new: Any, old: torch.Tensor) -> None:
        layout = new.layout if isinstance(new, Handle) else None
        if (
            layout is None
            or layout.symbolic
            or (layout.shape, layout.dtype) != (member.tensor.shape, member.tensor.dtype)
        ):
            raise self._decline(f"The program rebinds `{member.name}` to another shape or dtype.", "return the tensor")
        slots = {(id(slot.holder.target), slot.key) for slot in self.recording.state.slots.get(id(old), ())}
        position = self.graph.inputs.index(member.value) if member.value is not None else None
        shared = (
            position is not None and sum(access.group == self.accesses[position].group for access in self.accesses) > 1
        )
        if len(slots) > 1 or shared:
            raise self._decline(f"The program rebinds `{member.name}`, which shares its memory.", "write it in place")
        if member.value is None:
            member.value = Value(layout)
            self.graph.inputs.append(member.value)
        self._make_writable(member)
        self.outputs.overwritten.add(member.value)
        self.pending.append((member.value, new))

    def _output(self, leaf: Any) -> Any:
        if not isinstance(leaf, Handle):
            return leaf
        value = self.outputs.of(leaf)
        if leaf.layout.dense and leaf.storage.space is None:
            value = self.lowering.builder.with_strides(value, leaf.layout)
        return self.lowering.with_failing_gradient(value)

    def _known_form(self, index: int, leaves: list[Any]) -> Any:
        """An object that the caller passed in and gets back, with the tensors that it holds at the end."""
        recording = self.recording
        arguments = recording.arguments
        if index >= 0:
            returned = recording.inputs[index].tensor
        else:
            returned = snapshot_of_arguments(arguments.names, arguments.values).holders[-1 - index].owner
        flatten = Flattener(lambda value, name: take_apart(value, name, flatten) if torch.is_tensor(value) else None)
        form = FlatForm(known=())
        form.count = len(leaves)
        flat = form.of(flatten(returned, "result"))
        handles = {id(part): handle for part, handle in zip(recording.parts, self.trace.inputs)}
        leaves += [handles.get(id(leaf), leaf) for leaf in flatten.leaves]
        return flat

    def program(self, passes: Passes, kind: type[ExportedProgram] | None = None) -> ExportedProgram:
        recording, arguments = self.recording, self.recording.arguments
        self.pending: list[tuple[Value, Handle]] = []
        self._find_state()
        leaves = list(recording.leaves)
        assigned = [update for update in recording.updates if not isinstance(update.holder, Holder)]
        results = FlatForm(known=lambda index: () if assigned else self._known_form(index, leaves))
        result_form = results.of(recording.result)
        assignments = {
            update.name: results.of(update.structure)
            for update in assigned
            if update.structure and any(leaves_of(update.structure))
        }
        self._find_rebindings(recording.leaves[results.count :])
        for value, new in self.pending:
            self.written[value] = self.outputs.of(new)
        out_slots: list[Slot] = []
        out_spec = specification((result_form, assignments) if assigned else result_form, out_slots)
        mutations = self._distinct(list(self.written.values()))
        self.graph.outputs = mutations + [
            s.constant if s.index is None else self._output(leaves[s.index]) for s in out_slots
        ]

        given = FlatForm([item.structure for item in recording.inputs if item.is_argument])
        forms = [given.of(structure) for structure in arguments.structures]
        in_slots: list[Slot] = []
        in_spec = specification(arguments.split(forms), in_slots)
        example, _ = flat_leaves(recording, arguments.values)
        graph = passes.apply(self.graph, self.trace.shapes)
        parts, numbers = iter(graph.inputs), iter(graph.inputs[len(self.trace.inputs) :])
        variables = [next(parts if isinstance(leaf, torch.Tensor) else numbers) for leaf in example]
        interface = Interface(
            self.members,
            [(slot, None if slot.index is None else variables[slot.index]) for slot in in_slots],
            list(self.written),
            in_spec,
            out_spec,
            arguments.names,
            flat_arguments(example, in_slots, in_spec),
        )
        shapes, adapted = self.trace.shapes, given.differs or results.differs or bool(assigned)
        sizes = items_in([self.trace.numbers, [handle.layout.shape for handle in self.trace.inputs]], torch.SymInt)
        ranges = expressions.range_constraints(shapes.environment, sizes) if shapes.has_symbols else {}
        with undisturbed(), torch.inference_mode(False):
            metadata = Metadata(fake_mode_for(recording), self.module)
            kind = kind or (AdaptedProgram if adapted else ExportedProgram)
            program = to_exported_program(graph, interface, metadata, ranges, kind)
        if isinstance(program, AdaptedProgram):
            program.adapter = Adapter(recording, in_slots, out_slots, in_spec)
        return program

    def _distinct(self, values: list[Value]) -> list[Value]:
        """The signature tells mutations apart by their output's name."""
        seen: set[Value] = set()
        for index, value in enumerate(values):
            values[index] = self.lowering.builder.call(aten.clone.default, value) if value in seen else value
            seen.add(value)
        return values


def export(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    remove: str = "mutations",
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    assume_branches: bool = False,
) -> ExportedProgram:
    """As `torch.export.export(...).run_decompositions(decompositions or {})`, in one trace. See `capture`."""
    passes = Passes(remove, decompositions)
    recording = tracer_for(module, args, kwargs, dynamic_shapes, decompositions, assume_branches).record()
    return Export(module, recording).program(passes)
