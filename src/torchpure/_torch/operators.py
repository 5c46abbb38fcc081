"""What the dispatcher knows about an operator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._subclasses import fake_tensor

_C: Any = torch._C
Schema = torch._C.FunctionSchema
Argument = torch._C.Argument
FOREACH_ADD: list[Any] = [torch._foreach_add, torch._foreach_add_]
if public := getattr(torch, "foreach", None):  # Not in torch 2.13.
    FOREACH_ADD += [public.add, public.add_]
SHAPE_AS_TENSOR = torch._shape_as_tensor
require: Callable[..., None] = torch._check
NeedsValuesError = fake_tensor.DynamicOutputShapeException


def schema_of(op: OpOverload) -> Schema:
    return op._schema


def _has_kernel(op: OpOverload, key: str) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether eager runs the operator by calling others."""
    own_kernels = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return _has_kernel(op, "CompositeImplicitAutograd") and not any(_has_kernel(op, key) for key in own_kernels)


def has_autocast_rule(op: OpOverload, device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and _has_kernel(op, f"Autocast{device.type.upper()}")


def lacks_autograd_kernel(op: OpOverload) -> bool:
    return not any(_has_kernel(op, f"Autograd{key}") for key in ("", "CPU", "CUDA"))


def has_own_derivative(op: OpOverload) -> bool:
    """Of an operator that writes. `torch.library.custom_op` gives those an autograd kernel that only raises."""
    return op.name() not in OPDEFS and not lacks_autograd_kernel(op)


def run_composite(op: OpOverload, args: Any, kwargs: Any, symbolic: bool) -> Any:
    """Runs eager's own body. Some of those pin symbolic sizes, and torch has Python bodies for them."""
    if not symbolic:
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with python_kernels(True):
        return op.decompose(*args, **kwargs)


def python_kernels(enabled: bool) -> Any:
    return _C._EnablePythonDispatcher() if enabled else nullcontext()


def fast_callable(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    function: Callable[..., Any] = op._op if type(op) is OpOverload else op
    return function


def has_registered_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    return _get_effect(op) is not None


def auto_functionalized() -> Any:
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

    return auto_functionalized_v2


def can_auto_functionalize(op: OpOverload) -> bool:
    from torch._higher_order_ops.auto_functionalize import can_auto_functionalize

    returns_an_argument = any(result.alias_info for result in op._schema.returns)
    has_out = any(argument.is_out for argument in op._schema.arguments) and "out" in {tag.name for tag in op.tags}
    return can_auto_functionalize(op) and not returns_an_argument and not has_out


def is_lazy_table(table: Any) -> bool:
    return type(table).__name__ == "CustomDecompTable"


def rule_in(table: Any, op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's lazy table has its ATen rules from the start, and any other look-up loads all the rest."""
    rules = table.decomp_table if op.namespace == "aten" and is_lazy_table(table) else table
    rule: Callable[..., Any] | None = rules[op] if op in rules else None  # The lazy table has no `get`.
    return rule


def new_size(op: OpOverload, operand: Any) -> torch.SymInt:
    """In a fake kernel: a symbol for a size that depends on values."""
    environment = operand.fake_mode.shape_env
    if environment is None:
        raise NeedsValuesError(op)
    size: torch.SymInt = environment.create_unbacked_symint()
    require(size >= 0)
    return size


def fake_view(parent: Any, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """In a fake kernel: a window that is not checked against its storage, since that would need values."""
    with fake_tensor.in_kernel_invocation_manager(parent.fake_mode), parent.fake_mode.shape_env.suppress_guards():
        meta = torch.empty(0, dtype=parent.dtype, device="meta").set_(parent.untyped_storage(), offset, shape, strides)
    _C._set_conj(meta, parent.is_conj())
    _C._set_neg(meta, parent.is_neg())
    return fake_tensor.FakeTensor(parent.fake_mode, meta, parent.device)


@contextmanager
def without_mkldnn() -> Iterator[None]:
    enabled = _C._get_mkldnn_enabled()
    _C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        if enabled:  # Else another thread may have switched it off, and will switch it on again.
            _C._set_mkldnn_enabled(True)


def backend_settings() -> tuple[Any, ...]:
    """The switches by which eager chooses kernels, and so results' dtypes and strides."""
    return (
        torch.get_default_dtype(),
        _C._get_mkldnn_enabled(),
        _C._get_cudnn_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
    )


def python_derivative_of(op: OpOverload) -> Any:
    """The function that `register_autograd` gave this operator, if any."""
    return getattr(OPDEFS.get(op.name()), "_backward_fn", None)


def python_body_of(op: OpOverload) -> Any:
    """The function that `torch.library.custom_op` made this operator from, if it did."""
    body = getattr(OPDEFS.get(op.name()), "_init_fn", None)
    return body if hasattr(body, "__code__") else None
