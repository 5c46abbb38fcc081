"""What an exported program cannot state. Its only effect is to copy outputs into separate inputs."""

import keyword
from collections.abc import Iterator

from torchpure.errors import CaptureError
from torchpure.ir.graph import Node
from torchpure.ir.origin import located
from torchpure.purify.outputs import written_targets
from torchpure.purify.sharing import Access
from torchpure.tracing.recording import Recording
from torchpure.tracing.refits import Refitted
from torchpure.tracing.structure import Known
from torchpure.tracing.subclasses import is_wrapper


def decline(cause: str, remedy: str, call: Node | None) -> CaptureError:
    where = located(cause, call.origin if call else None)
    return CaptureError(f"{where}\nAn exported program cannot state that. Use torchpure.capture, or {remedy}.")


def _written_wrappers(recording: Recording) -> Iterator[tuple[str, int]]:
    """Autograd knows only the wrapper, and would not see a copy into its inner tensors."""
    handles = iter(recording.trace.inputs)
    for given in recording.inputs:
        noted = [next(handles).storage.facts for _ in given.part_names]
        if is_wrapper(type(given.tensor)) and given.tensor.requires_grad and recording.trace.grad_enabled:
            yield from ((given.name, facts.first_write) for facts in noted if facts.tracked_write)


def check_limits(recording: Recording, accesses: list[Access], arguments: int) -> None:
    """The first `arguments` inputs come from the caller."""
    trace = recording.trace
    names = [name for given in recording.inputs for name in given.part_names]
    if recording.gradients:
        last = trace.nodes[-1] if trace.nodes else None
        raise decline("The program reads or sets `.grad`.", "return the results of torch.autograd.grad", last)
    for wrapper, refit in recording.result.refits if isinstance(recording.result, Refitted) else ():
        if refit.reshapes and isinstance(wrapper, Known):
            cause = (
                f"The program changes the metadata or the inner tensors of `{recording.inputs[wrapper.index].name}`."
            )
            raise decline(cause, "work on a view", trace.nodes[-1] if trace.nodes else None)
    for given, written in _written_wrappers(recording):
        cause = f"The program changes the history of `{given}`, a subclass, by a write."
        raise decline(cause, "write under no_grad", trace.nodes[written])
    for key in recording.arguments.keywords:
        if not key.isidentifier() or keyword.iskeyword(key):
            raise decline(f"The keyword {key!r} is no Python name.", "pass it inside a dictionary", None)
    for index, (access, name) in enumerate(zip(accesses, names)):
        handle, leader = access.handle, access.group
        if handle in trace.rebound:
            raise decline(
                f"The program changes the metadata of `{name}`.", "work on a view", trace.rebound[handle].view
            )
        if any(target is not handle for target in written_targets(access)):
            write = trace.nodes[access.first_write]
            raise decline(f"The program writes memory outside `{name}`.", "pass the whole base", write)
        if leader != index and leader < arguments:
            cause = f"`{name}` and `{names[leader]}` share memory that the program relies on."
            write = trace.nodes[max(access.first_write, accesses[leader].first_write)]
            raise decline(cause, "pass their common base and take the views inside", write)
        if access.first_write >= 0 and handle.layout.repeated_dims:
            write = trace.nodes[access.first_write]
            raise decline(f"The program writes `{name}`, which is expanded.", "pass its base", write)
    for first, second in recording.identical:
        if (first < arguments) != (second < arguments):
            cause = f"`{names[first]}` and `{names[second]}` are one tensor, and the program relies on that."
            raise decline(cause, "pass another tensor", trace.nodes[0] if trace.nodes else None)
