"""What must hold for any correct program, unless a finding says why it does not."""

import os
import signal
import tempfile
from contextlib import chdir, suppress
from types import SimpleNamespace

import torch
from laws.parts import build, numbers_in
from processes import on_ranks
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainkit import DebugTrainer, Interrupted, Trainer, TrainingFailure
from trainkit.parallel.ranks import join
from trainkit.storage import weights

EPOCHS = 3


def check(spec):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        states = [check_on_this_rank(spec)] if spec.ranks == 1 else on_ranks(spec.ranks, check_on_this_rank, spec)
    assert all(state == states[0] for state in states), "the ranks have parted"


def check_on_this_rank(spec):
    straight = fit(spec, run_dir="straight")
    each_sample_is_used_once(spec, straight)
    equals_a_loop_by_hand(spec, straight)
    resume_equals_straight(spec, straight)
    if spec.debug:
        debug_equals_plain(spec, straight)
    return [parameter.tolist() for parameter in straight.model.parameters()]


def each_sample_is_used_once(spec, run):
    for epoch in range(1, EPOCHS + 1):
        steps = [batches for number, batches in run.steps if number == epoch]
        used = [sample for batches in steps for batch in batches for sample in numbers_in(batch)]
        assert sorted(used) == list(range(spec.samples)), f"epoch {epoch}"
        if spec.loader != "sharded stream":  # whose shards may end at different times
            assert all(len(batches) == spec.accumulate * spec.ranks for batches in steps[:-1])
        if spec.loader in ("map", "workers", "stateful stream"):
            scales = {scale for batches in steps for batch in batches for scale in batch[1].tolist()}
            assert scales == {1 + (epoch - 1) / 8}, "the data is of another epoch"


def equals_a_loop_by_hand(spec, run):
    """On the batches that the run took. It is defined where nothing is random, and no rank has state of its own."""
    by_rank = spec.layer in ("running mean", "plain tensor") or spec.step in ("gathering", "second iterator")
    if spec.layer == "dropout" or spec.optimizer == "noisy" or (spec.ranks > 1 and by_rank):
        return
    parts = SimpleNamespace(**build(spec))
    model, [callback], on_plateau = parts.model, parts.callbacks, isinstance(parts.scheduler, ReduceLROnPlateau)
    for step, (epoch, batches) in enumerate(run.steps, 1):
        view = SimpleNamespace(model=model, step=step, epoch=epoch)
        model.zero_grad()
        samples = [len(numbers_in(batch)) for batch in batches]
        for batch, count in zip(batches, samples, strict=True):
            (parts.step_fn(model, batch) * count / sum(samples)).backward()
        callback.before_update(view)
        if spec.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec.clip_norm)
        for optimizer in parts.optimizer if spec.optimizer == "two" else [parts.optimizer]:
            optimizer.step()
        callback.on_step(view, {"loss": 0})
        ends_epoch = step == len(run.steps) or run.steps[step][0] > epoch
        if on_plateau and (step % spec.validate_every == 0 if spec.validate_every else ends_epoch):
            parts.scheduler.step(1.0)  # no loss falls by its threshold, so the value does not matter
        elif parts.scheduler and not on_plateau and (ends_epoch or spec.schedule_every == "step"):
            parts.scheduler.step()
    torch.testing.assert_close(list(run.model.parameters()), list(model.parameters()), rtol=1e-3, atol=1e-4)


def resume_equals_straight(spec, straight):
    cut = max(1, round(spec.cut * len(straight.steps)))
    first = fit(spec, run_dir="cut", cut=cut, **({"max_steps": cut, "epochs": None} if spec.cut_by == "limit" else {}))
    failures = sorted(first.run_dir.glob("failures/step-*"))
    resumed = fit(spec, resume=str(failures[0] if failures else first.run_dir), max_steps=len(straight.steps))
    if spec.layer == "plain tensor" or spec.step == "second iterator":  # no checkpoint can hold these
        if spec.debug:
            report = trainer(spec, True).preflight()
            assert "inexact-resume" in [finding.code for finding in report.findings] or (
                spec.optimizer == "zero" and report.stages[-1].status == "inconclusive"
            )
        return
    # The norm is summed in the optimizer's order, so a new order changes its rounding.
    tolerance = 1e-5 if spec.optimizer == "reordered" else 0
    torch.testing.assert_close(state_of(resumed), state_of(straight), rtol=tolerance, atol=tolerance)


def debug_equals_plain(spec, plain):
    debugged = fit(spec, debug=True, run_dir="debugged")
    codes = [code for found in join().gather([finding.code for finding in debugged.findings]) for code in found]
    if "preflight-left-trace" in codes:
        assert spec.step == "second iterator", "it cried wolf"
    else:
        torch.testing.assert_close(state_of(debugged), state_of(plain), rtol=0, atol=0)


def state_of(run):
    callback = run.callbacks[0]
    join().gather(None)  # the first rank has written its files by now
    files = {path.name: weights.read(path) for path in run.run_dir.glob("*.safetensors") if path.stem != "model"}
    return run.model.state_dict(), dict(callback.losses), callback.average and callback.average.state_dict(), files


class Witness:
    """Notes the batches of every step on all ranks, and cuts the run short."""

    changes_gradients = False

    def __init__(self, spec, cut):
        self.cut_by, self.cut, self.steps, self.armed = spec.cut_by, cut, [], False

    def on_step(self, run, metrics):
        batches = sorted((batch for share in run.gather(list(run.batches)) for batch in share), key=lambda b: b.number)
        self.steps.append((run.epoch, [batch.data for batch in batches]))
        self.armed |= run.step == self.cut and run.is_main
        if self.armed and self.cut_by == "signal":
            os.kill(os.getpid(), signal.SIGTERM)

    def around(self, step):
        def troubled(model, batch):
            if self.armed and not model.training and self.cut_by.endswith("in validation"):
                self.armed = False
                if self.cut_by == "crash in validation" and join().is_alone:
                    raise ConnectionError("the disk is gone")
                os.kill(os.getpid(), signal.SIGTERM)
            return step(model, batch)

        return troubled


def trainer(spec, debug=False, witness=None, **config):
    ranks = join()
    parts = build(spec, ranks.rank, "resume" in config, shared=not ranks.is_alone)
    if witness:
        parts |= {"callbacks": [*parts["callbacks"], witness], "step_fn": witness.around(parts["step_fn"])}
    settings = {name: getattr(spec, name) for name in ("accumulate", "clip_norm", "validate_every", "schedule_every")}
    if spec.keeps:
        settings |= {"ema": 0.7, "best": {"metric": "val/ema/loss"}, "checkpoint": {"trainable_only": True}}
    config = {"seed": 0, "verbose": 0, "report": False, "epochs": EPOCHS} | settings | config
    return (DebugTrainer if debug else Trainer)(**parts, config=config)


def fit(spec, debug=False, cut=None, **config):
    made = trainer(spec, debug, witness := Witness(spec, cut), **config)
    with suppress(*((Interrupted, TrainingFailure) if cut else ())):
        made.fit()
    made.steps = witness.steps
    return made
