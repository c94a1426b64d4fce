"""The real libraries, offline and on files. They keep global state, so each test that uses them has its own process."""

import json
import os
import random
import shutil
import signal
import struct
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from accelerate import tracking
from helpers import assert_same_run, findings, linear
from processes import Process, start_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from trainkit import DebugTrainer, Interrupted, PreflightError, SettingsError, TrainingFailure

BOTH = ["wandb", "mlflow"]
FINISHED, FAILED, KILLED, RUNNING = 3, 4, 5, 1  # as MLflow's files have them


def offline(**more):
    """With all of wandb's folders in the test's own."""
    folders = {f"WANDB_{kind}_DIR": Path(kind.lower()).absolute() for kind in ("CACHE", "CONFIG", "DATA")}
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    return {"WANDB_MODE": "offline"} | quiet | folders | more


def in_process(function, *arguments, **env):
    return Process(function, *arguments, env=offline(**env)).wait().result


def make(*callbacks, **config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
    config = {"run_dir": "run", "max_steps": 7, "log_every": 2, "trackers": BOTH, "seed": 0} | config
    parts = {"val_loader": [(torch.ones(2, 4), torch.tensor([0, 1]))], "callbacks": callbacks}
    return linear(model=model, config=config, **parts)


class At:
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, metrics):
        if run.step == self.step:
            self.action(run)


class Stored:
    """The files of one run in MLflow's store."""

    def __init__(self, run_dir="run", store="mlruns"):
        [self.path] = Path(store).glob(f"*/{json.loads(Path(run_dir, 'trackers.json').read_text())['mlflow']}")
        self.status = yaml.safe_load(self.read("meta.yaml"))["status"]

    def read(self, name):
        return (self.path / name).read_text()

    def points(self, name):
        rows = map(str.split, self.read(f"metrics/{name}").splitlines())
        return [(int(row[2]), float(row[1])) for row in rows]

    def steps(self, name):
        return [step for step, _ in self.points(name)]


def wandb_attempts(folder="run"):
    """What each offline folder holds. Its file is a LevelDB log of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    attempts = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, pending, attempt = path.read_bytes(), 7, b"", {"rows": [], "config": {}, "summary": {}}
        while at + 7 <= len(data):
            if (left := -at % 32768) < 7:
                at += left
            _, length, part = struct.unpack_from("<IHB", data, at)
            pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
            if part in (1, 4):  # a whole record, or its last part
                record, pending = Record.FromString(pending), b""
                attempt["config"] |= values(record.config.update)
                attempt["summary"] |= values(record.summary.update)
                if record.HasField("history"):
                    attempt["rows"].append(values(record.history.item))
                if record.HasField("run"):
                    attempt |= {"id": record.run.run_id, "project": record.run.project}
                if record.HasField("exit"):
                    attempt["exit"] = record.exit.exit_code
        attempts.append(attempt)
    return attempts


def column(attempt, name):
    return [(row["step"], row[name]) for row in attempt["rows"] if name in row]


class Logs:
    def on_step(self, run, metrics):
        if run.step == 4:
            run.log({"mAP@50": torch.tensor(0.5), "loss/kl": 1, "a*b/c": 2, "a*b": 3}, run.step)
            run.log({"earlier": 2}, 1)
            run.log_image("val/sample", torch.zeros(3, 8, 8))

    def on_validation(self, run, metrics):
        metrics["val/own"] = 0.25

    def on_end(self, run):
        run.log_text("answer", "a < b")

    def on_failure(self, run, findings):
        run.log_text("last words", findings[0].code)


def train_with_and_without():
    make(Logs(), run_dir="plain", trackers=[]).fit()
    (trainer := make(Logs())).fit()
    assert [name for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE") if name in os.environ] == []
    return [(row["step"], row["loss"]) for row in trainer.history if row["step"] in (1, 2, 4, 6, 7)], wandb_attempts()


@pytest.mark.slow
def test_both_store_the_run_and_leave_it_as_it_was():
    losses, [wandb] = in_process(train_with_and_without)
    assert_same_run("plain", "run")
    assert findings("run") == []
    mlflow = Stored()
    assert mlflow.points("loss") == column(wandb, "loss") == losses
    assert mlflow.points("val/own") == column(wandb, "val/own") == [(6, 0.25), (7, 0.25)]
    assert mlflow.points("val/loss") == column(wandb, "val/loss") and mlflow.steps("val/loss") == [6, 7]
    assert mlflow.points("mAP_50") == column(wandb, "mAP@50") == [(4, 0.5)]
    assert [mlflow.points(key) for key in ("loss.kl", "a_b/c", "a_b_")] == [[(4, 1)], [(4, 2)], [(4, 3)]]
    assert mlflow.points("earlier") == column(wandb, "earlier") == [(1, 2)]
    assert (mlflow.status, mlflow.read("params/checkpoint.keep")) == (FINISHED, "3")
    assert (wandb["exit"], wandb["project"], wandb["config"]["max_steps"]) == (0, "trainkit", 7)
    assert mlflow.read("artifacts/text/answer/step-00000007.txt") == "a < b"
    assert list(mlflow.path.glob("artifacts/images/*sample*.png"))
    media = Path("run/wandb/latest-run/files/media")
    assert list(media.glob("images/val/sample*.png")) and "a &lt; b" in next(media.glob("html/answer*")).read_text()


def train_until_killed():
    make(At(5, lambda run: os.kill(os.getpid(), signal.SIGKILL)), resume="auto", checkpoint={"every": 3}).fit()


def resume_in_every_way():
    with pytest.raises(Interrupted):
        make(At(6, lambda run: os.kill(os.getpid(), signal.SIGTERM)), resume="auto").fit()
    assert Stored().status == KILLED
    time.sleep(1)  # wandb names an offline folder by the second
    with pytest.raises(TrainingFailure):
        make(At(9, lambda run: 1 / 0), Logs(), resume="run", run_dir=None, max_steps=12).fit()
    assert Stored().status == FAILED
    only = {"max_steps": 12, "trackers": ["mlflow"]}
    make(resume=str(next(Path("run/failures").glob("step-*"))), run_dir=None, **only).fit()
    make(resume=str(min(Path("run/checkpoints").glob("step-*"))), run_dir="fork", **only).fit()
    return wandb_attempts()


@pytest.mark.slow
def test_a_resume_continues_the_tracked_run_however_it_ended():
    assert Process(train_until_killed, env=offline()).wait().code == -signal.SIGKILL
    killed, ids = Stored(), json.loads(Path("run/trackers.json").read_text())
    assert (killed.status, killed.steps("loss")) == (RUNNING, [1, 2, 4])
    *_, interrupted, failed = in_process(resume_in_every_way)
    assert (interrupted["id"], interrupted["exit"]) == (ids["wandb"], 255)
    assert (failed["id"], failed["exit"], failed["config"]["max_steps"]) == (ids["wandb"], 1, 12)
    assert "exception" in failed["summary"]["finding_codes"]
    mlflow = Stored()
    assert (mlflow.path, mlflow.status, mlflow.steps("loss")) == (killed.path, FINISHED, [1, 2, 4, 6, 8, 9, 10, 12])
    assert (mlflow.read("params/max_steps"), mlflow.read("tags/changed.max_steps")) == ("7", "12")
    assert "ZeroDivisionError" in mlflow.read("artifacts/findings.txt")
    assert mlflow.read("artifacts/text/last words/step-00000009.txt") == "exception"
    assert Stored("fork").path != mlflow.path and Stored("fork").points("loss")[-1] == mlflow.points("loss")[-1]


def train_in_the_users_runs():
    import mlflow
    import wandb

    with wandb.init(config={"seed": "mine"}) as own, mlflow.start_run() as active:
        mlflow.log_param("seed", "mine")
        make(At(4, lambda run: own.log({"mine": 1}, step=run.step))).fit()
        assert wandb.run is own and mlflow.active_run() is active and Stored(store="store").status == RUNNING
        assert own.config["seed"] == "mine"
    make(run_dir="next").fit()
    names = [run.info.run_name for run in mlflow.search_runs(experiment_names=["theirs"], output_format="list")]
    assert len(names) == 2 and "next" in names
    return wandb_attempts("."), wandb_attempts("next")


@pytest.mark.slow
def test_the_users_own_runs_and_variables_are_used():
    env = {"MLFLOW_TRACKING_URI": Path("store").absolute().as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    [own], [later] = in_process(train_in_the_users_runs, MLFLOW_EXPERIMENT_NAME="theirs", WANDB_PROJECT="p", **env)
    assert len(column(own, "loss")) == 5 and column(own, "mine") == [(4, 1)] and later["project"] == "p"
    assert Stored(store="store").steps("loss") == [1, 2, 4, 6, 7] and not Path("mlruns").exists()
    assert findings("run") == []


def lose_the_store_and_fail_preflight():
    only = {"trackers": ["mlflow", "tensorboard"]}
    make(At(3, lambda run: shutil.rmtree(Stored().path)), Logs(), **only).fit()
    make(resume="run", max_steps=8, **only).fit()
    broken = linear(torch.full((24, 4), torch.nan), kind=DebugTrainer, config={"run_dir": "broken"} | only)
    with pytest.raises(PreflightError) as raised:
        broken.fit()
    return raised.value.findings[0].code


@pytest.mark.slow
def test_a_store_that_is_lost_and_a_run_that_preflight_stops():
    code = in_process(lose_the_store_and_fail_preflight)
    assert [(found["code"], found["where"]) for found in findings("run", "warning")] == [("tracker-failed", ["mlflow"])]
    assert Stored().steps("loss") == [8]
    events = EventAccumulator("run/trackers/tensorboard/trainkit").Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 4, 6, 7, 8] and events.Images("val/sample")
    assert Stored("broken").status == FAILED and code in Stored("broken").read("tags/finding_codes")


def fail_on_the_second_rank(lingers):
    try:
        make(At(5, lambda run: 1 / run.is_main), Logs()).fit()
    except TrainingFailure:
        time.sleep(60 * lingers)  # the first rank then waits in its collective, as it does on GPUs


@pytest.mark.slow
@pytest.mark.parametrize("lingers", [False, True])
def test_two_ranks_make_one_run_that_shows_the_other_ranks_failure(lingers):
    first, second = start_ranks(2, fail_on_the_second_rank, lingers, env=offline())
    assert first.wait().code == lingers, first.output
    if lingers:
        os.kill(second.pid, signal.SIGKILL)
    second.wait()
    mlflow, [wandb] = Stored(), wandb_attempts()
    assert len(list(Path("mlruns").glob("*/*/meta.yaml"))) == 1
    assert (mlflow.status, wandb["exit"], mlflow.steps("loss")) == (FAILED, 1, [1, 2, 4, 5])
    assert "ZeroDivisionError" in mlflow.read("artifacts/findings.txt")
    assert "exception" in wandb["summary"]["finding_codes"]


@pytest.fixture
def register():
    """Registers a tracker of the user's own, which draws random numbers and raises in one of its methods."""
    before = dict(tracking.LOGGER_TYPE_TO_CLASS)

    def registered(its_name, fails_in=None):
        calls = []

        def note(method, *arguments):
            calls.append((method, *arguments))
            random.random(), np.random.rand(), torch.rand(1)
            if method == fails_in:
                raise ConnectionError("no answer")

        class Own(tracking.GeneralTracker):
            name, requires_logging_directory, tracker = its_name, False, None

            def __init__(self, project):
                super().__init__()

            def start(self):
                note("start")

            def log(self, values, step=None):
                note("log", values, step)

            def finish(self):
                note("finish")

        tracking.register_tracker_class(Own)
        return calls

    yield registered
    for name in tracking.LOGGER_TYPE_TO_CLASS.keys() - before:
        del tracking.LOGGER_TYPE_TO_CLASS[name]


class Draws:
    def on_step(self, run, metrics):
        run.model[0].bias.data += (random.random() + np.random.rand() + torch.rand(1)) / 100


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_tracker_that_fails_is_dropped_with_one_warning(register, method):
    bad, good = register("bad", fails_in=method), register("good")
    make(Draws(), run_dir="plain", trackers=[]).fit()
    make(Draws(), trackers=["bad", "good"], checks={"strict": True}).fit()
    assert_same_run("plain", "run")
    [found] = findings("run")
    assert (found["code"], found["severity"]) == ("tracker-failed", "warning") and "no answer" in found["message"]
    assert [call[0] for call in bad].count(method) == 1
    logged = [call[1:] for call in good if call[0] == "log"]
    assert [step for values, step in logged if "loss" in values] == [1, 2, 4, 6, 7]
    assert method == "finish" or any("tracker-failed" in values.get("findings", "") for values, _ in logged)


def test_wrong_names_are_refused_when_the_trainer_is_made():
    with pytest.raises(SettingsError, match="did you mean wandb"):
        make(trackers=["wandbb"])
    missing = min(tracking.LOGGER_TYPE_TO_CLASS.keys() - set(map(str, tracking.get_available_trackers())))
    with pytest.raises(SettingsError, match=f"pip install {missing}"):
        make(trackers=[missing])
