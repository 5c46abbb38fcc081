"""The few entry points that no mode sees. They are replaced while a capture runs, for its thread only."""

import dis
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.autograd.function import Function, FunctionMeta, _SingleLevelFunction

from torchpure._torch.dispatch import transforms_are_active


class Listener(Protocol):
    """What a capture does at each replaced entry point."""

    announces_itself: bool

    def swap(self, value: Any) -> Any: ...
    def custom_forward(self, function: Any, context: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def use_generator(self, method: str, call: Callable[..., Any], args: tuple[Any, ...]) -> Any: ...


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()
_lock = threading.Lock()
_captures = 0
_MISSING = object()
_DEFAULT_SETUP = _SingleLevelFunction.setup_context
_APPLY = vars(Function).get("apply") or vars(torch._C._FunctionBase)["apply"]
_SET = torch.Tensor.set_


def _flag(original: Callable[[], bool]) -> Callable[[], bool]:
    def flag() -> bool:
        listener = _thread.listener
        return (listener is not None and listener.announces_itself) or original()

    return flag


def _is_dynamo_compiling() -> bool:
    """`cond` and its kin call their operator directly only if they believe that Dynamo traces them."""
    if _thread.listener is None:
        return False
    caller = sys._getframe(1).f_globals.get("__name__", "")
    return bool(caller.startswith(("torch._higher_order_ops", "torch.nn.attention.flex_attention")))


def static_member(function: type, name: str) -> Any:
    """A custom Function's method as its author wrote it."""
    member = next(vars(kind)[name] for kind in function.__mro__ if name in vars(kind))
    return member.__get__(None, function) if hasattr(member, "__get__") else member


def own_setup_context(function: type) -> Any:
    setup = static_member(function, "setup_context")
    return None if setup is _DEFAULT_SETUP else setup


def _listener_for(function: type) -> Listener | None:
    ours = getattr(function, "runs_unobserved", False)
    return None if ours or not issubclass(function, Function) or transforms_are_active() else _thread.listener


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


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    if _thread.listener is not None:
        args = _thread.listener.swap(args)
    return _APPLY.__get__(None, function)(*args, **kwargs)


def _set(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    operands = (tensor, *args)
    _SET(*(operands if _thread.listener is None else _thread.listener.swap(operands)), **kwargs)
    return tensor


class _Generator:
    """Every seeding function in `torch.random` goes through its `default_generator`."""

    def __getattr__(self, name: str) -> Any:
        member, listener = getattr(torch.default_generator, name), _thread.listener
        if listener is None or not callable(member):
            return member
        return lambda *args: listener.use_generator(name, member, args)


_REPLACEMENTS: list[tuple[Any, str, Any]] = [
    (torch.compiler, "is_compiling", _flag(torch.compiler.is_compiling)),
    (torch.compiler, "is_exporting", _flag(torch.compiler.is_exporting)),
    (torch.compiler, "is_dynamo_compiling", _is_dynamo_compiling),
    (torch.random, "default_generator", _Generator()),
    (torch.Tensor, "set_", _set),
    (Function, "apply", classmethod(_apply)),
    (FunctionMeta, "forward", property(_forward)),
    (FunctionMeta, "setup_context", property(_setup_context)),
]
_originals: list[Any] = []


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    global _captures
    # Dynamo records the identity of these functions when it is imported, and a fake mode imports it.
    import torch._dynamo  # noqa: F401

    with _lock:
        if not _captures:
            _originals[:] = [vars(owner).get(name, _MISSING) for owner, name, _ in _REPLACEMENTS]
            for owner, name, replacement in _REPLACEMENTS:
                setattr(owner, name, replacement)
        _captures += 1
    outer, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = outer
        with _lock:
            _captures -= 1
            if not _captures:
                for (owner, name, _), original in zip(_REPLACEMENTS, _originals):
                    delattr(owner, name) if original is _MISSING else setattr(owner, name, original)


def current_listener() -> Listener | None:
    return _thread.listener
