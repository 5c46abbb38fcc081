"""Builds a call's result, and repeats the program's assignments to attributes, items and `.grad`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchpure.errors import GuardError
from torchpure.tracing.containers import find_containers
from torchpure.tracing.holders import MISSING, Holder
from torchpure.tracing.recording import Recording, Update, snapshot_of_arguments

OTHER_SHARING = (
    "Expected the arguments to share lists, dictionaries and objects as in the example, since the function assigns "
    "to one or returns it. Capture again with such arguments."
)


def containers_in(recording: Recording, values: Sequence[Any]) -> dict[int, Holder]:
    """Those among a call's arguments that the program assigns to or returns."""
    if not recording.containers:
        return {}
    found = find_containers(recording.containers, snapshot_of_arguments(recording.arguments.names, values))
    if found is None:
        raise GuardError(OTHER_SHARING)
    return found


def build_result(
    recording: Recording, updates: list[Update], holders: dict[int, Holder], leaves: Iterator[Any], known: list[Any]
) -> Any:
    """`holders` are those of the call's arguments, and `known` starts out as its input tensors."""
    if not (updates or recording.returns_arguments or recording.gradients):
        return recording.result.build(leaves, known)
    known += [holders[at].owner if at in holders else None for at in range(max(holders, default=-1), -1, -1)]
    result = recording.result.build(leaves, known)
    changes: dict[Holder, dict[Any, Any]] = {}
    for holder, key, structure, _ in updates:
        value = MISSING if structure is None else structure.build(leaves, known)
        changes.setdefault(holders[holder] if isinstance(holder, int) else holder, {})[key] = value
    for index, gradient in recording.gradients.items():
        if gradient is not None:
            known[index].grad = gradient.build(leaves, known)
    for holder, contents in changes.items():
        holder.write(contents)
    return result
