"""The random streams that a run can draw from."""

import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch


class Streams:
    def __init__(self, devices: Iterable[torch.device], objects: Iterable[tuple[str, Any]]) -> None:
        """Of the named `objects`, generators count."""
        self.readers: dict[str, Callable[[], torch.Tensor]] = {"the default generator": torch.get_rng_state}
        self.resets: list[Callable[[], object]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
        ]
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            self.resets.append(partial(numpy_random.set_state, numpy_random.get_state()))
        for device in devices:
            module: Any = getattr(torch, device.type, None)
            if hasattr(module, "get_rng_state"):
                self.readers[f"the generator of {device}"] = partial(module.get_rng_state, device)
                self.resets.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        for name, value in objects:
            if isinstance(value, torch.Generator):
                self.readers[name] = value.get_state
                self.resets.append(partial(value.set_state, value.get_state()))
            elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
                self.resets.append(partial(value.setstate, value.getstate()))

    def positions(self) -> dict[str, torch.Tensor]:
        """Of torch's streams. Python's and NumPy's are only rewound."""
        return {name: read() for name, read in self.readers.items()}

    def rewind(self) -> None:
        for reset in self.resets:
            reset()
