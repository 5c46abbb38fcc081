"""Walks a trace once, and builds the graph that computes the same values without writing."""

import copy
from typing import Any, Self

import torch

from torchpure._torch import HigherOrderOperator, OpOverload
from torchpure.errors import CaptureError
from torchpure.ir.graph import Value, bind, map_variables
from torchpure.ir.origin import located
from torchpure.ops.builder import Builder
from torchpure.ops.facts import facts_of
from torchpure.ops.gradient_rules import needs_no_gradient
from torchpure.ops.on_copies import call_on_copies
from torchpure.purify import regions, views, writes
from torchpure.purify.log import Log
from torchpure.purify.memory import Memory
from torchpure.purify.sharing import Access
from torchpure.tracing.trace import Call, Family, Handle, Storage, Trace

aten = torch.ops.aten


class Lowering:
    """Ignores gradients. `GradientLowering` fills in the methods that differ."""

    gradients = False
    portable = False
    """Whether the graph may hold standard operators only."""
    on_copies: Any = call_on_copies

    def __init__(self, trace: Trace, accesses: list[Access]) -> None:
        self.trace, self.accesses = trace, accesses
        self.builder = Builder(trace.shapes, gradients=self.gradients)
        self.graph = self.builder.graph
        self.graph.constants = dict(trace.constants)
        self.values: dict[Any, Value] = {constant: constant for constant in trace.constants}
        """Each handle on a storage that is only read through ordinary views, and the first handle of the others."""
        self.memories: dict[Storage, Memory] = {}
        self.position = 0
        self.leaves: dict[Handle, Value] = {}
        """The tensors that the program makes require a gradient, as they were then."""
        self.flagged: dict[Handle, Value] = {}
        """The inputs that the program makes require a gradient, each with the leaf that stands for it."""
        self.with_new_history: set[Storage] = set()
        """Those through which a write may have joined a history."""
        self.outside_hooks: list[tuple[Any, Handle, list[Value]]] = []
        """Each with the input that it is on, and the values that it closes over."""

    def run(self) -> None:
        self.declare_inputs()
        for position, call in enumerate(self.trace.nodes):
            self.position = position
            self.lower(call)

    def for_body(self) -> Self:
        """A lowering of the same kind, with an empty graph, for the body of the present call."""
        inner = copy.copy(self)
        Lowering.__init__(inner, self.trace, [])
        inner.position = self.position + 1
        return inner

    def leave_body(self, inner: Self, operands: list[Value]) -> None:
        """Takes over what a body's lowering has noted."""

    def lower(self, call: Call) -> None:
        self.builder.origin = call.origin
        if call.op is needs_no_gradient:
            answer, device = not self.has_history(call), call.result.layout.device
            self.define(call.result, self.builder.call(aten.full.default, [], answer, dtype=torch.bool, device=device))
        elif not isinstance(call.op, OpOverload):
            regions.lower(self, call) if isinstance(call.op, HigherOrderOperator) else self.lower_rule(call)
        elif call.mutates:
            writes.lower_write(self, call)
        elif facts_of(call.op).view:
            self.lower_view(call)
        else:
            self.lower_call(call)

    def declare_inputs(self) -> None:
        groups: dict[int, list[Handle]] = {}
        arounds = [access.around for access in self.accesses if access.around]
        for index, handle in enumerate(self.trace.inputs + arounds):
            self.values[handle] = self.new_input(index, handle)
            self.graph.inputs.append(self.values[handle])
        self.graph.inputs += self.trace.numbers
        for access in self.accesses:
            groups.setdefault(access.group, []).extend(filter(None, [access.around, access.handle]))
        for members in groups.values():
            if len(members) > 1 or self.needs_memory(members[0].storage):
                self.add_memory(members)

    def new_input(self, index: int, handle: Handle) -> Value:
        return Value(handle.layout)

    def needs_memory(self, storage: Storage) -> bool:
        return bool(storage.facts.written or storage.facts.windows)

    def add_memory(self, members: list[Handle]) -> None:
        memory = Memory(members)
        self.memories.update((member.storage, memory) for member in members)

    def log_of(self, memory: Memory) -> Log:
        if not memory.logs:
            memory.logs[None] = memory.first_log(self.builder, self.values, [])
        return memory.logs[None]

    def open_log(self, memory: Memory, family: Family) -> Log:
        """The log in which this family's writes keep their history."""
        return self.log_of(memory)

    def read(self, handle: Handle) -> Value:
        memory = self.memories.get(getattr(handle, "storage", None))  # type: ignore[arg-type]
        return self.values[handle] if memory is None else memory.read(self.log_of(memory), handle)

    def read_window(self, handle: Handle) -> Value:
        """What lies in the handle's memory. Its gradient does not pass through the handle's own hooks."""
        return self.read(handle)

    def read_whole(self, handle: Handle) -> Value:
        """The root of a new tensor's memory."""
        memory = self.memories.get(handle.storage)
        return self.values[handle] if memory is None else self.log_of(memory).read(memory.root)

    def write(self, handle: Handle, value: Value, tracked: bool) -> None:
        memory = self.memories[handle.storage]
        memory.write(self.log_of(memory), handle, value)

    def write_whole(self, memory: Memory, value: Value) -> None:
        """A write to the root that autograd does not see."""
        self.log_of(memory).replace(value)

    def detach(self, value: Value) -> Value:
        return value

    def without_gradient(self, value: Value) -> Value:
        return value

    def operand(self, call: Call, handle: Handle) -> Value:
        return self.read(handle)

    def overwritten(self, call: Call, handle: Handle, value: Value) -> Value:
        """For a target that is also another operand of its call."""
        return value

    def copied(self, call: Call, target: Handle, value: Value) -> Value:
        """The value that `copy_` leaves in its target."""
        return value

    def compared(self, call: Call, value: Value) -> Value:
        """The value that a comparison in place leaves in its target."""
        return value

    def finished(self, call: Call, result: Any, handles: Any) -> Any:
        """A call's result, on its way to these handles."""
        return result

    def without_derivative(self, call: Call, value: Value) -> Value:
        """A new result of another library's operator that writes."""
        return value

    def give_up(self, value: Value, cause: str, remedy: str) -> None:
        """The value's gradient cannot be had."""
        raise CaptureError(f"{located(cause, self.builder.origin)}\n{remedy}")

    def define(self, handles: Any, result: Any) -> None:
        if type(handles) is Handle:
            new = {handles: result}
        else:
            new = {}
            bind(handles, result, new)
        self.values.update(new)
        for handle in new:
            if self.needs_memory(handle.storage):
                self.add_memory([handle])

    def lower_view(self, call: Call) -> None:
        """Views of a memory are made when they are read, since a write may come between."""
        parent = call.args[0]
        if parent.storage in self.memories:
            return
        value = self.operand(call, parent)
        if call.op in views.SPECIAL:
            result = views.read_view(self.builder, call.op, value, call.args[1:], call.result.layout.shape)
        else:
            result = self.builder.repeat(call, (value, *call.args[1:]), call.kwargs, value.layout is parent.layout)
        bind(call.result, result, self.values)

    def lower_call(self, call: Call) -> None:
        facts = facts_of(call.op) if isinstance(call.op, OpOverload) else None
        draws = facts is not None and facts.seeded and call.effect and "dropout_p" not in facts.positions
        if draws and not facts.composite and not all(operand.layout.contiguous for operand in call.operands):  # type: ignore[union-attr]
            return writes.lower_on_copies(self, call)
        sees_strides = draws or facts is None or not facts.builtin
        same_layouts = True

        def operand(handle: Handle) -> Value:
            nonlocal same_layouts
            value = self.operand(call, handle)
            if value.layout is not handle.layout:
                same_layouts = False
                if sees_strides:
                    return self.builder.with_strides(value, handle.layout)
                return value if facts and facts.takes_any_strides else self.builder.for_kernel(value, handle.layout)
            return value

        args = map_variables(call.args, operand)
        if draws:
            args = map_variables(args, self.builder.for_draws)
        kwargs = map_variables(call.kwargs, operand) if call.kwargs else call.kwargs
        result = self.builder.repeat(call, args, kwargs, same_layouts)
        self.define(call.result, self.finished(call, result, call.result))

    def has_history(self, call: Call) -> bool:
        """Whether autograd would record a call with these operands."""
        return False

    def tells_views_apart(self, handle: Handle) -> bool:
        """Whether two views of the same elements of the handle's memory may get other gradients."""
        return False

    def note_result(self, handle: Handle, value: Value) -> None:
        """The caller gets this value for this handle."""

    def finish_graph(self) -> None:
        """Once all outputs are known."""

    def stale_views(self) -> set[Handle]:
        return set()

    def spoiling(self, view: Handle) -> list[Storage]:
        """The memories whose later writes leave a result with a history that autograd refuses."""
        return []

    def history_rule(self, handle: Handle) -> Any:
        """What gives a result its history, if taking its views of its base again would lose part of that."""

    def lower_rule(self, call: Call) -> None:
        """Gradient rules change no value."""
