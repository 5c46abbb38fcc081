"""Random programs of views and writes, against eager. `make sweep` runs many more."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.generator.programs import Features, Sample, generate, source_of
from tests.generator.subjects import SUBJECTS
from tests.generator.transforms import TRANSFORMS
from tests.generator.trials import MAIN_SUBJECTS, run
from tests.generator.verdicts import SAME

KINDS = {
    "plain": (Features(), 100),
    "gradients": (Features(gradients=True), 50),
    "subclasses": (Features(subclasses=True), 30),
    "subclass gradients": (Features(gradients=True, subclasses=True), 15),
    "dynamic": (Features(dynamic=True), 15),
    "everything": (Features(True, True, True), 5),
}


def assert_no_mismatch(features, subject, count):
    @settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.randoms(use_true_random=False))
    def matches(random):
        sample = generate(random, features._replace(live="functionalize" in subject and subject in SUBJECTS))
        verdict = run(sample, subject)
        assert verdict.kind != "failed", f"{verdict.detail}\n{sample.source}"

    matches()


@pytest.mark.parametrize("subject", MAIN_SUBJECTS)
@pytest.mark.parametrize("kind", KINDS)
def test_generated_programs_match_eager(kind, subject):
    assert_no_mismatch(KINDS[kind][0], subject, KINDS[kind][1])


@pytest.mark.parametrize("subject", [name for name in SUBJECTS | TRANSFORMS if name not in MAIN_SUBJECTS])
def test_generated_programs_match_eager_with_state_other_sharing_or_a_transform(subject):
    assert_no_mismatch(Features(gradients=True, transformed=subject in TRANSFORMS), subject, 25)


POOL, HISTORY = "ramp(n, m)", "ramp(n, m).requires_grad_() * 1"
COMPLEX = "ramp(n, m, dtype=torch.complex64)"
NO_GRAD = "with torch.no_grad(): "


def case(pool, windows, *lines, dynamic=False):
    """`windows` are the pool's views that are passed in."""
    given = [f"x{index} = pool0{window}" for index, window in enumerate(windows)]
    return Sample(source_of([f"pool0 = {pool}"], given, lines), (4, 3), Features(True, dynamic=dynamic))


HARD_CASES = {
    "foreach on a view": case(HISTORY, ["[..., 1:]"], "torch._foreach_mul_([x0], 2)", "return x0 * 1"),
    "overlapping windows": case(HISTORY, [""], "x0.unfold(1, 2, 1).mul_(2)", "return x0 * 1"),
    "overlapping windows as an argument": case(HISTORY, [".unfold(1, 2, 1)"], "x0.mul_(2)", "return x0 * 1"),
    "overlapping windows and their neighbour": case(HISTORY, [""], "x0.unfold(1, 2, 1).add_(x0[0, 0])", "return x0"),
    "window older than a write": case(HISTORY, ["[1:]"], "t = x0.as_strided([3], [2], 1)", "x0.neg_()", "return t"),
    "read around an input": case(HISTORY, ["[1:]"], "return x0.as_strided([2, 3], [3, 1], 0) * 1"),
    "saved around an input": case(
        HISTORY, ["[..., 1]"], "t = x0.as_strided([3], [1], 2)", "x0.clamp_(-1, 3)", "return t * 1"
    ),
    "read outside a view": case(HISTORY, [""], "return (x0 * 2)[1].as_strided([4], [2], 0) * 1"),
    "window copied onto itself": case(HISTORY, ["[:, 1:]"], "t = x0.as_strided([3], [1])", "t.copy_(t)", "return x0"),
    "window added to itself": case(HISTORY, [""], "t = x0[:, 1:].as_strided([3], [1])", "t.add_(t)", "return x0"),
    "window written with and without a history": case(
        HISTORY, ["[:, 1]"], "t = x0.as_strided([3], [1], 2)", "t.neg_()", "t.detach().zero_()", "return t * 1"
    ),
    "window of a hooked view": case(HISTORY, ["[:, ::2]"], "t = x0[-1]", "hook(t)", "return t.as_strided([2], [2], 0)"),
    "window outside, after writes": case(
        HISTORY, ["[1:]"], "x0.mul_(2)", "t = x0.as_strided([1], [3], 0)", "u = t * 3", "t.fill_(7)", "return u"
    ),
    "hook on a returned view": case(HISTORY, [""], "t = x0[1]", "hook(t)", "return t"),
    "hook, then a write to the argument": case(HISTORY, [""], "hook(x0)", "x0[1].mul_(3)", "return x0 * 2"),
    "write to the argument, then a hook": case(HISTORY, [""], "x0[1].mul_(3)", "hook(x0)", "return x0 * 2"),
    "hook after a write under no_grad": case(
        HISTORY, [""], "y = x0 * 3", "s = y.sum()", NO_GRAD + "y.clamp_(-1, 1)", "hook(y)", "return y + s"
    ),
    "hooked view written from itself": case(HISTORY, [""], "t = (x0 * 3)[1]", "hook(t)", "return t.add_(t)"),
    "write through a hooked view": case(
        HISTORY, [""], "y = x0 * 3", "t = y.t()", "hook(t)", "s = t.sum()", "t.clamp_(-5, 5)", "return y + s"
    ),
    "stale view of a hooked view": case(
        HISTORY, [""], "y = x0 * 3", "t = y[1:]", "u = t[0]", "y.add_(1)", "hook(t)", "return t * 2, u * 3"
    ),
    "hook on a transposed base": case(HISTORY, [""], "y = x0 * 3", "y.t_()", "hook(y)", "y[0].mul_(2)", "return y * 2"),
    "hooked view in a branch": case(
        HISTORY, [""], "t = (x0 * 3)[1]", "hook(t)", "return torch.cond(t.sum() > 0, lambda: t * 2, lambda: t * 3)"
    ),
    "view of a base that is then transposed": case(
        HISTORY, [""], "y = x0 * 2", "t = y[3]", "y.t_()", "t.mul_(3)", "hook(t)", "return t * 2, y * 1"
    ),
    "imaginary part as an operand": case(f"{COMPLEX}.requires_grad_() * 1", ["[1:]"], "x0 -= x0.imag"),
    "detached operand in the target": case(HISTORY, [""], "x0[:, 1:].add_(x0[:, :-1].detach())", "return x0 * 1"),
    "zeros under a negated view": case(
        "torch.zeros(n, 16, dtype=torch.complex64)", [""], "torch._neg_view(x0)[0, 0].fill_(1 + 1j)"
    ),
    "bytes beside a gradient": case(HISTORY, [".view(torch.uint8)[:, 2:]", "[:, ::2]"], "x0.zero_()", "return x1 * 2"),
    "integers over a gradient": case(HISTORY, [".view(torch.int32)", "[1:]"], "x0[0].zero_()", "return x1 * 2"),
    "gradient in a buffer of bytes": case(
        HISTORY,
        [""],
        "buffer = torch.zeros(26, dtype=torch.uint8)",
        "floats = buffer[4:24].view(torch.float32)",
        "floats[:3] = x0[0]",
        "floats[2:] += x0[1]",
        "return floats * 2, buffer",
    ),
    "result of a custom operator": case(HISTORY, [""], "return spread([x0 * 1], None)"),
    "empty view": case(HISTORY, [""], "x0.neg_()", "return x0[:0] * 1"),
    "filling an expanded tensor": case(POOL, [""], "x0[:1].expand_as(x0)[:, 0] = x0.sum()"),
    "squeezing nothing": case(POOL, [""], "x0.squeeze_()"),
    "negated integers as an operand": case(
        "ramp(2, 2)",
        ["[:-1]", "[..., 1]"],
        "for i in range(2): x1[i].mul_(i)",
        "x1.add_(-1)",
        "t = torch._neg_view(x0.view(torch.int32).flip(0))",
        "x0.copy_(t.clone())",
        "x0.mul_(t + 1)",
        "return t",
    ),
    "hook beside an integer write": case(
        HISTORY, [""], "t = x0.view(torch.int32)", "hook(x0)", "t[2:, -1] = x0.sum()", "return x0 * 1"
    ),
    "size that turns out constant": case(
        POOL, [""], "x0[0::4, 1] += 1", "x0[None][:, x0.shape[0] // 2 :].neg_()", dynamic=True
    ),
    "strides of shared inputs": case(
        POOL, ["[1:]", "[..., ::2]"], "x1[-1, x1.shape[1] - 1] += 1", "return x0 * 1", dynamic=True
    ),
    "piece of a slice that can be empty": case(
        POOL, ["[2:]"], "return x0.flip(0).reshape(2, -1)[0, 1::2].clone().unbind(0)[-1]", dynamic=True
    ),
    "subclass tangent": case(f"TwoTensor({POOL}, {POOL}).requires_grad_()", ["[:1]"], "return x0 * 2", dynamic=True),
    "equal strides": case(POOL, [".view(-1)"], "return x0.unfold(0, 2, 1).t() * 1", dynamic=True),
}


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_match_eager(name, subject):
    assert run(HARD_CASES[name], subject) == SAME


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_export_with_the_right_gradient_or_none(name):
    assert run(HARD_CASES[name], "export").kind in ("same", "declined")


TRANSFORMED_CASES = {
    "dropout of a transposed tensor": case(POOL, [".t()"], "return F.dropout(x0), F.dropout(x0, inplace=True)"),
    "write in inference mode": case(POOL, [""], "with torch.inference_mode(): x0.neg_()"),
    "argument transposed in place": case(POOL, [""], "x0.t_().unsqueeze_(0)"),
    "custom Function": case(POOL, [""], "return Scale.apply(x0.add_(1))"),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", TRANSFORMED_CASES)
def test_hard_cases_match_eager_under_a_transform(name, transform):
    assert run(TRANSFORMED_CASES[name], transform).kind in ("same", "skipped")
