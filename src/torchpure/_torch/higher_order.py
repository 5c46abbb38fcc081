"""PyTorch's higher-order operators, and the symbols that stand for what their bodies decide."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._higher_order_ops.base_hop import BaseHOP
from torch._higher_order_ops.cond import cond_op as cond
from torch._higher_order_ops.flex_attention import flex_attention
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op as scan
from torch._higher_order_ops.while_loop import while_loop_op as while_loop
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode

__all__ = ["cond", "current_dispatch_mode", "flex_attention", "map_impl", "scan", "while_loop"]

# Their own kernels refuse to run under a mode.
_CALLING_THEIR_BODY: dict[str, Callable[..., Any]] = {
    "invoke_subgraph": lambda body, identifier, *operands: body(*operands),
    "hints_wrapper": lambda body, args, kwargs, hints: body(*args, **kwargs),
    "strict_mode": lambda body, operands: body(*operands),
    "run_const_graph": lambda body, operands: body(*operands),
}
_WRITTEN_WITH_OPERATORS = frozenset(
    {"associative_scan", "auto_functionalized", "auto_functionalized_v2", "out_dtype", "with_effects"}
)


def as_plain_calls(op: Any) -> Callable[..., Any] | None:
    """For an operator that only calls its body or other operators, a function that makes those calls."""
    if isinstance(op, BaseHOP):
        return lambda body, *operands, **options: body(*operands)
    if op.name() in _WRITTEN_WITH_OPERATORS:
        return op.py_kernels[DispatchKey.CompositeExplicitAutograd]  # type: ignore[no-any-return]
    return _CALLING_THEIR_BODY.get(op.name())


def is_tracer(mode: Any) -> bool:
    """Whether a dispatch mode is one of PyTorch's tracers, under which Python cannot read a value."""
    return getattr(mode, "_mode_key", None) is not None


def new_size(environment: Any) -> torch.SymInt:
    """A symbol that no example gives a value to."""
    with environment.ignore_fresh_unbacked_symbols():
        size: torch.SymInt = environment.create_unbacked_symint()
    environment.constrain_symbol_range(size.node.expr, compiler_min=0, compiler_max=2**63 - 1)
    return size


def path_to_size(position: int, dim: int) -> tuple[Any, ...]:
    """From a call's results to a size of one of them."""
    from torch.fx.experimental.symbolic_shapes import CallMethodKey

    return pytree.SequenceKey(position), CallMethodKey("size"), pytree.SequenceKey(dim)


def number_for(environment: Any, symbol: Any) -> Any:
    create = environment.create_symintnode if symbol.is_integer else environment.create_symfloatnode
    return create(symbol, hint=None)


def symbols_in(numbers: Any) -> set[Any]:
    return {symbol for number in numbers if not number.node.is_nested_int() for symbol in number.node.expr.free_symbols}
