"""A small recipe with everything that makes a run hard to repeat, and faults to order."""

import ctypes
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data


class Points(data.Dataset):
    def __init__(self, size, fault=None, faulty=None, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(size, 6, generator=generator)
        self.y = self.x[:, :3].argmax(1)
        self.paths = [Path(f"points/{index}.csv") for index in range(size)]
        self.fault, self.faulty = fault, faulty

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = 0.05 * (torch.randn(6) + random.gauss(0, 1) + np.random.randn())
        x, y = self.x[index] + noise, int(self.y[index])
        return spoil(self.fault, x, y) if index == self.faulty else (x, y)


def spoil(fault, x, y):
    match fault:
        case "nan":
            x[2] = float("nan")
        case "misshapen":
            x = x[:5]
        case "label":
            y = 7
        case "zero":
            x[0] = 0
        case "double":
            x = x.double()
        case "unreadable":
            raise OSError("truncated file")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stall":
            time.sleep(3)
        case "marked":
            x[0] = 1234
    return x, y


class Stream(data.IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        worker = data.get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.points[index] for index in range(first, len(self.points), stride))


class StatefulStream(Stream):
    at = 0

    def __iter__(self):
        while self.at < len(self.points):
            self.at += 1
            yield self.points[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Buckets:
    """A batch sampler with no length, whose batches vary in size."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        order = np.random.permutation(self.size).tolist()
        while len(order) > 2:
            count = random.randint(3, 9)
            yield order[:count]
            order = order[count:]


class Net(nn.Module):
    def __init__(self, settings, batch_size):
        super().__init__()
        self.bug, self.batch_size, width = settings.bug, batch_size, settings.width
        norm = nn.BatchNorm1d(width) if settings.norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(6, width), norm, nn.ReLU(), nn.Dropout(0.1))
        self.gain = nn.Parameter(torch.ones(()))
        self.sometimes = nn.Linear(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        marked = (x[:, 0] == 1234).any()
        if self.bug == "segfault" and marked:
            ctypes.string_at(0)
        if self.bug == "stall" and marked:
            time.sleep(5)
        if self.bug == "memory" and marked:
            torch.empty(1 << 60, dtype=torch.uint8)
        hidden = self.body(x)
        if self.training and torch.rand(()) < 0.5:
            hidden = hidden + self.sometimes(hidden)
        if self.bug == "last_batch":
            hidden = hidden + torch.zeros(self.batch_size, 1)
        distance = torch.sqrt((self.gain * x[:, :1]) ** 2) if self.bug == "sqrt" else self.gain
        return self.head(hidden * distance)


def loader(settings):
    points = Points(settings.size, settings.fault, settings.faulty)
    batching = {"batch_size": settings.batch_size, "num_workers": settings.workers}
    match settings.order:
        case "shuffle":
            return data.DataLoader(points, shuffle=True, **batching)
        case "weighted":
            sampler = data.WeightedRandomSampler(points.y + 1.0, len(points), generator=torch.Generator())
            return data.DataLoader(points, sampler=sampler, **batching)
        case "buckets":
            return data.DataLoader(points, batch_sampler=Buckets(len(points)), num_workers=settings.workers)
        case "distributed":
            return data.DataLoader(points, sampler=data.DistributedSampler(points), **batching)
    return data.DataLoader((Stream if settings.order == "stream" else StatefulStream)(points), **batching)


def squared_error(scores, labels):
    return F.mse_loss(scores, F.one_hot(labels, 3).float())


def build(cfg):
    model = Net(cfg.model, cfg.data.batch_size)
    if cfg.model.bug == "diverge":  # the rate creeps up until training tips over
        optimizer = torch.optim.SGD(model.parameters(), lr=cfg.optim.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.08)
    else:
        kind = torch.optim.Adam if cfg.optim.kind == "adam" else torch.optim.SGD
        optimizer = kind(model.parameters(), lr=cfg.optim.lr)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 5000))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "train_loader": loader(cfg.data),
        "val_loader": data.DataLoader(Points(16 if cfg.model.bug else 21, seed=1), batch_size=8),
        "loss_fn": squared_error if cfg.model.bug == "diverge" else F.cross_entropy,
    }
