"""Replaces each view by the operator that copies the same elements."""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure.errors import CaptureError
from torchpure.ir.graph import Graph, Node, Value, map_variables
from torchpure.ir.origin import located
from torchpure.layout.layout import Layout
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.twins import copying_view
from torchpure.passes.rewrite import KEEP, rewrite

aten = torch.ops.aten


def remove_views(graph: Graph, shapes: Shapes, gradients: bool = False) -> Graph:
    return rewrite(graph, shapes, _copy_if_differentiable if gradients else _copy_instead)


def _copy_if_differentiable(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The forms that copy have no derivative for `detach`, nor for complex numbers."""
    values = (value for value in (*node.operands, *node.results) if isinstance(value, Value))
    lacks_derivative = node.op is aten.detach.default or any(value.layout.dtype.is_complex for value in values)
    return KEEP if lacks_derivative else _copy_instead(builder, node, args, kwargs)


def _copy_instead(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(node.op, OpOverload) or not facts_of(node.op).view:
        return KEEP
    if node.op is aten.contiguous.default:
        return builder.packed(args[0])
    copying = copying_view(node.op)
    if copying is None:
        cause = f"{node.op} returns a view, and has no form that copies."
        raise CaptureError(
            f'{located(cause, node.origin)}\nUse remove="mutations", or make the operator return a copy.'
        )
    return builder.append(copying, args, kwargs, map_variables(node.result, _packed))


def _packed(value: Value) -> Layout:
    return Layout.make(value.layout.dtype, value.layout.device, value.layout.shape)
