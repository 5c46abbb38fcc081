"""Records a program that saves and restores the random generator, as `fork_rng` and checkpointing do."""

from typing import TYPE_CHECKING, Any

import torch

from torchpure.layout.layout import Layout
from torchpure.ops.random_state import random_state, set_random_state, state_bytes
from torchpure.tracing.trace import Call, Handle, Trace

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

GENERATOR_METHODS = frozenset({"get_state", "set_state", "manual_seed", "seed"})


class RandomStream:
    """A state that is restored with no draw in between leaves nothing in the graph."""

    def __init__(self, recorder: Recorder, accelerator: torch.device | None) -> None:
        self.recorder, self.accelerator = recorder, accelerator
        self.where = () if accelerator is None else (accelerator,)
        self.seen: tuple[Trace | None, int] = None, 0
        self.state: Handle | None = None
        """A tensor that holds the generator's present state."""
        self.rewind: tuple[Call, Handle | None] | None = None
        """The last call that set the state, if nothing has drawn since, and the state before it."""

    def use(self, method: str, args: tuple[Any, ...]) -> Any:
        if method not in ("get_state", "set_state"):
            raise self.recorder.refusal(
                "The program seeds the random generator or reads its seed, and a graph cannot.",
                "Seed before calling the program, or use torchpure.functionalize.",
            )
        self._catch_up()
        result = self._get() if method == "get_state" else self._set(*args)
        self.seen = self.recorder.trace, len(self.recorder.trace.nodes)
        return result

    def _catch_up(self) -> None:
        """Any effect since the last use may have drawn, unless it rewinds another generator."""
        trace, position = self.seen
        calls = trace.nodes[position:] if trace is not None else []
        if trace is not self.recorder.trace or any(call.effect and call.op is not set_random_state for call in calls):
            self.state = self.rewind = None

    def _get(self) -> torch.Tensor:
        if self.state is None or self.state.storage.facts.written:
            layout = Layout.make(torch.uint8, torch.device("cpu"), (state_bytes(self.accelerator),))
            self.state = self.recorder.add(random_state, self.where, {}).result = Handle.new(layout)
            self.rewind = None
        return self.recorder.standin_for(self.state)

    def _set(self, tensor: torch.Tensor) -> torch.Generator:
        state = self.recorder.handle_of(tensor)
        if self.rewind is not None:
            (needless, self.state), self.rewind = self.rewind, None
            needless.effect = False
        if state is not self.state or state.storage.facts.written:
            call = self.recorder.add(set_random_state, (state, *self.where), {})
            call.effect, self.rewind, self.state = True, (call, self.state), state
        return torch.default_generator
