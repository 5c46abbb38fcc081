"""A recorder that has values: when Python needs one, it runs the trace so far and starts a new one."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchpure._torch import OpOverload, patches, tensors
from torchpure._torch.autograd import CheckpointHooks, RecomputationHooks, without_saved_tensor_hooks
from torchpure._torch.dispatch import (
    Surroundings,
    forward_mode_is_active,
    is_under_transform,
    no_autocast,
    no_function_modes,
    set_grad_enabled,
    transforms_are_active,
    users_function_modes,
    vmap_randomness,
)
from torchpure._torch.symbols import SYMBOLIC, Size
from torchpure.ir.graph import items_in, map_nest
from torchpure.layout.layout import Layout
from torchpure.live.segments import bypassed_handles, run_segment
from torchpure.live.temporaries import Temporaries, Temporary, is_temporary
from torchpure.ops import exceptions
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.inference import Shapes
from torchpure.passes.pipeline import Passes
from torchpure.tracing import bytecode
from torchpure.tracing.addresses import storage_of
from torchpure.tracing.grad_mode import GradMode
from torchpure.tracing.random_stream import GENERATOR_METHODS
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.recording import moved
from torchpure.tracing.saved_tensors import note_recomputed
from torchpure.tracing.spending import keep_other_histories
from torchpure.tracing.standin import StandIn, computed_value
from torchpure.tracing.trace import Handle, Trace, is_differentiable

aten = torch.ops.aten
_EXPOSING = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


def _set_grad_enabled(enabled: bool) -> None:
    """Unseen by any tracer around the call."""
    with no_function_modes():
        set_grad_enabled(enabled)


def _is_builtin_kernel(call: Any) -> bool:
    return isinstance(call, OpOverload) and facts_of(call).builtin and not facts_of(call).view


def _names_generator(code: bytecode.Reading) -> bool:
    return not GENERATOR_METHODS.isdisjoint(code.names)


class _PresentGradMode(GradMode):
    """The trace serves this call alone, so it need not say what would have been tracked in grad mode."""

    def __init__(self) -> None:
        super().__init__()
        self.wanted = self.ambient

    def tracks(self) -> bool:
        return torch.is_grad_enabled()


class LiveRecorder(Recorder):
    live = True
    announces_itself = False

    def __init__(self, passes: Passes, top: Any) -> None:
        super().__init__(Shapes(), top, autograd=True)
        self.passes = passes
        self.made = []
        now = Surroundings.now()
        self.outside = replace(now, function_modes=now.without_users_modes())
        """The user's function modes act as the program is recorded, and not again."""
        self.outer_listener = patches.current_listener()
        self.transformed, self.under_layers = is_under_transform(), transforms_are_active()
        self.under_vmap = self.under_layers and bool(vmap_randomness())
        if not self.transformed:
            self.grad_mode = _PresentGradMode()
        self.segments, self.has_returned = 0, False
        self.has_failed = False
        """Whether a trace has raised, so that its stand-ins never got their values."""
        self.temporaries = Temporaries(self)
        self.exposed: set[tuple[Hashable, Size]] = set()
        """The storages that the function has shared with NumPy or the like."""
        self.checkpoints: list[tuple[Trace, int]] = []
        self.savings: list[Any] = []
        """The hooks of each block that the function is in, and that changes how autograd saves tensors."""
        self.settled: list[weakref.ref[StandIn]] = []
        """The stand-ins that have been given values."""

    def existed_before(self, tensor: torch.Tensor) -> bool:
        return True

    def knows_values(self, tensor: torch.Tensor) -> bool:
        return True

    def standin_for(self, handle: Handle) -> StandIn:
        standin = super().standin_for(handle)
        self.temporaries.note_handle(standin, handle)
        return standin

    def storage_for(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        self.temporaries.move(self.handle_of(tensor), writes=False)
        return super().storage_for(tensor)

    def rebind(self, tensor: torch.Tensor, handle: Handle) -> None:
        super().rebind(tensor, handle)
        self.temporaries.note_handle(self.swap(tensor), handle)

    def resume(self, standin: StandIn, handle: Handle) -> None:
        super().resume(standin, handle)
        if handle.storage.space is not None:
            self.temporaries.note_lifted(standin)

    def record(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.segments and not facts.composite:
            written = [facts.argument(name, args, kwargs) for name in facts.written_in(args, kwargs)]
            for tensor in items_in([written, args[:1] if facts.op is aten.as_strided.default else ()], StandIn):
                self.temporaries.move(self.handle_of(tensor), writes=bool(written))
        shares = bool(self.exposed) and not (facts.view or self.open_bodies) and self._meets_exposed(args, kwargs)
        if (
            facts.name in exceptions.VALUE_CHECKS
            and not self.open_bodies
            and any(code.catches for code in self._users_code())
        ):
            return self.without_trace(facts.op, args, kwargs, "", "")
        result = super().record(facts, args, kwargs)
        # An array may read or write that memory before the next call, and no mode sees the generator's own methods.
        if shares or (facts.seeded and not self.open_bodies and any(map(_names_generator, self._users_code()))):
            self.compute(())
        return result

    def _users_code(self) -> list[bytecode.Reading]:
        return list(map(bytecode.read, self.callstack.users_code()))

    def _meets_exposed(self, args: Any, kwargs: dict[str, Any]) -> bool:
        operands = items_in([args, list(kwargs.values())], StandIn)
        return any(self.handle_of(operand).storage.place in self.exposed for operand in operands)

    def share_with_numpy(self, tensor: torch.Tensor, standin: StandIn) -> None:
        self.exposed.add(storage_of(tensor)[:2])

    def hand_over(self, work: Callable[..., Any]) -> Callable[..., Any]:
        self.compute(())  # The thread may read what has been written so far.
        return work

    def saving_with(self, hooks: Any, entering: bool) -> None:
        """The trace has no marks. A block with the user's hooks is computed by itself, while they are in force."""
        self.packs_tensors = True
        if isinstance(hooks, CheckpointHooks):
            self._note_checkpoint(entering)
        elif not isinstance(hooks, RecomputationHooks):
            self.compute(())
        self.savings.append(hooks) if entering else self.savings.pop()

    def _note_checkpoint(self, entering: bool) -> None:
        if entering:
            self.checkpoints.append((self.trace, len(self.trace.nodes)))
            return
        trace, start = self.checkpoints.pop()
        calls = [*trace.nodes[start:], *(() if trace is self.trace else self.trace.nodes)]
        self.needs_history |= note_recomputed(calls)  # The backward pass must write that state again.

    @contextmanager
    def as_caller(self, gradients: bool) -> Iterator[None]:
        """Under the caller's modes and transforms, from wherever in the program this is."""
        with ExitStack() as stack:
            if not self.has_returned or users_function_modes():
                stack.enter_context(torch.inference_mode(self.grad_mode.ambient_inference))
                stack.enter_context(self.outside.entered())
                stack.enter_context(patches.listening(self.outer_listener))
            if self.savings and isinstance(self.savings[-1], CheckpointHooks | RecomputationHooks):
                stack.enter_context(without_saved_tensor_hooks())  # A checkpoint counts what the stand-ins save.
            stack.callback(_set_grad_enabled, torch.is_grad_enabled())
            _set_grad_enabled(gradients)
            with tensors.no_subclass_functions(), no_autocast():
                yield

    def compute(self, wanted: Sequence[Handle], gradients: bool = True) -> Sequence[Any]:
        """Runs the trace so far and writes back. Gives each stand-in that is in use its value, and returns `wanted`."""
        trace, twins = self.trace, self.twins
        in_use = [standin for standin in self.standins_in_use() if standin.handle is not None]
        given = [part for lifted in twins.lifted for part in lifted.parts if part.handle is not None]
        for twin in given:
            if moved(twins.first_handles[id(twin)], twin.handle):  # type: ignore[arg-type]
                trace.rebound[twins.first_handles[id(twin)]] = twin.handle  # type: ignore[assignment]
        keep_other_histories(self, in_use)
        origins = [] if self.has_returned else self.temporaries.origins(in_use, given)
        parts, handles = twins.real_parts, [*wanted, *origins, *(standin.handle for standin in in_use)]
        bypassed = set() if self.has_returned else bypassed_handles(trace, handles)
        self.trace = Trace(
            shapes=trace.shapes,
            has_subclasses=trace.has_subclasses,
            hooks_an_input=trace.hooks_an_input,
            numbers=list(trace.numbers),
        )
        self.made, twins.real_parts, twins.families = [], [], {}
        self.storages.clear()
        self.segments += 1
        tracked = self.grad_mode.ambient or (not self.transformed and any(call.tracked for call in trace.nodes))
        with self.as_caller(tracked and gradients and not trace.spent):
            self.has_failed = True
            results = run_segment(trace, parts, handles, self.passes)
            self.has_failed = False
            self.temporaries.note_computed(in_use, dict(zip(origins, results[len(wanted) :])))
        for standin, value in zip(in_use, results[len(wanted) + len(origins) :]):
            standin.was_bypassed |= standin.handle in bypassed
            standin.handle, standin.computed = None, value
            self.settled.append(weakref.ref(standin))
        for twin in given:
            twin.was_bypassed |= twin.handle in bypassed
            twin.handle, twin.computed = None, twins.originals[id(twin)]
        return results[: len(wanted)]

    def without_trace(self, call: Callable[..., Any], args: Any, kwargs: Any, cause: str, remedy: str) -> Any:
        given = items_in([args, list(kwargs.values())], torch.Tensor)
        twins = {id(tensor): self.swap(tensor) for tensor in given}
        gradients = torch.is_grad_enabled()
        self.compute(())
        values = {key: computed_value(twin) for key, twin in twins.items()}
        keeps_no_address = call in (torch.Tensor.tolist, torch.Tensor.__repr__) or _is_builtin_kernel(call)
        for twin in () if keeps_no_address else twins.values():
            if getattr(twin, "temporary", None) is not None:
                twin.temporary[0].can_move = False
        if call in _EXPOSING:
            self.exposed.update(storage_of(value)[:2] for value in values.values())
        args, kwargs = (map_nest(nest, torch.Tensor, lambda tensor: values[id(tensor)]) for nest in (args, kwargs))
        with self.as_caller(gradients):
            result = call(*args, **kwargs)
        self.trace.numbers += items_in([result], SYMBOLIC)  # A tracer around the call has symbols for values.
        returned = {id(values[id(tensor)]): tensor for tensor in given}

        def standin_of(value: torch.Tensor) -> torch.Tensor:
            with no_function_modes():
                self._check_result(call, value)
                layout, offset = Layout.of(value), value.storage_offset()
            if id(value) in returned:
                twins[id(returned[id(value)])].take_layout(layout, offset)
                itself: torch.Tensor = returned[id(value)]
                return itself
            standin = StandIn.make(layout, offset)
            standin.handle, standin.recorder = Handle.new(layout), self
            if keeps_no_address and is_temporary(standin.handle.storage):
                self.temporaries.note(standin, Temporary(standin.handle, value))
            standin.handle, standin.computed = None, value
            self.settled.append(weakref.ref(standin))
            return standin

        return map_nest(result, torch.Tensor, standin_of)

    def _check_result(self, call: Any, value: torch.Tensor) -> None:
        """Of a call that ran on values, so that a stand-in must take its place."""
        name = getattr(call, "__name__", str(call))
        if value.is_nested or value.layout != torch.strided:
            cause = f"{name} returns a nested or sparse tensor here."
            raise self.refusal(cause, "Use dense tensors, or make this call outside the function.")
        is_own_level = forward_mode_is_active() and not (self.transformed or transforms_are_active())
        # Autograd has seen an operator's call, and gives the stand-in its tangent.
        if is_own_level and is_differentiable(value.dtype) and not isinstance(call, OpOverload):
            cause = f"{name} needs values inside the function's own `dual_level`, and would lose their tangents."
            raise self.refusal(cause, "Use torch.func.jvp, or enter the level outside the function.")

    def needs_values(self, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, operands: list[Handle]) -> Any:
        return self.without_trace(facts.op, args, kwargs, "", "")

    def use_generator(self, method: str, call: Callable[..., Any], args: Any, accelerator: Any = None) -> Any:
        if items_in(args, StandIn) or any(node.effect for node in self.trace.nodes):  # A draw is an effect.
            self.compute(())
        values = map_nest(args, StandIn, computed_value)
        with self.as_caller(False):
            outer = self.outer_listener
            return call(*values) if outer is None else outer.use_generator(method, call, values, accelerator)
