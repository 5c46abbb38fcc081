"""The few entry points that no mode sees. They are replaced while a capture runs, for its thread only."""

import copy
import dis
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from importlib import import_module
from queue import Queue
from types import FunctionType
from typing import Any, Protocol

import torch
import torch.utils.dlpack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import Function, FunctionMeta, _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _CheckpointFrame

from torchpure._torch import accelerators, arithmetic
from torchpure._torch.dispatch import count_dispatch_modes, no_function_modes, transforms_are_active


class Listener(Protocol):
    """What a capture does at each replaced entry point."""

    announces_itself: bool
    live: bool
    twins: Any
    backward_code: Any
    grad_mode: Any

    def swap(self, value: Any) -> Any: ...
    def custom_forward(self, function: Any, context: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def apply_function(self, function: Any, original: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...
    def saving_with(self, hooks: Any, entering: bool) -> None: ...
    def hand_over(self, work: Callable[..., Any]) -> Callable[..., Any]: ...
    def call_script(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...
    def encode(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any: ...
    def refusal(self, cause: str, remedy: str) -> Exception: ...
    def use_queue(self, queue: Any) -> None: ...
    def use_generator(self, method: str, call: Callable[..., Any], args: Any, accelerator: Any = None) -> Any: ...
    def without_trace(self, call: Callable[..., Any], args: Any, kwargs: Any, cause: str, remedy: str) -> Any: ...


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()
_lock = threading.RLock()
_MISSING = object()
_BASE: Any = torch._C.TensorBase
_DEFAULT_SETUP = _SingleLevelFunction.setup_context
_APPLY = vars(Function).get("apply") or vars(torch._C._FunctionBase)["apply"]
_REDUCE: Any = torch.Tensor.__reduce_ex__
_START_CHECKPOINT: Any = _CheckpointFrame.__init__
_MATERIALIZE: Any = UninitializedTensorMixin.materialize
_ENCODE = torch.nn.TransformerEncoder.forward
_SWAP_TENSORS: Any = torch.utils.swap_tensors
_START, _SUBMIT = threading.Thread.start, ThreadPoolExecutor.submit
_TRACED_AS_BY_DYNAMO = (
    "torch._higher_order_ops",  # `cond` and its kin then call their operator directly.
    "torch.nn.attention.flex_attention",
    "torch.distributed._functional_collectives",  # These then wait at once, and make no subclass that waits later.
)
_LEFT_AS_IN_EAGER = "torch.optim."  # Optimizers round otherwise when they believe that they are compiled.
_assigned: dict[tuple[type, str], Any] = {}
"""Methods given to custom Functions while our properties are in the way."""


def _recording() -> Listener | None:
    """The thread's listener, unless this is its own work, such as asking a fake mode for a shape."""
    listener = _thread.listener
    if listener is not None:
        for index in range(count_dispatch_modes()):
            if id(torch._C._get_dispatch_stack_at(index)) == id(listener):
                return listener
    return None


def _announces_itself() -> bool:
    if _thread.listener is None or not _thread.listener.announces_itself:
        return False
    return not sys._getframe(2).f_globals.get("__name__", "").startswith(_LEFT_AS_IN_EAGER)


def _stands_for_dynamo() -> bool:
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return _thread.listener is not None and caller.startswith(_TRACED_AS_BY_DYNAMO)


def _flag(*, ours: Any = None, original: Any = None) -> Any:
    return ours() or original()


def _flag_replacements(flag: Any, ours: Callable[[], bool]) -> list[tuple[Any, str, Any]]:
    """The function keeps its identity, since Dynamo goes by that and libraries import it by name."""
    original = FunctionType(flag.__code__, flag.__globals__)
    return [(flag, "__kwdefaults__", {"ours": ours, "original": original}), (flag, "__code__", _flag.__code__)]


def static_member(function: type, name: str) -> Any:
    """A custom Function's method as its author wrote it."""
    members = (_assigned.get((kind, name), vars(kind).get(name, _MISSING)) for kind in function.__mro__)
    member = next(member for member in members if member is not _MISSING)
    return member.__get__(None, function) if hasattr(member, "__get__") else member


def _method_property(name: str, getter: Callable[[type], Any]) -> property:
    def assign(function: type, member: Any) -> None:
        with _lock:
            if _ENTRY_POINTS.users:
                _assigned[function, name] = member
            else:
                setattr(function, name, member)

    return property(getter, assign)


def own_setup_context(function: type) -> Any:
    setup = static_member(function, "setup_context")
    return None if setup is _DEFAULT_SETUP else setup


def _listener_for(function: type) -> Listener | None:
    ours = getattr(function, "runs_unobserved", False)
    return None if ours or not issubclass(function, Function) or transforms_are_active() else _recording()


def _forward(function: type) -> Any:
    """Looked up by `apply` on each call, so it is reached even through an `apply` that was bound earlier."""
    listener, caller = _listener_for(function), sys._getframe(1)
    # Python code that names `forward` itself wants the plain method; C++ looks it up in the middle of a call.
    if listener is None or dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("LOAD_"):
        return static_member(function, "forward")
    return lambda context, *args, **kwargs: listener.custom_forward(function, context, args, kwargs)


def _setup_context(function: type) -> Any:
    """Our `forward` takes the context and calls the Function's own `setup_context`."""
    return _DEFAULT_SETUP if _listener_for(function) else static_member(function, "setup_context")


def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo knows a custom Function's `apply` by that name."""
    original, listener = _APPLY.__get__(None, function), _recording()
    if listener is None:
        return original(*args, **kwargs)
    return listener.twins.show(listener.apply_function(function, original, args, kwargs))


def _saving(original: Callable[..., None], entering: bool) -> Callable[..., None]:
    def switch(hooks: Any, *args: Any) -> None:
        with ExitStack() as stack:
            if not entering:
                stack.callback(original, hooks, *args)
            if _thread.listener is not None:
                _thread.listener.saving_with(hooks, entering)
            if entering:
                original(hooks)

    return switch


def _redirect(owner: Any, name: str, ours: Callable[..., Any], binding: Any = None) -> tuple[Any, str, Any]:
    """`ours` takes the listener first, and serves the calls that a recording thread makes."""
    original = getattr(owner, name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        listener = _recording()
        return original(*args, **kwargs) if listener is None else ours(listener, *args, **kwargs)

    replacement.__name__ = name
    return owner, name, replacement if binding is None else binding(replacement)


def _unannounced(original: Any, listener: Listener, /, *args: Any, **kwargs: Any) -> Any:
    """A scripted method asks from C++ whether it is being exported, and fails if so."""
    before, listener.announces_itself = listener.announces_itself, False
    try:
        return _call_script(original, listener, *args, **kwargs)
    finally:
        listener.announces_itself = before


def _encode(listener: Listener, /, *args: Any, **kwargs: Any) -> Any:
    return listener.encode(_ENCODE, args, kwargs)


def _call_script(original: Any, listener: Listener, /, *args: Any, **kwargs: Any) -> Any:
    return listener.call_script(original, args, kwargs)


def _on_twins(owner: Any, name: str) -> tuple[Any, str, Any]:
    """For a function that hands its arguments to autograd, which must not see real tensors."""
    original = getattr(owner, name)
    return _redirect(owner, name, lambda listener, *args: original(*listener.swap(args)))


def _fresh(owner: Any, name: str) -> tuple[Any, str, Any]:
    """For a function that makes a tensor on foreign memory, and does not announce it as `from_numpy` does."""
    original = getattr(owner, name)

    def make(listener: Listener, /, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            return torch.ops.aten.lift_fresh.default(original(*args, **kwargs))

    return _redirect(owner, name, make)


def _start_checkpoint(listener: Listener, frame: Any, recompute: Any, *args: Any) -> None:
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__))
    listener.backward_code.note_checkpointed(cells["fn"].cell_contents)
    _START_CHECKPOINT(frame, recompute, *args)


def _swap_tensors(listener: Listener, *pair: torch.Tensor) -> None:
    if listener.live or any(listener.swap(tensor) is not tensor for tensor in pair):
        raise listener.refusal("The program calls `swap_tensors`, and a graph cannot.", "Use `copy_`, or swap outside.")
    _SWAP_TENSORS(*pair)


def _inference_block(original: Any, entering: bool, listener: Listener, block: Any, *args: Any) -> None:
    """Inside the caller's own block, nothing else shows it."""
    original(block, *args)
    blocks = listener.grad_mode.inference_blocks
    blocks.append(block.mode) if entering else blocks and blocks.pop()


def _set(listener: Listener, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    named = dict(zip(("source", "storage_offset", "size", "stride"), args)) | kwargs
    source = named["source"] = listener.swap(named.get("source"))
    if torch.is_tensor(source) and "storage_offset" in named and source.is_contiguous():
        # C++ would take the storage itself, unseen.
        named |= {
            "source": source.untyped_storage(),
            "storage_offset": named["storage_offset"] + source.storage_offset(),
        }
    _BASE.set_(listener.swap(tensor), **(named if args or kwargs else {}))
    return tensor


def _as_subclass(listener: Listener, tensor: torch.Tensor, cls: type) -> Any:
    return listener.twins.facades.as_subclass(tensor, cls)


def _make_subclass(listener: Listener, cls: type, data: Any, require_grad: bool = False, **options: Any) -> Any:
    if issubclass(cls, FakeTensor | FunctionalTensor):
        return _BASE._make_subclass(cls, data, require_grad, **options)
    return listener.twins.facades.make_subclass(data, cls, require_grad)


def _new(listener: Listener, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return listener.twins.facades.dress(_BASE.__new__(torch.Tensor, *listener.swap(args), **kwargs), cls)


def _to_dlpack(listener: Listener, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return data.__dlpack__()


def _reduce(listener: Listener, tensor: torch.Tensor, protocol: int) -> Any:
    """PyTorch asks no mode before it pickles a plain tensor. A stand-in has a method of its own."""
    twin = listener.swap(tensor)
    if sys._getframe(2).f_code is copy.copy.__code__ and hasattr(twin, "__copy__"):
        return twin.__copy__, ()
    return twin.__reduce_ex__(protocol) if "__reduce_ex__" in vars(type(twin)) else _REDUCE(twin, protocol)


def _materialize(listener: Listener, *args: Any, **kwargs: Any) -> None:
    cause = "A lazy module makes its weights on its first call, and a capture changes no module."
    listener.without_trace(partial(_MATERIALIZE, *args, **kwargs), (), {}, cause, "Call the module once before.")


def _start(listener: Listener, thread: Any) -> None:
    thread.run = listener.hand_over(thread.run)
    _START(thread)


def _submit(listener: Listener, pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = listener.hand_over(work)
    with listening(None):  # The pool's threads will have other work too.
        return _SUBMIT(pool, work, *args, **kwargs)


def _use_queue(original: Any, listener: Listener, queue: Any, /, *args: Any, **kwargs: Any) -> Any:
    listener.use_queue(queue)
    return original(queue, *args, **kwargs)


class _Generator:
    """Every seeding function in `torch.random` goes through its `default_generator`."""

    def __getattr__(self, name: str) -> Any:
        member, listener = getattr(torch.default_generator, name), _thread.listener
        if listener is None or not callable(member):
            return member
        return lambda *args: listener.use_generator(name, member, args)


def _replacements() -> list[tuple[Any, str, Any]]:
    # Dynamo notes which objects these are when it is imported, and a fake mode would import it during a capture.
    from torch._dynamo import eval_frame

    cond = import_module("torch._higher_order_ops.cond")
    regions = import_module("torch._higher_order_ops.invoke_subgraph")
    validate = cond.validate_subgraph_args_types
    return [
        *_flag_replacements(torch.compiler.is_compiling, _announces_itself),
        *_flag_replacements(torch.compiler.is_exporting, _announces_itself),
        *_flag_replacements(torch.compiler.is_dynamo_compiling, _stands_for_dynamo),
        # Dynamo would have flattened the operands before they reach the operator.
        _redirect(cond, "validate_subgraph_args_types", lambda _, operands: validate(tree_leaves(operands))),
        # A nested compile region is only a hint, and would take our flags for Dynamo's.
        _redirect(regions, "invoke_subgraph_placeholder", lambda _, body, /, *args, **kwargs: body(*args, **kwargs)),
        # A compiled function runs as plain Python, and `fullgraph=True` does not count that against it.
        _redirect(eval_frame, "_callback_from_stance", lambda *_: None),
        _redirect(eval_frame, "set_fullgraph_compiled_frame_count", lambda *_: 1),
        _redirect(_CheckpointFrame, "__init__", _start_checkpoint),
        _on_twins(_CheckpointFrame, "save_inputs"),
        _on_twins(import_module("torch._functorch.utils"), "unwrap_dead_wrappers"),  # An alias of `apply` calls it.
        _on_twins(import_module("torch._functorch.vmap"), "_add_batch_dim"),
        _on_twins(import_module("torch._functorch.eager_transforms"), "_wrap_for_grad"),
        _fresh(torch, "frombuffer"),
        _fresh(torch._C, "_from_dlpack"),
        _redirect(torch.utils, "swap_tensors", _swap_tensors),
        _redirect(torch.inference_mode, "__enter__", partial(_inference_block, torch.inference_mode.__enter__, True)),
        _redirect(torch.inference_mode, "__exit__", partial(_inference_block, torch.inference_mode.__exit__, False)),
        _redirect(torch.ScriptFunction, "__call__", partial(_call_script, torch.ScriptFunction.__call__)),
        _redirect(torch.utils.dlpack, "to_dlpack", _to_dlpack),
        _redirect(torch.ScriptMethod, "__call__", partial(_unannounced, torch.ScriptMethod.__call__)),
        _redirect(torch, "to_dlpack", _to_dlpack),
        _redirect(torch.Tensor, "__reduce_ex__", _reduce),
        _redirect(torch.Tensor, "set_", _set),
        _redirect(torch.Tensor, "as_subclass", _as_subclass),
        _redirect(torch.Tensor, "_make_subclass", _make_subclass, staticmethod),
        _redirect(torch.Tensor, "__new__", _new, staticmethod),
        _redirect(torch.nn.TransformerEncoder, "forward", _encode, wraps(_ENCODE)),
        _redirect(UninitializedTensorMixin, "materialize", _materialize),
        _redirect(threading.Thread, "start", _start),
        _redirect(ThreadPoolExecutor, "submit", _submit),
        *(_redirect(Queue, name, partial(_use_queue, getattr(Queue, name))) for name in ("put", "get")),
        *(_redirect(*entry) for entry in accelerators.entry_points()),
        (torch.random, "default_generator", _Generator()),
        (saved_tensors_hooks, "__enter__", _saving(saved_tensors_hooks.__enter__, True)),
        (saved_tensors_hooks, "__exit__", _saving(saved_tensors_hooks.__exit__, False)),
        (Function, "apply", classmethod(apply)),
        (FunctionMeta, "forward", _method_property("forward", _forward)),
        (FunctionMeta, "setup_context", _method_property("setup_context", _setup_context)),
    ]


class _Patches:
    """Replacements that stay in place for as long as any thread uses them."""

    def __init__(self, replacements: Callable[[], list[tuple[Any, str, Any]]]) -> None:
        self.replacements, self.users = cache(replacements), 0
        self.originals: list[tuple[Any, str, Any]] = []

    def acquire(self) -> None:
        for owner, name, replacement in () if self.users else self.replacements():
            original = getattr(owner, name) if isinstance(owner, FunctionType) else vars(owner).get(name, _MISSING)
            self.originals.append((owner, name, original))
            setattr(owner, name, replacement)
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        while self.originals and not self.users:
            owner, name, original = self.originals.pop()
            delattr(owner, name) if original is _MISSING else setattr(owner, name, original)


_ENTRY_POINTS = _Patches(_replacements)
_ARITHMETIC = _Patches(lambda: arithmetic.replacements(_recording))


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    has_no_values = listener is not None and not listener.live
    groups = (_ENTRY_POINTS, _ARITHMETIC) if has_no_values else (_ENTRY_POINTS,)
    with _lock:
        for group in groups:
            group.acquire()
    outer, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = outer
        with _lock:
            for group in groups:
                group.release()
            while _assigned and not _ENTRY_POINTS.users:
                (function, name), member = _assigned.popitem()
                setattr(function, name, member)


def current_listener() -> Listener | None:
    return _thread.listener
