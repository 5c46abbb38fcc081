"""The collectives of `torch.distributed`, as they reach a dispatch mode."""

from typing import Any

import torch
import torch.distributed

from torchpure._torch import OpOverload

_C: Any = torch._C
NAMESPACES = ("c10d", "_c10d_functional")


def operators() -> list[OpOverload]:
    """Empty where PyTorch was built without `torch.distributed`."""
    names = (name.partition("::") for name in _C._dispatch_get_all_op_names())
    found = [(space, *rest.partition(".")[::2]) for space, _, rest in names if space in NAMESPACES]
    return [getattr(getattr(getattr(torch.ops, space), name), overload or "default") for space, name, overload in found]


def pure(name: str) -> Any:
    return getattr(torch.ops._c10d_functional, name).default


def group_of(boxed: Any) -> Any:
    return _C._distributed_c10d.ProcessGroup.unbox(boxed)


def reduction_of(boxed: Any) -> str:
    """Under the name that functional collectives take."""
    name: str = torch.distributed.ReduceOp.RedOpType(boxed.op()).name
    return name.lower()


def finished_work(result: list[torch.Tensor]) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()
