"""Lowers a trace to a graph that autograd and function transforms can differentiate as it stands."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import forward_mode_is_active
from torchpure.errors import CaptureError
from torchpure.ir.graph import Node, Value, map_variables, variables_in
from torchpure.ir.origin import located
from torchpure.ops import gradient_rules
from torchpure.ops.callbacks import CustomBackward, Hook
from torchpure.ops.facts import facts_of
from torchpure.ops.on_copies import run_on_copies
from torchpure.purify import views
from torchpure.purify.edges import Edges, stale_views
from torchpure.purify.hooks import lower_hook
from torchpure.purify.log import Log
from torchpure.purify.lowering import Lowering
from torchpure.purify.memory import Memory
from torchpure.purify.restrictions import SPOILT_BY_OTHER, Offence, Restrictions
from torchpure.purify.saved import Saved
from torchpure.purify.sharing import Access
from torchpure.tracing.trace import DETACHING, Call, Family, Handle, Storage, Trace, is_differentiable

aten = torch.ops.aten


class GradientLowering(Lowering):
    """Each of autograd's families has its own log of a memory. They hold equal values, with other histories."""

    gradients = True
    on_copies: Any = staticmethod(run_on_copies)

    def __init__(self, trace: Trace, accesses: list[Access], wanted: Sequence[bool], views: Sequence[int] = ()) -> None:
        """`wanted` says which inputs a gradient may flow to. Those at `views` come a second time, from their bases."""
        super().__init__(trace, accesses)
        self.from_bases = {trace.inputs[index]: Value(trace.inputs[index].layout) for index in views}
        """After a write, a view's gradient no longer takes the way by which the caller made the view."""
        self.wanted = wanted
        self.arounds = {access.around for access in accesses if access.around}
        self.moving = {access.handle.storage.place for access in accesses if access.moves_version}
        self.edges = Edges(self)
        self.bases: set[Value] = set()
        """Results that must be no views."""
        self.tangents = True
        """Whether forward mode sees the present call."""
        self.saved = Saved(self)
        self.restrictions = Restrictions(trace)
        self.before_leaf: dict[Handle, bool] = {}
        """Relatives of an input from before it came to require a gradient, and whether they seem to require one too."""

    def for_body(self) -> Self:
        inner = super().for_body()
        inner.saved, inner.edges = Saved(inner, in_body=True), Edges(inner)
        return inner

    def run(self) -> None:
        super().run()
        self.saved.catch_up()

    def lower(self, call: Call) -> None:
        self.tangents, self.builder.origin = call.tangents, call.origin
        for offence in self.restrictions.offences.get(call, ()):
            self.reject(offence)
        super().lower(self.edges.with_targets_on_base(call) if call.written and call.tracked else call)
        self.tangents = True
        self.edges.note(call)
        self.saved.after(call)

    def reject(self, offence: Offence) -> None:
        kind = CaptureError if offence.message is SPOILT_BY_OTHER else RuntimeError
        for value in map(self.read, offence.operands):
            if value.differentiable:
                args = kind, located(offence.message, self.builder.origin), value
                self.builder.append(gradient_rules.reject_history, args, {}, None, effect=True)

    def spoiling(self, view: Handle) -> list[Storage]:
        return self.restrictions.written_since(view, len(self.trace.nodes))

    def has_history(self, call: Call) -> bool:
        return call.tracked and any(self.read(handle).differentiable for handle in call.operands)

    def tells_views_apart(self, handle: Handle) -> bool:
        memory = self.memories.get(getattr(handle, "storage", None))  # type: ignore[arg-type]
        return memory is not None and self.edges.show_in(memory)

    def new_input(self, index: int, handle: Handle) -> Value:
        value = Value(handle.layout)
        if index >= len(self.trace.inputs):
            index = next(position for position, access in enumerate(self.accesses) if access.around is handle)
        value.differentiable = self.wanted[index]
        return value

    def declare_inputs(self) -> None:
        super().declare_inputs()
        for value in self.from_bases.values():
            value.differentiable = True
            self.graph.inputs.insert(len(self.graph.inputs) - len(self.trace.numbers), value)
        if self.moving and not self.portable:
            # The epilogue may move their versions, and a backward pass may have saved them.
            for around in filter(None, (access.around for access in self.accesses)):
                self.values[around] = self.builder.call(aten.clone.default, self.values[around])

    def needs_memory(self, storage: Storage) -> bool:
        if storage.space is not None and storage.origin.layout.overlaps_itself and storage.place in self.moving:
            return True  # A stale view of it shares out each element's gradient.
        return super().needs_memory(storage) or storage.facts.regraded or storage.origin in self.from_bases

    def add_memory(self, members: list[Handle]) -> None:
        handles = [member for member in members if self.values[member].differentiable]
        noted = [member.storage.facts for member in members]
        handles += [handle for facts in noted for handle in (*facts.made_leaves, *facts.written)]
        dtypes = [handle.layout.dtype for handle in handles if is_differentiable(handle.layout.dtype)]
        memory = Memory(members, dtypes[0].to_real() if dtypes else None)
        self.memories.update((member.storage, memory) for member in members)

    def _check_dtype(self, memory: Memory, handle: Handle, value: Value) -> None:
        if value.differentiable and handle.layout.dtype.to_real() != memory.root.dtype.to_real():
            cause = f"Gradients flow through one memory both as {memory.root.dtype} and as {handle.layout.dtype}."
            self.give_up(value, cause, "Give each dtype memory of its own.")

    def _check_overlap(self, target: Handle, value: Value) -> None:
        """Eager's gradient for a write to elements that repeat follows no rule but that for a plain view."""
        base = target.family_base
        is_own_base = base.storage.space is None or base.parent is not None
        if (is_own_base and base.layout.overlaps_itself) or (target.layout.has_sign and target.layout.overlaps_itself):
            cause = "The program writes windows that overlap each other, and eager's gradient for that cannot be had."
            self.give_up(value, cause, "Write each element once, or write under no_grad.")

    def log_of(self, memory: Memory) -> Log:
        if not memory.logs:
            families = {m.family: None for m in memory.members if self.values[m].differentiable}
            for family in families or [memory.members[-1].family]:
                own = [member for member in memory.members if member.family is family]
                for member in own:
                    self._check_dtype(memory, member, self.values[member])
                values = {m: self.from_bases.get(m, self.values[m]) for m in memory.members}
                values = {m: value if m in own else self.detach(value) for m, value in values.items()}
                values |= {m: self.shared_evenly(values[m], m) for m in own if self.edges.is_repeating(m)}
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
        if handle.family in memory.logs and handle not in self.before_leaf:
            if self.edges.show_in(memory):
                return self.edges.read(memory, handle)
            return memory.read(memory.logs[handle.family], handle)
        if (log := memory.logs.get(handle.family.tangents)) is not None:
            seems = self.before_leaf.get(handle, _shows_flag(handle))
            return (self.cut_off if seems else self.without_gradient)(memory.read(log, handle))
        return self.detach(memory.read(first, handle))

    def read_window(self, handle: Handle) -> Value:
        return self.read(self.edges.stale(handle))

    def write(self, handle: Handle, value: Value, tracked: bool) -> None:
        memory, family = self.memories[handle.storage], handle.family
        if value.differentiable and (tracked or forward_mode_is_active()):
            self.open_log(memory, family if tracked else family.tangents)
        if value.differentiable and tracked:
            self._check_dtype(memory, handle, value)
            self._check_overlap(handle, value)
        self.log_of(memory)
        for owner, log in memory.logs.items():
            if tracked and owner is family:
                memory.write(log, handle, value)
                if log.differentiable:
                    self.with_new_history.add(handle.storage)
            else:
                old = log.read(memory.root) if log.differentiable else None
                same_tangent = self.tangents and owner in (family, family.tangents)
                memory.write(log, handle, self.without_gradient(value) if same_tangent else self.detach(value))
                if old is not None:
                    log.replace(self.graft(log.read(memory.root), old, same_tangent))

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

    def cut_off(self, value: Value) -> Value:
        return self.rule(gradient_rules.cut_off, value) if value.differentiable else value

    def graft(self, value: Value, carrier: Value, own_tangent: bool) -> Value:
        value = self.builder.packed(value) if value.layout.overlaps_itself else value  # A tangent is copied into it.
        return self.rule(gradient_rules.graft, value, carrier, own_tangent)

    def shared_evenly(self, value: Value, handle: Handle) -> Value:
        """As `as_strided` shares an element's gradient among the places where the handle shows it."""
        return self.rule(gradient_rules.shared_evenly, value, handle.layout.strides) if value.differentiable else value

    def operand(self, call: Call, handle: Handle) -> Value:
        value = self.read(handle)
        is_view = bool(call.results) and call.results[0].view is call
        if not call.tracked:
            if is_view and _shows_flag(call.results[0]):
                return self.cut_off(value)
            return self.without_gradient(value) if call.tangents else self.detach(value)
        if isinstance(call.op, OpOverload) and facts_of(call.op).name == "randint_like":
            return self.detach(value)  # Its Python function drops the history that the operator gives.
        is_passed_on = is_view or call.op is aten.copy_.default  # So nothing is saved, and later calls get this value.
        return value if is_passed_on or handle in call.written else self.saved.operand(handle, value)

    def overwritten(self, call: Call, handle: Handle, value: Value) -> Value:
        return self.saved.operand(handle, value) if call.tracked and not self.portable else value

    def finished(self, call: Call, result: Any, handles: Any) -> Any:
        if call.tracked and not self.portable and any(False in h.storage.facts.hooked.values() for h in call.written):
            args = ([value for value in variables_in([result]) if value.differentiable],)
            self.builder.append(gradient_rules.forbid_second_derivative, args, {}, None, effect=True)
        return self.saved.results(call, result, handles)

    def copied(self, call: Call, target: Handle, value: Value) -> Value:
        self.saved.doomed.clear()
        if not call.tracked or not is_differentiable(target.layout.dtype):
            return value
        old = self.read(target)
        if old.differentiable:
            result: Value = self.builder.append(gradient_rules.overwrite, (value, old), {}, _packed(value))
            return result
        return self.rule(gradient_rules.with_own_version, value) if value.differentiable else value

    def compared(self, call: Call, value: Value) -> Value:
        """Each operand gets a gradient of zero."""
        for source in map(self.read, call.operands):
            if source.differentiable:
                args = value, self.builder.convert(source, value.layout)
                value = self.builder.append(gradient_rules.overwrite, args, {}, _packed(value))
        return value

    def without_derivative(self, call: Call, value: Value) -> Value:
        sources = [self.read(handle) for handle in call.operands] if call.tracked else []
        sources = [source for source in sources if source.differentiable]
        if not (sources and is_differentiable(value.layout.dtype)):
            return value
        return self.rule(gradient_rules.without_derivative, value, str(call.op), sources)

    def lower_view(self, call: Call) -> None:
        parent = call.args[0]
        if parent in self.before_leaf:
            self.before_leaf.update(dict.fromkeys(call.results, self.before_leaf[parent] and call.op not in DETACHING))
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

    def lower_rule(self, call: Call) -> None:
        if isinstance(call.op, Hook):
            return lower_hook(self, call)
        kept = call.args[2:] if isinstance(call.op, CustomBackward) else ()  # It may take a view of what it has saved.
        args = (
            *map_variables(call.args[: len(call.args) - len(kept)], self.read),
            *map_variables(kept, lambda handle: self.builder.for_kernel(self.read(handle), handle.layout)),
        )
        if not call.written:
            self.builder.append(call.op, args, {}, None, effect=True)
            return
        op = (
            self._rule_for_input(call.written[0], args[0][0])
            if call.op is gradient_rules.require_gradients
            else call.op
        )
        values = self.builder.append(op, args, {}, args[0], effect=op is gradient_rules.require_gradients)
        for handle, value, before in zip(call.written, values, args[0]):
            value.base = before.base or before
            value.differentiable |= op in (gradient_rules.as_leaves, gradient_rules.require_gradients)
            self._regrade(handle, value)
            if op is gradient_rules.as_leaves:
                self.leaves[handle] = value
            if call.op is gradient_rules.require_gradients and not before.differentiable:
                self.flagged[handle] = value
        if call.op is gradient_rules.with_gradients_of:
            old, new = call.args[1][0], call.written[0]
            self.saved.succeed(old, new, args[0][0])
            if old in self.leaves:
                self.leaves[new] = self.leaves[old]

    def _rule_for_input(self, handle: Handle, value: Value) -> Any:
        """For `requires_grad_()`. Where the graph has only a copy of the input, a new leaf stands for it."""
        if value.differentiable:
            return gradient_rules.require_gradients
        made = (view for call in self.trace.nodes[: self.position] for view in call.results)
        others = (*made, *self.memories[handle.storage].members)
        relatives = (other for other in others if other.family is handle.family and other is not handle)
        self.before_leaf.update(dict.fromkeys(relatives, handle.storage.facts.made_leaves[handle]))
        is_own = value is self.values[handle] and handle.storage.place not in self.moving
        return gradient_rules.require_gradients if is_own else gradient_rules.as_leaves

    def _regrade(self, handle: Handle, value: Value) -> None:
        """Only the handle's own family sees the new history, and no value changes."""
        memory = self.memories[handle.storage]
        self.with_new_history.add(handle.storage)
        self._check_dtype(memory, handle, value)
        memory.write(self.open_log(memory, handle.family), handle, value)

    def note_result(self, handle: Handle, value: Value) -> None:
        """Lowering may have made a view of what is a base in eager, and autograd treats their hooks differently."""
        changed = handle.storage.facts.written or handle.storage.facts.reshaped
        if changed and value.differentiable and value.base is not None and handle.is_base and not handle.storage.space:
            self.bases.add(value)

    def finish_graph(self) -> None:
        nodes, self.graph.nodes = self.graph.nodes, []
        for node in nodes:
            self.graph.nodes.append(node)
            if isinstance(base := node.result, Value) and base in self.bases:
                node.result = Value(base.layout, base.base)
                self.graph.nodes.append(Node(gradient_rules.as_base, (node.result,), {}, base, node.origin))

    def stale_views(self) -> set[Handle]:
        return stale_views(self)

    def history_rule(self, handle: Handle) -> Any:
        if handle in self.before_leaf and handle.parent is not None:
            return gradient_rules.as_cut_off if self.before_leaf[handle] else gradient_rules.as_detached
        if handle.restricted and handle.family.tangents is not handle.family and not _shows_flag(handle):
            return gradient_rules.as_detached
        if self.edges.is_diverted(handle):
            return gradient_rules.as_hooked_view
        memory = self.memories.get(handle.storage)
        own_family = memory is not None and handle.family in memory.logs
        return gradient_rules.graft if own_family and handle.family is not handle.storage.origin.family else None


def _shows_flag(view: Handle) -> bool:
    """A view taken under `no_grad` seems to require a gradient if its base does. A leaf need not be that base."""
    leaves = view.storage.facts.made_leaves.items()
    return view.restricted and all(is_base for leaf, is_base in leaves if leaf.family is view.family.tangents)


def _packed(value: Value) -> Any:
    return value.layout.make(value.layout.dtype, value.layout.device, value.layout.shape)
