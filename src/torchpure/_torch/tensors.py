"""Tensors without data, and the private facts about real ones."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C import _functorch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = ["FunctionalTensor", "is_traceable_wrapper_subclass"]

_C: Any = torch._C
disabled_torch_function = _C._disabled_torch_function_impl
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
set_conj = _C._set_conj
set_neg = _C._set_neg
set_data = _C.TensorBase.data.__set__
get_data = _C._autograd._get_data_attr
forbid_data_pointer = _C._set_throw_on_mutable_data_ptr
swap_contents = _C._swap_tensor_impl
is_zero_tensor = torch.Tensor._is_zerotensor
"""Forward mode makes zeros that have no memory."""
no_subclass_functions = _C.DisableTorchFunctionSubclass
# What a function mode is given when code reads these of a tensor.
get_base, get_version, is_view = _C.TensorBase._base.__get__, _C.TensorBase._version.__get__, torch.Tensor._is_view


def unviewed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor whose history autograd rewrites when this one is written."""
    if tensor._base is None or (tensor.requires_grad and not is_spoilt(tensor) and tensor.is_leaf):
        return tensor
    return tensor._base


def is_restricted(tensor: torch.Tensor) -> bool:
    """Whether it is a view whose history autograd cannot rewrite."""
    return tensor._is_view() and _C._autograd._get_creation_meta(tensor) != _C._autograd.CreationMeta.DEFAULT


def is_spoilt(tensor: torch.Tensor) -> bool:
    """Whether it is such a view, and older than a write. Any question about its history then raises."""
    try:
        _ = tensor.is_leaf
    except RuntimeError as error:
        return "modified inplace" in str(error)
    return False


def whole_batch(tensor: torch.Tensor) -> torch.Tensor:
    """Under `vmap` a sample shows neither a base nor a history, and autograd knows its batch."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def has_history(tensor: torch.Tensor) -> bool:
    """A view taken under `no_grad` only seems to require a gradient."""
    if not tensor.requires_grad or is_spoilt(tensor):
        return False
    return not (tensor.is_leaf and tensor._base is not None and tensor._base.requires_grad)


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def restore_version(tensor: torch.Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def hooks_of(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Hooks on the gradient, and hooks that run once it is accumulated."""
    accumulated = tensor._post_accumulate_grad_hooks if tensor.is_leaf else None
    return list((tensor._backward_hooks or {}).values()), list((accumulated or {}).values())


def node_has_hooks(node: Any) -> bool:
    """Python hooks of one kind share a dictionary, which only a new hook's handle reveals."""
    handles = [node.register_hook(lambda *_: None), node.register_prehook(lambda *_: None)]
    found = any(len(handle.hooks_dict_ref()) > 1 for handle in handles)
    for handle in handles:
        handle.remove()
    return found


def is_functional(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor) or bool(torch._is_functional_tensor(tensor))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under function transforms' wrappers. PyTorch's functional wrappers know their own sharing."""
    while _functorch.is_functorch_wrapped_tensor(tensor) and not is_functional(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def storage_identity(storage: torch.UntypedStorage) -> Hashable:
    identity: int = storage._cdata
    return identity


def is_missing_data(error: RuntimeError) -> bool:
    """Whether C++ tried to read a tensor that has no data."""
    return any(words in str(error) for words in ("Cannot access data pointer", "data is not allocated yet"))


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """For `target.data = source` with a Python subclass, which asks only the target. Lasts while the result lives."""
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, _C.DispatchKey.PythonTLSSnapshot

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        check(target, source)
        return op.redispatch(keys.remove(key), target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key.name, with_keyset=True)
    return library


def is_forbidden_write(error: RuntimeError) -> bool:
    """Whether autograd has refused it, since something requires a gradient."""
    return any(words in str(error) for words in ("a view of a leaf Variable", "out=... arguments don't support"))


def is_lost_view(error: RuntimeError) -> bool:
    """Whether autograd failed to take a view again by its calls, as it does for a tensor without data."""
    return "INTERNAL ASSERT" in str(error) and "variable.cpp" in str(error)


def has_own_dispatch(kind: type) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def can_be_flattened(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def varying_dims(tensor: torch.Tensor) -> set[int]:
    """The dimensions that a subclass has marked as varying, in a tensor inside it."""
    marks = vars(tensor)
    return {*marks.get("_dynamo_dynamic_indices", ()), *marks.get("_dynamo_propagated_dynamic_indices", ())}


def is_mark(attribute: str) -> bool:
    """Whether PyTorch puts this attribute on tensors for its own use."""
    return attribute.startswith(("_dynamo_", "_has_dynamo_", "_specialize_on")) or attribute == "_is_param"


def has_own_functions(kind: type) -> bool:
    return kind is not torch.Tensor and kind.__torch_function__ is not disabled_torch_function  # type: ignore[attr-defined]


def must_keep_shape(tensor: torch.Tensor) -> bool:
    """Whether autograd may later take this view again, or a view of this base, and the tensor can be swapped."""
    if not (torch.is_grad_enabled() and (tensor.is_floating_point() or tensor.is_complex())) or tensor.is_inference():
        return False
    if tensor.retains_grad or (tensor.requires_grad and base_of(tensor).is_leaf):
        return False
    if tensor._is_view():  # Any other kind of view has an error of autograd's coming.
        return not is_restricted(tensor)
    return bool(tensor._use_count() > 1)


def become(tensor: Any, other: Any) -> bool:
    """Exchanges what two Python objects are. False if autograd has a weak reference to either, as for `retain_grad`."""
    try:
        swap_contents(tensor, other)
    except RuntimeError:
        return False
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    return True


def layout_checker(tensors: list[torch.Tensor]) -> Any:
    """Compares types, dtypes, devices, sizes, strides, bits and `requires_grad` with these tensors', in C++."""
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def set_outer_geometry(wrapper: torch.Tensor, shape: Any, strides: Any, offset: Any) -> None:
    """Changes the sizes, strides and offset of a wrapper subclass, and leaves the tensors inside it alone."""
    options = {"dtype": wrapper.dtype, "device": wrapper.device, "storage_size": 1 << 60}
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        set_data(wrapper, make_wrapper(type(wrapper), shape, strides, offset, **options))


def is_inference(tensor: torch.Tensor) -> bool:
    with _C.DisableTorchFunction():
        return tensor.is_inference()
