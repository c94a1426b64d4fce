"""The program behind the stored runs in this folder. They cannot change, so neither may it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build(cfg):
    x = (torch.arange(24 * 4) * 1.7).sin().reshape(24, 4)
    y = x[:, :3].argmax(1)
    if cfg.data.faulty is not None:
        x[cfg.data.faulty] = torch.nan
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        "train_loader": DataLoader(TensorDataset(x, y), 4, shuffle=True),
        "loss_fn": nn.CrossEntropyLoss(),
    }
