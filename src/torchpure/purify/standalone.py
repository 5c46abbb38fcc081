"""Lowers one branch or loop by itself, for a backward pass that is being recorded."""

from collections.abc import Callable, Sequence
from typing import Any

from torchpure.ir.graph import Value
from torchpure.ir.interpreter import as_function
from torchpure.ops import control, control_gradients
from torchpure.ops.inference import Shapes
from torchpure.passes.symbols import bind_symbols
from torchpure.purify import regions
from torchpure.purify.gradients import GradientLowering
from torchpure.tracing.trace import Call, Handle, Trace


def as_pure_function(
    call: Call, shapes: Shapes, constants: dict[Value, Any], handles: Sequence[Handle], wanted: Sequence[bool]
) -> Callable[..., Sequence[Any]]:
    """From a tensor for each of the handles to the call's tensors. The call writes nothing outside its bodies."""
    lowering = GradientLowering(Trace(shapes=shapes, constants=constants), [], wanted)
    graph = lowering.graph
    lowering.position = regions.AFTER_EVERY_WRITE
    graph.inputs = [lowering.new_input(index, handle) for index, handle in enumerate(handles)]
    lowering.values.update(zip(handles, graph.inputs))
    regions.lower(lowering, call)
    graph.outputs = [lowering.read(handle) for handle in call.results]
    for node in graph.nodes:
        node.op = control_gradients.with_backward if node.op is control.differentiable else node.op
    symbols = regions.pass_symbols(call, shapes, [graph])
    function = as_function(bind_symbols(graph, shapes))
    return lambda *tensors: function(*tensors, *symbols)
