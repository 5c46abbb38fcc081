"""Arithmetic on sizes in ONNX, where PyTorch's translator has none, or is right only for positive numbers."""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnxscript import opset18


def _floor_divide(first: Any, second: Any) -> Any:
    """`Div` rounds towards zero, and `Mod` has the divisor's sign."""
    return opset18.Div(opset18.Sub(first, opset18.Mod(first, second)), second)


def _round(number: Any) -> Any:
    return opset18.Cast(opset18.Round(number), to=onnx_ir.DataType.INT64)


def _square_root(number: Any) -> Any:
    real: Any = opset18.Cast(number, to=onnx_ir.DataType.FLOAT)
    return opset18.Sqrt(real)


ARITHMETIC: dict[Any, Callable[..., Any]] = {
    operator.floordiv: _floor_divide,
    round: _round,
    torch.sym_sqrt: _square_root,
}
