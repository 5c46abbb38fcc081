"""Autograd may save any operand or result. In eager a later write spoils that tensor, or through `.data` changes it."""

from typing import TYPE_CHECKING, Any

import torch

from torchpure.ir.graph import Value, map_variables, variables_in
from torchpure.ops import gradient_rules
from torchpure.tracing.trace import Call, Handle, StorageFacts

if TYPE_CHECKING:
    from torchpure.purify.gradients import GradientLowering

aten = torch.ops.aten


class Saved:
    def __init__(self, lowering: GradientLowering, *, in_body: bool = False) -> None:
        self.lowering, self.in_body = lowering, in_body
        self.doomed: list[Value] = []
        """Operands of the present call that eager overwrites before the backward pass."""
        self.replaced: dict[Handle, list[Value]] = {}
        """What calls were given for a tensor that `.data =` changes later."""
        self.followers: list[list[tuple[Value, Handle]]] = [[]]
        """Values that nothing else uses, and that must get a handle's later writes. Each open checkpoint has a list."""

    def _facts_of(self, handle: Any) -> list[StorageFacts]:
        if not isinstance(handle, Handle):
            return []
        memory = self.lowering.memories.get(handle.storage)
        return [member.storage.facts for member in ([handle] if memory is None else memory.members)]

    def _is_written(self, handle: Handle, since: int) -> bool:
        now = self.lowering.position
        return any(facts.last_write >= since or facts.last_hidden_write > now for facts in self._facts_of(handle))

    def _is_spoilt(self, handle: Handle, since: int) -> bool:
        """For one that is written. A body's values are out of reach afterwards."""
        if not handle.family.versioned:  # What `.data` returns has a version counter of its own.
            return self.in_body or any(other.family is handle.family for other in handle.storage.facts.written)
        return self.in_body or any(facts.last_version_move >= since for facts in self._facts_of(handle))

    def changes_unseen(self, handle: Handle) -> bool:
        now = self.lowering.position
        return self._is_written(handle, now) and not self._is_spoilt(handle, now)

    def _own_version(self, value: Value) -> Value:
        return self.lowering.rule(gradient_rules.with_own_version, value, differentiable=value.differentiable)

    def _copy(self, value: Value) -> Value:
        copy: Value = self.lowering.builder.call(aten.clone.default, value)
        return copy

    def operand(self, handle: Handle, value: Value) -> Value:
        now = self.lowering.position
        if written := self._is_written(handle, now):
            spoilt = self._is_spoilt(handle, now)
            if not spoilt and handle.storage.facts.recomputed and handle.storage.facts.last_write < now:
                cause = "The program writes through `.data` of another input what a checkpoint has read."
                self.lowering.give_up(value, cause, "Write a clone, or write after the backward pass.")
            value = self._own_version(value) if spoilt else self._copy(value)
            self.doomed.append(value) if spoilt else self.followers[-1].append((value, handle))
        if handle in self.lowering.trace.successors:
            value = value if written else self._own_version(value)
            self.replaced.setdefault(handle, []).append(value)
        return value

    def results(self, call: Call, result: Any, handles: Any) -> Any:
        """Returns what later calls get for them."""
        doomed, self.doomed = self.doomed, []
        values, since, later = variables_in([result]), self.lowering.position + 1, {}
        if not any(value.differentiable for value in values):
            return result
        for value, handle in zip(values, variables_in([handles])):
            if call.tracked and self._is_written(handle, since):
                spoilt = self._is_spoilt(handle, since)
                later[value] = self._own_version(value) if spoilt else self._copy(value)
                doomed.append(value) if spoilt else self.followers[-1].append((value, handle))
        if doomed:
            self._add(gradient_rules.expire, doomed)
        return map_variables(result, lambda value: later.get(value, value))

    def succeed(self, old: Handle, new: Handle, data: Value) -> None:
        """After `.data =`, the two handles are one tensor."""
        if saved := self.replaced.pop(old, None):
            self.replaced[new] = saved
            self._add(gradient_rules.replace_data, list(saved), data)

    def after(self, call: Call) -> None:
        """A checkpoint makes its saved tensors again, and they get only the writes that it repeats."""
        if isinstance(call.op, gradient_rules.Saving):
            self.followers.append([] if call.op.hooks is None else self.followers[-1])
        elif call.op is gradient_rules.end_of_saving:
            self.followers.pop()
        elif call.written and self.followers[-1] is not self.followers[0]:
            self.catch_up()

    def catch_up(self) -> None:
        for value, handle in self.followers[-1]:
            self._add(gradient_rules.write_unseen, value, self.lowering.read(handle))

    def _add(self, rule: Any, *args: Any) -> None:
        self.lowering.builder.append(rule, args, {}, None, effect=True)
