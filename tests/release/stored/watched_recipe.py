"""The program behind stopped-debug, two-ranks and failed. They cannot change, so neither may it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tally:
    """A callback with state, which a checkpoint files under the name of its class."""

    def __init__(self):
        self.steps, self.total = 0, torch.zeros(())

    def on_step(self, run, metrics):
        self.steps, self.total = self.steps + 1, self.total + metrics["loss"]
        if run.step == run.config.model.kill_at:
            run.model[1].bias.data.fill_(-50)  # so that the Babysitter has something to say

    def state_dict(self):
        return {"steps": self.steps, "total": self.total}

    def load_state_dict(self, state):
        self.steps, self.total = state["steps"], state["total"]


def build(cfg):
    x = (torch.arange(112.0 * 4) ** 2 % 1009 / 252 - 2).reshape(112, 4)
    y = x[:, :3].argmax(1)
    if cfg.data.faulty is not None:
        y[cfg.data.faulty] = 7
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 40, 0.5),
        "train_loader": DataLoader(TensorDataset(x[:88], y[:88]), 8, shuffle=True),
        "val_loader": DataLoader(TensorDataset(x[88:], y[88:]), 8),
        "loss_fn": nn.CrossEntropyLoss(),
        "callbacks": [Tally(), Tally()],
    }
