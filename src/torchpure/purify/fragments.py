"""Traces a function of tensors that has no state of its own, such as a decomposition, straight to a pure graph."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchpure._torch import patches
from torchpure._torch.dispatch import below_autograd, undisturbed
from torchpure._torch.operators import python_kernels
from torchpure.ir.graph import Graph, Value, map_nest, variables_in
from torchpure.layout.layout import Layout
from torchpure.ops.inference import Shapes
from torchpure.purify.lowering import Lowering
from torchpure.purify.sharing import Access
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.trace import Handle


def trace_fragment(function: Callable[..., Any], layouts: Sequence[Layout], shapes: Shapes) -> tuple[Graph, Any]:
    """The graph, and the function's result with a value in place of each of the graph's outputs."""
    recorder = Recorder(shapes, sys._getframe(), autograd=False)
    recorder.announces_itself = False
    trace = recorder.trace
    trace.inputs = [Handle.new(layout) for layout in layouts]
    try:
        with undisturbed(), torch.no_grad(), patches.listening(recorder), below_autograd(), recorder:
            with python_kernels(shapes.has_symbols):
                result = function(*map(recorder.standin_for, trace.inputs[:]))
            result = map_nest(result, torch.Tensor, recorder.handle_of)
        closed_over = list(recorder.twins.real_parts)
    finally:
        recorder.close()
    lowering = Lowering(trace, [Access(handle, group=index) for index, handle in enumerate(trace.inputs)])
    lowering.run()
    graph = lowering.graph
    graph.outputs = [lowering.read(handle) for handle in variables_in([result])]
    graph.constants |= dict(zip(graph.inputs[len(layouts) :], closed_over))
    del graph.inputs[len(layouts) :]
    return graph, map_nest(result, Handle, lambda handle: Value(handle.layout))
