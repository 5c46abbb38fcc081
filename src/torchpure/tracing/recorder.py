"""The dispatch mode that turns each operator call into a node."""

import weakref
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from torchpure._torch import OpOverload, patches
from torchpure._torch.dispatch import DispatchMode, inside_composite, no_function_modes, undisturbed
from torchpure._torch.fakes import fake_mode_is_active
from torchpure._torch.operators import backend_settings, has_autocast_rule
from torchpure._torch.tensors import is_inference
from torchpure.errors import CaptureError
from torchpure.ir.graph import Value, bind, map_nest, map_variables
from torchpure.ir.origin import Origin, located
from torchpure.layout.layout import Layout
from torchpure.ops.composites import run_body
from torchpure.ops.exceptions import SEE_REQUIRES_GRAD
from torchpure.ops.facts import Facts, facts_of
from torchpure.ops.inference import Shapes
from torchpure.ops.results import Inference, NeedsValues, NoShapeRule, Result
from torchpure.tracing import (
    aliases,
    custom_autocast,
    custom_functions,
    encoders,
    higher_order,
    mutations,
    saved_tensors,
    scripts,
    storages,
    threads,
    values,
)
from torchpure.tracing.backward_code import BackwardCode
from torchpure.tracing.callstack import CallStack
from torchpure.tracing.grad_mode import GradMode, NeedsAutograd
from torchpure.tracing.random_stream import RandomStream
from torchpure.tracing.snapshot import Slot
from torchpure.tracing.special_calls import SPECIAL_CALLS
from torchpure.tracing.standin import StandIn
from torchpure.tracing.streams import MOVES_DATA
from torchpure.tracing.subclasses import is_wrapper
from torchpure.tracing.trace import Call, Handle, Storage, Trace, is_differentiable
from torchpure.tracing.twins import Twins

aten = torch.ops.aten
OPERATOR_LIMIT = 5_000_000


class Recorder(DispatchMode):
    live = False
    """Whether values can be had at any time, as under `functionalize`."""
    transformed = False
    """Whether the caller is inside a function transform or forward mode."""
    under_layers = under_vmap = False
    """Whether the caller is inside a function transform, and whether one of those is `vmap`."""
    announces_itself = True
    """Whether `torch.compiler.is_compiling()` is true, by which libraries choose traceable code."""

    def __init__(self, shapes: Shapes, top: FrameType, *, autograd: bool, assume_branches: bool = False) -> None:
        super().__init__()
        self.trace = Trace(shapes=shapes)
        self.autograd = autograd
        """Whether real autograd runs above the recorder. Without it composites stay whole, and it is faster."""
        self.twins = Twins(self)
        self.swap = self.twins.swap
        self.grad_mode = GradMode()
        self.callstack = CallStack(top)
        self.known_values = values.KnownValues(self, assume_branches)
        self.existing: set[int] = set()
        """The ids of the tensors that the program could reach before it ran."""
        self.queues: Mapping[int, Slot] = {}
        """Likewise the queues, by their ids. Other threads use them too, so only its own calls tell what it does."""
        self.decompositions: Mapping[Any, Callable[..., Any]] = {}
        """For custom operators that write. The others are decomposed in the pure graph."""
        self.settings = backend_settings()
        self.autocast: Any = None
        self.history_nodes: list[Any] = []
        """Each `grad_fn` that user code was given."""
        self.spent_nodes: set[Any] = set()
        """The nodes that the program's own backward passes have freed."""
        self.watch: Callable[[str, Any], None] = lambda name, value: None
        """Adds what an object can reach to the program's Python state."""
        self.names: Container[str] = ()
        """The globals and attributes that the user's code names."""
        self.questions: dict[tuple[int, str], Callable[[Any], Any]] = {}
        """What the program has asked of its inputs, by each one's position and the question's name."""
        self.storages: dict[Hashable, tuple[torch.UntypedStorage, Handle]] = {}
        self.random_streams: dict[torch.device | None, RandomStream] = {}
        self.argument_ids: set[int] = set()
        """The ids of the arguments' tensors, for which each call has others."""
        self.made: list[weakref.ref[StandIn]] | None = None
        """Every stand-in, where a caller asks which of them are still in use."""
        self.backward_code = BackwardCode(self)
        self.borrowed: dict[Storage, tuple[torch.Tensor, torch.Tensor]] = {}
        """For a constant that was made from a NumPy array: the array's memory, and what that held."""
        self.unwritable: dict[Hashable, CaptureError] = {}
        """By the place of an input's memory: the error for a write that would give its older views a history."""
        self.has_signs = False
        """Whether some stand-in has a conjugate or negative bit."""
        self.became_views: set[int] = set()
        """The ids of the stand-ins that autograd takes for views only because they were reshaped in place."""
        self.used_inference_mode = False
        self.packs_tensors = False
        """Whether the program has had a checkpoint or saved-tensor hooks."""
        self.needs_history = False
        """Under `functionalize`: whether the backward pass must run the program's own Python on its own history."""
        self.gap_in_history: str | None = None
        """The error for a backward pass on the stand-ins, if their history lacks a step that eager's has."""
        self.refusals_elsewhere: list[CaptureError] = []
        """Raised in threads that the program gave work."""
        self.open_bodies = 0
        """How many branches or loops are being recorded."""
        self.closed = False

    # Stand-ins and handles

    def standin_for(self, handle: Handle) -> StandIn:
        standin = StandIn.make(handle.layout, handle.offset)
        standin.handle, standin.recorder = handle, self
        if handle.layout.has_sign:
            self.has_signs = True
        if self.made is not None:
            self.made.append(weakref.ref(standin))
        return standin

    def handle_of(self, tensor: Any) -> Handle:
        if type(tensor) is not StandIn or tensor.recorder is not self:
            tensor = self.swap(tensor)
        handle: Handle = tensor.handle or self.twins.lift_again(tensor)
        return handle

    def resume(self, standin: StandIn, handle: Handle) -> None:
        """Gives a handle in the present trace to a stand-in that has been computed."""
        if standin.handle is None and self.made is not None:
            self.made.append(weakref.ref(standin))
        standin.handle = handle

    def standins_in_use(self) -> list[StandIn]:
        """Those that anything still refers to, other than the twins of inputs."""
        alive = (reference() for reference in self.made or ())
        return [standin for standin in alive if standin is not None and id(standin) not in self.twins.originals]

    def rebind(self, tensor: torch.Tensor, handle: Handle) -> None:
        """Gives a stand-in another window, or another place in autograd's families."""
        standin, old = self.swap(tensor), self.handle_of(tensor)
        standin.handle = handle
        if handle.layout is not old.layout or handle.offset is not old.offset:
            standin.take_layout(handle.layout, handle.offset)

    def storage_for(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        return storages.storage_for(self, tensor)

    def existed_before(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.existing

    def add(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        call = Call(op, args, kwargs, self.callstack.origin(), self.grad_mode.tracks())
        if not call.tracked:
            call.tangents = not self.grad_mode.in_own_inference_mode()
            self.used_inference_mode |= not call.tangents
        self.trace.nodes.append(call)
        if len(self.trace.nodes) > OPERATOR_LIMIT:
            raise self.refusal(
                f"The program has called over {OPERATOR_LIMIT:,} operators, which is the limit for one capture.",
                "If a loop does not end, fix its condition; for a long one use torch.while_loop, or capture its body.",
            )
        return call

    # What cannot be recorded

    def refusal(self, cause: str, remedy: str, origin: Origin | None = None) -> CaptureError:
        return CaptureError(f"{located(cause, origin or self.callstack.origin())}\n{remedy}")

    def without_trace(self, call: Callable[..., Any], args: Any, kwargs: Any, cause: str, remedy: str) -> Any:
        """For a call that needs real tensors. `functionalize` has them."""
        raise self.refusal(cause, remedy)

    def check_writable(self, handle: Handle) -> None:
        if self.unwritable and handle.storage.space is not None and handle.storage.place in self.unwritable:
            raise self.unwritable[handle.storage.place]

    def knows_values(self, tensor: torch.Tensor) -> bool:
        return False

    def need_autograd(self) -> None:
        if not self.autograd:
            raise NeedsAutograd

    def need_history(self, cause: str) -> None:
        """Gradients cannot be had from the trace, but from a backward pass on the stand-ins."""
        self.trace.lost_gradient, self.needs_history = cause, True

    def note_gap(self, cause: str, remedy: str) -> None:
        self.gap_in_history = self.gap_in_history or str(self.refusal(cause, remedy))

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        with undisturbed(), patches.listening(None), torch.inference_mode(False), torch.enable_grad():
            yield

    def close(self) -> None:
        """Stand-ins that outlive the capture keep the recorder alive, and it must then hold nothing."""
        self.twins.facades.release()
        vars(self).clear()
        self.closed = True

    # Entry points that no mode sees

    def custom_forward(self, function: Any, context: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return custom_functions.record(self, function, context, args, kwargs)

    def use_generator(self, method: str, call: Callable[..., Any], args: Any, accelerator: Any = None) -> Any:
        return self.random_streams.setdefault(accelerator, RandomStream(self, accelerator)).use(method, args)

    def apply_function(self, function: Any, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return custom_functions.apply(self, function, original, args, kwargs)

    def hand_over(self, work: Callable[..., Any]) -> Callable[..., Any]:
        return threads.watched(self, work)

    def call_script(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return scripts.call(self, call, args, kwargs)

    def encode(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return encoders.encode(self, forward, *args, **kwargs)

    def use_queue(self, queue: Any) -> None:
        if id(queue) in self.queues:
            cause, remedy = MOVES_DATA
            raise self.refusal(cause.format(self.queues[id(queue)].name), remedy)

    def share_with_numpy(self, tensor: torch.Tensor, standin: StandIn) -> None:
        """The stand-in is for memory that an array may write at any time."""
        handle = self.handle_of(standin)
        handle.storage.noting().borrowed = True
        with undisturbed():
            self.borrowed[handle.storage] = tensor, tensor.clone()

    def _check_borrowed(self, operands: list[Handle]) -> None:
        for array, copy in filter(None, (self.borrowed.get(handle.storage) for handle in operands)):
            with undisturbed():
                same = torch.allclose(array, copy, 0, 0, equal_nan=True)
            if not same:
                cause = "The program changes a NumPy array, and then uses a tensor that it had made from that array."
                raise self.refusal(cause, "Make the tensor after the change, or use torchpure.functionalize.")

    def saving_with(self, hooks: Any, entering: bool) -> None:
        self.packs_tensors = True
        saved_tensors.mark(self, hooks, entering)

    # Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if type(op) is not OpOverload and not isinstance(op, OpOverload):
            return higher_order.record(self, op, args, kwargs)
        for kind in types:
            if kind is not StandIn and is_wrapper(kind):
                return self._desugar(op, args, kwargs)
        if self.trace.has_subclasses and StandIn not in types and fake_mode_is_active():
            return op(*args, **kwargs)  # A subclass works out a shape for itself, as DTensor does.
        special = SPECIAL_CALLS.get(op)
        if special is not None:
            return special(self, op, args, kwargs)
        return self.record(facts_of(op), args, kwargs)

    def _desugar(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """The subclass's own `__torch_dispatch__` runs next, and its calls on inner tensors come back here."""
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            with self, inside_composite(None):
                return args[0] if op is aten.lift_fresh.default else args[0].clone()
        self.trace.has_subclasses = self.trace.desugared = True
        return NotImplemented

    def record(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        if facts.may_not_wait and facts.argument("non_blocking", args, kwargs):
            # The program's later `synchronize` is no operator, so a graph would not wait there.
            args, kwargs = facts.call_form(facts.named(args, kwargs) | {"non_blocking": False})
        tensors: list[torch.Tensor] = []
        operands: list[Handle] = []

        def handle_of(tensor: Any) -> Handle:
            handle = tensor.handle if type(tensor) is StandIn and tensor.recorder is self else None
            operands.append(handle or self.handle_of(tensor))
            tensors.append(tensor)
            return operands[-1]

        given = map_nest(args, torch.Tensor, handle_of)
        named = map_nest(kwargs, torch.Tensor, handle_of) if kwargs else kwargs
        if self.borrowed:
            self._check_borrowed(operands)
        if self.used_inference_mode and self.carries_gradient(operands) and any(map(is_inference, tensors)):
            self.need_autograd()  # It refuses to save such a tensor.
        try:
            if facts.seeded or not facts.builtin:
                if any(isinstance(item, torch.Generator) for item in (*args, *kwargs.values())):
                    return self._with_generator(facts, args, kwargs)
                if facts.differentiated_inside and self.autograd and _has_history(tensors):
                    self.note_gap(
                        f"{facts.op} has no derivative of its own, and a recorded backward pass cannot look inside it.",
                        "Register one with torch.library.register_autograd, or detach its operands.",
                    )
                if self.autocast is not None and not facts.builtin and custom_autocast.acts_inside(facts, operands):
                    return custom_autocast.record(self, facts, args, kwargs, operands)
            if facts.composite:
                return self._composite(facts, args, kwargs, given, named, tensors, operands)
            if self.autograd and facts.op is aten.clone.default and kwargs:
                self.trace.stride_readers.update(operands)  # It may be all that is left of a `reshape`.
            if facts.changes_metadata:
                return aliases.change_metadata(self, facts, tensors[0], given, named)
            if facts.written or (facts.may_hide_writes and facts.written_in(args, kwargs)):
                return mutations.record(self, facts, args, kwargs, given, named, operands)
            if facts.view and not tensors:  # Autograd conjugates a Python number that an operator was given.
                dtype = torch.complex128 if isinstance(args[0], complex) else torch.float64
                number = self.record(facts_of(aten.scalar_tensor.default), args[:1], {"dtype": dtype})
                return self.record(facts, (number, *args[1:]), kwargs)
            if facts.view:
                return aliases.record_view(self, facts, tensors[0], given, named)
            try:
                inference = self.trace.shapes.infer(facts, given, named)
            except NeedsValues:
                return self.needs_values(facts, args, kwargs, given, named, operands)
        except NoShapeRule as reason:
            return self.without_trace(
                facts.op,
                args,
                kwargs,
                f"The result of {facts.op} cannot be inferred: {reason}.",
                "For a custom operator, add one with torch.library.register_fake. Else use torchpure.functionalize.",
            )
        return self.add_inferred(facts, given, named, operands, inference)

    def needs_values(self, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, operands: list[Handle]) -> Any:
        return self.known_values.record(facts, given, named, operands)

    def add_inferred(self, facts: Facts, args: Any, kwargs: Any, operands: list[Handle], inference: Inference) -> Any:
        call = self.add(facts.op, args, kwargs)
        self.note_effects(call, facts, inference)
        requires_grad = not self.autograd and self.carries_gradient(operands)
        result = inference.result
        if type(result) is Result:
            call.result = Handle.new(result.layout, 0, None, requires_grad and is_differentiable(result.layout.dtype))
            return self.standin_for(call.result)
        call.result = map_nest(
            result, Result, lambda r: Handle.new(r.layout, 0, None, requires_grad and is_differentiable(r.layout.dtype))
        )
        return map_nest(call.result, Handle, self.standin_for)

    def note_effects(self, call: Call, facts: Facts, inference: Inference) -> None:
        draws = facts.draws(call.args, call.kwargs) if facts.seeded else False
        call.effect, call.bindings = inference.effect or (draws and not facts.composite), inference.bindings
        if torch.get_default_dtype() is not self.trace.default_dtype:
            raise self.refusal(
                "The program changes the default dtype, and a graph cannot.",
                "Set it before capturing, or pass dtype= to the calls that need it.",
            )

    def carries_gradient(self, operands: list[Handle]) -> bool:
        """What `requires_grad` would say of a result, were autograd running."""
        if torch.is_grad_enabled():
            for operand in operands:
                if operand.family.requires_grad:
                    return True
        return False

    def _composite(
        self, facts: Facts, args: Any, kwargs: Any, given: Any, named: Any, tensors: list[Any], operands: list[Handle]
    ) -> Any:
        """Recorded whole where this call of it is pure, and else as the calls in its body."""
        own_rule = self.autocast is None or any(has_autocast_rule(facts.op, h.layout.device) for h in operands[:1])
        own_rule = own_rule or facts.name in SEE_REQUIRES_GRAD
        body = None
        # Autocast acts on the calls in a body, and a graph would forget which attention kernel was asked for.
        if own_rule and not facts.written and (not facts.seeded or backend_settings() == self.settings):
            inference = self.trace.shapes.infer(facts, given, named)
            if inference.whole:
                return self.add_inferred(facts, given, named, operands, inference)
            body = inference.body
        formats = (item for item in (*args, *kwargs.values()) if isinstance(item, torch.memory_format))
        if not (facts.name in ("to", "type_as") or facts.name.endswith("dropout")) or any(formats):
            self.trace.stride_readers.update(operands)  # Strides may have chosen the body.
        if body is None:
            with self, inside_composite(None if own_rule else self.autocast):
                return run_body(facts, args, kwargs, self.trace.shapes.has_symbols)
        known = dict(zip(body.operands, tensors))
        for call in body.calls:
            own_args, own_kwargs = (map_variables(nest, known.__getitem__) for nest in (call.args, call.kwargs))
            bind(call.result, self.__torch_dispatch__(call.op, (), own_args, own_kwargs), known)
        return map_variables(body.result, known.__getitem__)

    def redispatch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """From inside the mode, records the calls that a function makes."""
        with self, inside_composite(None):
            return function(*args, **kwargs)

    def _with_generator(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.without_trace(
            facts.op,
            args,
            kwargs,
            f"{facts.op} is given a torch.Generator, and a graph cannot hold one.",
            "Draw from the default generator, pass the random numbers in, or use torchpure.functionalize.",
        )

    def constant(self, tensor: torch.Tensor) -> StandIn:
        """A tensor that the program's text spells out. Each run gets a fresh copy."""
        with undisturbed():
            layout = Layout.of(tensor)
            if tensor.dim() == 0 and not tensor.is_meta and tensor.dtype in _NUMBER_DTYPES:
                call = self.add(
                    aten.full.default, ([], tensor.item()), {"dtype": layout.dtype, "device": layout.device}
                )
            else:
                copy = tensor.detach().clone()
                layout, source = Layout.of(copy), Value(Layout.of(copy))
                self.trace.constants[source] = copy
                call = self.add(aten.clone.default, (source,), {})
        call.result = Handle.new(layout)
        return self.standin_for(call.result)


def _has_history(operands: list[torch.Tensor]) -> bool:
    with no_function_modes():
        return torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)


_NUMBER_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
