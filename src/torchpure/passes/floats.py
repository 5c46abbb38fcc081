"""Turns symbolic floats in elementwise arithmetic into tensors that a compiler cannot look into.

Inductor would pass such a float's symbols in single precision, and evaluate its formula again for each element.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torchpure.ir.graph import Graph, Node, Value, map_nest
from torchpure.layout.layout import Layout
from torchpure.ops.builder import Builder
from torchpure.ops.inference import Shapes
from torchpure.passes.rewrite import KEEP, rewrite

aten = torch.ops.aten
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def _boxed(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


_library = torch.library.Library("torchpure", "FRAGMENT")
_library.define("boxed(Scalar number, ScalarType dtype) -> Tensor")
_library.impl("boxed", _boxed, "CompositeExplicitAutograd")
torch.library.register_fake("torchpure::boxed", _boxed, lib=_library)


def box_floats(graph: Graph, shapes: Shapes) -> Graph:
    return rewrite(graph, shapes, _box) if shapes.has_symbols else graph


def _box(builder: Builder, node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if node.op not in _ARITHMETIC or not any(isinstance(item, torch.SymFloat) for item in args):
        return KEEP
    layout = Layout.make(node.result.layout.dtype, torch.device("cpu"), ())
    if layout.dtype not in (torch.float32, torch.float64):
        return KEEP
    if any(isinstance(item, Value) and item.layout.dtype != layout.dtype for item in args):
        return KEEP

    def box(number: torch.SymFloat) -> Any:
        return builder.append(torch.ops.torchpure.boxed.default, (number, layout.dtype), {}, layout)

    return builder.call(node.op, *map_nest(args, torch.SymFloat, box), **kwargs)
