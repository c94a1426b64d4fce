"""What released versions stored still opens. Never regenerate these folders: add new ones for each format.

Commit 09a282e wrote all but `format-2`. Each expected.json has what it had in memory when it saved, and the losses
and alerts of a run that was never stopped.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import findings, lines
from processes import launch
from release.state import state_of
from release.stored import watched_recipe

from trainkit import Config, DebugTrainer, Trainer
from trainkit.config import Section
from trainkit.run import main

STORED = Path(__file__).with_name("stored")
WATCHED = f"recipe={STORED / 'watched_recipe.py'}"
(FAILURE,) = (f"failures/{path.name}" for path in STORED.glob("failed/failures/*"))


def copy(name):
    shutil.copytree(STORED / name, "run")
    return json.loads(Path("run/expected.json").read_text())


def assert_losses(expected):
    """Up to rounding, since processors differ."""
    assert [row["loss"] for row in lines("run", "metrics.jsonl")] == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
@pytest.mark.parametrize("start", [".", "failures/step-5"])
def test_what_earlier_versions_stored_still_opens(stored, start):
    """Never regenerate these folders: add one for each new format."""
    shutil.copytree(stored, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    mended = [f"recipe={STORED / 'stored_recipe.py'}", "data.faulty=null"]

    assert main([*mended, "replay=run"]) == 1
    assert main([*mended, "replay=run", "refetch=true"]) == 0
    assert main(["report", "run"]) == 0
    assert main([*mended, f"resume=run/{start}", f"max_steps={len(expected)}"]) == 0
    losses = [json.loads(line)["loss"] for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "start", "kind"),
    [("stopped-debug", ".", DebugTrainer), ("two-ranks", ".", Trainer), ("failed", FAILURE, Trainer)],
)
def test_the_state_loads_bit_for_bit(name, start, kind):
    class Loaded(BaseException):
        pass

    class First:
        def on_start(self, run):
            raise Loaded

    expected = copy(name)
    built = watched_recipe.build(Config(data=Section({"faulty": None})))
    built["callbacks"].insert(0, First())
    trainer = kind(**built, config={"resume": f"run/{start}", "max_steps": 200})
    with pytest.raises(Loaded):
        trainer.fit()
    assert state_of(trainer) == expected["state"]


def test_a_stopped_debug_run_resumes_and_the_babysitter_remembers_it():
    expected = copy("stopped-debug")
    assert main([WATCHED, "resume=run", f"max_steps={len(expected['losses'])}"]) == 0
    assert_losses(expected)
    alerts = [[f["code"], f["severity"], f["step"]] for f in findings("run") if f["stage"] == "babysitter"]
    assert alerts == expected["alerts"] != []  # the trouble began before the stop, and is noticed after it
    assert main(["report", "run"]) == 0


def test_a_two_rank_run_resumes_on_two_ranks():
    expected = copy("two-ranks")
    ranks = launch(2, WATCHED, "resume=run", f"max_steps={len(expected['losses'])}")
    assert [rank.code for rank in ranks] == [0, 0], ranks[0].output
    assert_losses(expected)


def test_a_failure_bundle_replays_and_resumes(caplog):
    expected = copy("failed")
    assert main([WATCHED, "replay=run"]) == 1
    assert "Sample 50 has label 7" in caplog.text
    assert main([WATCHED, "replay=run", "data.faulty=null", "refetch=true"]) == 0
    assert main([WATCHED, f"resume=run/{FAILURE}", "data.faulty=null"]) == 0
    assert_losses(expected)
