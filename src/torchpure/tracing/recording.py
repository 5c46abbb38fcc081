"""One run of user code on stand-ins: its trace, where its inputs come from, and where its results go."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure.errors import CaptureError
from torchpure.ir.origin import Frame, Origin, located
from torchpure.tracing import aftermath
from torchpure.tracing.arguments import Arguments
from torchpure.tracing.containers import Use, path_of, references_in
from torchpure.tracing.facades import has_own_class, with_own_class
from torchpure.tracing.holders import MISSING, Holder
from torchpure.tracing.questions import Answer, questions_in
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.refits import with_refits
from torchpure.tracing.snapshot import Change, Slot, Snapshot
from torchpure.tracing.spending import keep_other_histories
from torchpure.tracing.standin import StandIn
from torchpure.tracing.structure import Constant, Flattener, Known, Root, Structure
from torchpure.tracing.subclasses import take_apart
from torchpure.tracing.switches import Switches
from torchpure.tracing.trace import Handle, Trace
from torchpure.tracing.twins import Lifted


@dataclass(eq=False, slots=True)
class Input:
    """A tensor that the program reads. A wrapper subclass gives the graph one input for each part."""

    name: str
    tensor: torch.Tensor
    structure: Structure
    part_names: list[str]
    is_argument: bool
    slots: list[Slot]
    """Where to find it again. One that is nowhere to be found is held by reference."""
    gradient_of: int | None = None
    """The position of the input whose `.grad` this is."""


class Update(NamedTuple):
    """An entry of a container or object that the program assigns, or removes if there is no structure."""

    holder: Holder | int
    """For an argument, the holder's position in a snapshot of the arguments."""
    key: Any
    structure: Structure | None
    name: str


@dataclass(eq=False)
class Recording:
    trace: Trace
    arguments: Arguments
    state: Snapshot
    inputs: list[Input] = field(default_factory=list)
    """The arguments' tensors in order, then the rest."""
    parts: list[torch.Tensor] = field(default_factory=list)
    """The example's tensor for each input of the trace."""
    result: Structure = field(default_factory=Structure)
    updates: list[Update] = field(default_factory=list)
    gradients: dict[int, Structure | None] = field(default_factory=dict)
    """The inputs whose `.grad` the program uses, each with its new value if it assigns one."""
    leaves: list[Any] = field(default_factory=list)
    """The handles and symbols of the result, then of the updates, then of the new gradients."""
    leaf_names: list[str] = field(default_factory=list)
    result_count: int = 0
    returns_arguments: bool = False
    containers: dict[int, Use] = field(default_factory=dict)
    """Those in the arguments that the program assigns to or returns, by their holders' positions."""
    identical: list[tuple[int, int]] = field(default_factory=list)
    """Inputs of the trace that were one object, which the program may have noticed."""
    needs_distinct: bool = False
    """Whether the program would notice if an argument were also another input."""
    answers: list[Answer] = field(default_factory=list)
    pinned: dict[int, torch.Tensor] = field(default_factory=dict)
    """The inputs that a backward pass needs to be these very tensors."""
    setup: list[Change] = field(default_factory=list)
    """A lazy initialisation, which the first call applies."""
    cleared_gradients: set[int] = field(default_factory=set)
    """Inputs whose earlier `.grad` the program discards, so that it may be a tensor or None."""
    backward: Any = None


def snapshot_of_arguments(names: Sequence[str], values: Sequence[Any]) -> Snapshot:
    return Snapshot(zip(names, values), code=False)


class Run:
    """Lifts the arguments, calls the function, and reads off what it did."""

    def __init__(self, recorder: Recorder, function: Any, arguments: Arguments, leaves: Sequence[Any]) -> None:
        self.recorder, self.function, self.leaves = recorder, function, leaves
        self.values = arguments.with_leaves(leaves)
        self.given = snapshot_of_arguments(arguments.names, self.values)
        own = {id(holder.owner) for holder in self.given.holders}
        self.state = Snapshot([("", function), *arguments.opaque], skip=own)
        self.recording = Recording(recorder.trace, arguments, self.state)
        self.switches = Switches(self.state.names)
        self.state_changes: list[Change] = []
        """What the program did to Python state, other than rebinding tensors."""
        self.roots: dict[int, tuple[int, torch.Tensor]] = {}
        """The differentiable results, numbered, where a backward pass is to be recorded later."""
        self._returned: list[torch.Tensor] = []
        recorder.watch, recorder.names = self.state.extend, self.state.names
        recorder.argument_ids = {id(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        recorder.trace.reads_grad_mode = "is_grad_enabled" in self.state.names
        recorder.trace.reads_inference_mode = "is_inference_mode_enabled" in self.state.names
        recorder.queues = self.state.queues
        recorder.existing = self.given.slots.keys() | self.state.slots.keys()

    @contextmanager
    def leaving_no_change(self) -> Iterator[None]:
        try:
            yield
        finally:
            for snapshot in (self.given, self.state):
                snapshot.undo(snapshot.changes())
            for stream in self.state.advanced():
                stream.rewind()
            self.state.end_run()
            for function, misses in self.state.caches:
                if function.cache_info().misses != misses:
                    function.cache_clear()  # It may now hold a stand-in.
            with no_function_modes():
                self.recorder.twins.restore_versions()

    def call(self) -> None:
        """Inside a session."""
        twins, arguments = self.recorder.twins, self.recording.arguments
        named = [
            (leaf, name) for leaf, name in zip(self.leaves, arguments.leaf_names) if isinstance(leaf, torch.Tensor)
        ]
        for position, (leaf, _) in enumerate(named):
            self.recorder.questions |= {(position, name): ask for name, ask in questions_in(self.state, leaf)}
        for leaf, name in named:
            twins.lift(leaf, name)
        for leaf, name in named:
            if id(leaf) in self.state.slots:
                twins.lift(leaf, name)
        twins.expect_state((slot.name, slot.get()) for slot in self.state.subclasses)
        self.recorder.trace.numbers += [leaf for leaf in self.leaves if not isinstance(leaf, torch.Tensor)]
        grad_enabled, seed = torch.is_grad_enabled(), torch.default_generator.initial_seed()
        args, kwargs = arguments.split(self.values)
        result = self.function(*args, **kwargs)
        if torch.is_grad_enabled() != grad_enabled:
            raise self.decline("The program leaves gradients switched on or off.", "Use `with torch.no_grad():`.")
        for switch in self.switches.changed():
            raise self.decline(
                f"The program leaves the setting `{switch.name}` changed, and a graph cannot.", "Set that outside."
            )
        aftermath.check_seed(self, seed)
        for stream in self.state.advanced():
            raise self.decline(stream.cause.format(stream.name()), stream.remedy)
        with no_function_modes():
            self._finish(result, [name for _, name in named])

    def decline(self, cause: str, remedy: str) -> CaptureError:
        return CaptureError(f"{located(cause, _definition_of(self.function))}\n{remedy}")

    def _finish(self, result: Any, argument_names: list[str]) -> None:
        recording, twins = self.recording, self.recorder.twins
        self._holders = {id(holder.owner): index for index, holder in reversed(list(enumerate(self.given.holders)))}
        self._kept = {id(holder.owner) for holder in self.state.holders}
        flatten = Flattener(lambda value, name: self._result_part(value, name, flatten))
        recording.result = with_refits(flatten.result(result, "result"), twins, flatten)
        recording.result_count = len(flatten.leaves)
        positions = {id(holder): index for index, holder in enumerate(self.given.holders)}
        for change in self.given.changes():
            self._note_container(positions[id(change.holder)])
            structure = None if change.value is MISSING else flatten(change.value, change.name)
            recording.updates.append(Update(positions[id(change.holder)], change.key, structure, change.name))
        for change in aftermath.lasting_changes(self.state):
            if rebinds_tensors(change.old, change.value):
                recording.updates.append(
                    Update(change.holder, change.key, flatten(change.value, change.name), change.name)
                )
            else:
                self.state_changes.append(change)
        self._find_gradients(flatten)
        aftermath.check_texts(self, flatten.texts)
        if flatten.cyclic:
            raise self.decline(f"`{flatten.cyclic}` contains itself, so it cannot be rebuilt.", "Return its tensors.")
        keep_other_histories(self.recorder, self._returned)
        self._returned.clear()
        recording.leaves = [self._handle_of(leaf) for leaf in flatten.leaves]
        recording.leaf_names = flatten.names
        flatten.leaves.clear()  # The flattener is in a cycle, and whatever is alive counts as saved for backward.
        self.recorder.backward_code.settle(self._kept)
        recording.pinned = self.recorder.backward_code.pinned
        for position, lifted in enumerate(twins.lifted):
            recording.inputs.append(self._input_of(lifted, argument_names[position : position + 1]))
            self._note_rebinding(lifted, recording.inputs[-1].name)
        recording.parts = list(twins.real_parts)
        for (position, name), ask in self.recorder.questions.items():
            recording.answers.append(Answer(position, name, ask, ask(recording.inputs[position].tensor)))
        index = {handle: position for position, handle in enumerate(recording.trace.inputs)}
        recording.identical = [(index[first], index[second]) for first, second in twins.met_twice]
        aftermath.check_arrays(self)
        if any(map(tensors.node_has_hooks, self.recorder.history_nodes)):
            recording.trace.lost_gradient = "the program puts a hook on a `grad_fn`, as a module's backward hook does"

    def _result_part(self, value: Any, name: str, flatten: Flattener) -> Structure | None:
        if isinstance(value, torch.Tensor):
            twin = self.recorder.swap(value)
            self._returned.append(twin)
            position = self.recorder.twins.position_of(twin)
            if position is not None and (not isinstance(twin, StandIn) or has_own_class(value)):
                return Known(position)
            structure = take_apart(twin, name, flatten)
            if self.recorder.made is not None and position is None and is_root(self.recorder, twin):
                structure = Root(self.roots.setdefault(id(twin), (len(self.roots), twin))[0], structure)
            return with_own_class(value, structure, name, flatten)
        if isinstance(value, RemovableHandle) and id(value) not in self._kept:
            raise self.decline(f"`{name}` is a hook's handle, and calls would share it.", "Hook the result outside.")
        if id(value) in self._holders:
            self.recording.returns_arguments = True
            self._note_container(self._holders[id(value)])
            return Known(-1 - self._holders[id(value)])
        return Constant(name, value) if id(value) in self._kept else None

    @cached_property
    def _references(self) -> Mapping[int, int]:
        return references_in(self.given)

    def _note_container(self, position: int) -> None:
        holder = self.given.holders[position]
        self.recording.containers[position] = Use(path_of(holder), self._references[id(holder.owner)])

    def _handle_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self.recorder.twins.first_handles.get(id(self.recorder.swap(leaf))) or self.recorder.handle_of(leaf)

    def _find_gradients(self, flatten: Flattener) -> None:
        twins = self.recorder.twins
        for position, lifted in enumerate(list(twins.lifted)):
            gradient = lifted.twin.grad if self.recorder.autograd and lifted.twin.is_leaf else None
            if gradient is not None and not lifted.tensor.is_leaf:
                raise self.decline(
                    "`backward()` reaches a view that was taken outside the function.", "Take it inside."
                )
            if gradient is not None and not lifted.gradient_was_used:
                raise self.decline("A weight is first met during `backward()`.", "Use it in the forward pass too.")
            if lifted.gradient_was_used and lifted.tensor.is_leaf:
                if id(lifted.tensor) in self.recorder.argument_ids:
                    self.recorder.questions[position, "is_leaf"] = attrgetter("is_leaf")
                unchanged = twins.originals.get(id(gradient)) is lifted.gradient if gradient is not None else False
                same = (unchanged and lifted.gradient is not None) or (gradient is None and lifted.gradient is None)
                self.recording.gradients[position] = None if same else flatten(gradient, f"gradient_{position}")

    def _input_of(self, lifted: Lifted, argument_name: list[str]) -> Input:
        slots = [] if argument_name else self.state.slots.get(id(lifted.tensor), [])
        slots = slots if len(slots) < 2 else [slot for slot in slots if not slot.holder.is_derived(slot.key)]
        owners = [] if argument_name or slots or not self.recording.gradients else self.recorder.twins.lifted
        owner = next((index for index, other in enumerate(owners) if other.gradient is lifted.tensor), None)
        if not (argument_name or slots) and id(lifted.tensor) in self.given.slots:
            hidden = self.given.slots[id(lifted.tensor)][0].name
            raise self.decline(f"The program uses `{hidden}`, which its container does not list.", "Pass it by itself.")
        name = argument_name[0] if argument_name else slots[0].name if slots else ""
        name = name or (f"{self.recording.inputs[owner].name}.grad" if owner is not None else "tensor")
        names = [name + suffix for suffix in lifted.names]
        return Input(name, lifted.tensor, lifted.structure, names, bool(argument_name), slots, owner)

    def _note_rebinding(self, lifted: Lifted, name: str) -> None:
        if lifted.edge is not None and lifted.has_new_history:
            if tensors.base_of(lifted.tensor).is_leaf:  # The twin of a view has no base, so autograd could not tell.
                raise RuntimeError(f"{name}: a view of a leaf Variable that requires grad is written in place.")
        for part, first in zip(lifted.parts, lifted.handles):
            last = self.recorder.handle_of(part)
            detached = first.family.requires_grad and not (last.family.requires_grad or moved(first, last))
            if last.family.frozen is not None or detached:
                raise self.decline(f"The program leaves `{name}` with requires_grad=False.", "Do that outside.")
            if last.family is not first.family and not (moved(first, last) or last.family.leaf):
                if last.family.requires_grad or part.requires_grad:
                    cause = f"The program gives `{name}` a history, after marking it with requires_grad=False."
                    raise self.decline(cause, "Leave that call out.")
            if moved(first, last):
                self.recording.trace.rebound[first] = last


def is_root(recorder: Recorder, result: torch.Tensor) -> bool:
    """Whether a recorded backward pass may start from it."""
    if tensors.is_spoilt(result):
        cause = "The program returns a piece of a tensor that it has written since, and autograd refuses such a view."
        recorder.note_gap(cause, "Take the piece after the write, or detach it.")
    return tensors.has_history(result)


def moved(first: Handle, last: Handle) -> bool:
    if first is last:
        return False
    return not (
        first.storage is last.storage and first.layout is last.layout and first.window.same_elements(last.window)
    )


def rebinds_tensors(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and type(old) is type(new) and len(old) == len(new):
        return all(first is second or rebinds_tensors(first, second) for first, second in zip(old, new))
    made_parameter = isinstance(new, StandIn) and isinstance(new, torch.nn.Parameter)
    return isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not made_parameter


def _definition_of(function: Callable[..., Any]) -> Origin | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return code and Origin(None, (Frame(code.co_filename, code.co_firstlineno, code.co_name),))
