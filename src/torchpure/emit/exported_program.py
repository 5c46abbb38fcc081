"""A pure graph as a standard `torch.export.ExportedProgram`."""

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
from torchpure._torch.dispatch import undisturbed
from torchpure._torch.export import exported_program, is_module_attribute
from torchpure.emit.flat_form import Flat
from torchpure.emit.fx import FxBuilder, Metadata
from torchpure.ir.graph import Graph, Value
from torchpure.layout.layout import Layout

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
    """Its input of the graph, if it has one."""

    def promote(self) -> None:
        """A constant becomes a buffer that stays out of the state dict."""
        if self.kind is InputKind.CONSTANT_TENSOR:
            self.kind, self.persistent = InputKind.BUFFER, False


class AttributeNames:
    """Dotted paths for tensors in a module. None is another's parent."""

    def __init__(self) -> None:
        self._tensors: set[str] = set()
        self._modules: set[str] = set()

    def reserve_module(self, path: str) -> None:
        while path and path not in self._modules:
            self._modules.add(path)
            path = path.rpartition(".")[0]

    def reserve(self, path: str) -> None:
        self._tensors.add(path)
        self.reserve_module(path.rpartition(".")[0])

    def fresh(self, wanted: str) -> str:
        path = ""
        steps = re.findall(r"[^.]+", re.sub(r"[^0-9a-zA-Z_.]", "_", wanted)) or ["tensor"]
        for remaining, step in zip(reversed(range(len(steps))), steps):
            stem = path = f"{path}.{step}".removeprefix(".") + ("_" if is_module_attribute(step) else "")
            count = 0
            while path in self._tensors or (not remaining and path in self._modules):
                count += 1
                path = f"{stem}_{count}"
        self.reserve(path)
        return path


@dataclass
class Interface:
    """How the graph's inputs and outputs appear to a caller."""

    members: list[Member]
    attribute_names: AttributeNames
    arguments: Flat
    argument_names: list[str]
    written: list[Value]
    """The input that each of the first outputs goes back to."""
    results: Flat
    ranges: dict[Any, Any]
    """The bounds of the symbols."""


def to_exported_program(
    graph: Graph, interface: Interface, metadata: Metadata, guards: Sequence[str] = ()
) -> ExportedProgram:
    constants = [
        Member(
            interface.attribute_names.fresh(f"lifted_tensor_{index}"), InputKind.CONSTANT_TENSOR, tensor, None, value
        )
        for index, (value, tensor) in enumerate(graph.constants.items())
    ]
    members = sorted(interface.members + constants, key=lambda member: list(_PREFIXES).index(member.kind))
    with undisturbed(), torch.inference_mode(False):
        builder = FxBuilder(metadata)
        inputs = _add_inputs(builder, graph, members, interface)
        module = builder.finish(graph)
    returned: Any = module.graph.output_node().args[0]
    outputs = [
        OutputSpec(_MUTATIONS[inputs[value].kind], _argument(node), inputs[value].target or inputs[value].arg.name)
        for value, node in zip(interface.written, returned)
    ]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(item), None) for item in returned[len(outputs) :]]
    arguments = interface.arguments
    call = ModuleCallSignature([], [], arguments.spec, interface.results.spec, interface.argument_names)
    stored = {member: member.kind is InputKind.PARAMETER or member.persistent for member in members}
    return exported_program(
        module,
        ExportGraphSignature(list(inputs.values()), outputs),
        [ModuleCallEntry("", call), *(ModuleCallEntry(path, None) for path in metadata.submodule_paths())],
        guards,
        state_dict={member.name: member.tensor for member in members if stored[member]},
        constants={member.name: member.tensor for member in members if not stored[member]},
        range_constraints=interface.ranges,
        example_inputs=pytree.tree_unflatten(arguments.example, arguments.spec),
    )


def _add_inputs(builder: FxBuilder, graph: Graph, members: list[Member], interface: Interface) -> dict[Any, InputSpec]:
    slots = interface.arguments.slots
    variables = [None if slot.index is None else graph.inputs[slot.index] for slot in slots]
    # The user's names are given out first, so that nothing else takes them. `input` hides a builtin that no graph
    # calls, but `.module()` renames it and then fails to find it if it is written.
    names = [
        "input" if slot.name == "input" and variable not in interface.written else builder.names.fresh(slot.name)
        for slot, variable in zip(slots, variables)
    ]
    inputs: dict[Any, InputSpec] = {}
    for member in members:
        value = member.value or Value(Layout.of(member.tensor))
        node = builder.placeholder(builder.names.fresh(_PREFIXES[member.kind] + member.name), value)
        if member.tensor.requires_grad:
            node.meta["val"].requires_grad = True
        inputs[value] = InputSpec(member.kind, TensorArgument(node.name), member.name, member.persistent)
    for name, slot, variable in zip(names, slots, variables):
        node = builder.placeholder(name, variable, slot.constant)
        argument = ConstantArgument(name, slot.constant) if variable is None else _argument(node)
        inputs[variable or slot] = InputSpec(InputKind.USER_INPUT, argument, None)
    return inputs


def _argument(item: Any) -> Any:
    if not isinstance(item, torch.fx.Node):
        return ConstantArgument("", item)
    return _SYMBOL_ARGUMENTS.get(type(item.meta["val"]), TensorArgument)(item.name)
