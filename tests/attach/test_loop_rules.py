"""The rules for a loop's own mistakes, on scripts: each bug is named at its line, and no correct loop is blamed."""

import itertools
import linecache
import runpy
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from babysitter.programs import alarms, mlp

from trainkit import watch
from trainkit.attach.observer import Observer

SCRIPT = """
import torch, torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from babysitter.programs import blobs, loader

train, held_out, EPOCHS = loader(*blobs(128)), loader(*blobs(64, seed=1)), 4
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", enabled=False)
scheduler = CosineAnnealingLR(optimizer, EPOCHS)
# set-up
for epoch in range(EPOCHS):
    model.train()
    for number, (x, y) in enumerate(cut(train, 3)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    model.eval()
    with torch.no_grad():
        for x, y in cut(held_out, 2):
            F.cross_entropy(model(x), y)
    scheduler.step()
    if ends(epoch):
        break
"""

ZERO, BACKWARD = "optimizer.zero_grad()", "scaler.scale(loss).backward()"
UNSCALE, CLIP = "scaler.unscale_(optimizer)", "clip_grad_norm_(model.parameters(), 1.0)"
STEP, UPDATE, TICK = "scaler.step(optimizer)", "scaler.update()", "scheduler.step()"
COSINE, SCORE = "CosineAnnealingLR(optimizer, EPOCHS)", "    F.cross_entropy(model(x), y)\n"
SCALED, BY_UPDATE = {"enabled=False": "init_scale=2.0**16"}, {TICK: "pass", UPDATE: f"{UPDATE}; {TICK}"}
NO_EVAL, NO_SCHEDULER = {"model.eval()": "pass"}, {COSINE: "None", TICK: "pass"}
NO_VALIDATION = NO_EVAL | {"cut(held_out, 2)": "()"}
EVERY_OTHER = "if number % 2: "
ACCUMULATED = {
    ZERO: "pass",
    STEP: f"{EVERY_OTHER}{STEP}; {ZERO}",
    "cut(train, 3)": "cut(train, 6)",
    "blobs(128)": "blobs(256)",
}
FULL_BATCH = {"enumerate(cut(train, 3))": "enumerate([blobs()] * 3)"}

# Each has its code, a part of the line that is to be named, and its changes to the script.
BUGS = {
    "no zero_grad": ("missing-zero-grad", STEP, {ZERO: "pass"}),
    "zero_grad once an epoch": ("missing-zero-grad", STEP, {ZERO: "pass", "model.train()": f"model.train(); {ZERO}"}),
    "step before backward": (
        "step-without-gradient",
        STEP,
        {STEP: "pass", CLIP: "pass", BACKWARD: f"{STEP}; {BACKWARD}"},
    ),
    "no step": ("missing-step", BACKWARD, {STEP: "pass"}),
    "no eval": ("validation-in-train-mode", "model(x)", NO_EVAL),
    "no eval, on a split of one dataset": (
        "validation-in-train-mode",
        "model(x)",
        NO_EVAL
        | {
            "# set-up": "data = TensorDataset(*blobs()); train, held_out = "
            "(DataLoader(data, 16, sampler=SubsetRandomSampler(r)) for r in (range(128), range(128, 192)))"
        },
    ),
    "no eval and no loader": (
        "validation-in-train-mode",
        "model(x_val)",
        NO_EVAL | FULL_BATCH | {"x, y in cut(held_out, 2)": "x_val, y in [blobs(seed=1)]", SCORE: "    model(x_val)\n"},
    ),
    "left in eval mode": ("training-in-eval-mode", STEP, {"model.train()": "pass"}),
    "scheduler never stepped": ("scheduler-never-stepped", STEP, {TICK: "pass"}),
    "plateau never stepped": ("scheduler-never-stepped", STEP, {TICK: "pass", COSINE: "ReduceLROnPlateau(optimizer)"}),
    "never stepped, and no loader": ("scheduler-never-stepped", STEP, FULL_BATCH | {TICK: "pass"}),
    "one cycle by epochs": ("schedule-too-slow", TICK, {COSINE: "OneCycleLR(optimizer, 0.05, EPOCHS * len(train))"}),
    "cosine by updates": ("schedule-rebounds", TICK, BY_UPDATE),
    "decay by updates": ("schedule-decays-early", TICK, BY_UPDATE | {COSINE: "StepLR(optimizer, 2)"}),
    "stepped for each batch of a window": (
        "schedule-decays-early",
        TICK,
        BY_UPDATE | ACCUMULATED | {COSINE: "LinearLR(optimizer, 1, 0, EPOCHS * len(train) // 2)"},
    ),
    "clip before backward": ("clipped-before-backward", CLIP, {CLIP: "pass", BACKWARD: f"{CLIP}; {BACKWARD}"}),
    "clip after step": ("clipped-before-backward", CLIP, {CLIP: "pass", UPDATE: f"{UPDATE}; {CLIP}"}),
    "clip while scaled": ("clipped-while-scaled", CLIP, SCALED | {UNSCALE: "pass"}),
    "clip by value while scaled": (
        "clipped-while-scaled",
        "clip_grad_value_",
        SCALED | {UNSCALE: "pass", CLIP: "nn.utils.clip_grad_value_(model.parameters(), 1.0)"},
    ),
}

TEACHER = "with torch.no_grad(): model({})\n        " + ZERO
CORRECT = {
    "plain": {},
    "a scaler": SCALED,
    "a scaler that skips": {"enabled=False": "init_scale=2.0**127", "scale(loss)": "scale(loss * 4)"},
    "a limit times the scale": SCALED | {UNSCALE: "pass", "1.0)": "scaler.get_scale())"},
    "only measuring the norm": {CLIP: "pass", UPDATE: "clip_grad_norm_(model.parameters(), float('inf'))"},
    "accumulation, clipped for each batch": ACCUMULATED,
    "accumulation, with a schedule by updates": ACCUMULATED
    | {TICK: "pass", UPDATE: EVERY_OTHER + TICK, COSINE: "CosineAnnealingLR(optimizer, EPOCHS * len(train) // 2)"},
    "one cycle": BY_UPDATE | {COSINE: "OneCycleLR(optimizer, 0.05, EPOCHS * len(train))"},
    "epochs as a mere cap": BY_UPDATE
    | {COSINE: "LinearLR(optimizer, 1, 0, 4000)", "range(EPOCHS)": "range(600)", "ends(epoch)": "epoch"},
    "a short trial of a long schedule": {COSINE: "CosineAnnealingLR(optimizer, 200)"},
    "restarts, told the epoch": {
        COSINE: "CosineAnnealingWarmRestarts(optimizer, 2)",
        TICK: "pass",
        UPDATE: "scheduler.step(epoch + number / len(train))",
    },
    "a sequence of schedulers": {
        COSINE: f"SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), {COSINE}], [2])"
    },
    "a spare scheduler": {"# set-up": "spare = StepLR(optimizer, 30)"},
    "a scheduler that starts late": {TICK: f"if epoch >= 10: {TICK}"},
    "a scheduler for rounds of several epochs": {
        "for epoch in range(EPOCHS):\n": "for round_ in range(1):\n  for epoch in range(EPOCHS):\n",
        TICK: "pass",
        "        break\n": f"        break\n  {TICK}\n",
    },
    "plateau": {COSINE: "ReduceLROnPlateau(optimizer)", TICK: "scheduler.step(loss.item())"},
    "warm-up by hand": {
        TICK: "pass",
        UPDATE: "optimizer.param_groups[0]['lr'] = 0.002 * (1 + number + 8 * epoch)",
    },
    "a teacher pass": NO_VALIDATION | {ZERO: TEACHER.format("x + 1")},
    "pseudo-labels from a second loader": NO_VALIDATION
    | {
        "(x, y) in enumerate(cut(train, 3))": "((u, _), (x, y)) in enumerate(cut(zip(loader(), train), 3))",
        ZERO: TEACHER.format("u"),
    },
    "Monte Carlo dropout": NO_EVAL | {SCORE: "    [model(x) for _ in range(3)]\n"},
    "Monte Carlo dropout over the loader": NO_EVAL | {"cut(held_out, 2)": "(b for _ in range(2) for b in held_out)"},
    "dropout alone kept on": {"model.eval()": "model.eval(); model[3].train()"},
    "statistics measured anew": {"model.eval()": "torch.optim.swa_utils.update_bn(loader(), model); model.eval()"},
    "accuracy on the training data": NO_EVAL | {"cut(held_out, 2)": "cut(train, 2)"},
    "samples from fixed noise": NO_EVAL | {"cut(held_out, 2)": "[blobs(16)]"},
    "one batch for a picture": NO_EVAL | {"cut(held_out, 2)": "[next(iter(held_out))]"},
    "frozen BatchNorm": {"model.train()": "model.train(); model[2].eval().running_mean.fill_(0.1)"},
    "an attack in eval mode": {
        ZERO: f"model.eval(); F.cross_entropy(model(x.requires_grad_()), y).backward(); model.train(); {ZERO}"
    },
    "a new loader for each batch": {"enumerate(cut(train, 3))": "enumerate(next(iter(train)) for _ in range(3))"},
    "sharpness-aware, in two passes": {
        UNSCALE: f"{CLIP}; {ZERO}; F.cross_entropy(model(x), y).backward()",
        CLIP + "\n": "pass\n",
    },
    "a new optimizer for each epoch": NO_SCHEDULER
    | {"model.train()": "model.train(); optimizer = torch.optim.Adam(model.parameters())"},
}


def write(changes):
    """All changes are made at once, so that none sees another's text."""
    text, marks = dedent(SCRIPT), {}
    for number, (old, new) in enumerate(changes.items()):
        assert old in text, old
        text, marks[f"<{number}>"] = text.replace(old, f"<{number}>"), new
    for mark, new in marks.items():
        text = text.replace(mark, new)
    Path("train.py").write_text(text)
    linecache.checkcache()
    return str(Path("train.py").absolute())


def run(path, model, is_cut):
    cut = itertools.islice if is_cut else lambda batches, _: batches
    runpy.run_path(path, {"model": model, "cut": cut, "ends": lambda epoch: is_cut and epoch == 1})


def build():
    return mlp(torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1))


def watched(changes):
    with watch(model := build()) as watcher:
        run(write(changes), model, is_cut=False)
    return alarms(watcher)


def observed(changes):
    """As `trainkit.check` sees a script: with no model given, for two epochs of three updates."""
    found = []
    with Observer(report=found.append, brief=True) as observer:
        run(write(changes), build(), is_cut=True)
        observer.finish()
    return found, observer


pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("look", [watched, lambda changes: observed(changes)[0]], ids=["watch", "brief"])
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_named_at_its_line(name, look):
    code, source, changes = BUGS[name]
    (finding,) = look(changes)
    assert (finding.code, finding.severity) == (code, "warning")
    file, line = finding.where[-1].split(":")
    assert file == "train.py" and source in Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_loop_gets_no_warning(name):
    assert watched(CORRECT[name]) == observed(CORRECT[name])[0] == []


def test_it_says_which_rules_were_not_reached():
    assert observed({})[1].unreached() == {}
    one_epoch = observed(NO_VALIDATION | {"ends(epoch)": "True"})[1].unreached()
    assert {"validation-in-train-mode", "training-in-eval-mode", "scheduler-never-stepped"} <= one_epoch.keys()
    uncounted = observed({"range(EPOCHS)": "[0, 1]"})[1].unreached()
    assert uncounted == {"schedule-too-slow": "the number of epochs is not known"}


BUCKETS = """
class Buckets:
    def __iter__(self):
        return iter(torch.randperm(128).view(8, 16).tolist())
    def __len__(self):
        return sum(1 for _ in self)
train = DataLoader(train.dataset, batch_sampler=Buckets())
"""


def test_it_changes_no_run_and_leaves_torch_as_it_was():
    def torchs():
        loader, clip, module = torch.utils.data.dataloader, torch.nn.utils.clip_grad, torch.nn.modules.module
        hooks = len(module._global_forward_pre_hooks)
        return loader._BaseDataLoaderIter.__next__, clip._clip_grads_with_norm_, torch.nn.utils.clip_grad_value_, hooks

    before, path = torchs(), write(SCALED | NO_EVAL | {"# set-up": BUCKETS})
    run(path, plain := build(), is_cut=False)
    model = build()
    first, second = watch(model).__enter__(), watch(model).__enter__()
    run(path, model, is_cut=False)
    for watcher in (first, second):  # not in the order of nested blocks
        watcher.__exit__(None, None, None)
    assert all(map(torch.equal, plain.state_dict().values(), model.state_dict().values())) and torchs() == before
