"""`reinplace`: for back ends that would rather write in place than copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchpure._torch.symbols import SYMBOLIC
from torchpure.boundary.signature import Signature
from torchpure.emit.fx import to_fx
from torchpure.ir.graph import Graph, Number
from torchpure.passes import reinplace as reinplacing
from torchpure.passes.dead_code import remove_dead_code
from torchpure.passes.reinplace.layouts import with_true_layouts
from torchpure.passes.reinplace.twins import fits
from torchpure.passes.symbols import bind_symbols
from torchpure.program import Program
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import accesses_of
from torchpure.runtime.inplace import plain_write_backs
from torchpure.stages import fake_mode_for
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.record import Tracer
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Handle


def reinplace(
    graph_module: torch.fx.GraphModule, writes: Program | Signature | Mapping[int, int] | None = None
) -> torch.fx.GraphModule:
    """A new module that turns a pure one's scatters, joins and updates into writes, wherever that is safe.

    `writes` says which outputs replace which inputs: as a program or its signature has it, or from the position of
    an output to that of an input. The new module writes those inputs, and returns them in those outputs' places.
    They must share no memory with another input. It is for inference: it may overwrite what autograd would save.
    Only placeholders need `meta["val"]`, so a pass that adds nodes need not supply it.
    """
    placeholders = list(graph_module.graph.find_nodes(op="placeholder"))
    if missing := [node.name for node in placeholders if "val" not in node.meta]:
        raise ValueError(f'The placeholder `{missing[0]}` has no meta["val"]. Give it a fake tensor or a number.')
    names = [node.name for node in placeholders]
    with torch.no_grad():
        example = [_distinct(node.meta["val"]) for node in placeholders]
        recording = Tracer(graph_module, Arguments(graph_module, example, {}, names)).record()
    graph, shapes = _pure_graph(recording, example), recording.trace.shapes
    pairs = _pairs(writes)
    for output, position in pairs.items():
        in_range = 0 <= output < len(graph.outputs) and 0 <= position < len(graph.inputs)
        if not (in_range and fits(graph.inputs[position], graph.outputs[output])):
            raise ValueError(
                f"Output {output} cannot replace input {position}: expected tensors of one shape and dtype."
            )
    if len(set(pairs.values())) < len(pairs):
        raise ValueError(f"Expected at most one output for each input, but got {pairs}.")
    graph = with_true_layouts(reinplacing.reinplace(graph, pairs, strides=True).graph, shapes)
    return to_fx(bind_symbols(graph, shapes), names, fake_mode_for(recording))


def _distinct(val: Any) -> Any:
    """Two placeholders may hold one tensor."""
    return val.detach() if isinstance(val, torch.Tensor) else val


def _number_for(val: Any) -> Any:
    """A symbol stands for itself. A plain number has become a constant, and only keeps its place."""
    return val if isinstance(val, SYMBOLIC) else Number(val)


def _pairs(writes: Program | Signature | Mapping[int, int] | None) -> dict[int, int]:
    if isinstance(writes, Program):
        if any(access.group != position for position, access in enumerate(writes.stages.accesses)):
            raise ValueError("This program writes inputs that share memory. Leave `writes` out, and copy the outputs.")
        return dict(plain_write_backs(writes.stages).values())
    if isinstance(writes, Signature):
        names = {given.name: position for position, given in enumerate(writes.inputs)}
        written = ((at, output.target) for at, output in enumerate(writes.outputs) if output.kind == "write")
        return {at: names[name] for at, name in written if name is not None and f"{name}.memory" not in names}
    return dict(writes or {})


def _pure_graph(recording: Recording, example: Sequence[Any]) -> Graph:
    """With the module's own inputs and outputs. Its attributes become constants."""
    trace = recording.trace
    accesses = accesses_of(trace, ())
    if any(access.first_write >= 0 or access.around for access in accesses):
        raise ValueError("Expected a pure graph, but this one writes an input or reaches outside it.")
    lowering = Lowering(trace, accesses)
    lowering.run()
    leaves = (lowering.read(leaf) if isinstance(leaf, Handle) else leaf for leaf in recording.leaves)
    given = [lowering.values[handle] for handle in trace.inputs]
    outputs = recording.result.build(leaves, given)
    tensors = iter(given)
    inputs = [next(tensors) if torch.is_tensor(item) else _number_for(item) for item in example]
    constants = lowering.graph.constants | {value: recording.parts[given.index(value)] for value in tensors}
    is_sequence = isinstance(outputs, tuple | list)
    outputs = list(outputs) if is_sequence else [outputs]
    return remove_dead_code(
        replace(lowering.graph, inputs=inputs, outputs=outputs, constants=constants, bare=not is_sequence)
    )
