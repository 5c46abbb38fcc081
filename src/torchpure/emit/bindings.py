"""The fastest way to call an operator from Python.

`torch.add` parses its arguments several times as fast as `aten.add.Tensor` does, but chooses the overload itself. So
each kind of call is tried once, on meta tensors, and a binding is used only if the dispatcher gets the same call.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchpure._torch import OpOverload
from torchpure._torch.dispatch import DispatchMode, below_autograd, python_bindings, undisturbed
from torchpure._torch.operators import fast_callable
from torchpure.ir.graph import Number, Value, map_variables
from torchpure.ops.facts import facts_of

_chosen: dict[Hashable, Callable[..., Any]] = {}
_SIZE_METHODS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sym_size.int: torch.Tensor.size,  # The operators have no rule for `vmap`.
    torch.ops.aten.sym_stride.int: torch.Tensor.stride,
}
_NUMBERS = {torch.SymInt: 2, torch.SymFloat: 2.5, torch.SymBool: True}


def fastest_callable(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    if type(op) is not OpOverload or op.namespace != "aten":
        return fast_callable(op)
    if op in _SIZE_METHODS:
        return _SIZE_METHODS[op]
    key = op, tuple(map(_kind, args)), *((name, _kind(item)) for name, item in kwargs.items())
    if key not in _chosen:
        with undisturbed():
            _chosen[key] = _choose(op, map_variables(args, _example), map_variables(kwargs, _example))
    return _chosen[key]


def _kind(item: Any) -> Hashable:
    """What a binding's parser looks at. A tensor without dimensions can pass for a number."""
    if isinstance(item, Value):
        return Value if item.layout.shape else item.layout.dtype
    if isinstance(item, list | tuple):
        return min(len(item), 2), frozenset(map(_kind, item))
    return type(item.symbol if isinstance(item, Number) else item).__name__


def _example(variable: Value | Number) -> Any:
    if isinstance(variable, Number):
        return _NUMBERS.get(type(variable.symbol), variable.symbol)
    return torch.empty([2] * len(variable.layout.shape), dtype=variable.layout.dtype, device="meta")


def _choose(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    direct, facts = fast_callable(op), facts_of(op)
    if facts.name == "range" or facts.positions.get("alpha", len(args)) < len(args):
        return direct  # A binding would warn of a deprecated form.
    wanted = _first_dispatch(direct, args, kwargs)
    if wanted is None:
        return direct
    candidates = python_bindings(facts.name)
    return next((binding for binding in candidates if _first_dispatch(binding, args, kwargs) == wanted), direct)


class _Dispatched(Exception):
    pass


class _Trap(DispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Dispatched(op, _identity(args), {name: _identity(item) for name, item in (kwargs or {}).items()})


def _identity(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_identity, item))
    return id(item) if isinstance(item, torch.Tensor) else repr(item)


def _first_dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        with below_autograd(), _Trap():
            function(*args, **kwargs)
    except _Dispatched as dispatched:
        return dispatched.args
    except Exception:  # The binding takes other arguments.
        return None
    return None
