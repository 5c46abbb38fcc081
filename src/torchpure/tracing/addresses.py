"""Where a tensor's memory lies, whatever kind of tensor it is."""

from collections.abc import Hashable

import torch

from torchpure._torch import tensors
from torchpure._torch.dispatch import no_function_modes
from torchpure._torch.fakes import FakeTensor
from torchpure._torch.symbols import Size
from torchpure.layout.layout import Layout
from torchpure.layout.windows import Window
from torchpure.tracing.standin import StandIn


def storage_of(tensor: torch.Tensor) -> tuple[Hashable, Size, Size | None]:
    """The address space, the storage's address in it, and its size in bytes if that is known."""
    tensor = tensors.unwrapped(tensor)
    if isinstance(tensor, StandIn):
        own = tensor.recorder.handle_of(tensor).storage
        return own.space or own, own.address, own.capacity
    with no_function_modes():  # A program's guards may run inside a capture.
        if tensors.is_zero_tensor(tensor):
            return id(tensor), 0, None
        storage = tensor.untyped_storage()
    size = storage.nbytes()
    # Storages over one NumPy array overlap, so real memory is told apart by address and not by storage.
    if isinstance(tensor, FakeTensor) or tensors.is_functional(tensor) or tensor.is_meta or not size:
        return tensors.storage_identity(storage), 0, size
    return tensor.device, storage.data_ptr(), size


def identity_of(tensor: torch.Tensor) -> Hashable:
    tensor = tensors.unwrapped(tensor)
    if isinstance(tensor, StandIn):
        return tensor.recorder.handle_of(tensor).storage.identity
    with no_function_modes():
        return None if tensors.is_zero_tensor(tensor) else tensors.storage_identity(tensor.untyped_storage())


def window_of(tensor: torch.Tensor) -> tuple[Hashable, Window]:
    """Under `vmap`, the window of the whole batch."""
    space, address, _ = storage_of(tensor)
    tensor = tensors.unwrapped(tensor)
    return space, Window(Layout.of(tensor), address + tensor.storage_offset() * tensor.dtype.itemsize)
