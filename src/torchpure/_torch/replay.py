"""Makes a tensor again elsewhere, and takes back what autograd attached to one."""

from typing import Any

import torch

from torchpure._torch.tensors import restore_version

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def replay_view(view: torch.Tensor, base: torch.Tensor) -> torch.Tensor | None:
    """The same view of another base, if that has the layout of its own."""
    replayed: torch.Tensor | None = view._view_func(base)  # type: ignore[attr-defined]
    return replayed


def as_kind(kind: type, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if kind is torch.Tensor else torch.Tensor._make_subclass(kind, tensor)


def is_compiler_mark(attribute: object) -> bool:
    """Dynamo leaves notes on the tensors and modules that it compiles."""
    return isinstance(attribute, str) and attribute.startswith("_dynamo_")


def saved_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    return [dict(getattr(tensor, name) or {}) for name in _HOOK_TABLES]


def restore_hooks(tensor: torch.Tensor, saved: list[dict[int, Any]]) -> None:
    for name, hooks in zip(_HOOK_TABLES, saved):
        if (table := getattr(tensor, name)) is not None:
            table.clear()
            table.update(hooks)


def share_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_inference() or second.is_inference() or (version := first._version) != second._version:
        return False
    torch.autograd.graph.increment_version(first)
    shared = second._version != version
    restore_version(first, version)
    return bool(shared)
