"""Tensors that a trial run may spoil: copies where nothing else refers to them, else the originals, with a backup."""

from collections.abc import Hashable, Iterable
from typing import Literal

import torch

from torchpure._torch import replay, tensors
from torchpure._torch.fakes import FakeTensor
from torchpure.tracing.structure import Flattener
from torchpure.tracing.subclasses import is_wrapper, take_apart


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a strided window on bytes."""
    if tensor.layout is not torch.strided or isinstance(tensor, FakeTensor) or is_wrapper(type(tensor)):
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def history_of(tensor: torch.Tensor) -> Literal["none", "some", "spoiled"]:
    """Autograd refuses to give the history of some views, such as a `chunk` whose base was written since."""
    try:
        return "none" if tensor.is_leaf else "some"
    except RuntimeError:
        return "spoiled"


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if history_of(tensor) == "none" else None


def is_flattenable(tensor: torch.Tensor) -> bool:
    return is_wrapper(type(tensor)) and tensors.is_traceable_wrapper_subclass(tensor)


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if not is_flattenable(tensor):
        return {}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}  # type: ignore[attr-defined]
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def storage_key(tensor: torch.Tensor) -> Hashable:
    return tensors.storage_identity(tensor.untyped_storage())


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """Writing through this moves no version counter."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def window_on(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    window = torch.empty(0, dtype=like.dtype, device=like.device)
    window.set_(storage, like.storage_offset(), like.shape, like.stride())
    tensors.set_conj(window, like.is_conj())
    tensors.set_neg(window, like.is_neg())
    return window


def same_bytes(first: torch.UntypedStorage, second: torch.UntypedStorage) -> bool:
    one, other = bytes_of(first), bytes_of(second)
    if first.nbytes() == second.nbytes() > 4096 and not (len(one) | first.data_ptr() | second.data_ptr()) % 8:
        one, other = one.view(torch.int64), other.view(torch.int64)  # Eight times as fast.
    return torch.equal(one, other)


class Memory:
    """One of the user's storages."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.dtype = name, tensor.dtype
        self.original = self.before = self.current = tensor.untyped_storage()

    @property
    def key(self) -> Hashable:
        return tensors.storage_identity(self.current)

    def back_up(self) -> None:
        """From now on, runs work in the original."""
        if self.before is self.original:
            self.before = self.original.clone()

    def lend(self) -> None:
        self.current = self.original.clone() if self.before is self.original else self.original

    def contents(self) -> torch.UntypedStorage:
        """As they are now, in memory that no run writes."""
        if same_bytes(self.current, self.before):
            return self.before
        return self.current.clone() if self.current is self.original else self.current

    def restore(self) -> None:
        if self.current is self.original and not same_bytes(self.original, self.before):
            if self.original.nbytes() != self.before.nbytes():
                self.original.resize_(self.before.nbytes())
            bytes_of(self.original).copy_(bytes_of(self.before))


class Kept:
    """A leaf that runs use as it is, since optimizers and compiled code know it by its identity."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.requires_grad, self.gradient = tensor, tensor.requires_grad, tensor.grad
        self.data = tensors.get_data(tensor) if has_memory(tensor) else None
        self.version, self.hooks = tensors.version_of(tensor), replay.saved_hooks(tensor)

    def restore(self) -> None:
        tensor = self.tensor
        if not tensor.is_leaf:
            tensor.detach_()
        if self.data is not None:
            tensors.set_data(tensor, self.data)
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if tensor.grad is not self.gradient:
            tensor.grad = self.gradient
        if self.version is not None:
            tensors.restore_version(tensor, self.version)
        replay.restore_hooks(tensor, self.hooks)


def can_keep(tensor: torch.Tensor) -> bool:
    """History cannot be taken back from a view or from a tensor that has some."""
    restorable = has_memory(tensor) or is_wrapper(type(tensor))
    return restorable and history_of(tensor) == "none" and tensors.base_of(tensor) is tensor


class Copies:
    """For one run: a tensor for each of the user's, with the same layout, sharing and place in autograd."""

    def __init__(self, memories: dict[Hashable, Memory], kept: Iterable[torch.Tensor]) -> None:
        self.memories = memories
        self.made = {id(tensor): (tensor, tensor) for tensor in kept}
        self.counters: dict[Hashable, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        """For each storage, a tensor and its copy for each version counter."""
        for tensor, _ in self.made.values():
            if has_memory(tensor):
                self.counters.setdefault(storage_key(tensor), []).append((tensor, tensor))
        self.sources: dict[int, torch.Tensor] = {}
        """For a copy with a history, by its id: the leaf where its gradient arrives."""

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self.made:
            with torch.inference_mode(tensor.is_inference()):  # Leaving inference mode turns gradients on.
                copy = self._view(tensor)
                copy = self._own(tensor) if copy is None else copy
            self.made[id(tensor)] = tensor, copy
            for name, value in vars(tensor).items():
                vars(copy).setdefault(name, value)
            if (gradient := gradient_of(tensor)) is not None:
                copy.grad = self.of(gradient)
        return self.made[id(tensor)][1]

    def source_of(self, copy: torch.Tensor) -> torch.Tensor:
        return self.sources.get(id(copy), copy)

    def _view(self, tensor: torch.Tensor) -> torch.Tensor | None:
        base = tensor if history_of(tensor) == "spoiled" else tensors.base_of(tensor)
        if base is tensor or base.requires_grad != tensor.requires_grad:
            return None
        if has_memory(tensor) and not (has_memory(base) and storage_key(base) == storage_key(tensor)):
            return None
        view = replay.replay_view(tensor, self.of(base))
        if view is not None:
            view = view if type(view) is type(tensor) else view.as_subclass(type(tensor))
            self.sources[id(view)] = self.source_of(self.of(base))
        return view

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self._detached(tensor)
        if not tensor.requires_grad:
            return copy
        if history_of(tensor) != "none":
            source = self._detached(tensor).requires_grad_()
            computed: torch.Tensor = _WithHistory.apply(source, [copy])
            self.sources[id(computed)] = source
            return computed
        copy.requires_grad_()
        on_gradient, on_accumulation = tensors.hooks_of(tensor)
        for hook in on_gradient:
            copy.register_hook(hook)
        for hook in on_accumulation:
            copy.register_post_accumulate_grad_hook(hook)
        return copy

    def _window(self, tensor: torch.Tensor) -> torch.Tensor:
        """After `detach` or a dtype view, tensors share a version counter with no base to show for it."""
        window = window_on(self.memories[storage_key(tensor)].current, tensor)
        earlier = self.counters.setdefault(storage_key(tensor), [])
        for original, other in earlier:
            if replay.share_version(tensor, original):
                alias = other.detach()
                tensors.set_data(alias, window)
                return alias
        earlier.append((tensor, window.detach()))
        return window

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        if has_memory(tensor):
            return replay.as_kind(type(tensor), self._window(tensor))
        if not is_flattenable(tensor):
            return tensor.detach().clone()
        flatten = Flattener()
        structure = take_apart(tensor, "", flatten)
        leaves = (self.of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in flatten.leaves)
        wrapper: torch.Tensor = structure.build(leaves, ())
        return wrapper


class _WithHistory(torch.autograd.Function):
    """Makes a tensor a non-leaf that is no view. The list hides it from autograd."""

    @staticmethod
    def forward(ctx: object, source: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0]

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
