"""The dispatcher's thread-local state: modes, excluded keys and function transforms."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._functorch import autograd_function
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_C: Any = torch._C
_AUTOGRAD = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.AutogradNestedTensor)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
)
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)
_MODES = DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.PythonTLSSnapshot)
_INFERENCE_INCLUDED = DispatchKeySet(DispatchKey.BackendSelect)
_ORDINARY_INCLUDED = _INFERENCE_INCLUDED.add(DispatchKey.ADInplaceOrView)
with _C._ForceDispatchKeyGuard(_ORDINARY_INCLUDED, DispatchKeySet(DispatchKey.Undefined)), _C._DisableAutocast():
    _EVERY_AUTOCAST = _C._dispatch_tls_local_exclude_set()  # `DispatchKey` does not list them all.

autocast_is_on = _C._is_any_autocast_enabled
no_autocast = _C._DisableAutocast
no_function_modes = _C.DisableTorchFunction
no_dispatch = _C._DisableTorchDispatch
transforms_are_active = _C._are_functorch_transforms_active
is_transformed = _functorch.is_functorch_wrapped_tensor
is_batched = _functorch.is_batchedtensor
is_batched_by_autograd = _C._functorch.is_legacy_batchedtensor
"""As by `is_grads_batched`, which has a `vmap` of its own."""
outlived_its_transform = _C._functorch.is_dead_tensor_wrapper
custom_function_call = autograd_function.custom_function_call
"""Takes a custom Function down through the transforms, to its own `apply`."""
set_grad_enabled = _C._set_grad_enabled
count_dispatch_modes = _C._len_torch_dispatch_stack
count_function_modes = _C._len_torch_function_stack
without_bookkeeping = _C._AutoDispatchBelowADInplaceOrView
"""Skips autograd, the tracking of views, and version counters."""
subclass_functions_are_on = _C._is_torch_function_enabled


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that neither imports Dynamo nor touches flags that threads share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()


def below_autograd() -> AbstractContextManager[None]:
    """Skips autograd, so that composite operators reach a mode whole."""
    guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_AUTOGRAD)
    return guard


def with_autograd() -> AbstractContextManager[None]:
    """Undoes `below_autograd`."""
    excluded = _C._dispatch_tls_local_exclude_set()
    excluded = (
        excluded.remove(DispatchKey.ADInplaceOrView) if torch.is_inference_mode_enabled() else excluded - _AUTOGRAD
    )
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)
    return guard


def came_through_dispatcher() -> bool:
    """In a mode: false for the `detach` by which autograd copies a tensor that it saves."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.PythonTLSSnapshot))


def inside_composite(autocast: DispatchKeySet | None) -> AbstractContextManager[None]:
    """In a mode: turns on again the keys that eager has on while it runs a composite's body."""
    excluded = _C._dispatch_tls_local_exclude_set() - _MODES
    for key in (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor):
        excluded = excluded.remove(key)
    if autocast is not None:
        excluded = (excluded - _AUTOCAST) | (autocast & _AUTOCAST)
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded)
    return guard


def autocast_keys() -> DispatchKeySet | None:
    """What `inside_composite` needs in order to restore autocast, if that is on."""
    return _C._dispatch_tls_local_exclude_set() if autocast_is_on() else None


def forward_mode_is_active() -> bool:
    return forward_ad._current_level >= 0


def vmap_randomness() -> frozenset[str]:
    """The setting of each active `vmap`."""
    layers = (
        layer for layer in _functorch.get_interpreter_stack() or () if layer.key() == _functorch.TransformType.Vmap
    )
    return frozenset(_functorch.CVmapInterpreterPtr(layer).randomness().name.lower() for layer in layers)


def is_under_transform() -> bool:
    """Whether a function transform or forward-mode differentiation is active."""
    return transforms_are_active() or forward_mode_is_active()


@dataclass(frozen=True, slots=True)
class Surroundings:
    """The modes, function transforms and dispatch keys under which a thread runs."""

    dispatch_modes: list[Any]
    function_modes: list[Any]
    layers: list[Any]
    function_state: Any
    included: DispatchKeySet
    excluded: DispatchKeySet

    @staticmethod
    def now() -> Surroundings:
        layers = [_functorch.pop_dynamic_layer_stack() for _ in range(_functorch.get_dynamic_layer_stack_depth())]
        layers.reverse()
        for layer in layers:
            _functorch.push_dynamic_layer_stack(layer)
        return Surroundings(
            [_C._get_dispatch_stack_at(index) for index in range(count_dispatch_modes())],
            [_C._get_function_stack_at(index) for index in range(count_function_modes())],
            layers,
            _C._get_torch_function_state(),
            _C._dispatch_tls_local_include_set(),
            _C._dispatch_tls_local_exclude_set(),
        )

    def cleared(self) -> Surroundings:
        """The same default device and autocast, with every tracer and transform gone."""
        inference = torch.is_inference_mode_enabled()
        excluded = self.excluded & _EVERY_AUTOCAST
        return Surroundings(
            [],
            [mode for mode in self.function_modes if isinstance(mode, DeviceContext)],
            [],
            _C._TorchFunctionState.ENABLED,
            _INFERENCE_INCLUDED if inference else _ORDINARY_INCLUDED,
            excluded | _AUTOGRAD.remove(DispatchKey.ADInplaceOrView) if inference else excluded,
        )

    def without_users_modes(self) -> list[Any]:
        return [mode for mode in self.function_modes if not _is_users(mode)]

    def bare(self) -> Surroundings:
        """Cleared, and without a default device or autocast."""
        cleared = self.cleared()
        return replace(cleared, function_modes=[], excluded=cleared.excluded | _EVERY_AUTOCAST)

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = Surroundings.now()
        with _C._PreserveDispatchKeyGuard():
            self._install()
            try:
                with _C._ForceDispatchKeyGuard(self.included, self.excluded):
                    yield
            finally:
                before._install()

    def _install(self) -> None:
        for _ in range(count_dispatch_modes()):
            _C._pop_torch_dispatch_stack(None)
        for _ in range(count_function_modes()):
            _C._pop_torch_function_stack()
        for _ in range(_functorch.get_dynamic_layer_stack_depth()):
            _functorch.pop_dynamic_layer_stack()
        for mode in self.dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
        for mode in self.function_modes:
            _C._push_on_torch_function_stack(mode)
        for layer in self.layers:
            _functorch.push_dynamic_layer_stack(layer)
        _C._set_torch_function_state(self.function_state)


def undisturbed() -> AbstractContextManager[None]:
    """Runs a block as plain eager code, whatever is tracing or transforming the caller."""
    return Surroundings.now().bare().entered()


def without_transforms() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack() if transforms_are_active() else nullcontext()


def without_dispatch_modes() -> AbstractContextManager[None]:
    """For work on a capture's own symbols, which a tracer around the call would try to record."""
    return replace(Surroundings.now(), dispatch_modes=[]).entered()


def autocast_keeps_casts() -> bool:
    """It does until the outermost region ends."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_cache_enabled()


def autocast_settings() -> dict[str, torch.dtype]:
    devices = ("cpu", "cuda", "xpu", "mps")
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


def _is_users(mode: object) -> bool:
    return not type(mode).__module__.startswith(("torch.", "torchpure."))


def users_function_modes() -> list[Any]:
    modes = (_C._get_function_stack_at(index) for index in range(count_function_modes()))
    return [mode for mode in modes if _is_users(mode)]


def has_no_tracers() -> bool:
    """Whether no mode or transform is active."""
    return not (
        count_function_modes() or count_dispatch_modes() or transforms_are_active() or forward_ad._current_level >= 0
    )


def settings_checker() -> Callable[[], bool]:
    """Compares grad mode, autocast, the default dtype and the like with the present ones, in C++."""
    check: Callable[[], bool] = _C._dynamo.guards.GlobalStateGuard().check
    return check


def python_bindings(name: str) -> list[Any]:
    """The functions and methods, written in C++, that may call an operator of this name."""
    found = (getattr(owner, name, None) for owner in (_C.TensorBase, _C._VariableFunctions, _C._nn))
    special = (getattr(owner, name, None) for owner in (_C._linalg, _C._special, _C._fft))
    return [binding for binding in (*found, *special) if callable(binding)]
