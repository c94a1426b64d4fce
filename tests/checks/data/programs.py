"""Small programs for the data scan's tests."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from trainkit import Trainer
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.preflight.scan.scanner import scan_data


def blobs(count=256, classes=4, width=12, seed=0):
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed + 1)
    y = torch.randint(classes, (count,))
    return centres[y] + 0.5 * torch.randn(count, width), y


def loader(*parts, **options):
    dataset = TensorDataset(*parts) if isinstance(parts[0], torch.Tensor) else parts[0]
    shuffle = not isinstance(dataset, torch.utils.data.IterableDataset) and "sampler" not in options
    return DataLoader(dataset, **{"batch_size": 16, "shuffle": shuffle, **options})


class Made(Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def staged(train, val=None, model=None, *, with_step=True, config=None, seconds=120, scan=None, **objective):
    """The stage and findings for a program; by default a linear classifier of `blobs`."""
    model = model or nn.Linear(12, 4)
    session = Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        train,
        val_loader=val,
        config={"seed": 0, "verbose": 0, "report": False, **(config or {})},
        **(objective or {"loss_fn": F.cross_entropy}),
    )._session
    with sandbox(step_objects(session.step)):
        step = session.step if with_step else None
        stage, findings = scan_data(session.program.train, session.step.val, seconds=seconds, step=step, **(scan or {}))
    assert "could not run" not in stage.summary, stage.summary
    return stage, findings


def alarms(*arguments, **options):
    return [finding for finding in staged(*arguments, **options)[1] if finding.severity != "info"]


def only(code, *arguments, **options):
    found = alarms(*arguments, **options)
    assert [finding.code for finding in found] == [code], found
    return found[0]


def notes(*arguments, **options):
    """The codes of a program that must raise no alarm."""
    found = staged(*arguments, **options)[1]
    assert [finding for finding in found if finding.severity != "info"] == [], found
    return [finding.code for finding in found]
