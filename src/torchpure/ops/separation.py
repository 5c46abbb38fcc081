"""PyTorch's higher-order operators want no memory shared among a body's inputs and outputs, and fixed strides."""

from collections.abc import Sequence
from typing import Any

from torchpure.ir.graph import Value, map_variables, variables_in
from torchpure.layout.layout import Layout
from torchpure.ops.builder import Builder


def packed(layout: Layout) -> Layout:
    return Layout.make(layout.dtype, layout.device, layout.shape)


def separate(builder: Builder, items: Sequence[Any], seen: set[Value], *, pack: bool) -> list[Any]:
    """Copies each value whose memory has been seen, and with `pack` each that is a view or is not contiguous."""

    def alone(value: Value) -> Value:
        root = value.base or value
        if root in seen or (pack and (root is not value or value.layout is not packed(value.layout))):
            return builder.packed(value)
        seen.add(root)
        return value

    return list(map_variables(list(items), alone))


def finish_body(builder: Builder, outputs: Sequence[Any]) -> None:
    graph = builder.graph
    graph.outputs = separate(builder, outputs, set(variables_in(graph.inputs)), pack=True)
