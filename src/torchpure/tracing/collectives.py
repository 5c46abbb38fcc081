"""Records each collective that writes as its functional form, a wait and a copy.

Waiting at once keeps eager's order, and is among the schedules that `async_op=True` allows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchpure._torch import OpOverload, distributed
from torchpure.ir.graph import items_in
from torchpure.ops.facts import facts_of
from torchpure.tracing import aliases

if TYPE_CHECKING:
    from torchpure.tracing.recorder import Recorder

Writes = list[tuple[Tensor, Tensor]]
"""Each target with its new value."""


class _Unstatable(Exception):
    """No functional collective takes these arguments."""


def _run(name: str, tensor: Tensor, *args: Any) -> Tensor:
    result: Tensor = distributed.pure("wait_tensor")(distributed.pure(name)(tensor.detach().contiguous(), *args))
    return result


def _name(group: Any) -> Any:
    return distributed.group_of(group).group_name


def _size(group: Any) -> int:
    return int(distributed.group_of(group).size())


def _reduction(boxed: Any) -> str:
    name = distributed.reduction_of(boxed)
    if name == "premul_sum":
        raise _Unstatable
    return name


def _all_reduce(tensors: Sequence[Tensor], group: Any, reduction: Any, *_: Any) -> Writes:
    return [(tensor, _run("all_reduce", tensor, _reduction(reduction), _name(group))) for tensor in tensors]


def _broadcast(tensors: Sequence[Tensor], group: Any, root: int, *_: Any) -> Writes:
    return [(tensor, _run("broadcast", tensor, root, _name(group))) for tensor in tensors]


def _gathered(source: Tensor, group: Any) -> Tensor:
    return _run("all_gather_into_tensor", source.reshape(-1), _size(group), _name(group))


def _all_gather_into_tensor(target: Tensor, source: Tensor, group: Any, *_: Any) -> Writes:
    return [(target, _gathered(source, group).view(target.shape))]


def _all_gather(targets: Sequence[Sequence[Tensor]], sources: Sequence[Tensor], group: Any, *_: Any) -> Writes:
    (pieces,), (source,) = targets, sources
    if any(piece.shape != source.shape for piece in pieces):
        raise _Unstatable
    return list(zip(pieces, _gathered(source, group).view(len(pieces), *source.shape).unbind()))


def _reduce_scatter_tensor(target: Tensor, source: Tensor, group: Any, reduction: Any, *_: Any) -> Writes:
    piece = _run("reduce_scatter_tensor", source.reshape(-1), _reduction(reduction), _size(group), _name(group))
    return [(target, piece.view(target.shape))]


def _reduce_scatter(targets: Sequence[Tensor], sources: Sequence[Sequence[Tensor]], *rest: Any) -> Writes:
    (target,), (pieces,) = targets, sources
    if any(piece.shape != target.shape for piece in pieces):
        raise _Unstatable
    return _reduce_scatter_tensor(target, torch.stack(list(pieces)), *rest)


def _all_to_all_single(target: Tensor, source: Tensor, group: Any, received: Any, sent: Any, *_: Any) -> Writes:
    count = _size(group)
    received, sent = received or [target.shape[0] // count] * count, sent or [source.shape[0] // count] * count
    return [(target, _run("all_to_all_single", source, received, sent, _name(group)).view(target.shape))]


def _functional_in_place(name: str, tensor: Tensor, *args: Any) -> Writes:
    return [(tensor, _run(name, tensor, *args))]


_RULES: dict[str, Callable[..., Writes]] = {
    "c10d::allreduce_": _all_reduce,
    "c10d::allreduce_coalesced_": _all_reduce,
    "c10d::broadcast_": _broadcast,
    "c10d::_allgather_base_": _all_gather_into_tensor,
    "c10d::allgather_": _all_gather,
    "c10d::_reduce_scatter_base_": _reduce_scatter_tensor,
    "c10d::reduce_scatter_": _reduce_scatter,
    "c10d::alltoall_base_": _all_to_all_single,
    "_c10d_functional::all_reduce_": partial(_functional_in_place, "all_reduce"),
    "_c10d_functional::broadcast_": partial(_functional_in_place, "broadcast"),
}
_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")


def _write(recorder: Recorder, rule: Callable[..., Writes], args: Any) -> None:
    """Autograd does not see a collective's write: it changes neither a history nor a version counter."""
    for target, value in rule(*args):
        unseen = aliases.detached(recorder, recorder.handle_of(target))
        unseen.family.versioned = False
        recorder.standin_for(unseen).copy_(value)


def _record(recorder: Recorder, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.name() not in _RULES:
        return _decline(recorder, op, args, kwargs)
    try:
        recorder.redispatch(_write, recorder, _RULES[op.name()], args)
    except _Unstatable:
        return _decline(recorder, op, args, kwargs)
    if op.namespace != "c10d":
        return args[0]
    work = distributed.finished_work(items_in([args[0]], Tensor))
    return (args[0], work) if len(facts_of(op).returns) > 1 else work


def _decline(recorder: Recorder, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return recorder.without_trace(
        op,
        args,
        kwargs,
        f"This call of {op} has no functional form.",
        "Call it outside the captured function, or use all_reduce, all_gather, reduce_scatter, all_to_all_single or "
        "broadcast on pieces of one size.",
    )


COLLECTIVES: dict[Any, Callable[[Recorder, OpOverload, Any, Any], Any]] = {
    op: _record
    for op in distributed.operators()
    if op.namespace == "c10d" or facts_of(op).written or op.name().endswith(_POINT_TO_POINT)
}
