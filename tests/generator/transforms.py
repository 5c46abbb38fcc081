"""Puts a generated program under a function transform, with torchpure inside or outside, and compares the values."""

from functools import partial

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import torchpure
from tests.conformance.judge import require_pure, tensors
from tests.generator.names import ramp
from tests.generator.subjects import captured
from tests.generator.verdicts import SAME, Verdict, refusal_in


def _on_pools(windows, function):
    """A function that writes no argument, as a transform needs. Its results show all that the program did."""

    def run(*pools):
        pools = [pool * 1 for pool in pools]
        results = tensors(function(*windows(*pools))) + pools
        return [result * 1 for result in results if result.is_floating_point() or result.is_complex()]

    return run


def _weights(results):
    return [ramp(*result.shape, dtype=result.dtype) for result in results]


def _loss(function):
    def loss(*pools):
        results = function(*pools)
        return sum((result * result * weight).sum().real for result, weight in zip(results, _weights(results)))

    return loss


def grad(function):
    return lambda *pools: torch.func.grad(_loss(function), tuple(range(len(pools))))(*pools)


def vjp(function):
    def run(*pools):
        results, pull = torch.func.vjp(function, *pools)
        return results, pull(_weights(results))

    return run


def jvp(function):
    return lambda *pools: torch.func.jvp(function, pools, tuple(_weights(pools)))


def vmap(function, randomness="same"):
    return lambda *pools: torch.func.vmap(function, randomness=randomness)(*(torch.stack([p, p + 1]) for p in pools))


def vmap_drawing_apart(function):
    return vmap(function, "different")


def grad_of_vmap(function):
    return grad(vmap(function))


def vmap_of_grad(function):
    return vmap(grad(function))


def second_derivative(function):
    def run(*pools):
        pools = [pool.clone().requires_grad_() for pool in pools]
        first = torch.autograd.grad(_loss(function)(*pools), pools, create_graph=True, materialize_grads=True)
        loss = _loss(lambda: first)()
        if not loss.requires_grad:  # The first derivative is a constant.
            return [torch.zeros_like(pool) for pool in pools]
        return torch.autograd.grad(loss, pools, materialize_grads=True)

    return run


def _seeded(function, pools):
    torch.manual_seed(0)
    return function(*pools)


def _compare(sample, eager, candidate):
    pools = [pool.detach() for pool in sample.load()[0](*sample.sizes)]
    try:
        expected = _seeded(eager, pools)
    except Exception:
        return Verdict("skipped")
    try:
        found = _seeded(candidate, pools)
    except Exception as error:
        if "no second derivative" in str(error):
            return Verdict("declined", "second derivative")
        return refusal_in(error) or Verdict("failed", repr(error))
    tolerance = 1e-3 if sample.rounds else 1e-5
    try:
        for one, other in zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True):
            scale = max(1.0, other.nan_to_num(0, 0, 0).abs().max().item()) if other.numel() else 1.0
            torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        return Verdict("failed", str(error))
    return SAME


def around_functionalize(transform, sample):
    _, windows, function = sample.load()
    eager, candidate = (transform(_on_pools(windows, f)) for f in (function, torchpure.functionalize(function)))
    return _compare(sample, eager, candidate)


def inside_functionalize(transform, sample):
    _, windows, function = sample.load()
    eager = transform(_on_pools(windows, function))
    return _compare(sample, eager, torchpure.functionalize(eager))


def around_program(transform, sample):
    pools, windows, function = sample.load()

    def candidate(*given):
        program = captured(function, windows(*(pool.detach().requires_grad_() * 1 for pool in pools(*sample.sizes))))
        return _seeded(transform(_on_pools(windows, program)), given)

    return _compare(sample, transform(_on_pools(windows, function)), candidate)


def under_make_fx(sample):
    """The graph must be pure too, since the function writes no argument."""
    _, windows, function = sample.load()
    eager = _on_pools(windows, function)

    def candidate(*pools):
        module = make_fx(torchpure.functionalize(eager))(*pools)
        require_pure(module)
        return _seeded(module, pools)

    return _compare(sample, eager, candidate)


def _unless_faulty(subject, transform, sample):
    return Verdict("skipped") if transform.__name__ in sample.faults else subject(transform, sample)


_FUNCTIONAL = (grad, vjp, jvp, vmap, vmap_drawing_apart, grad_of_vmap, vmap_of_grad)
TRANSFORMS = {
    **{f"{t.__name__} of functionalize": partial(_unless_faulty, around_functionalize, t) for t in _FUNCTIONAL},
    **{f"functionalize of {t.__name__}": partial(_unless_faulty, inside_functionalize, t) for t in _FUNCTIONAL},
    "second derivative of functionalize": partial(_unless_faulty, around_functionalize, second_derivative),
    "second derivative of a program": partial(_unless_faulty, around_program, second_derivative),
    "make_fx": under_make_fx,
}
