"""PyTorch's global settings, which a program must leave as it found them."""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.backends import cuda


class Switch(NamedTuple):
    name: str
    """Of the function or attribute that sets it."""
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _matmul_precision() -> str | None:
    """Asking raises once each back end has been given its own."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def _attribute(owner: Any, name: str) -> Switch:
    return Switch(name, partial(getattr, owner, name), partial(setattr, owner, name))


_SWITCHES = (
    Switch("set_default_dtype", torch.get_default_dtype, torch.set_default_dtype),
    Switch("use_deterministic_algorithms", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    Switch("set_detect_anomaly", torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    Switch("set_float32_matmul_precision", _matmul_precision, torch.set_float32_matmul_precision),
    Switch("enable_flash_sdp", cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    Switch("enable_mem_efficient_sdp", cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    Switch("enable_math_sdp", cuda.math_sdp_enabled, cuda.enable_math_sdp),
    *(_attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _attribute(torch.backends.mkldnn, "enabled"),
)


class Switches:
    def __init__(self, names: Container[str]) -> None:
        """Beside other threads, only those count that the user's code names."""
        alone = threading.active_count() == 1
        self.before = {switch: switch.get() for switch in _SWITCHES if alone or switch.name in names}

    def changed(self) -> list[Switch]:
        return [switch for switch, value in self.before.items() if value is not None and switch.get() != value]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what a program did, if it failed halfway or was declined for that."""
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            for switch in self.changed():
                switch.set(self.before[switch])
