"""Programs put together at random keep the laws. scripts/random_programs.py tries thousands more."""

import pytest
from hypothesis import given, settings, strategies as st
from laws.laws import check
from laws.parts import CHOICES, Spec

pytestmark = pytest.mark.slow


def specs(ranks):
    return st.builds(
        Spec, **{part: st.sampled_from(choices) for part, choices in CHOICES.items()}, ranks=st.just(ranks)
    )


@settings(max_examples=30)
@given(specs(ranks=1))
def test_programs_in_one_process(spec):
    check(spec)


@settings(max_examples=10)
@given(specs(ranks=2))
def test_programs_on_two_ranks(spec):
    check(spec)
