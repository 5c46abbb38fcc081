"""What a pure graph's inputs and outputs mean to its caller."""

from dataclasses import dataclass
from typing import Literal

import torch

from torchpure._torch.symbols import Size
from torchpure.purify.epilogue import Lowered
from torchpure.purify.sharing import Access
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Handle


@dataclass(frozen=True)
class GraphInput:
    name: str
    kind: Literal["argument", "state", "memory", "number"]
    """Memory is what lies around another input, where the program reaches past that input's elements."""
    dtype: torch.dtype | None
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class GraphOutput:
    name: str
    kind: Literal["write", "result", "assignment", "auxiliary"]
    """An assignment rebinds an attribute or item. An auxiliary output is a base or size that results are cut from."""
    target: str | None = None
    """The input that a write goes back to, or the attribute that is assigned."""
    aliases: str | None = None
    """The input or earlier output whose memory the caller's result shares."""


@dataclass(frozen=True)
class Signature:
    """In the order of the graph's placeholders and outputs."""

    inputs: tuple[GraphInput, ...]
    outputs: tuple[GraphOutput, ...]

    @property
    def state(self) -> tuple[str, ...]:
        return tuple(given.name for given in self.inputs if given.kind == "state")

    @property
    def written(self) -> tuple[str, ...]:
        """The inputs and attributes that a call changes."""
        return tuple(dict.fromkeys(output.target for output in self.outputs if output.target is not None))

    def __str__(self) -> str:
        lines = [f"{given.kind} {given.name}" for given in self.inputs]
        for output in self.outputs:
            note = f" -> {output.target}" if output.target else f" (aliases {output.aliases})" if output.aliases else ""
            lines.append(f"{output.kind} {output.name}{note}")
        return "\n".join(lines)


def signature_of(recording: Recording, accesses: list[Access], lowered: Lowered) -> Signature:
    trace = recording.trace
    named = [(name, given.is_argument) for given in recording.inputs for name in given.part_names]
    inputs = [
        GraphInput(name, "argument" if is_argument else "state", handle.layout.dtype, handle.layout.shape)
        for (name, is_argument), handle in zip(named, trace.inputs)
    ]
    inputs += [
        GraphInput(f"{name}.memory", "memory", access.around.layout.dtype, access.around.layout.shape)
        for (name, _), access in zip(named, accesses)
        if access.around
    ]
    arguments = recording.arguments
    numbers = [name for name, leaf in zip(arguments.leaf_names, arguments.leaves) if not isinstance(leaf, torch.Tensor)]
    inputs += [GraphInput(name, "number", None, ()) for name in numbers]
    outputs = [GraphOutput(f"{named[write.input][0]}.next", "write", named[write.input][0]) for write in lowered.writes]
    owners = {handle.storage: name for (name, _), handle in zip(named, trace.inputs)}
    for position, (leaf, name) in enumerate(zip(recording.leaves, recording.leaf_names)):
        assigned = position >= recording.result_count
        own = f"{name}.next" if assigned else name
        owner = owners.setdefault(leaf.storage, own) if isinstance(leaf, Handle) else own
        kind: Literal["assignment", "result"] = "assignment" if assigned else "result"
        outputs.append(GraphOutput(own, kind, name if assigned else None, None if owner == own else owner))
    extra = range(len(lowered.graph.outputs) - len(outputs))
    return Signature(tuple(inputs), (*outputs, *(GraphOutput(f"auxiliary.{index}", "auxiliary") for index in extra)))
