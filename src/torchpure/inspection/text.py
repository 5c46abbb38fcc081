"""A program as Python text: its pure graph, or the trace that still has the writes."""

import os
from collections.abc import Iterator
from typing import Literal

from torchpure.boundary.signature import GraphInput, GraphOutput, Signature
from torchpure.inspection.listing import Line, Listing, printable
from torchpure.ir.graph import Graph, Node
from torchpure.ir.origin import Frame
from torchpure.passes.symbols import bind_symbols
from torchpure.stages import Stages
from torchpure.tracing.trace import Call, Handle

Stage = Literal["pure", "trace"]
_GENERATED = "<eval_with_key>"
"""How fx names a GraphModule's code, whose lines would only repeat ours."""


def describe(stages: Stages, stage: Stage = "pure") -> str:
    if stage not in ("pure", "trace"):
        raise ValueError(f'stage must be "pure" or "trace", but got {stage!r}')
    listing = pure_listing(stages) if stage == "pure" else trace_listing(stages)
    return "\n".join(
        "    " * line.depth + "  ".join(filter(None, (line.code, line.comment and f"# {line.comment}")))
        for line in with_sources(listing.lines)
        if line.code or not line.comment.startswith(_GENERATED)
    )


def with_sources(lines: list[Line]) -> Iterator[Line]:
    """Puts the user's line, as a comment with no code, above each run of calls that it made."""
    last = None
    for line in lines:
        if line.frame is not None and line.frame != last:
            yield Line(line.depth, "", f"{place_of(line.frame)}: {printable(line.frame.text)}".rstrip(": "), line.frame)
        last = line.frame
        yield line


def place_of(frame: Frame) -> str:
    return f"{printable(os.path.basename(frame.filename))}:{frame.line}"


def title_of(stages: Stages) -> str:
    function = stages.tracer.function
    name = getattr(function, "__name__", type(function).__name__)
    return "program" if name == "<lambda>" or not isinstance(name, str) else name


def pure_listing(stages: Stages) -> Listing:
    listing, signature = Listing(), stages.signature
    outputs = [_note_on_output(output) for output in signature.outputs]
    listing.add_function(title_of(stages), bind_symbols(stages.graph, stages.shapes), _inputs(signature), outputs)
    return listing


def trace_listing(stages: Stages) -> Listing:
    listing, trace, recording = _TraceListing(), stages.trace, stages.recording
    graph = Graph(trace.inputs, list(trace.nodes), recording.leaves, trace.constants)
    outputs = [
        name if position < recording.result_count else f"assigned to {name}"
        for position, name in enumerate(recording.leaf_names)
    ]
    listing.add_function(title_of(stages), graph, _inputs(stages.signature), outputs)
    return listing


class _TraceListing(Listing):
    def note_on(self, node: Node) -> str:
        if isinstance(node, Call) and node.written:
            return f"writes {self._owners(list(node.written))}"
        views = [result for result in node.results if isinstance(result, Handle) and result.parent is not None]
        return f"views {self._owners(views)}" if views else ""

    def _owners(self, handles: list[Handle]) -> str:
        return ", ".join(dict.fromkeys(self.names.get(handle.storage.origin, "a tensor") for handle in handles))


def _inputs(signature: Signature) -> list[tuple[str, str]]:
    written = set(signature.written)
    return [(given.name, _note_on_input(given, given.name in written)) for given in signature.inputs]


def _note_on_input(given: GraphInput, written: bool) -> str:
    kind = {"state": "state", "memory": "the memory around an input"}.get(given.kind, "")
    return ", ".join(filter(None, (kind, "written" * written)))


def _note_on_output(output: GraphOutput) -> str:
    if output.kind == "write":
        return f"written back to {output.target}"
    note = f"assigned to {output.target}" if output.kind == "assignment" else output.name
    return f"{note}, in the memory of {output.aliases}" if output.aliases else note
