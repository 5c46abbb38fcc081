"""Control flow in plain Python, with the signatures of PyTorch's operators. Autograd sees through it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchpure._torch import higher_order, patches, pytree
from torchpure._torch.dispatch import forward_mode_is_active, is_batched, transforms_are_active
from torchpure._torch.symbols import Size
from torchpure.layout.layout import Layout, contiguous_strides, inverse_permutation

Function = Callable[..., Any]


def copies_of(items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in items)


def cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, torch.Tensor) and is_batched(predicate):
        return pytree.tree_map(
            partial(torch.where, predicate.reshape(()).bool()), if_true(*operands), if_false(*operands)
        )
    return (if_true if predicate else if_false)(*operands)


def while_loop(test: Function, body: Function, carried: Sequence[Any], shared: Sequence[Any]) -> Any:
    if not test(*carried, *shared):
        return copies_of(carried)
    while True:
        result = body(*carried, *shared)
        carried = pytree.tree_leaves(result)
        if not test(*carried, *shared):
            return result


def scan(body: Function, carried: Sequence[Any], tensors: Sequence[Any], shared: Sequence[Any]) -> Any:
    steps = []
    for index in range(tensors[0].shape[0]):
        items, spec = pytree.tree_flatten(body(*carried, *(tensor[index] for tensor in tensors), *shared))
        carried = items[: len(carried)]
        # A later iteration may write what this one returned.
        steps.append(copies_of(items[len(carried) :]))
    stacks = [None if column[0] is None else torch.stack(column) for column in zip(*steps)]
    return pytree.tree_unflatten([*carried, *stacks], spec)


def map_rows(body: Function, tensors: Sequence[Any], shared: Sequence[Any]) -> Any:
    return scan(body, (), tensors, shared)


PLAIN: dict[Any, Function] = {
    higher_order.cond: cond,
    higher_order.while_loop: while_loop,
    higher_order.scan: scan,
    higher_order.map_impl: map_rows,
}


def _is_traced() -> bool:
    return patches.current_listener() is not None or higher_order.is_tracer(higher_order.current_dispatch_mode())


def differentiable(op: Any, *args: Any) -> Any:
    """An operator on pure bodies. Under a tracer there are no values to branch on, so it stays whole."""
    return (op if _is_traced() else PLAIN[op])(*args)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.operands = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors[count:]]
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in context.operands)
        return None, *gradients, *zeros


def joined(results: list[torch.Tensor], operands: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """PyTorch's operators give a gradient of zero to an operand that the bodies that ran did not use."""
    if transforms_are_active() or forward_mode_is_active() or _is_traced():
        return results
    return _Joined.apply(len(results), *results, *operands)  # type: ignore[no-any-return]


def attention_layout(query: Layout, width: Size) -> Layout:
    """What `flex_attention` returns: its dimensions are in the query's order, but the last is always innermost."""
    shape, order = (*query.shape[:3], width), [*(dim for dim in query.order if dim != 3), 3]
    strides = contiguous_strides([shape[dim] for dim in order])
    return Layout.make(query.dtype, query.device, shape, [strides[index] for index in inverse_permutation(order)])
