"""Turns the Python numbers in arithmetic into tensors once, which PyTorch would otherwise do twice on each call."""

from dataclasses import replace

import torch

from torchpure._torch.dispatch import undisturbed
from torchpure.ir.graph import Graph, Node, Value
from torchpure.layout.layout import Layout

aten = torch.ops.aten
_ARITHMETIC = frozenset(
    getattr(aten, f"{name}{end}").Tensor for name in ("add", "sub", "mul", "div") for end in ("", "_")
)
_EXACT = (torch.float32, torch.float64)
"""Kernels round the number to these dtypes first. For narrower ones they keep more of it."""


def prebuild_scalars(graph: Graph) -> Graph:
    constants = dict(graph.constants)
    made: dict[tuple[str, torch.dtype], Value] = {}

    def rewritten(node: Node) -> Node:
        if (node.op is not aten.rsub.Scalar and node.op not in _ARITHMETIC) or len(node.args) != 2:
            return node
        tensor, number = node.args
        if not (isinstance(tensor, Value) and type(number) in (int, float)):
            return node
        dtype, device = tensor.layout.dtype, tensor.layout.device
        if dtype not in _EXACT or device.type != "cpu" or abs(number) > 1 << 24:
            return node
        if (key := (repr(number), dtype)) not in made:
            made[key] = Value(Layout.make(dtype, device, ()))
            constants[made[key]] = torch.tensor(number, dtype=dtype, device=device)
        op, args = (
            (aten.sub.Tensor, (made[key], tensor)) if node.op is aten.rsub.Scalar else (node.op, (tensor, made[key]))
        )
        return Node(op, args, node.kwargs, node.result, node.origin, node.effect)

    with undisturbed():
        return replace(graph, nodes=list(map(rewritten, graph.nodes)), constants=constants)
