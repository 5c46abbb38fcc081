"""The function mode: swaps real tensors for twins before autograd sees them, and catches what never dispatches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from torchpure._torch import HigherOrderOperator, dispatch, tensors
from torchpure._torch.fakes import FakeTensor
from torchpure.ir.graph import map_nest
from torchpure.tracing import aliases, gradient_events, higher_order, indexing
from torchpure.tracing.recorder import Recorder
from torchpure.tracing.special_functions import SPECIAL_FUNCTIONS
from torchpure.tracing.standin import DATA_REMEDIES, OWN_METHODS, StandIn
from torchpure.tracing.structure import ATOMS
from torchpure.tracing.subclasses import is_wrapper

Handler = Callable[["Interceptor", Any, Any, dict[str, Any]], Any]


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.originals = recorder.twins.shown

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        for kind in types:
            if tensors.has_own_functions(kind) and dispatch.subclass_functions_are_on():
                return self._subclass_first(function, args, kwargs or {})
        swap, foreign = recorder.swap, False
        swapped = []
        for item in args:
            kind = type(item)
            if kind not in ATOMS and (kind is not StandIn or item.recorder is not recorder):
                # A stray fake, such as a graph's `val`, becomes an input only if an operator uses it.
                item = item if kind is FakeTensor and not recorder.twins.is_expected(item) else swap(item)
                foreign = foreign or type(item) is not StandIn
            swapped.append(item)
        named = {}
        if kwargs:
            named = {name: swap(item) for name, item in kwargs.items()}
            foreign = foreign or recorder.trace.has_subclasses
        recorder.autocast = dispatch.autocast_keys()
        handler = _HANDLERS.get(function)
        try:
            if handler is not None:
                result = handler(self, function, swapped, named)
            elif kwargs and kwargs.get("requires_grad"):
                result = _make_leaf(self, function, swapped, named)
            elif foreign or dispatch.count_dispatch_modes() > 1:
                result = self.run(function, swapped, named)
            else:
                result = function(*swapped, **named)
        except RuntimeError as error:
            if not tensors.is_missing_data(error):
                raise
            cause = f"`{getattr(function, '__name__', function)}` needs the data of a tensor, and a capture has none."
            result = recorder.without_trace(function, swapped, named, cause, DATA_REMEDIES)
        return self.originals.get(id(result), result)

    def _subclass_first(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A subclass's `__torch_function__` runs next, and the calls that it makes come back here.

        That of a wrapper reads and caches its sizes and inner tensors, so it must be given the twin.
        """
        swapped = False

        def twin_of(tensor: Tensor) -> Tensor:
            nonlocal swapped
            twin: Tensor = self.recorder.swap(tensor) if is_wrapper(type(tensor)) else tensor
            swapped |= twin is not tensor
            return twin

        args, kwargs = map_nest(args, Tensor, twin_of), map_nest(kwargs, Tensor, twin_of)
        if not swapped:
            return NotImplemented
        with self:
            result = function(*args, **kwargs)
        return self.originals.get(id(result), result)

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a function whose arguments are swapped already, and may be of any kind."""
        if isinstance(function, HigherOrderOperator):
            with self:
                return higher_order.record(self.recorder, function, args, kwargs)
        if self.recorder.autograd:
            return function(*args, **kwargs)
        wrappers = _wrappers_in([*args, *kwargs.values()])
        if not wrappers and dispatch.count_dispatch_modes() <= 1:
            return function(*args, **kwargs)
        # Only autograd knows which writes to a wrapper it forbids.
        watched = [(w, tensors.version_of(w)) for w in wrappers if self.recorder.twins.differentiable_wrappers]
        # Eager takes composites apart before a subclass or the program's own mode sees them.
        with dispatch.with_autograd():
            result = function(*args, **kwargs)
        if watched and torch.is_grad_enabled() and any(tensors.version_of(w) != version for w, version in watched):
            self.recorder.need_autograd()
        return result


def _wrappers_in(items: Any) -> list[Tensor]:
    found = []
    for item in items:
        kind = type(item)
        if kind is list or kind is tuple:
            found += _wrappers_in(item)
        elif kind is not StandIn and kind not in ATOMS and is_wrapper(kind):
            found.append(item)
    return found


def _plain_only(handler: Handler) -> Handler:
    """Wrapper subclasses and transforms' tensors answer for themselves."""
    return lambda mode, function, args, kwargs: (
        handler(mode, function, args, kwargs)
        if args and isinstance(args[0], StandIn) and not (mode.recorder.trace.has_subclasses and _wrappers_in(args))
        else mode.run(function, args, kwargs)
    )


def _own_method(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with mode:
        return getattr(StandIn, OWN_METHODS[function])(*args, **kwargs)


def _set_grad_enabled(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    mode.recorder.grad_mode.notice(args[0])
    function(*args)


def _read_strides(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.trace.stride_readers.add(mode.recorder.handle_of(args[0]))
    return function(*args, **kwargs)


def _convert(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only with a memory format do strides decide whether `to` returns its operand."""
    return _read_strides(mode, function, args, kwargs) if "memory_format" in kwargs else function(*args, **kwargs)


def _read_offset(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.handle_of(args[0]).storage.noting().offset_matters = True
    return function(*args)


def _storage(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return aliases.storage_for(mode.recorder, args[0])


def _is_set_to(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    first, second = map(mode.recorder.handle_of, args)
    same_memory = first.storage is second.storage or (first.storage.space or 0) == (second.storage.space or 1)
    return same_memory and first.window.same_elements(second.window)


def _get_data(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args)
    for part in gradient_events.parts_of(result):
        part.handle = aliases.detached(mode.recorder, mode.recorder.handle_of(part))
        part.handle.family.versioned = False
    return result


def _set_data(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not all(isinstance(tensor, StandIn) for tensor in args):
        raise mode.recorder.refusal("`.data =` involves a tensor subclass.", "Use `copy_` under torch.no_grad().")
    gradient_events.set_data(mode.recorder, *args)


def _get_requires_grad(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    recorder = mode.recorder
    if not isinstance(args[0], StandIn):
        if is_wrapper(type(args[0])) and recorder.twins.differentiable_wrappers:
            recorder.trace.reads_requires_grad = True
            recorder.need_autograd()
        return bool(function(*args))
    recorder.trace.reads_requires_grad = True
    return bool(function(*args)) if recorder.autograd else recorder.handle_of(args[0]).family.requires_grad


def _set_requires_grad(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    gradient_events.set_requires_grad(mode.recorder, args[0], wanted)
    return args[0]


def _detach_in_place(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    gradient_events.detach_in_place(mode.recorder, args[0])
    return args[0]


def _make_leaf(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs | {"requires_grad": False})
    gradient_events.set_requires_grad(mode.recorder, result, True)
    return result


def _ask_autograd(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.need_autograd()
    return function(*args, **kwargs)


def _get_history(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    node = _ask_autograd(mode, function, args, kwargs)
    mode.recorder.trace.reads_requires_grad = True
    mode.recorder.history_nodes += [] if node is None or hasattr(node, "replays_hooks") else [node]
    return node


def _use_gradient(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.need_autograd()
    mode.recorder.twins.attach_gradient(args[0])
    return function(*args)


def _hook(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    removable = _ask_autograd(mode, function, args, kwargs)
    gradient_events.add_hook(mode.recorder, args[0], *args[1:], removable=removable, **kwargs)
    return removable


def _backward(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stays on during the backward pass, whose hooks and custom backwards are user code too."""
    recorder = mode.recorder
    recorder.need_autograd()
    recorder.twins.attach_hooks()
    if function is not torch.autograd.grad:
        for lifted in list(recorder.twins.lifted):
            if lifted.twin.requires_grad:
                recorder.twins.attach_gradient(lifted.twin)
        recorder.trace.spent |= not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
    wanted, recorder.grad_mode.wanted = recorder.grad_mode.wanted, bool(kwargs.get("create_graph"))
    try:
        with torch.autograd.set_multithreading_enabled(False), mode:
            return redispatch_function(function, (), tuple(args), kwargs)
    finally:
        recorder.grad_mode.wanted = wanted


def _index(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if indexing.has_symbols(args[1]):
        args[:2] = mode.run(indexing.without_symbols, args[:2], {})
    return mode.run(function, args, kwargs)


def _with_recorder(handler: Callable[..., Any]) -> Handler:
    return lambda mode, function, args, kwargs: handler(
        mode.recorder, lambda *given, **named: mode.run(function, given, named), args, kwargs
    )


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _setter(name: str) -> Any:
    return getattr(Tensor, name).__set__


_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(OWN_METHODS, _plain_only(_own_method)),
    **dict.fromkeys([Tensor.stride, Tensor.is_contiguous, Tensor.contiguous], _plain_only(_read_strides)),
    **dict.fromkeys([Tensor.backward, torch.autograd.backward, torch.autograd.grad], _backward),
    **dict.fromkeys([_getter("is_leaf"), _getter("_base"), _getter("_version"), Tensor._is_view], _ask_autograd),
    **dict.fromkeys([_getter("grad"), _setter("grad")], _use_gradient),
    **dict.fromkeys([_setter("requires_grad"), Tensor.requires_grad_], _set_requires_grad),
    **dict.fromkeys([Tensor.register_hook, Tensor.retain_grad], _hook),
    **dict.fromkeys([Tensor.detach_, torch.detach_], _detach_in_place),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _index),
    **{function: _with_recorder(handler) for function, handler in SPECIAL_FUNCTIONS.items()},
    dispatch.set_grad_enabled: _set_grad_enabled,
    Tensor.to: _plain_only(_convert),
    Tensor.storage_offset: _plain_only(_read_offset),
    Tensor.untyped_storage: _plain_only(_storage),
    Tensor.is_set_to: _plain_only(_is_set_to),
    _getter("data"): _get_data,
    _setter("data"): _set_data,
    _getter("requires_grad"): _get_requires_grad,
    _getter("grad_fn"): _get_history,
}
