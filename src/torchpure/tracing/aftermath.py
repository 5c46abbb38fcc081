"""Looks, once the function has returned, for what it did where no mode saw it."""

import itertools
import re
import threading
from collections import Counter
from typing import TYPE_CHECKING

import torch

from torchpure.tracing.holders import ArrayHolder
from torchpure.tracing.random_stream import GENERATOR_METHODS
from torchpure.tracing.snapshot import Change, Snapshot
from torchpure.tracing.standin import TEXT_START

if TYPE_CHECKING:
    from torchpure.tracing.recording import Run


def check_seed(run: Run, seed: int) -> None:
    """The generator's own methods cannot be intercepted. Another thread may have seeded it, too."""
    names, has_draws = run.state.names, (call.effect for call in run.recorder.trace.nodes)
    if "default_generator" in names and not names.isdisjoint(GENERATOR_METHODS) and any(has_draws):
        cause = "The program calls a method of `torch.default_generator`, which a capture cannot see."
        raise run.decline(cause, "Use torch.get_rng_state and torch.set_rng_state, or torchpure.functionalize.")
    if torch.default_generator.initial_seed() != seed and threading.active_count() == 1:
        run.recorder.use_generator("manual_seed", torch.manual_seed, ())


def check_texts(run: Run, texts: dict[str, str]) -> None:
    shapes = run.recording.trace.shapes
    symbols = set(map(str, shapes.environment.var_to_range)) if texts and shapes.has_symbols else set()
    for name, text in texts.items():
        if TEXT_START in text or not symbols.isdisjoint(re.findall(r"z?[su]f?\d+", text)):
            cause = f"`{name}` is text with a tensor's values or a varying number, and a capture has neither."
            raise run.decline(cause, "Return the tensor or the number, and format it outside.")


def check_arrays(run: Run) -> None:
    """A capture writes no data, so an array on a written input's memory has shown the program old values."""
    arrays = [holder for holder in run.state.holders if isinstance(holder, ArrayHolder)]
    inputs = zip(run.recording.trace.inputs, run.recording.parts)
    written = [part for handle, part in inputs if handle.storage.facts.written and type(part) is torch.Tensor]
    for part, array in itertools.product(written, arrays):
        if part.is_cpu and array.lies_in(part.untyped_storage()):
            cause = f"The program writes a tensor that shares memory with the array `{array.name('')}`."
            raise run.decline(cause, "Keep the array out of the function's reach, or give the tensor a copy.")


def lasting_changes(state: Snapshot) -> list[Change]:
    """Leaves out scratch space: an empty container that the program fills, and replaces by an empty one."""
    changes = [change for change in state.changes() if not change.holder.is_derived(change.key)]
    emptied = [c for c in changes if type(c.old) is type(c.value) and isinstance(c.old, dict | list) and not c.value]
    if not emptied:
        return changes
    held, filled = Counter(map(id, state.contents())), {id(holder.target) for holder in state.holders if holder.before}
    scratch = {id(c.old) for c in emptied if held[id(c.old)] == 1 and id(c.old) not in filled}
    return [change for change in changes if scratch.isdisjoint((id(change.old), id(change.holder.target)))]
