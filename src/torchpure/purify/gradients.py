"""Lowers a trace to a graph that autograd and function transforms can differentiate as it stands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch

from torchpure.errors import CaptureError
from torchpure.ir.graph import Value, map_variables, variables_in
from torchpure.ir.origin import located
from torchpure.ops import gradient_rules
from torchpure.ops.on_copies import run_on_copies
from torchpure.purify import views
from torchpure.purify.log import Log
from torchpure.purify.lowering import Lowering
from torchpure.purify.memory import Memory, holds
from torchpure.purify.sharing import Access
from torchpure.tracing.trace import Call, Family, Handle, Storage, Trace, is_differentiable

aten = torch.ops.aten


class GradientLowering(Lowering):
    """Each of autograd's families has its own log of a memory. They hold equal values, with other histories."""

    gradients = True
    on_copies: Any = staticmethod(run_on_copies)

    def __init__(self, trace: Trace, accesses: list[Access], wanted: Sequence[bool]) -> None:
        """`wanted` says which inputs a gradient may flow to."""
        super().__init__(trace, accesses)
        self.wanted = wanted
        self.arounds = {access.around for access in accesses if access.around}
        self.fresh_windows: dict[Storage, set[Handle]] = {}
        """Results of `as_strided` whose memory has not been written since."""
        self.hooked: set[Handle] = set()
        self.grafted: set[object] = set()
        """Families whose last write was one that autograd does not see."""
        self.doomed: list[Value] = []
        """Operands of the present call that eager overwrites before the backward pass."""

    def for_body(self) -> Self:
        inner = super().for_body()
        inner.doomed = []
        return inner

    def new_input(self, index: int, handle: Handle) -> Value:
        value = Value(handle.layout)
        if index >= len(self.trace.inputs):
            index = next(position for position, access in enumerate(self.accesses) if access.around is handle)
        value.differentiable = self.wanted[index]
        return value

    def needs_memory(self, storage: Storage) -> bool:
        return super().needs_memory(storage) or storage.facts.regraded

    def add_memory(self, members: list[Handle]) -> None:
        memory = Memory(members, distinct=self.trace.has_hooks)
        self.memories.update((member.storage, memory) for member in members)

    def log_of(self, memory: Memory) -> Log:
        if not memory.logs:
            written = any(member.storage.facts.written for member in memory.members)
            for around in self.arounds.intersection(memory.members) if written and not self.portable else ():
                # The write-back moves its version, and a backward pass may have saved it.
                self.values[around] = self.builder.call(aten.clone.default, self.values[around])
            families = {m.family: None for m in memory.members if self.values[m].differentiable}
            for family in families or [memory.members[-1].family]:
                own = [member for member in memory.members if member.family is family]
                values = {m: self.values[m] if m in own else self.detach(self.values[m]) for m in memory.members}
                memory.logs[family] = memory.first_log(self.builder, values, own)
                memory.logs[family].flush()  # Elements outside the members have a history too, with no gradient.
        return next(iter(memory.logs.values()))

    def open_log(self, memory: Memory, family: Family) -> Log:
        first = self.log_of(memory)
        if family not in memory.logs:
            memory.logs[family] = Log(self.builder, memory.root, self.detach(first.read(memory.root)))
        return memory.logs[family]

    def read(self, handle: Handle) -> Value:
        memory = self.memories.get(getattr(handle, "storage", None))  # type: ignore[arg-type]
        if memory is None:
            return self.values[handle]
        first = self.log_of(memory)
        if handle.family in memory.logs:
            return memory.read(memory.logs[handle.family], handle)
        return self._as_seen_by(handle.family, memory.read(first, handle), len(memory.members) > 1)

    def _as_seen_by(self, family: Family, value: Value, unrelated: bool = False) -> Value:
        return self.detach(value) if family.detached or unrelated else self.without_gradient(value)

    def write(self, handle: Handle, value: Value, tracked: bool) -> None:
        memory, family = self.memories[handle.storage], handle.family
        for member in memory.members if self.fresh_windows else ():
            self.fresh_windows.pop(member.storage, None)
        self.open_log(memory, family) if tracked and value.differentiable else self.log_of(memory)
        for owner, log in memory.logs.items():
            if tracked and owner is family:
                memory.write(log, handle, value)
                self.grafted.discard(family)
            else:
                old = log.read(memory.root) if log.differentiable else None
                same_tangent = owner is family or not family.detached
                memory.write(log, handle, self.without_gradient(value) if same_tangent else self.detach(value))
                if old is not None:
                    log.replace(self.graft(log.read(memory.root), old, same_tangent))
                    self.grafted.add(owner)
            if self.trace.has_hooks:
                log.replace(log.read(memory.root))  # A hook on the base must see every later use of a view.

    def write_whole(self, memory: Memory, value: Value) -> None:
        for log in memory.logs.values():
            log.replace(self.graft(value, log.read(memory.root), False) if log.differentiable else value)

    def rule(self, function: Any, *args: Any, differentiable: bool = True) -> Value:
        """Adds a call that returns its first argument's value with another history."""
        result: Value = self.builder.append(function, args, {}, args[0], view=True)
        result.differentiable = differentiable
        return result

    def detach(self, value: Value) -> Value:
        return self.rule(aten.detach.default, value, differentiable=False) if value.differentiable else value

    def without_gradient(self, value: Value) -> Value:
        # The result stays marked as differentiable, since forward-mode tangents still flow through it.
        return self.rule(gradient_rules.without_gradient, value) if value.differentiable else value

    def graft(self, value: Value, carrier: Value, own_tangent: bool) -> Value:
        return self.rule(gradient_rules.graft, value, carrier, own_tangent)

    def operand(self, call: Call, handle: Handle) -> Value:
        value = self.read(handle)
        if not call.tracked:
            return self.without_gradient(value)
        is_source = handle not in call.written or variables_in([call.args]).count(handle) > 1
        if self.hooked and handle in call.written and handle.parent is not None:
            if is_source and handle in self.hooked:
                cause = "A hooked view is both the target and an operand of a write, and that gradient cannot be had."
                raise CaptureError(f"{located(cause, call.origin)}\nClone the operand.")
            value = self._past_hooks(handle, value)
        is_view = bool(call.results) and call.results[0].view is call
        if value.differentiable and is_source:
            self._check_window(call, handle)
        if is_view or handle in call.written or not self._overwritten(handle, self.position):
            return value
        self.doomed.append(self.rule(gradient_rules.with_own_version, value, differentiable=value.differentiable))
        return self.doomed[-1]

    def _past_hooks(self, handle: Handle, value: Value) -> Value:
        """Eager joins a write through a view to the base's history, so hooks on the view do not see it."""
        memory = self.memories[handle.storage]
        if (log := memory.logs.get(handle.family)) is None:
            return value
        return memory.read(Log(self.builder, memory.root, log.read(memory.root)), handle)

    def _check_window(self, call: Call, handle: Handle) -> None:
        """Until a write, eager drops the gradient of the elements that `as_strided` reads outside its operand."""
        if not isinstance(handle, Handle) or not handle.storage.facts.windows:
            return
        members = self.memories[handle.storage].members
        unwritten_input = handle.storage.space is not None and not any(m.storage.facts.written for m in members)
        step = handle
        while (parent := step.parent) is not None:
            if step in self.fresh_windows.get(handle.storage, ()) and not holds(parent.window, step.window):
                if not (unwritten_input and parent is handle.storage.origin):
                    cause = (
                        "`as_strided` reads elements outside its operand, and eager's gradient for those cannot be had."
                    )
                    raise CaptureError(f"{located(cause, call.origin)}\nCall it on the base, or under no_grad.")
            step = parent

    def _overwritten(self, handle: Handle, since: int) -> bool:
        memory = self.memories.get(handle.storage) if isinstance(handle, Handle) else None
        members = memory.members if memory is not None else [handle] if isinstance(handle, Handle) else []
        return any(member.storage.facts.last_write >= since for member in members)

    def finished(self, call: Call, result: Any, handles: Any) -> Any:
        doomed, self.doomed = self.doomed, []
        values = variables_in([result])
        if not any(value.differentiable for value in values):
            return result
        replaced = {}
        for value, handle in zip(values, variables_in([handles])):
            if call.tracked and self._overwritten(handle, self.position + 1):
                replaced[value] = self.rule(gradient_rules.with_own_version, value, differentiable=value.differentiable)
        if doomed or replaced:
            self.builder.append(gradient_rules.expire, ([*doomed, *replaced],), {}, None, effect=True)
        return map_variables(result, lambda value: replaced.get(value, value))

    def copied(self, call: Call, target: Handle, value: Value) -> Value:
        self.doomed.clear()
        if not call.tracked or not is_differentiable(target.layout.dtype):
            return value
        old = self.read(target)
        if old.differentiable:
            result: Value = self.builder.append(gradient_rules.overwrite, (value, old), {}, _packed(value))
            return result
        return self.rule(gradient_rules.with_own_version, value) if value.differentiable else value

    def lower_view(self, call: Call) -> None:
        parent = call.args[0]
        if call.op is aten.as_strided.default:
            self.fresh_windows.setdefault(parent.storage, set()).add(call.result)
        if parent.storage not in self.memories and call.op is aten.view.dtype:
            self.values[call.result] = self.detach(self.values[parent])
            if call.result.layout.dtype != parent.layout.dtype:
                self.values[call.result] = views.read_view(
                    self.builder, call.op, self.values[call.result], call.args[1:], ()
                )
        elif parent.storage not in self.memories and call.op is aten.detach.default:
            self.values[call.result] = self.detach(self.values[parent])
        else:
            super().lower_view(call)

    def _is_outside_hook(self, call: Call) -> bool:
        """A hook on an input must also see the uses that the caller makes of it, so the epilogue registers it."""
        handle = call.args[0]
        self.hooked.add(handle)
        if handle.family in self.grafted:
            cause = "The program hooks a tensor after a write under no_grad, and that gradient cannot be had."
            raise CaptureError(f"{located(cause, call.origin)}\nRegister the hook before the write.")
        if handle.storage.space is None:
            return False
        relatives = [other for other in self.trace.inputs if other.family is handle.storage.origin.family]
        if any(other.storage.facts.written for other in (*relatives, *self.memories[handle.storage].members)):
            cause = (
                "The program puts a hook on an argument whose memory it also writes, and that gradient cannot be had."
            )
            raise CaptureError(f"{located(cause, call.origin)}\nRegister the hook outside, or on a clone.")
        return handle is handle.storage.origin

    def lower_rule(self, call: Call) -> None:
        if isinstance(call.op, gradient_rules.Hook) and self._is_outside_hook(call):
            self.outside_hooks.append((call.op, call.args[0], map_variables(call.args[1], self.read)))
            return
        args = map_variables(call.args, self.read)
        if not call.written:
            self.builder.append(call.op, args, {}, None, effect=True)
            return
        values = self.builder.append(call.op, args, {}, args[0], effect=call.op is gradient_rules.require_gradients)
        for handle, value, old in zip(call.written, values, args[0]):
            value.base = old.base or old
            value.differentiable |= call.op in (gradient_rules.as_leaves, gradient_rules.require_gradients)
            self._regrade(handle, value)

    def _regrade(self, handle: Handle, value: Value) -> None:
        """Only the handle's own family sees the new history, and no value changes."""
        memory = self.memories[handle.storage]
        memory.write(self.open_log(memory, handle.family), handle, value)

    def has_own_history(self, handle: Handle) -> bool:
        """Whether replaying the handle's views on its base would lose part of its gradient."""
        memory, step = self.memories.get(handle.storage), handle
        while step.parent is not None and step not in self.hooked:
            step = step.parent
        own_family = memory is not None and handle.family in memory.logs
        return step.parent is not None or (own_family and handle.family is not handle.storage.origin.family)


def _packed(value: Value) -> Any:
    return value.layout.make(value.layout.dtype, value.layout.device, value.layout.shape)
