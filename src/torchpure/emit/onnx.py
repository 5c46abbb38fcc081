"""A pure graph as an ONNX model, which has no state: what the program writes goes in and comes out."""

import warnings
from dataclasses import replace
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes import common

from torchpure._torch import expressions, onnx, pytree
from torchpure._torch.dispatch import undisturbed
from torchpure._torch.symbols import expression_of
from torchpure.emit.exported_program import Interface, to_exported_program
from torchpure.emit.flat_form import Flat, Slot
from torchpure.emit.fx import Metadata
from torchpure.emit.onnx_numbers import ARITHMETIC
from torchpure.emit.onnx_operators import with_onnx_operators
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Number, Value, used_in
from torchpure.ops.inference import Shapes
from torchpure.passes.symbols import bind_symbols

OPSET = 18
onnx.register(ARITHMETIC)


def to_onnx_program(graph: Graph, shapes: Shapes, interface: Interface, metadata: Metadata) -> torch.onnx.ONNXProgram:
    graph, interface = _without_state(bind_symbols(with_onnx_operators(graph, shapes), shapes), interface)
    exported = to_exported_program(graph, interface, metadata)
    try:
        with undisturbed(), torch.inference_mode(False):
            program = onnx.translate(exported, metadata.fake_mode)
    except torch.onnx.OnnxExporterError as error:
        if (node := onnx.failed_node(error)) is None:
            raise
        raise CaptureError(
            f"PyTorch's ONNX translator rejects this call of {node.target}.\n{node.meta.get('stack_trace', '')}"
            "Write it with other operators, or use torchpure.export."
        ) from error
    # `ONNXProgram.optimize()` is left to the user: it takes longer than all the rest, and runtimes repeat its work.
    common.InlinePass()(program.model)
    _spell_out_casts(program.model)
    common.RemoveUnusedNodesPass()(program.model)
    common.OutputFixPass()(program.model)
    program.model.opset_imports.setdefault("", OPSET)  # Inlining drops it from a model that calls nothing.
    _rename(program.model, interface)
    return program


def _without_state(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    """Inputs are the arguments, then the written state. Outputs are the results, then each `<name>.next`."""
    positions = {variable: position for position, variable in enumerate(graph.inputs)}
    arguments = interface.arguments
    given = {slot: value for slot, value in zip(arguments.slots, arguments.example) if slot.index is not None}
    written, taken = set(interface.written), {slot.name for slot in given}
    for member in interface.members:
        if member.value in written:
            given[Slot(_unique(member.name, taken), positions[member.value])] = member.tensor
    count = len(written)
    names = {slot.index: f"{slot.name}.next" for slot in given}
    nexts = {names[positions[value]]: output for value, output in zip(interface.written, graph.outputs)}
    results = {
        slot.name: output
        for slot, output in zip(interface.results.slots, graph.outputs[count:])
        if isinstance(output, Value | Number) and slot.name not in nexts
    }
    outputs = {_unique(name, taken): output for name, output in (results | nexts).items()}
    used = used_in(graph)
    return replace(graph, outputs=list(outputs.values())), replace(
        interface,
        members=[member for member in interface.members if member.value in used and member.value not in written],
        arguments=Flat(list(given), pytree.tree_structure(((0,) * len(given), {})), example=list(given.values())),
        argument_names=[f"input_{position}" for position in range(len(given))],
        written=[],
        results=Flat([Slot(name) for name in outputs], pytree.tree_structure((0,) * len(outputs))),
    )


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _spell_out_casts(model: onnx_ir.Model) -> None:
    """ONNX Runtime warns of each `CastLike` of a constant."""
    for node in model.graph.all_nodes():
        like = node.inputs[1] if node.op_type == "CastLike" else None
        if like is not None and (dtype := (onnx_ir.convenience.get_const_tensor(like) or like).dtype) is not None:
            node.op_type = "Cast"
            node.attributes.add(onnx_ir.AttrInt64("to", dtype))
            node.resize_inputs(1)


def _rename(model: Any, interface: Interface) -> None:
    """Inputs and outputs get their names, and whatever else had one of those gives it up."""
    graph, slots = model.graph, interface.arguments.slots + interface.results.slots
    wanted = {slot.name for slot in slots}
    for name in wanted & graph.initializers.keys():
        graph.initializers[name].name = _unique(name, wanted | graph.initializers.keys())
    for value, slot in zip([*graph.inputs, *graph.outputs], slots, strict=True):
        value.name = slot.name
    common.NameFixPass()(model)


def warn_of_branches(environment: Any) -> None:
    """ONNX has no assertions, so at any size a model goes on with what Python decided for the example."""
    asked = [*environment.decisions, *(~question for question in environment.decisions if question.is_Relational)]
    assumed = "".join(
        f"\n  {condition}, at {frame.filename}:{frame.line}: {frame.text}"
        for condition, frame in environment.lines.items()
        if condition.has(*asked)
    )
    if assumed:
        warnings.warn(f"The ONNX model is right only for some sizes, and cannot check them:{assumed}", stacklevel=4)


def name_axes(program: torch.onnx.ONNXProgram, interface: Interface, declarations: dict[str, Any]) -> None:
    """A dynamic size is called as its `Dim` is. `declarations` has each argument's, by dimension."""
    names = {}
    for slot in interface.arguments.slots:
        for dim, declared in declarations.get(slot.name, {}).items() if isinstance(slot.source, Value) else ():
            size, root = slot.source.layout.shape[dim], getattr(declared, "root", declared)
            line = expressions.as_line(expression_of(size)) if isinstance(size, torch.SymInt) else None
            if line is not None and isinstance(root, torch.export.Dim):
                names[str(line[0])] = root.__name__
    if names:
        onnx.rename_axes(program.model, names)
