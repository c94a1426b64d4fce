"""A small correct program, into which each test plants its own trouble."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Babysitter, Trainer


def blobs(count=320, seed=0, spread=1.0):
    centres = torch.randn(4, 8, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(0, 4, (count,), generator=generator)
    return centres[labels] + spread * torch.randn(count, 8, generator=generator), labels


def loader(*tensors, batch_size=16):
    return DataLoader(TensorDataset(*(tensors or blobs())), batch_size=batch_size, shuffle=True)


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), *middle, nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


class After:
    """A callback that calls `action(run)` after the given steps."""

    def __init__(self, steps, action):
        self.steps, self.action = [steps] if isinstance(steps, int) else steps, action

    def on_step(self, run, metrics):
        if run.step in self.steps:
            with torch.no_grad():
                self.action(run)


def set_rate(rate):
    return lambda run: run.optimizer.param_groups[0].update(lr=rate)


class Scripted:
    """A step_fn whose loss is `change(loss, step)`."""

    def __init__(self, change):
        self.change, self.step = change, 1

    def __call__(self, model, batch):
        return self.change(F.cross_entropy(model(batch[0]), batch[1]), self.step)

    def on_step(self, run, metrics):
        self.step = run.step + 1


def build(steps, *callbacks, model=None, kind=Trainer, watched=True, config=None, change=None, **arguments):
    model = model or mlp()
    if change:
        arguments["step_fn"] = Scripted(change)
        callbacks += (arguments["step_fn"],)
    if "step_fn" not in arguments:
        arguments.setdefault("loss_fn", F.cross_entropy)
    if "optimizer" not in arguments:
        arguments["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1)
    arguments.setdefault("train_loader", loader())
    babysitter = [Babysitter() if watched is True else watched] if watched else []
    config = {"max_steps": steps, "seed": 0, "report": False, "verbose": 0, **(config or {})}
    return kind(model, callbacks=[*callbacks, *babysitter], config=config, **arguments)


def train(*arguments, **keywords):
    trainer = build(*arguments, **keywords)
    trainer.fit()
    return trainer


def alarms(watched):
    """The warnings and errors of a trainer or a watch. No test may pass because the Babysitter broke."""
    assert not [f.message for f in watched.findings if f.code == "babysitter-stood-down"]
    return [finding for finding in watched.findings if finding.severity != "info"]


def only_alarm(watched, code):
    assert [finding.code for finding in alarms(watched)] == [code], watched.findings
    return alarms(watched)[0]


def only_info(watched, code):
    assert alarms(watched) == []
    (finding,) = [finding for finding in watched.findings if finding.code == code]
    return finding


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def scalars(run_dir):
    """TensorBoard's tags, each with its values by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
