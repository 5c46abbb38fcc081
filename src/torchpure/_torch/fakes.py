"""Fake and meta tensors: the oracle for shapes, and the `val` that consumers read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

__all__ = ["FakeTensor", "FakeTensorMode"]

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
# Entering a fake mode saves and restores flags that all threads share.
LOCK = threading.RLock()


def new_fake_mode(environment: Any = None) -> FakeTensorMode:
    mode: FakeTensorMode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment, static_shapes=True)
    return mode


def new_oracle(environment: Any = None) -> FakeTensorMode:
    mode = new_fake_mode(environment)
    mode.cache_enabled = False  # Only our own memo's misses come here.
    return mode


@cache
def static_oracle() -> FakeTensorMode:
    return new_oracle()


def fake_of(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The constructor's checks take most of its time, so it runs once for each mode and device."""
    models = vars(mode).setdefault("_torchpure_attributes", {})
    if (attributes := models.get(device)) is None:
        attributes = models[device] = vars(FakeTensor(mode, meta, device))
    fake = torch._C.TensorBase._make_subclass(
        FakeTensor, meta, meta.requires_grad, dispatch_device=True, device_for_backend_keys=device
    )
    if mode._allow_unsafe_data_ptr_access:
        torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
    else:
        torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(attributes)
    return fake


@contextmanager
def consulting(mode: FakeTensorMode) -> Iterator[None]:
    """Enters a fake mode, without the traceback that it logs for each error that it passes on."""
    with LOCK:
        disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
        try:
            with mode:
                yield
        finally:
            fake_tensor.log.disabled = disabled


def meta_alias(base: torch.Tensor, dtype: torch.dtype, shape: Any, strides: Any, symbolic: bool) -> torch.Tensor:
    """A meta tensor on another's storage, since passes tell views by their storage."""
    if dtype == base.dtype and not symbolic and not base.is_conj():
        try:
            return base.as_strided(shape, strides, 0)
        except RuntimeError:  # A `reshape` that copies a repeated element needs more room than its operand has.
            pass
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def fake_mode_is_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def mode_of(tensor: torch.Tensor) -> FakeTensorMode | None:
    """Looks through PyTorch's functional wrappers and function transforms."""
    if type(tensor) is torch.nn.Parameter and not torch._is_functional_tensor(tensor):
        return None
    return cast("FakeTensorMode | None", fake_tensor.maybe_get_fake_mode(tensor))
