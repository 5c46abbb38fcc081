"""Programs whose sizes, scalars or branches depend on values."""

import pytest
import torch

import torchpure
from tests.test_capture import assert_matches, ramp
from tests.test_dynamic_shapes import reloaded
from torchpure import CaptureError


def masked(x):
    picked = x[x > 2]
    picked.mul_(2)
    picked[1:] += 1
    x[x > 3] = 0
    return picked, picked.shape[0]


def counted(x):
    count = (x > 2).sum().item()
    torch._check(count >= 0)
    return torch.ones(count, 2).t() * x.max().item()


def listed(x):
    first, second = (x[:2] > 2).long().tolist()
    return x * first + second, first


def experts(x):
    total = torch.zeros_like(x)
    for expert in range(2):
        (rows,) = torch.where(x.long() % 2 == expert)
        total.index_add_(0, rows, x[rows] * (expert + 2))
    return total


PROGRAMS = [
    masked,
    counted,
    listed,
    experts,
    lambda x: x.gt(2).nonzero(),
    lambda x: x.floor_divide(2).unique(return_counts=True),
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_sizes_and_scalars_follow_the_values(function):
    program = torchpure.capture(function, (ramp(5),))
    exported = torchpure.export(function, (ramp(5),))
    exported.validate()
    loaded = reloaded(exported)
    for scale in (0.0, 0.45, 1.0, 3.0):
        assert_matches(function, ramp(5) * scale, candidate=program)
        torch.testing.assert_close(loaded(ramp(5) * scale), function(ramp(5) * scale))


@pytest.mark.parametrize("function", [masked, counted, experts])
def test_gradients_with_sizes_that_follow_the_values(function):
    def differentiable(x):
        return function(x * 1)

    program = torchpure.capture(differentiable, (ramp(5).requires_grad_(),))
    for candidate in (program, program.compile(lambda module, _: module.forward)):
        for scale in (0.45, 1.0):
            assert_matches(differentiable, (ramp(5) * scale).requires_grad_(), candidate=candidate)


def test_a_check_is_kept_as_an_assertion():
    def function(x):
        torch._check(x.sum().long().item() < 10)
        return x.add_(1)

    for run in (torchpure.capture(function, (ramp(3),)), reloaded(torchpure.export(function, (ramp(3),)))):
        assert run(ramp(3)).tolist() == [2, 3, 4]
        with pytest.raises(RuntimeError, match="assertion failed"):
            run(ramp(3) * 5)


def on_tensor(x):
    x.add_(1)
    if x.sum() > 0:
        return x * 2
    return x


def on_number(x):
    x.add_(1)
    return x * 2 if x.sum().item() > 0 else x


def on_size(x):
    x.add_(1)
    return x * len(x[x > 0])


@pytest.mark.parametrize("function", [on_tensor, on_number, on_size])
def test_a_branch_on_values_is_declined_or_asserted(function):
    with pytest.raises(CaptureError, match=rf"(?s)test_data_dependent.py:\d+, in {function.__name__}.*assume_branches"):
        torchpure.capture(function, (ramp(3),))
    example = ramp(3)
    program = torchpure.capture(function, (example,), assume_branches=True)
    exported = torchpure.export(function, (example,), assume_branches=True)
    assert example.tolist() == [1, 2, 3]
    assert_matches(function, ramp(3) * 2, candidate=program)
    for run in (program, reloaded(exported)):
        other = -ramp(3) * 2
        with pytest.raises(RuntimeError, match="assertion failed"):
            run(other)
        assert other.tolist() == [-2, -4, -6]


def test_branches_on_constants_need_no_option():
    def function(x):
        lengths = torch.tensor([1, 1]).cumsum_(0)
        if lengths[-1] > 1 and torch.equal(lengths, torch.arange(1, 3)):
            return x.split(lengths.tolist())
        return x

    assert_matches(function, ramp(3))


@pytest.mark.parametrize("claim", ["x.max().item() <= 5", "(x <= 5).all()", "not (x > 5).any()"])
def test_an_assert_statement_becomes_an_assertion(claim):
    names = {}
    exec(f"def function(x):\n    assert {claim}\n    return x + 1", names)  # pytest rewrites this file's own asserts.
    program = torchpure.capture(names["function"], (ramp(3),))
    assert program(ramp(3)).tolist() == [2, 3, 4]
    with pytest.raises(RuntimeError, match="assertion failed"):
        program(ramp(3) * 2)


def test_a_branch_that_only_raises_becomes_an_assertion():
    def function(scale):
        if scale.isnan().any():
            raise ValueError("a scale is not a number")
        return torch.distributions.Normal(0, scale, validate_args=True).log_prob(scale)

    program = torchpure.capture(function, (ramp(3),))
    assert_matches(function, ramp(3) * 2, candidate=program)
    with pytest.raises(RuntimeError, match="assertion failed"):
        program(ramp(3) * torch.nan)
    # Newer versions of torch make this assertion themselves, in their own words.
    with pytest.raises(RuntimeError, match=r"assertion failed|satisfy its distribution constraint"):
        program(-ramp(3))
