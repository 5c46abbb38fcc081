"""Operators that read and rewind the default generator, so that a graph can repeat its draws."""

import torch

from torchpure._torch import OpOverload

STATE_BYTES = len(torch.Generator().get_state())

_library = torch.library.Library("torchpure", "FRAGMENT")
_library.define("random_state() -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define("set_random_state(Tensor state) -> ()", tags=[torch.Tag.nondeterministic_seeded])


def _set_state(state: torch.Tensor) -> None:
    torch.default_generator.set_state(state)


def _any_state() -> torch.Tensor:
    return torch.empty(STATE_BYTES, dtype=torch.uint8, device="cpu")


_library.impl("random_state", lambda: torch.default_generator.get_state(), "CompositeExplicitAutograd")
_library.impl("set_random_state", _set_state, "CompositeExplicitAutograd")
torch.library.register_fake("torchpure::random_state", _any_state, lib=_library)
torch.library.register_fake("torchpure::set_random_state", lambda state: None, lib=_library)
random_state: OpOverload = torch.ops.torchpure.random_state.default
set_random_state: OpOverload = torch.ops.torchpure.set_random_state.default
torch.fx.node.has_side_effect(set_random_state)
