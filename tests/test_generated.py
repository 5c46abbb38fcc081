"""Random programs of views and writes, against eager. `make sweep` runs many more."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.generator.programs import Features, Sample, generate
from tests.generator.subjects import ACCEPTED, SUBJECTS, outcome

KINDS = {
    "plain": (Features(), 100),
    "gradients": (Features(gradients=True), 50),
    "subclasses": (Features(subclasses=True), 30),
    "subclass gradients": (Features(gradients=True, subclasses=True), 15),
    "dynamic": (Features(dynamic=True), 15),
    "everything": (Features(True, True, True), 5),
}


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("kind", KINDS)
def test_generated_programs_match_eager(kind, subject):
    features, count = KINDS[kind]

    @settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.randoms(use_true_random=False))
    def matches(random):
        assert outcome(generate(random, features), subject) in ACCEPTED

    matches()


POOL, HISTORY = "ramp(n, m)", "ramp(n, m).requires_grad_() * 1"
# name: (pool, its windows that are passed in, the program's lines, whether sizes are dynamic)
HARD_CASES = {
    "foreach on a view": (HISTORY, ["[..., 1:]"], ["torch._foreach_mul_([x0], 2)", "return x0 * 1"], False),
    "overlapping windows": (HISTORY, [""], ["x0.unfold(1, 2, 1).mul_(2)", "return x0 * 1"], False),
    "window older than a write": (
        HISTORY,
        ["[1:]"],
        ["t = x0.as_strided([3], [2], 1)", "x0.neg_()", "return t"],
        False,
    ),
    "read around an input": (HISTORY, ["[1:]"], ["return x0.as_strided([2, 3], [3, 1], 0) * 1"], False),
    "saved around an input": (
        HISTORY,
        ["[..., 1]"],
        ["t = x0.as_strided([3], [1], 2)", "x0.clamp_(-1, 3)", "return t * 1"],
        False,
    ),
    "hook on a returned view": (HISTORY, [""], ["t = x0[1]", "t.register_hook(lambda g: g * 2)", "return t"], False),
    "empty view": (HISTORY, [""], ["x0.neg_()", "return x0[:0] * 1"], False),
    "filling an expanded tensor": (POOL, [""], ["x0[:1].expand_as(x0)[:, 0] = x0.sum()"], False),
    "size that turns out constant": (POOL, [""], ["x0[0::4, 1] += 1", "x0[None][:, x0.shape[0] // 2 :].neg_()"], True),
    "strides of shared inputs": (POOL, ["[1:]", "[..., ::2]"], ["x1[-1, x1.shape[1] - 1] += 1", "return x0 * 1"], True),
    "subclass tangent": (f"TwoTensor({POOL}, {POOL}).requires_grad_()", ["[:1]"], ["return x0 * 2"], True),
    "equal strides": (POOL, [".view(-1)"], ["return x0.unfold(0, 2, 1).t() * 1"], True),
}


@pytest.mark.parametrize("subject", ["capture", "strideless", "functionalize"])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases_match_eager(name, subject):
    pool, windows, lines, dynamic = HARD_CASES[name]
    inputs = f"def inputs(n, m):\n    pool = {pool}\n    return [{', '.join(f'pool{window}' for window in windows)}]\n"
    program = f"def program({', '.join(f'x{index}' for index in range(len(windows)))}):\n    " + "\n    ".join(lines)
    assert outcome(Sample(inputs + program, (4, 3), Features(dynamic=dynamic)), subject) == "same"
