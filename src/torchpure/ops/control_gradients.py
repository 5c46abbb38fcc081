"""The backward pass of each branch and loop, as branches and loops. Bodies are pure, and are run again."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchpure._torch import higher_order, pytree
from torchpure._torch.symbols import surely_equal

Function = Callable[..., Any]


def _is_floating(item: Any) -> bool:
    return isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())


def _shaped(gradient: Tensor, output: Tensor) -> Tensor:
    """A gradient has a branch's sizes only in that branch. `reshape` would claim so for the whole graph."""
    for dim, (size, wanted) in enumerate(zip(gradient.shape, output.shape)):
        if not surely_equal(size, wanted):
            gradient = gradient.index_select(dim, torch.arange(wanted, device=gradient.device))
    return gradient


def pull_back(function: Function, inputs: Sequence[Any], wanted: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    """The gradient of each wanted input, given one or None for each output."""
    with torch.enable_grad():
        leaves = [item.detach() if isinstance(item, Tensor) else item for item in inputs]
        targets = [leaf.requires_grad_() for leaf in compress(leaves, wanted)]
        pairs = zip(function(*leaves), gradients)
        roots = [pair for pair in pairs if _is_floating(pair[0]) and pair[0].requires_grad and pair[1] is not None]
        found: Sequence[Any] = [None] * len(targets)
        if roots and targets:
            outputs, given = zip(*roots)
            found = torch.autograd.grad(
                outputs, targets, list(map(_shaped, given, outputs, strict=False)), allow_unused=True
            )
    # A gradient may be one that was given, or another input's too.
    return [torch.zeros_like(target) if new is None else new.clone() for target, new in zip(targets, found)]


def _cond(args: Sequence[Any], wanted: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    predicate, *functions, operands = args
    first, second = (
        lambda function=function: pull_back(function, operands, wanted[-1], gradients) for function in functions
    )
    return list(higher_order.cond(predicate, first, second, ()))


def _scan(args: Sequence[Any], wanted: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    body, carried, tensors, shared = args
    _, of_carried, of_tensors, of_shared = wanted
    count, floating = len(carried), list(map(_is_floating, carried))

    def remember(*items: Any) -> Any:
        return *body(*items, *shared)[:count], *items[:count]

    earlier = higher_order.scan(remember, list(carried), list(tensors), ())[count:] if count else []
    totals = [*compress(gradients, floating), *map(torch.zeros_like, compress(shared, of_shared))]
    flowing, running, inputs = sum(floating), len(totals), count + len(tensors)

    def step_back(*items: Any) -> Any:
        of_next, sums, rows = iter(items[:flowing]), items[flowing:running], items[running:]
        given = [*(next(of_next) if flag else None for flag in floating), *rows[inputs:]]
        found = pull_back(body, [*rows[:inputs], *shared], [*floating, *of_tensors, *of_shared], given)
        end = flowing + sum(of_tensors)
        return *found[:flowing], *map(torch.add, sums, found[end:], strict=False), *found[flowing:end]

    backwards = [tensor.flip(0) for tensor in (*earlier, *tensors, *gradients[count:])]
    results = higher_order.scan(step_back, totals, backwards, ())
    of_initial = compress(results[:flowing], compress(of_carried, floating))
    return [*of_initial, *(stack.flip(0) for stack in results[running:]), *results[flowing:running]]


def _map(args: Sequence[Any], wanted: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    return _scan((args[0], (), *args[1:]), (False, (), *wanted[1:]), gradients)


def _while_loop(args: Sequence[Any], wanted: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """Once its iterations are counted, the loop is a scan."""
    test, body, carried, shared = args
    of_carried, of_shared = wanted[2:]
    count, *_ = higher_order.while_loop(
        lambda _, *items: test(*items, *shared),
        lambda count, *items: (count + 1, *body(*items, *shared)),
        (torch.zeros((), dtype=torch.int64), *carried),  # type: ignore[arg-type]
        (),
    )

    def iterate(*items: Any) -> Any:
        return body(*items[: len(carried)], *items[len(carried) + 1 :])

    def entered() -> list[Any]:
        steps = [torch.arange(count.item())]
        return _scan((iterate, carried, steps, shared), (False, of_carried, [False], of_shared), gradients)

    def skipped() -> list[Any]:
        return [*map(torch.clone, compress(gradients, of_carried)), *map(torch.zeros_like, compress(shared, of_shared))]

    return list(higher_order.cond(count > 0, entered, skipped, ()))


RULES: dict[Any, Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]] = {
    higher_order.cond: _cond,
    higher_order.scan: _scan,
    higher_order.map_impl: _map,
    higher_order.while_loop: _while_loop,
}
"""Each takes the arguments, a flag for each of them, and the results' gradients. Returns the flagged gradients."""


class _Control(torch.autograd.Function):
    runs_unobserved = True

    @staticmethod
    def forward(context: Any, op: Any, spec: Any, *items: Any) -> Any:
        context.op, context.spec, context.items = op, spec, items
        return tuple(op(*pytree.tree_unflatten(items, spec)))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        wanted = context.needs_input_grad[2:]
        args, flags = (pytree.tree_unflatten(items, context.spec) for items in (context.items, wanted))
        found = iter(RULES[context.op](args, flags, gradients))
        return None, None, *(next(found) if flag else None for flag in wanted)


def with_backward(op: Any, *args: Any) -> Any:
    """Calls the operator, and gives it the backward pass of its rule."""
    items, spec = pytree.tree_flatten(args)
    return _Control.apply(op, spec, *items)
