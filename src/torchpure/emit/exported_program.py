"""A pure graph as a standard `torch.export.ExportedProgram`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)

from torchpure._torch import pytree
from torchpure._torch.export import exported_program
from torchpure._torch.modules import is_persistent
from torchpure.emit.flat_form import Slot
from torchpure.emit.fx import FxBuilder, Metadata
from torchpure.ir.graph import Graph, Value
from torchpure.layout.layout import Layout
from torchpure.tracing.structure import Flattener
from torchpure.tracing.subclasses import take_apart

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}
_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}
_SYMBOL_ARGUMENTS = {torch.SymInt: SymIntArgument, torch.SymFloat: SymFloatArgument, torch.SymBool: SymBoolArgument}


@dataclass(eq=False)
class Member:
    """One plain tensor of the exported program's state."""

    name: str
    kind: InputKind
    tensor: torch.Tensor
    persistent: bool | None = None
    value: Value | None = None


def members_of(module: torch.nn.Module) -> tuple[list[Member], dict[tuple[int, int], Member]]:
    """Every parameter and buffer under each of its names, and the first member by its tensor's id and its part."""
    members: list[Member] = []
    first: dict[tuple[int, int], Member] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        tables = [(InputKind.PARAMETER, owner.named_parameters), (InputKind.BUFFER, owner.named_buffers)]
        for kind, named in tables:
            for name, tensor in named(recurse=False, remove_duplicate=False):
                flatten = Flattener()
                take_apart(tensor, f"{path}.{name}" if path else name, flatten)
                parts = [pair for pair in zip(flatten.names, flatten.leaves) if isinstance(pair[1], torch.Tensor)]
                for index, (full_name, part) in enumerate(parts):
                    if kind is InputKind.PARAMETER and not isinstance(part, torch.nn.Parameter):
                        part = torch.nn.Parameter(part.detach(), requires_grad=False)
                    persistent = is_persistent(owner, name) if kind is InputKind.BUFFER else None
                    members.append(Member(full_name, kind, part, persistent))
                    first.setdefault((id(tensor), index), members[-1])
    return members, first


def attribute_name(wanted: str, taken: set[str]) -> str:
    """A dotted name that can be a module's attribute, and is neither a parent nor a child of another tensor's."""
    name = re.sub(r"[^0-9a-zA-Z_.]", "_", wanted).strip(".") or "tensor"
    parts = name.split(".")
    if any(".".join(parts[:end]) in taken for end in range(1, len(parts))) or any(
        not part or hasattr(torch.fx.GraphModule, part) for part in parts
    ):
        name = name.replace(".", "_") + "_"
    stem, count = name, 0
    while name in taken or any(other.startswith(f"{name}.") for other in taken):
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name


@dataclass
class Interface:
    """How the graph's inputs and outputs appear to a caller."""

    members: list[Member]
    arguments: list[tuple[Slot, Any]]
    """Each leaf of the arguments, with its input of the graph unless it is a constant."""
    written: list[Value]
    """The input that each of the first outputs goes back to."""
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    argument_names: list[str]
    example: tuple[tuple[Any, ...], dict[str, Any]]


def to_exported_program(
    graph: Graph, interface: Interface, metadata: Metadata, ranges: dict[Any, Any], kind: type[ExportedProgram]
) -> ExportedProgram:
    builder = FxBuilder(metadata)
    taken = {member.name for member in interface.members}
    constants = [
        Member(attribute_name(f"lifted_tensor_{index}", taken), InputKind.CONSTANT_TENSOR, tensor, None, value)
        for index, (value, tensor) in enumerate(graph.constants.items())
    ]
    members = sorted(interface.members + constants, key=lambda member: list(_PREFIXES).index(member.kind))
    # The user's names are given out first, so that nothing else takes them.
    user_names = [builder.names.fresh(slot.name) for slot, _ in interface.arguments]
    inputs: dict[Any, InputSpec] = {}
    for member in members:
        value = member.value or Value(Layout.of(member.tensor))
        node = builder.placeholder(builder.names.fresh(_PREFIXES[member.kind] + member.name), value)
        if member.tensor.requires_grad and member.kind is InputKind.PARAMETER:
            node.meta["val"].requires_grad = True
        inputs[value] = InputSpec(member.kind, TensorArgument(node.name), member.name, member.persistent)
    for name, (slot, variable) in zip(user_names, interface.arguments):
        node = builder.placeholder(name, variable, slot.constant)
        argument = ConstantArgument(name, slot.constant) if variable is None else _argument(node)
        inputs[variable or slot] = InputSpec(InputKind.USER_INPUT, argument, None)
    module = builder.finish(graph)
    returned: Sequence[Any] = module.graph.output_node().args[0]  # type: ignore[assignment]
    outputs = [
        OutputSpec(_MUTATIONS[inputs[value].kind], _argument(node), inputs[value].target or inputs[value].arg.name)
        for value, node in zip(interface.written, returned)
    ]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(item), None) for item in returned[len(outputs) :]]
    call = ModuleCallSignature([], [], interface.in_spec, interface.out_spec, interface.argument_names)
    paths = [path for path in metadata.paths.values() if path]
    return exported_program(
        kind,
        module,
        ExportGraphSignature(list(inputs.values()), outputs),
        state_dict={m.name: m.tensor for m in members if m.kind is InputKind.PARAMETER or m.persistent},
        constants={m.name: m.tensor for m in members if not (m.kind is InputKind.PARAMETER or m.persistent)},
        range_constraints=ranges,
        module_call_graph=[ModuleCallEntry("", call), *(ModuleCallEntry(path, None) for path in paths)],
        example_inputs=interface.example,
    )


def _argument(item: Any) -> Any:
    if not isinstance(item, torch.fx.Node):
        return ConstantArgument("", item)
    return _SYMBOL_ARGUMENTS.get(type(item.meta["val"]), TensorArgument)(item.name)
