"""What autograd keeps private: who holds a tensor, a node's hooks, and the inside of checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import checkpoint

_C: Any = torch._C
CheckpointHooks: type = checkpoint._checkpoint_hook
RecomputationHooks: type = checkpoint._recomputation_hook
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
"""During a backward pass: whether it was started with `retain_graph`."""


def without_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """A compiled function may call `backward()`, and Dynamo would then trace whatever Python that runs."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Sets aside the hooks of the blocks that the thread is in."""
    outer = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        outer.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(outer):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def is_held(tensor: torch.Tensor) -> bool:
    """Whether C++ refers to the tensor, as a node does that has saved it."""
    return bool(tensor._use_count() > 1)


def node_hooks(node: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dictionaries that hold the Python hooks which run before a node and after it, present and future."""
    handles = [node.register_prehook(lambda *_: None), node.register_hook(lambda *_: None)]
    before, after = (handle.hooks_dict_ref() for handle in handles)
    for handle in handles:
        handle.remove()
    return before, after


def is_multi_gradient_hook(hook: Any) -> bool:
    """It asks the engine about the nodes that it was registered with."""
    return "_will_engine_execute_node" in getattr(getattr(hook, "__code__", None), "co_names", ())


def saves_first_operand(node: Any) -> bool:
    return hasattr(type(node), "_saved_self")
