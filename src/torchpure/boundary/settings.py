"""Checks the thread's settings that a capture has built into its graph."""

from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from torchpure._torch.dispatch import Surroundings, autocast_is_on, autocast_settings, users_function_modes
from torchpure.tracing.structure import mismatch
from torchpure.tracing.trace import Trace


class SettingsGuard:
    """Made under the settings of the capture."""

    def __init__(self, trace: Trace) -> None:
        self.default_dtype = trace.default_dtype
        self.autocast = _autocast()
        self.modes = _mode_types()
        self.inference = torch.is_inference_mode_enabled() if trace.reads_inference_mode else None
        makes_tensors = any("device" in call.kwargs for call in trace.nodes)
        self.default_device = torch.get_default_device() if makes_tensors else None

    def check(self) -> None:
        if torch.get_default_dtype() is not self.default_dtype:
            raise mismatch("The default dtype", self.default_dtype, torch.get_default_dtype())
        if (autocast := _autocast()) != self.autocast:
            raise mismatch("Autocast", self.autocast or "off", autocast or "off")
        if (modes := _mode_types()) != self.modes:
            expected, found = ([kind.__name__ for kind in kinds] or "none" for kinds in (self.modes, modes))
            raise mismatch("The active TorchFunctionModes", expected, found)
        if self.inference not in (None, inference := torch.is_inference_mode_enabled()):
            raise mismatch("torch.is_inference_mode_enabled()", self.inference, inference)
        if self.default_device not in (None, device := torch.get_default_device()):
            raise mismatch("The default device", self.default_device, device)


def _autocast() -> dict[str, torch.dtype] | None:
    return autocast_settings() if autocast_is_on() else None


def _mode_types() -> list[type]:
    return [type(mode) for mode in users_function_modes()]


def without_users_modes() -> AbstractContextManager[None]:
    """What they do is in the graph already."""
    now = Surroundings.now()
    return replace(now, function_modes=now.without_users_modes()).entered()
