"""Sharded ranks train as one process does, and their checkpoints load anywhere."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, assert_same_run, findings, lines, steps_saved, weights
from parallel.fsdp import programs
from parallel.fsdp.programs import fit, language, rank
from processes import on_ranks
from safetensors.torch import load_file
from torch.distributed.checkpoint import HuggingFaceStorageReader

from trainkit import Interrupted, SettingsError
from trainkit.babysitter.records import Measurement
from trainkit.storage import store

pytestmark = pytest.mark.slow

SHORT = {"max_steps": 5, "clip_norm": 0.5}
CASES = {
    "frozen": (programs.frozen, {}),
    "checkpointed": (programs.checkpointed, {"fsdp": {"reshard": False}}),
    "reentrant": (programs.reentrant, {}),
    "told to checkpoint": (language, {"fsdp": {"checkpointing": True}}),
    "reaching in": (programs.reaching_in, {}),
    "penalised slope": (programs.penalised_slope, {}),
    "by a side door": (programs.by_a_side_door, {}),
    "tended": (programs.tended, {}),
    "in place": (programs.in_place, {"weighting": "batch"}),
    "recurrent": (programs.recurrent, {}),
    "built on meta": (programs.built_on_meta, {}),
    "loaded by the first": (programs.loaded_by_the_first, {}),
    "phases": (programs.phases, {}),
    "compiled": (programs.pretrained, {"compile": True, "dynamo": {"backend": "eager"}, "max_steps": 1}),
    "exported": (programs.pretrained, {"export": "pretrained", "precision": "bf16", "fsdp": {"checkpointing": True}}),
}
KEEPING = {"max_steps": 7, "clip_norm": 0.5, "ema": 0.9, "best": {"metric": "val/loss"}, "checkpoint": {"every": 4}}


def assert_close(left, right, file="model.safetensors"):
    torch.testing.assert_close(load_file(Path(left, file)), load_file(Path(right, file)), atol=2e-6, rtol=1e-5)


def assert_close_runs(left, right):
    assert_close(left, right)
    assert lines(left, "metrics.jsonl")[-1] == pytest.approx(lines(right, "metrics.jsonl")[-1], rel=1e-4)


def every_case():
    for name, (build, settings) in CASES.items():
        fit(build, run_dir=name, **SHORT | settings)
    for parallel in ("fsdp", "ddp"):
        fit(programs.gathering, run_dir=parallel, parallel=parallel, **SHORT)


def test_two_ranks_match_one_process_that_accumulates():
    on_ranks(2, every_case)
    assert_close_runs("fsdp", "ddp")
    for name, (build, settings) in CASES.items():
        fit(build, run_dir=f"{name}, alone", accumulate=2, **SHORT | settings | {"compile": False})
        assert_close_runs(name, f"{name}, alone")
    assert_close("exported", "exported, alone", "export/model.safetensors")


class SignalOneRank:
    def on_step(self, run, metrics):
        if rank() == 1 and run.step == 3:
            signal.raise_signal(signal.SIGTERM if run.shards == run.world_size else signal.SIGUSR1)


def three_ways(shards):
    settings = KEEPING | {"fsdp": {"shards": shards}}
    made = fit(language, run_dir="straight", **settings)
    with pytest.raises(Interrupted):
        fit(lambda: language(callbacks=[SignalOneRank()]), run_dir="resumed", **settings)
    assert steps_saved("resumed") == [3]
    fit(language, resume="resumed")
    fit(language, run_dir="from one", resume="alone/checkpoints/step-00000004", accumulate=1, parallel="fsdp")
    fit(language, run_dir="under ddp", resume="straight/checkpoints/step-00000004", parallel="ddp")
    held = made.model.embedding.weight.to_local().shape[0]
    return held, made.evaluate(weights="best"), made.evaluate(weights="ema"), torch.cat(list(made.predict()))


@pytest.mark.parametrize(("ranks", "shards", "rows"), [(3, None, [4, 4, 3]), (4, 2, [6, 5, 6, 5])])
def test_a_run_resumes_exactly_and_its_checkpoints_load_anywhere(ranks, shards, rows):
    alone = fit(language, run_dir="alone", accumulate=ranks, **KEEPING)
    held, best, averaged, outputs = zip(*on_ranks(ranks, three_ways, shards), strict=True)
    fit(language, run_dir="in one", resume="straight/checkpoints/step-00000004", accumulate=ranks)

    assert list(held) == rows
    assert_same_run("straight", "resumed")
    for run in ("straight", "from one", "under ddp", "in one"):
        assert_close_runs("alone", run)
        assert_close("alone", run, "ema.safetensors")
        assert_close("alone", run, "best.safetensors")
    assert best[-1] == pytest.approx(alone.evaluate(weights="best"), rel=1e-5)
    assert averaged[-1] == pytest.approx(alone.evaluate(weights="ema"), rel=1e-5)
    torch.testing.assert_close(outputs[-1], torch.cat(list(alone.predict())))


class Wrapping(torch.optim.Optimizer):
    """Its state_dict leaves out that of the one inside, as Lookahead's does."""

    def __init__(self, weights):
        self.inner = torch.optim.SGD(weights, 0.1, 0.9)
        super().__init__(self.inner.param_groups, {})
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()
        for weight in self.inner.state:
            self.state[weight]["last"] = weight.detach().clone()


def with_few_trained():
    def frozen_base():
        bias = torch.nn.Parameter(torch.zeros(programs.WORDS))  # whole, but of a sharded one's shape

        def loss_fn(scores, labels):
            return torch.nn.functional.cross_entropy(scores + bias[:, None], labels)

        made = language(optimizer=lambda weights: Wrapping([*weights, bias]), loss_fn=loss_fn)
        made["model"].blocks.requires_grad_(False)
        return made

    settings = {"checkpoint": {"trainable_only": True}, "best": {"metric": "val/loss"}, "precision": "fp16"}
    fit(frozen_base, run_dir="straight", max_steps=6, accumulate=2, **settings)
    fit(frozen_base, run_dir="resumed", max_steps=3, accumulate=2, **settings)
    fit(frozen_base, resume="resumed", max_steps=6)


def test_a_checkpoint_is_torchs_shards_with_checksums_and_no_pickle():
    on_ranks(2, with_few_trained)
    assert_identical(weights("straight"), weights("resumed"))
    folder = Path("straight/checkpoints/step-00000006")
    listed = json.loads((folder / store.MANIFEST).read_text())["crc32"]
    assert {path.name for path in folder.iterdir()} == {*listed, store.MANIFEST}
    assert {Path(name).suffix for name in listed} == {".json", ".yaml", ".safetensors"}
    saved = HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    assert saved["embedding.weight/last"].size == (11, 8) and len(saved["embedding.weight"].chunks) == 2
    assert not any(name.startswith("blocks") for name in saved)
    assert_identical(store.read(folder)["model"]["head.bias"], weights("straight")["head.bias"])

    (shard,) = Path(shutil.copytree(folder, "copy")).glob("shard-00001-*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(SettingsError, match="does not match its checksum"):
        fit(language, resume="copy")
    shard.unlink()
    with pytest.raises(SettingsError, match="is missing"):
        fit(language, resume="copy")


def watched(**settings):
    """The Babysitter's figures, for a model with a matrix that is large enough to be sampled."""
    figures = []

    def build():
        made = language()
        made["model"].wide = torch.nn.Linear(301, 299)
        made["model"].register_forward_hook(lambda model, _, y: y + model.wide(torch.ones(301)).square().mean())
        return language(made["model"])

    def spy(self, *arguments):
        figures.extend(found := original(self, *arguments))
        return found

    original, Measurement.weights = Measurement.weights, spy
    try:
        made = fit(build, debug=True, run_dir=f"debug{len(settings)}", **SHORT, **settings)
    finally:
        Measurement.weights = original
    fit(build, run_dir=f"plain{len(settings)}", **SHORT, **settings)
    numbers = [
        (w.norm, w.abs_sum, w.grad_norm or 0, w.update_norm, w.active is not None and w.active.sum()) for w in figures
    ]
    return torch.tensor(numbers), {stage.name: (stage.status, stage.summary) for stage in made._report.stages}


def test_debug_changes_nothing_and_measures_whole_tensors():
    (figures, stages), _ = on_ranks(2, watched)
    assert_same_run("debug0", "plain0")
    assert findings("debug0", "warning") == []
    expected, alone = watched(accumulate=2)
    torch.testing.assert_close(figures, expected, rtol=1e-3, atol=1e-6)
    assert stages.pop("resume") == ("inconclusive", "not tried, since the model is sharded")
    assert {name: status for name, (status, _) in stages.items()} == {name: alone[name][0] for name in stages}
