"""Handlers for the functions that a dispatch mode would not see, or would see too late."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import init
from torch.overrides import redispatch_function

from torchpure._torch import tensors
from torchpure.tracing import indexing, literals, storages
from torchpure.tracing.autograd_handlers import AUTOGRAD_HANDLERS, Handler, make_leaf
from torchpure.tracing.special_functions import SPECIAL_FUNCTIONS
from torchpure.tracing.standin import OWN_METHODS, StandIn, wrappers_in
from torchpure.tracing.trace import is_differentiable

if TYPE_CHECKING:
    from torchpure.tracing.interception import Interceptor


def _plain_only(handler: Handler) -> Handler:
    """Wrapper subclasses and transforms' tensors answer for themselves."""
    return lambda mode, function, args, kwargs: (
        handler(mode, function, args, kwargs)
        if args and isinstance(args[0], StandIn) and not (mode.recorder.trace.has_subclasses and wrappers_in(args))
        else mode.run(function, args, kwargs)
    )


def _own_method(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with mode:
        return getattr(StandIn, OWN_METHODS[function])(*args, **kwargs)


def _read_strides(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder, handle = mode.recorder, mode.recorder.handle_of(args[0])
    recorder.trace.stride_readers.add(handle)
    if function in (Tensor.stride, Tensor.is_contiguous) and function.__name__ in recorder.names:
        handle.storage.noting().strides_asked = True
    elif function is Tensor.contiguous and handle.layout.contiguous:
        handle.storage.noting().contiguous_at.append(len(recorder.trace.nodes))
    return function(*args, **kwargs)


def _convert(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only with a memory format do strides decide whether `to` returns its operand."""
    return _read_strides(mode, function, args, kwargs) if "memory_format" in kwargs else function(*args, **kwargs)


def _read_offset(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    mode.recorder.handle_of(args[0]).storage.noting().offset_matters = True
    return function(*args)


def _storage(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return mode.recorder.storage_for(args[0])


def _typed_storage(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return torch.TypedStorage(wrap_storage=mode.recorder.storage_for(args[0]), dtype=args[0].dtype)


def _deep_copy(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with mode:
        return storages.deep_copy(mode.recorder, *args)


def _is_set_to(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    first, second = map(mode.recorder.handle_of, args)
    same_memory = first.storage is second.storage or (first.storage.space or 0) == (second.storage.space or 1)
    return same_memory and first.window.same_elements(second.window)


def _index(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if indexing.has_symbols(args[1]):
        if mode.recorder.under_vmap and any(map(indexing.is_batched_number, indexing.items_of(args[1]))):
            return mode.run(indexing.by_operator, args, {})
        args[:2] = mode.run(indexing.without_symbols, args[:2], {})
    return mode.run(function, args, kwargs)


def _assign(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`fill_` gives even integers a history, with which autograd cannot take a stand-in's view again."""
    if mode.recorder.autograd and isinstance(args[-1], StandIn) and not is_differentiable(args[0].dtype):
        args[-1] = args[-1].detach()
    return _index(mode, function, args, kwargs) if function is Tensor.__setitem__ else mode.run(function, args, kwargs)


def _from_data(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    make = partial(literals.make, function)
    return make_leaf(mode, make, args, kwargs) if kwargs.get("requires_grad") else mode.run(make, args, kwargs)


def _looking_inside(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function with a `no_grad` block of its own, which changes nothing if the capture is in one too."""
    with mode:
        return redispatch_function(function, (), tuple(args), kwargs)


def _to_list(mode: Interceptor, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """C++ would look for data under the wrappers of the program's own transform."""
    plain = tensors.unwrapped(args[0])
    args = [plain] if isinstance(plain, StandIn) and plain.dim() == args[0].dim() else args
    return _plain_only(_own_method)(mode, function, args, kwargs)


def _with_recorder(handler: Callable[..., Any]) -> Handler:
    return lambda mode, function, args, kwargs: handler(
        mode.recorder, lambda *given, **named: mode.run(function, given, named), args, kwargs
    )


HANDLERS: dict[Any, Handler] = {
    **AUTOGRAD_HANDLERS,
    **dict.fromkeys(OWN_METHODS, _plain_only(_own_method)),
    **dict.fromkeys([Tensor.stride, Tensor.is_contiguous, Tensor.contiguous], _plain_only(_read_strides)),
    **dict.fromkeys([Tensor.__setitem__, Tensor.fill_], _assign),
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor], _from_data),
    **{function: _with_recorder(handler) for function, handler in SPECIAL_FUNCTIONS.items()},
    **dict.fromkeys([init.constant_, init.normal_, init.uniform_, init.kaiming_uniform_], _looking_inside),
    Tensor.__getitem__: _index,
    Tensor.tolist: _to_list,
    Tensor.to: _plain_only(_convert),
    Tensor.storage_offset: _plain_only(_read_offset),
    Tensor.untyped_storage: _plain_only(_storage),
    Tensor.storage: _plain_only(_typed_storage),
    Tensor.__deepcopy__: _plain_only(_deep_copy),
    Tensor.is_set_to: _plain_only(_is_set_to),
}
