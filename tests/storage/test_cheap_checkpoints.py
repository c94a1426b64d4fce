"""Checkpoints without the frozen weights, checkpoints written in the background, and the model's own export."""

import resource
import signal
import threading
from pathlib import Path

import pytest
import torch
from helpers import QUIET, assert_identical, assert_same_run, findings, linear, steps_saved, weights
from processes import Process
from torch import nn

from trainkit import SettingsError, Trainer, TrainingFailure
from trainkit.storage import store

SMALL = {"trainable_only": True}


def adapter(seed=0, width=512):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.BatchNorm1d(width)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(width, 3))


def fit(model=None, callbacks=(), x=None, **settings):
    (trainer := linear(x, model=model or adapter(), callbacks=callbacks, config=settings)).fit()
    return trainer


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_it_is_small_and_exact_and_the_final_weights_are_whole():
    fit(max_steps=3, run_dir="run", checkpoint=SMALL, ema=0.9)
    assert size("run/checkpoints") < 60_000
    fit(max_steps=8, resume="run")
    assert_same_run("run", fit(max_steps=8).run_dir)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: adapter(seed=1), r"changed, in 0\.0\.weight, 0\.0\.bias"),
        (lambda: adapter().double(), "dtype was float32"),
    ],
)
def test_another_base_is_refused_by_name(model, words):
    fit(max_steps=3, run_dir="run", checkpoint=SMALL)
    before = (other := model())[1].weight.clone()
    with pytest.raises(SettingsError, match=words):
        fit(other, resume="run", checkpoint={"trainable_only": False})
    assert torch.equal(other[1].weight, before)


def test_frozen_weights_that_the_run_changes_are_saved():
    class Changes:
        def on_step(self, run, metrics):
            run.model[0][0].weight.data.mul_(0.9)  # as a teacher's are, unseen by autograd
            run.model[0][0].bias.requires_grad_(run.step < 2)

    fit(callbacks=[Changes()], max_steps=3, run_dir="run", checkpoint=SMALL)
    assert size("run/checkpoints") < 60_000
    fit(callbacks=[Changes()], max_steps=6, resume="run")
    assert_same_run("run", fit(callbacks=[Changes()], max_steps=6).run_dir)


def test_a_failure_is_small_too_and_replays():
    x = torch.ones(24, 4)
    x[9] = torch.nan
    with pytest.raises(TrainingFailure):
        fit(x=x, run_dir="run", checkpoint=SMALL)
    assert size("run/failures") < 60_000 and linear(x, model=adapter()).replay("run").reproduced


class Watches(list):
    """Notes the steps that end while a checkpoint is being written."""

    def __init__(self):
        self.total = torch.zeros(2)

    def on_step(self, run, metrics):
        self.total += 1
        if any(thread.name == "trainkit checkpoint" for thread in threading.enumerate()):
            self.append(run.step)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_checkpoint_from_the_background_is_the_direct_one():
    overlaps = {}
    for background in (True, False):
        checkpoint = {"every": 2, "keep": None, "background": background}
        model = adapter().requires_grad_()
        fit(
            model,
            [overlaps.setdefault(background, Watches())],
            max_steps=9,
            run_dir=f"{background}",
            checkpoint=checkpoint,
        )
    assert overlaps[True] and not overlaps[False] and steps_saved("True") == [2, 4, 6, 8, 9]
    for ours in Path("True/checkpoints").iterdir():
        store.verify(ours)
        for name in ("state.json", "tensors-0.safetensors"):
            assert (ours / name).read_bytes() == Path("False/checkpoints", ours.name, name).read_bytes()


def with_little(limit):
    class Limits:
        def on_step(self, run, metrics):
            if run.step == 3 and limit == "memory":  # less than a copy of the state needs
                pages = int(Path("/proc/self/statm").read_text().split()[0])
                resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (48 << 20), -1))
            if run.step == 3 and limit == "disk":
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, -1))

    checkpoint = {"every": 2, "keep": None}
    try:
        fit(adapter(width=5000), [Limits()], max_steps=7, run_dir="run", checkpoint=checkpoint)
    except TrainingFailure as failure:
        return failure.findings[0].code


@pytest.mark.slow
def test_with_no_memory_for_a_copy_it_writes_directly():
    assert Process(with_little, "memory").wait().result is None
    assert steps_saved("run") == [2, 4, 6, 7]


@pytest.mark.slow
def test_a_write_that_fails_in_the_background_ends_the_run():
    assert Process(with_little, "disk").wait().result == "cannot-save"
    assert 7 not in steps_saved("run") and len(findings("run", "error")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_export_loads_to_the_same_outputs(lora):
    import peft
    import transformers

    class Halves:
        def on_end(self, run):
            (run.run_dir / "export/notes.txt").write_text("mine")
            next(p for p in run.model.parameters() if p.requires_grad).data.mul_(0.5)

    def base():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))

    ids = torch.arange(8).view(2, 4)
    model = peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)) if lora else base()
    config = QUIET | {"epochs": 3, "run_dir": "run", "export": "pretrained", "checkpoint": SMALL}
    optimizer, batches = torch.optim.Adam(model.parameters(), 0.1), [{"input_ids": ids, "labels": ids}]
    trainer = Trainer(model, optimizer, batches, callbacks=[Halves()], config=config)
    trainer.fit()
    load = (lambda f: peft.PeftModel.from_pretrained(base(), f)) if lora else type(model).from_pretrained
    (output,) = trainer.predict([{"input_ids": ids}])
    assert_identical(load("run/export").eval()(input_ids=ids).logits, output.logits)
    assert_identical(weights("run"), dict(model.state_dict()))
    assert Path("run/export/notes.txt").exists()
