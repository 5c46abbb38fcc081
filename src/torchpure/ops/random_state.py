"""Operators that read and rewind a device's default generator, so that a graph can repeat its draws."""

from functools import cache

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import undisturbed

_library = torch.library.Library("torchpure", "FRAGMENT")
_library.define("random_state(Device? accelerator=None) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define(
    "set_random_state(Tensor state, Device? accelerator=None) -> ()", tags=[torch.Tag.nondeterministic_seeded]
)


@cache
def state_bytes(accelerator: torch.device | None) -> int:
    with undisturbed():
        return len(get_state(accelerator))


def get_state(accelerator: torch.device | None = None) -> torch.Tensor:
    if accelerator is None:
        return torch.default_generator.get_state()
    state: torch.Tensor = torch.get_device_module(accelerator).get_rng_state(accelerator)
    return state


def set_state(state: torch.Tensor, accelerator: torch.device | None = None) -> None:
    if accelerator is None:
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(accelerator).set_rng_state(state, accelerator)


def _any_state(accelerator: torch.device | None = None) -> torch.Tensor:
    return torch.empty(state_bytes(accelerator), dtype=torch.uint8, device="cpu")


_library.impl("random_state", get_state, "CompositeExplicitAutograd")
_library.impl("set_random_state", set_state, "CompositeExplicitAutograd")
torch.library.register_fake("torchpure::random_state", _any_state, lib=_library)
torch.library.register_fake("torchpure::set_random_state", lambda state, accelerator=None: None, lib=_library)
random_state: OpOverload = torch.ops.torchpure.random_state.default
set_random_state: OpOverload = torch.ops.torchpure.set_random_state.default
torch.fx.node.has_side_effect(set_random_state)
