"""Whether a trace that took each size to be at least 2 also holds where one is 0 or 1.

Kernels handle such sizes by themselves. Four things could differ: a branch in Python, the shape of a view, how
windows on a written input overlap, and whether `reshape` or `contiguous` copies.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.environment import Environment
from torchpure._torch.symbols import SYMBOLIC, expression_of, key_of
from torchpure.ir.graph import Value, items_in, map_nest
from torchpure.ir.origin import Origin
from torchpure.ops.facts import facts_of
from torchpure.ops.results import Result
from torchpure.tracing.fingerprint import Fingerprints
from torchpure.tracing.record import Tracer
from torchpure.tracing.recording import Recording
from torchpure.tracing.trace import Call, Handle, Trace

aten = torch.ops.aten
Reason = tuple[str, Origin | None]


def why_not_served(tracer: Tracer, recording: Recording, sizes: dict[Any, int]) -> Reason | None:
    environment: Environment = recording.trace.shapes.environment
    values = environment.at(sizes)
    return (
        _other_view(recording.trace, values, sizes)
        or _other_sharing(recording.trace, sizes)
        or _other_alias(recording, sizes)
        or _other_branch(tracer, recording, values)
    )


def _mentions(nest: Any, sizes: dict[Any, int]) -> bool:
    return any(not expression_of(number).free_symbols.isdisjoint(sizes) for number in items_in(nest, SYMBOLIC))


def _other_view(trace: Trace, values: dict[Any, Any], sizes: dict[Any, int]) -> Reason | None:
    @cache
    def evaluate(expression: Any) -> int:
        return int(expression.xreplace(values))

    def concrete(item: Any) -> Any:
        if not isinstance(item, Handle):
            return evaluate(expression_of(item))
        return Value(item.layout.reshaped(map_nest(item.layout.shape, SYMBOLIC, concrete)))

    seen: set[Hashable] = set()
    for call in trace.nodes:
        if call.op is aten.as_strided.default and _mentions(call.args[0].storage.origin.layout.shape, sizes):
            handle, origin = call.result, call.args[0].storage.origin
            spare = origin.window.stop - handle.window.stop
            # Several sizes may be small at once, and no guard has been made for any of them.
            smallest = {symbol: min(value, 1) for symbol, value in values.items()}
            if (spare if isinstance(spare, int) else expression_of(spare).xreplace(smallest)) < 0:
                return "`as_strided` might leave its storage", call.origin
        if not isinstance(call.op, OpOverload) or facts_of(call.op).name not in _CLAMPING:
            continue
        key = call.op, call.args[0].layout, *map(key_of, items_in(call.args, (int, *SYMBOLIC)))
        if key not in seen and _mentions([call.args[0].layout.shape, call.args], sizes):
            seen.add(key)
            try:
                args = map_nest(call.args, (Handle, *SYMBOLIC), concrete)
                found = items_in([trace.shapes.infer(facts_of(call.op), args, call.kwargs).result], Result)
                same = [r.layout.shape for r in found] == [concrete(handle).layout.shape for handle in call.results]
            except RuntimeError, IndexError, TypeError:
                same = False
            if not same:
                return f"{call.op} gives another shape than at larger ones", call.origin
    return None


# The views whose result is no one formula of their operand's sizes.
_CLAMPING = frozenset({"slice", "select", "squeeze", "split", "split_with_sizes", "unsafe_split", "diagonal", "unfold"})


def _other_sharing(trace: Trace, sizes: dict[Any, int]) -> Reason | None:
    """Which of the windows on a written memory holds the others has been worked out for larger sizes."""
    windows = Counter(handle.storage.place for handle in trace.inputs for _ in (handle, *handle.storage.facts.windows))
    written = {handle.storage.place for handle in trace.inputs if handle.storage.facts.written}
    shared = [
        handle for handle in trace.inputs if handle.storage.place in written and windows[handle.storage.place] > 1
    ]
    if any(_mentions(handle.layout.shape, sizes) for handle in shared):
        return "the windows on a written input might overlap otherwise", None
    return None


def _other_alias(recording: Recording, sizes: dict[Any, int]) -> Reason | None:
    """A copy that was made for its strides' sake might be an alias, and a write or the caller could tell."""
    trace = recording.trace
    returned = {leaf.storage for leaf in recording.leaves if isinstance(leaf, Handle)}

    def could_tell(position: int, call: Call) -> bool:
        source, copy = call.args[0].storage, call.result.storage
        visible = source.space is not None or source in returned
        return bool(copy.facts.written) or source.facts.last_write > position or (copy in returned and visible)

    for position, call in enumerate(trace.nodes):
        if call.op is aten.clone.default and call.args[0] in trace.stride_readers and call.kwargs.get("memory_format"):
            layout = call.args[0].layout
            if not layout.contiguous and could_tell(position, call) and _mentions(layout.shape, sizes):
                return "a copy might become an alias", call.origin
    return None


def _other_branch(tracer: Tracer, recording: Recording, values: dict[Any, Any]) -> Reason | None:
    """Runs the function again with the other answers. Many branches on a size of 1 change nothing."""
    environment: Environment = recording.trace.shapes.environment
    if all(
        question.xreplace(values) == answer or not question.free_symbols <= values.keys()
        for question, answer in environment.decisions.items()
    ):
        return None
    prints = Fingerprints()

    def fingerprint(of: Recording) -> Hashable:
        given = {handle: index for index, handle in enumerate(of.trace.inputs)}
        names = [item.name for item in of.inputs]
        return prints.of(of.trace, of.leaves, given), repr(of.result), names  # type: ignore[arg-type,return-value]

    try:
        with environment.pretending(values):
            other = tracer.record()
    except Exception as error:
        return f"the program raises {type(error).__name__}", None
    if fingerprint(other) == fingerprint(recording):
        return None
    pairs = zip(recording.trace.nodes, other.trace.nodes)
    return "Python takes another branch", next(
        (
            a.origin
            for a, b in pairs
            if a.op is not b.op or (a.origin and b.origin and a.origin.frames != b.origin.frames)
        ),
        None,
    )
