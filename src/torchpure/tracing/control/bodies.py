"""Records a function as the body of an operator.

The body runs under the recorder of the program around it, so its closures and views need no special care. Its calls are
then cut out of the trace, and whatever they use from outside becomes an operand.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from torchpure._torch import HigherOrderOperator, OpOverload, pytree
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.symbols import key_of
from torchpure.ir.graph import Graph, Value, items_in, map_nest, variables_in
from torchpure.layout.layout import Layout
from torchpure.tracing.snapshot import Snapshot
from torchpure.tracing.standin import StandIn
from torchpure.tracing.structure import Flattener, Structure, Tree
from torchpure.tracing.subclasses import take_apart
from torchpure.tracing.trace import Call, Handle, Storage, is_differentiable
from torchpure.tracing.values import KnownValues

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

Function = Callable[..., Any]


@dataclass
class Parts:
    """Some values, taken apart into handles and numbers."""

    structure: Tree
    leaves: list[Any]
    owners: list[int]
    """For each handle, the position of the value that it is part of."""

    @staticmethod
    def of(recorder: Recorder, values: Sequence[Any]) -> Parts:
        def special(value: Any, name: str) -> Structure | None:
            return take_apart(recorder.swap(value), name, flatten) if isinstance(value, torch.Tensor) else None

        flatten = Flattener(special)
        with no_function_modes():
            structure = flatten(list(values), "")
        assert isinstance(structure, Tree)
        owners = [int(name.split(".")[0]) for name, leaf in zip(flatten.names, flatten.leaves) if torch.is_tensor(leaf)]
        return Parts(structure, map_nest(flatten.leaves, torch.Tensor, recorder.handle_of), owners)

    @property
    def handles(self) -> list[Handle]:
        return variables_in(self.leaves)

    def is_like(self, other: Parts, count: int | None = None) -> bool:
        """Whether the other's values, or the first so many, differ from these in their handles alone."""
        leaves = zip(self.leaves, other.leaves)
        same = all(type(a) is type(b) and (isinstance(a, Handle) or key_of(a) == key_of(b)) for a, b in leaves)
        return same and self.structure.children == other.structure.children[:count]

    def rebuilt(self, recorder: Recorder, tensors: Sequence[Any]) -> list[Any]:
        """The same values around other tensors, or stand-ins for other handles."""
        new = iter(map_nest(tensors, Handle, recorder.standin_for))
        with no_function_modes():
            return list(self.structure.build((next(new) if isinstance(x, Handle) else x for x in self.leaves), ()))


@dataclass(eq=False)
class Body(Graph):
    """Its inputs are its parameters, then what the operator's bodies use from outside."""

    nodes: list[Call] = field(default_factory=list)  # type: ignore[assignment]
    carried: int = 0
    """How many of the first inputs, and of the first outputs, go from one iteration to the next."""
    rows: int = 0
    """How many inputs after those are rows of the tensors that the loop runs over."""
    written: list[Handle] = field(default_factory=list)
    """On memory that the body did not make."""
    unwritten: dict[Storage, int] = field(default_factory=dict)
    """Memory that a result may or may not share, with its count of writes, which must not grow."""


@dataclass
class Recorded:
    body: Body
    result: Parts
    """Of the items of the function's result."""
    spec: Any
    """How those items nest."""
    items: list[Any]
    made: set[Storage]
    used: list[torch.Tensor]
    """The tensors that the function met."""

    def is_fresh(self, output: Handle, among: Sequence[Any]) -> bool:
        """Whether an output has memory of its own."""
        return output.storage in self.made and sum(h.storage is output.storage for h in variables_in(among)) == 1


class _Watcher(TorchFunctionMode):
    """Notes each tensor that a body meets, with the handle that it had then."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.met: dict[int, tuple[torch.Tensor, Handle | None]] = {}

    def note(self, values: Any) -> None:
        with no_function_modes():
            for tensor in map(self.recorder.swap, items_in(values, torch.Tensor)):
                self.met.setdefault(id(tensor), (tensor, tensor.handle if isinstance(tensor, StandIn) else None))

    def check_unmoved(self, outside: set[Value]) -> None:
        if any(
            first in outside and self.recorder.handle_of(tensor) is not first for tensor, first in self.met.values()
        ):
            raise self.recorder.refusal(
                "The body of a branch or loop changes the shape, strides or autograd flags of an outer tensor.",
                "Use the out-of-place operator, such as `t()` for `t_()`.",
            )

    def expire(self, own: set[Handle]) -> None:
        """A tensor that a cache carries out of the body then raises when it is used."""
        for tensor, _ in self.met.values():
            if isinstance(tensor, StandIn) and tensor.handle in own:
                tensor.handle = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.note([args, list(kwargs.values())])
        if not isinstance(function, HigherOrderOperator):
            return function(*args, **kwargs)
        from torchpure.tracing import higher_order  # That module imports this one.

        with self:  # What an inner body meets, this one meets.
            return higher_order.record(self.recorder, function, self.recorder.swap(args), kwargs)


def record_body(
    recorder: Recorder, function: Function, args: Sequence[Any], parameters: Sequence[Handle] = ()
) -> Recorded:
    """`parameters` are the handles, among the arguments, that the operator itself supplies."""
    start, watcher = len(recorder.trace.nodes), _Watcher(recorder)
    with _without_assignments(recorder, function, args), _cut_out(recorder, parameters) as calls:
        with watcher:
            items, spec = pytree.tree_flatten(function(*args))
        watcher.note(items)
        result = Parts.of(recorder, items)
    made = storages_made_by(calls)
    own = made | {handle.storage for handle in parameters}
    for storage in {handle.storage for call in calls for handle in call.written}:
        noted, is_own = storage.noting(), storage in own
        # To the rest of the trace, the write happens where the operator will stand.
        noted.first_write = min(noted.first_write, start)
        noted.last_write = -1 if is_own else min(noted.last_write, start)
        noted.version_moves = [min(position, noted.last_write) for position in noted.version_moves]
    # A gradient rule counts as a write to the handles that it regrades, but changes no memory.
    writers = [call for call in calls if isinstance(call.op, OpOverload | HigherOrderOperator)]
    written = dict.fromkeys(handle for call in writers for handle in call.written if handle.storage not in made)
    body = Body(list(parameters), calls, list(result.handles), written=list(written))
    recorded = Recorded(body, result, spec, items, made, [tensor for tensor, _ in watcher.met.values()])
    watcher.check_unmoved({*_free_values(recorded), *parameters})
    watcher.expire({*parameters, *(handle for call in calls for handle in call.results)})
    return recorded


def storages_made_by(calls: Sequence[Call]) -> set[Storage]:
    return {handle.storage for call in calls for handle in call.results if handle is handle.storage.origin}


@contextmanager
def _without_assignments(recorder: Recorder, function: Function, args: Sequence[Any]) -> Iterator[None]:
    state = Snapshot([("", function), ("operands", tuple(args))])
    try:
        yield
    finally:
        state.undo(changes := state.changes())
    if changes:
        raise recorder.refusal(
            f"The body of a branch or loop assigns `{changes[0].name}`, and a graph cannot tell how often it runs.",
            "Return the value from the body, or write into a tensor with `copy_`.",
        )


@contextmanager
def _cut_out(recorder: Recorder, parameters: Sequence[Handle]) -> Iterator[list[Call]]:
    """Moves the calls that a block records into the list, and leaves nothing that remembers their results."""
    trace, known, standins = recorder.trace, recorder.known_values, recorder.made or []
    start, standin_count, calls = len(trace.nodes), len(standins), list[Call]()
    # In a loop, what was a constant before it may be none by the second iteration.
    recorder.known_values = KnownValues(recorder, assume_branches=False)
    recorder.known_values.constants.nodes_done = start
    try:
        yield calls
    finally:
        calls[:], trace.nodes[start:] = trace.nodes[start:], []
        recorder.known_values = known
        torch.clear_autocast_cache()
        del (recorder.made or [])[standin_count:]
        while standins and getattr(standins[-1](), "handle", None) in parameters:
            standins.pop()
    if recorder.trace is not trace:
        raise recorder.refusal("The body of a branch or loop needs a tensor's value.", "Use operators on the tensor.")


def _free_values(recorded: Recorded) -> Iterable[Value]:
    body = recorded.body
    own = recorded.made | {handle.storage for handle in variables_in(body.inputs)}
    defined = {handle for call in body.nodes for handle in call.results}
    for value in [*(operand for call in body.nodes for operand in call.operands), *variables_in(body.outputs)]:
        if value not in defined and getattr(value, "storage", None) not in own:
            yield value


def close_over(*recordings: Recorded) -> list[Value]:
    """Gives the bodies of one operator, as further inputs, all that any of them uses from outside."""
    free = list(dict.fromkeys(value for recorded in recordings for value in _free_values(recorded)))
    for recorded in recordings:
        recorded.body.inputs += free
    return free


def new_handle(recorder: Recorder, layout: Layout, sources: Sequence[Any]) -> Handle:
    """For a parameter or result computed from the sources. It keeps the layout's strides if they are dense."""
    handles = [source for source in sources if isinstance(source, Handle)]
    requires_grad = not recorder.autograd and is_differentiable(layout.dtype) and recorder.carries_gradient(handles)
    strides = layout.strides if layout.dense else None
    return Handle.new(Layout.make(layout.dtype, layout.device, layout.shape, strides), 0, None, requires_grad)


def add_call(recorder: Recorder, op: Any, args: Sequence[Any], results: list[Any], bindings: Any = None) -> Call:
    """Adds the operator to the trace, with the writes and effects of the bodies among its arguments."""
    call, bodies = recorder.add(op, args, {}), items_in(args, Body)
    own = {handle.storage for body in bodies for handle in variables_in(body.inputs[: body.carried + body.rows])}
    call.result, call.bindings = results, bindings or None
    call.written = [handle for body in bodies for handle in body.written if handle.storage not in own]
    call.effect = any(inner.effect for body in bodies for inner in body.nodes)
    return call


def forbid_writes(body: Body, handles: Iterable[Handle]) -> None:
    """For a result that the graph copies, though in Python it might share memory with the others."""
    body.unwritten.update((handle.storage, len(handle.storage.facts.written)) for handle in handles)
