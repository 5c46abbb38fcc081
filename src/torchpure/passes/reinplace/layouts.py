"""The pass gives the views that it adds no particular strides. A consumer that reads `meta["val"]` needs them."""

from collections.abc import Sequence
from typing import Any

from torchpure.ir.graph import Graph, Node
from torchpure.ops.builder import Builder
from torchpure.ops.inference import Shapes
from torchpure.passes.reinplace.homes import is_view
from torchpure.passes.rewrite import KEEP, rewrite


def with_true_layouts(graph: Graph, shapes: Shapes) -> Graph:
    return rewrite(graph, shapes, _infer_again)


def _infer_again(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return builder.repeat(node, args, kwargs, same_layouts=False) if is_view(node) else KEEP
