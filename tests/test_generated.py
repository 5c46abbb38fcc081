"""Random programs of views and writes, against eager. `make sweep` runs many more."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.generator.programs import Features, generate
from tests.generator.subjects import SUBJECTS
from tests.generator.transforms import TRANSFORMS
from tests.generator.trials import MAIN_SUBJECTS, run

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
