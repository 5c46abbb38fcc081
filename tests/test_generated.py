"""Random programs of views and writes, against eager. `make sweep` runs many more."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.generator.__main__ import sample_for
from tests.generator.programs import Features, generate
from tests.generator.subjects import SUBJECTS, mismatch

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
        assert mismatch(generate(random, features), subject) is None

    matches()


@pytest.mark.parametrize("seed", [2072, 5720, 10092, 11396, 13415, 20026, 22200, 22843, 23932, 25397, 25616, 25968])
def test_programs_that_once_differed(seed):
    assert mismatch(*sample_for(seed)) is None
