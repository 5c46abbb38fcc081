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
    lowering = GradientLowering(Trace(shapes=shapes, constants=constants), [], ())
    graph = lowering.graph
    lowering.position = regions.AFTER_EVERY_WRITE
    for handle, differentiable in zip(handles, wanted):
        lowering.values[handle] = value = Value(handle.layout)
        value.differentiable = differentiable
        graph.inputs.append(value)
    regions.lower(lowering, call)
    graph.outputs = [lowering.read(handle) for handle in call.results]
    for node in graph.nodes:
        node.op = control_gradients.with_backward if node.op is control.differentiable else node.op
    symbols = regions.symbols_needed([graph], shapes)
    graph.inputs += symbols
    function = as_function(bind_symbols(graph, shapes))
    return lambda *tensors: function(*tensors, *symbols)
