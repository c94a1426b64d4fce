"""Samples that say which they are, and a trainer that notes those that it is given."""

import pytest
import torch
from helpers import linear

# The tests' loaders may have more workers than the machine has cores.
ANY_WORKERS = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def row(number):
    return torch.tensor(float(number))


def noting(loader, val_loader=None, numbers=torch.Tensor.tolist, **arguments):
    """A trainer with `trained` and `validated`, the lists of the numbers that its steps have seen."""
    seen = {True: [], False: []}

    def step_fn(model, batch):
        seen[model.training] += numbers(batch)
        return model(torch.tensor(numbers(batch)).float()[:, None].repeat(1, 4).sin()).square().mean()

    trainer = linear(train_loader=loader, val_loader=val_loader, step_fn=step_fn, **arguments)
    trainer.trained, trainer.validated = seen[True], seen[False]
    return trainer


def fitted(loader, val_loader=None, numbers=torch.Tensor.tolist, **config):
    trainer = noting(loader, val_loader, numbers, config={"seed": 0} | config)
    trainer.fit()
    return trainer
