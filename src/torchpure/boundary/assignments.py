"""Builds a call's result, and repeats the program's assignments to attributes, items and `.grad`."""

from collections.abc import Iterator
from typing import Any

from torchpure.tracing.holders import MISSING, Holder
from torchpure.tracing.recording import Recording, Update


def build_result(
    recording: Recording, updates: list[Update], holders: list[Holder], leaves: Iterator[Any], known: list[Any]
) -> Any:
    """`holders` are those of the call's arguments, and `known` starts out as its input tensors."""
    if not (updates or recording.returns_arguments or recording.gradients):
        return recording.result.build(leaves, known)
    known += [holder.owner for holder in reversed(holders)]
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
