"""Programs for other runtimes: what those can state of a recording, and in which order."""

from torchpure.exporting.entries import export, to_onnx

__all__ = ["export", "to_onnx"]
