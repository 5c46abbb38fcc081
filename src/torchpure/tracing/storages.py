"""What user code gets for a stand-in's storage, and the copies of whole storages that `deepcopy` makes."""

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from torchpure._torch.symbols import surely_equal
from torchpure._torch.tensors import storage_identity
from torchpure.ir.graph import map_nest
from torchpure.tracing.aliases import capacity_of
from torchpure.tracing.standin import StandIn

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder


def _on_data(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        storage, *rest = map_nest(args, torch.Tensor, torch.Tensor.untyped_storage)
        return getattr(storage, name)(*rest, **kwargs)

    def method(storage: _Storage, *args: Any, **kwargs: Any) -> Any:
        tensors = map_nest((storage, *args), _Storage, lambda item: item.tensor)
        cause = f"A storage's `{name}` needs its data, and a capture has none."
        remedy = "Use the tensor's own operators, compare storages with `is`, or use torchpure.functionalize."
        return storage.tensor.recorder.without_trace(call, tensors, kwargs, cause, remedy)

    return method


class _Storage(torch.UntypedStorage):
    """It has a size and no data, so that `set_` and comparisons work."""

    tensor: StandIn

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.tensor.device

    def resize_(self, size: Any) -> Any:
        raise self.tensor.recorder.refusal("The program resizes a storage, and a graph cannot.", "Do that outside.")

    data_ptr, clone, copy_, fill_, tolist = map(_on_data, ("data_ptr", "clone", "copy_", "fill_", "tolist"))
    __getitem__, __setitem__, share_memory_ = map(_on_data, ("__getitem__", "__setitem__", "share_memory_"))


def storage_for(recorder: Recorder, tensor: torch.Tensor) -> torch.UntypedStorage:
    handle = recorder.handle_of(tensor)
    for known, owner in recorder.storages.values():
        if owner.storage is handle.storage:
            return known
    with recorder.unobserved():
        storage: Any = torch.empty(capacity_of(handle), dtype=torch.uint8, device="meta").untyped_storage()
    storage.__class__, storage.tensor = _Storage, recorder.swap(tensor)
    recorder.storages[storage_identity(storage)] = storage, handle
    return storage  # type: ignore[no-any-return]


def deep_copy(recorder: Recorder, tensor: StandIn, memo: dict[Any, Any]) -> torch.Tensor:
    """Copies keep their originals' strides and offsets, and share memory as those do."""
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol")
    handle, source = recorder.handle_of(tensor), tensor.detach()
    layout, count = handle.layout, capacity_of(handle) // handle.layout.dtype.itemsize
    key = _Storage, handle.storage.place if handle.storage.space else handle.storage
    if layout.has_sign:
        copy = source.clone()
    elif key not in memo and layout.dense and surely_equal(layout.count, count):
        copy = source.clone()
        memo[key] = copy
    else:
        if key not in memo:
            memo[key] = source.as_strided([count], [1], 0).clone()
        memory = memo[key].as_strided([memo[key].numel()], [1], 0).view(layout.dtype)
        copy = memory.as_strided(layout.shape, layout.strides, tensor.storage_offset()).detach()
    if tensor.requires_grad:
        copy.requires_grad_().grad = deepcopy(tensor.grad, memo)
    vars(copy).update(deepcopy(tensor.users_attributes(), memo))
    return copy
