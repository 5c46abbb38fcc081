"""Calls TorchScript, whose operators pass no function mode."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torchpure.ir.graph import map_nest

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def call(recorder: Recorder, script: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    trace, start = recorder.trace, len(recorder.trace.nodes)
    result = script(*recorder.swap(args), **map_nest(kwargs, torch.Tensor, recorder.swap))
    # Once it has been optimised, it detaches its operands and gives its results a history of its own making.
    for node in (*trace.nodes[start:], *(() if trace is recorder.trace else recorder.trace.nodes)):
        if node.op is torch.ops.aten.detach.default and (recorder.autograd or node.args[0].family.requires_grad):
            recorder.need_history("TorchScript differentiates a part of it by itself")
    return recorder.twins.show(result)
