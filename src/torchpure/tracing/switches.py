"""PyTorch's global settings, which a program must leave as it found them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch


class Switch(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _matmul_precision() -> str | None:
    """Asking raises once each back end has been given its own."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def _attribute(path: str) -> Switch:
    module, name = path.split(".")
    owner = getattr(torch.backends, module)
    return Switch(f"torch.backends.{path}", partial(getattr, owner, name), partial(setattr, owner, name))


_SWITCHES = (
    Switch("the default dtype", torch.get_default_dtype, torch.set_default_dtype),
    Switch("deterministic algorithms", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    Switch("anomaly detection", torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    *map(_attribute, ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled")),
    Switch("the precision of products", _matmul_precision, torch.set_float32_matmul_precision),
)


def now() -> dict[Switch, Any]:
    return {switch: switch.get() for switch in _SWITCHES}


def changed_since(before: dict[Switch, Any]) -> list[Switch]:
    return [switch for switch, value in before.items() if switch.get() != value]
