"""Holds the score of scripts/score.py."""

import random

import pytest
import torch
from checks import scoring
from helpers import sampled

from trainkit import Trainer

pytestmark = pytest.mark.slow

# Only time shows these, so it is the Babysitter that names them.
IN_TRAINING = {"meters_keep_the_graph"}
NOT_NAMED = {"head_and_neck_organs", "similar_image_autoencoder"}

FIRST = [name for name in scoring.PATHS if scoring.set_of(name) == "first"]
# A seeded part of the other sets. The script runs them all.
OTHERS = random.Random(0).sample([name for name in scoring.PATHS if name not in {*FIRST, *NOT_NAMED}], 12)


@pytest.mark.parametrize("name", sampled([name for name in FIRST if name in scoring.FAULTS], 10))
def test_a_fault_is_named_with_its_place(name, tmp_path):
    outcome = scoring.run(name, True, 0, tmp_path, train=name in IN_TRAINING)
    assert outcome.when_named() == ("training" if name in IN_TRAINING else "preflight"), outcome.text()
    assert len(outcome.alarms) == 1, outcome.text()


@pytest.mark.parametrize("name", [name for name in OTHERS if name in scoring.FAULTS])
def test_a_fault_of_another_set_is_named(name, tmp_path):
    outcome = scoring.run(name, True, 0, tmp_path)
    assert outcome.when_named(), outcome.text()


@pytest.mark.parametrize("name", sampled(FIRST + OTHERS, 12))
def test_a_correct_program_gets_no_warning(name, tmp_path):
    outcome = scoring.run(name, False, 0, tmp_path)
    assert not outcome.alarms, outcome.text()
    assert not [stage for stage in outcome.report.stages if "could not run" in stage.summary]


@pytest.mark.parametrize(
    "name", ["recurrent_state_not_detached", "lazy_modules_endless_stream", "hf_gpt2_tied_weights", "sparse_embedding"]
)
def test_the_checks_leave_no_trace(name, tmp_path):
    checked = scoring.run(name, False, 0, tmp_path / "debug").trainer.model.state_dict()
    plain = Trainer(**scoring.arguments(name, False, 0, tmp_path / "plain"))
    plain.fit()
    torch.testing.assert_close(plain.model.state_dict(), checked, rtol=0, atol=0)
