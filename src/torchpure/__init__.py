"""Turns PyTorch programs, with their in-place writes, views and subclasses, into pure graphs."""

from torchpure.backends import backend
from torchpure.errors import CaptureError, GuardError
from torchpure.exporting import export, to_onnx
from torchpure.inspection.check import Report, check
from torchpure.live import functionalize
from torchpure.program import Program, capture
from torchpure.reinplacing import reinplace

__all__ = [
    "CaptureError",
    "GuardError",
    "Program",
    "Report",
    "backend",
    "capture",
    "check",
    "export",
    "functionalize",
    "reinplace",
    "to_onnx",
]
