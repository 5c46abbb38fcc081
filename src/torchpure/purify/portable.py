"""Lowers a trace for export, where a gradient must be right or fail with standard operators alone."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from torchpure.errors import CaptureError
from torchpure.ir.graph import Value, variables_in
from torchpure.ir.origin import located
from torchpure.ops import gradient_rules
from torchpure.ops.on_copies import call_on_copies
from torchpure.purify.gradients import GradientLowering
from torchpure.purify.lowering import Lowering
from torchpure.purify.restrictions import SPOILT_BY_OTHER, Offence
from torchpure.purify.sharing import Access
from torchpure.tracing.trace import Call, Handle, Storage, Trace, is_differentiable

aten = torch.ops.aten


class PortableLowering(GradientLowering):
    """With standard operators only, for export. What those cannot say makes the backward pass fail."""

    portable = True
    on_copies = call_on_copies

    def __init__(self, trace: Trace, accesses: list[Access], wanted: Sequence[bool]) -> None:
        super().__init__(trace, accesses, wanted)
        self.doubtful: list[Value] = []
        """Values whose gradient the graph would get wrong."""

    def for_body(self) -> Self:
        inner = super().for_body()
        inner.doubtful = []
        return inner

    def leave_body(self, inner: Self, operands: list[Value]) -> None:
        if inner.doubtful:
            self.doubtful += [value for value in operands if value.differentiable]

    def new_input(self, index: int, handle: Handle) -> Value:
        value = super().new_input(index, handle)
        if handle in self.arounds and value.differentiable and self.moving:
            self.doubtful.append(value)  # After a write its gradient goes to the input's base, which is out of reach.
        # Having seen that an input has no history, a program may give it one of its own.
        replaces_history = self.trace.reads_requires_grad and not handle.family.requires_grad
        noted = handle.storage.facts
        if value.differentiable and (noted.detached_in_place or (replaces_history and noted.made_leaves)):
            self.doubtful.append(value)
        if handle.layout.overlaps_itself and value.differentiable and handle.storage.place in self.moving:
            self.doubtful.append(value)  # A write makes its views stale, and those share out a gradient.
        return value

    def needs_memory(self, storage: Storage) -> bool:
        return Lowering.needs_memory(self, storage)

    def has_history(self, call: Call) -> bool:
        """As in the example."""
        return call.tracked and self.trace.grad_enabled and any(h.family.requires_grad for h in call.operands)

    def without_gradient(self, value: Value) -> Value:
        return self.detach(value)

    def cut_off(self, value: Value) -> Value:
        return self.detach(value)

    def reject(self, offence: Offence) -> None:
        if offence.message is SPOILT_BY_OTHER and self.trace.grad_enabled and offence.operands[0].family.requires_grad:
            raise CaptureError(located(offence.message, self.builder.origin))
        self.doubtful += [value for value in map(self.read, offence.operands) if value.differentiable]

    def graft(self, value: Value, carrier: Value, own_tangent: bool) -> Value:
        self.doubtful.append(carrier)
        return self.detach(value)

    def shared_evenly(self, value: Value, handle: Handle) -> Value:
        self.doubtful += [value] if value.differentiable else []
        return value

    def operand(self, call: Call, handle: Handle) -> Value:
        return self.read(handle) if call.tracked else self.detach(self.read(handle))

    def finished(self, call: Call, result: Any, handles: Any) -> Any:
        if call.tracked and any(map(self.saved.changes_unseen, call.operands)):
            self.doubtful += [value for value in variables_in([result]) if value.differentiable]
        return result

    def copied(self, call: Call, target: Handle, value: Value) -> Value:
        return value

    def compared(self, call: Call, value: Value) -> Value:
        return value

    def give_up(self, value: Value, cause: str, remedy: str) -> None:
        self.doubtful.append(value)

    def without_derivative(self, call: Call, value: Value) -> Value:
        if call.tracked and is_differentiable(value.layout.dtype):
            self.doubtful += [source for source in map(self.read, call.operands) if source.differentiable]
        return value

    def lower_rule(self, call: Call) -> None:
        if isinstance(call.op, gradient_rules.Saving) and call.op.hooks is not None:
            self.doubtful += [value for value in variables_in(self.graph.inputs) if value.differentiable]
        elif call.op is not gradient_rules.as_leaves:
            self.doubtful += [value for value in map(self.read, call.operands) if value.differentiable]

    def with_failing_gradient(self, value: Value, arguments: int) -> Value:
        """`aten.copy` has no derivative, so a backward pass from its result raises. So many inputs are arguments."""
        lost = self.doubtful or self.trace.lost_gradient or self.trace.desugared
        if not (lost and is_differentiable(value.layout.dtype)):
            return value
        # The value itself may turn out to have no history. One weight stands for all, and any argument may have one.
        given = [
            (index, item) for index, item in enumerate(self.graph.inputs) if getattr(item, "differentiable", False)
        ]
        sources = [item for index, item in given if index < arguments]
        sources += [item for index, item in given if index >= arguments][:1]
        builder, carrier = self.builder, None
        for source in sources:
            nothing = builder.slice(builder.reshape(source, [source.layout.count]), 0, 0, 0)
            zero = builder.convert(builder.call(aten.sum.default, nothing), value.layout)
            carrier = zero if carrier is None else builder.call(aten.add.Tensor, carrier, zero)
        if carrier is None:
            return value
        result: Value = builder.call(aten.copy.default, builder.expand(carrier, value.layout.shape), value)
        return builder.with_strides(result, value.layout) if value.layout.dense else result
