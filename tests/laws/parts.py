"""Small correct programs, put together from parts of the kinds that users bring."""

import collections
import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
VALIDATED = range(50, 61)
WIDTH = 12

CHOICES = {
    "loader": ["map", "subset", "workers", "list", "stream", "stateful stream", "sharded stream", "torchdata"],
    "sampler": ["in order", "shuffled", "own generator", "distributed", "uneven batches"],
    "layer": ["none", "batch norm", "dropout", "growing cache", "mask", "sparse", "running mean", "plain tensor"],
    "step": ["plain", "checkpointed", "gathering", "second iterator"],
    "optimizer": ["momentum", "adam", "groups", "reordered", "noisy", "zero", "two"],
    "schedule": ["none", "steps", "cosine", "warm-up", "plateau"],
    "callback": ["none", "average", "scale gradients", "unfreeze"],
    "cut_by": ["limit", "signal", "signal in validation", "crash in validation"],
    "cut": [1 / 3, 2 / 3, 0.1, 0.3, 0.45, 0.6, 0.8, 0.95],
    "samples": range(9, 41),
    "batch_size": range(3, 9),
    "accumulate": [1, 2, 3],
    "clip_norm": [None, 0.5],
    "validate_every": [None, 2, 5],
    "schedule_every": ["step", "epoch"],
    "keeps": [False, True],
    "debug": [False, True],
}


@dataclass(frozen=True)
class Spec:
    loader: str
    sampler: str
    layer: str
    step: str
    optimizer: str
    schedule: str
    callback: str
    cut_by: str
    cut: float  # the share of the run that is done by then
    samples: int
    batch_size: int
    accumulate: int
    clip_norm: float | None
    validate_every: int | None
    schedule_every: str
    keeps: bool  # the best weights and an average, and no frozen weights
    debug: bool
    ranks: int


class Samples(Dataset):
    """A sample is its number, and a scale that follows the epoch."""

    epoch = 0

    def __init__(self, count):
        self.count = count

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return number, 1 + self.epoch / 8


class Stream(IterableDataset):
    def __init__(self, count, rank=0, ranks=1):
        self.numbers = range(rank, count, ranks)

    def __iter__(self):
        return ((str(number), 1.0) for number in self.numbers)


class StatefulStream(Stream):
    epoch = position = 0

    def __iter__(self):
        order = torch.randperm(len(self.numbers), generator=torch.Generator().manual_seed(self.epoch)).tolist()
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1], 1 + self.epoch / 8
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


def loaders(spec, rank):
    data, size = Samples(spec.samples), spec.batch_size
    val = DataLoader(Samples(64), 4, sampler=VALIDATED)
    if spec.loader == "subset":  # of one dataset that both splits share
        data, val = Subset(val.dataset, range(spec.samples)), DataLoader(Subset(val.dataset, VALIDATED), 4)
    if spec.loader == "list":
        return list(DataLoader(data, size)), val
    if "stream" in spec.loader:
        shard = (rank, spec.ranks) if spec.loader == "sharded stream" else ()
        return DataLoader((StatefulStream if "stateful" in spec.loader else Stream)(spec.samples, *shard), size), val
    if spec.loader == "torchdata":
        return StatefulDataLoader(data, size, shuffle=spec.sampler != "in order"), val
    edges = [*itertools.takewhile(spec.samples.__gt__, itertools.accumulate(itertools.cycle([size, 2]))), spec.samples]
    sampling = {
        "in order": {},
        "shuffled": {"shuffle": True},
        "own generator": {"sampler": RandomSampler(data, generator=torch.Generator().manual_seed(3))},
        "distributed": {"sampler": DistributedSampler(data, spec.ranks, rank)},
        "uneven batches": {
            "batch_size": 1,
            "batch_sampler": [range(*ends) for ends in itertools.pairwise([0, *edges])],
        },
    }[spec.sampler]
    workers = {"num_workers": 1, "persistent_workers": True} if spec.loader == "workers" else {}
    return DataLoader(data, **{"batch_size": size} | sampling | workers), val


class Stateful(nn.Module):
    """A layer that keeps something besides weights."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.bank = kind, torch.zeros(30_000 * (kind == "plain tensor") + 1)
        first = {"sparse": torch.eye(WIDTH).to_sparse(), "running mean": torch.zeros(WIDTH)}
        self.register_buffer("kept", first.get(kind))

    def forward(self, x):
        if self.kind == "growing cache":
            if self.kept is None or len(self.kept) < len(x):
                self.kept = torch.ones(len(x), 1)
            return x * self.kept[: len(x)]
        if self.kind == "mask":
            self.kept = torch.tensor([0.0] * (WIDTH - 1) + [-torch.inf]) if self.kept is None else self.kept
            return x + (x + self.kept).softmax(-1)
        if self.kind == "sparse":
            return (self.kept @ x.T).T
        store = self.kept if self.kind == "running mean" else self.bank[-WIDTH:]
        if self.training:
            store.lerp_(x.detach().mean(0), 0.1)
        return x - store.clone()


def make_model(spec):
    torch.manual_seed(0)
    ordinary = {"none": nn.Identity(), "batch norm": nn.BatchNorm1d(1), "dropout": nn.Dropout(0.1)}
    layer = ordinary[spec.layer] if spec.layer in ordinary else Stateful(spec.layer)
    # BatchNorm sees the features as a signal of one channel, so that it can take a batch of one.
    middle = nn.Sequential(nn.Unflatten(1, (1, WIDTH)), layer, nn.Flatten()) if spec.layer == "batch norm" else layer
    model = nn.Sequential(nn.Linear(6, WIDTH), middle, nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))
    model[2].bias.requires_grad_(spec.callback != "unfreeze")
    return model


def numbers_in(batch):
    return [int(number) for number in batch[0]]


def make_step(spec):
    unlabelled = itertools.cycle(X.split(5))

    def step(model, batch):
        numbers = numbers_in(batch)
        hidden = model[:2](X[numbers] * batch[1].float()[:, None])
        reentrant = spec.step == "checkpointed" and model.training
        scores = checkpoint(model[2:], hidden, use_reentrant=True) if reentrant else model[2:](hidden)
        loss = F.cross_entropy(scores, Y[numbers])
        if spec.step == "gathering" and spec.ranks > 1:
            dist.all_gather(others := [torch.empty_like(scores) for _ in range(spec.ranks)], scores.detach())
            loss = loss + 0.1 * (scores @ torch.cat(others).T).logsumexp(1).mean()
        if spec.step == "second iterator" and model.training:
            loss = loss + 0.1 * model[0](next(unlabelled)).square().mean()
        return loss

    return step


class Noisy(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)


def make_optimizer(spec, model, resumed, shared):
    parameters = list(model.parameters())
    if spec.optimizer == "momentum":
        return torch.optim.SGD(parameters, 0.05, momentum=0.9)
    if spec.optimizer == "noisy":
        return Noisy(parameters, 0.1)
    # A large eps, since Adam would otherwise blow up the rounding in a gradient that is nearly zero.
    settings = {"lr": 0.02, "eps": 1e-3}
    if spec.optimizer == "groups":
        weights, biases = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
        return torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 0.01}], **settings)
    if spec.optimizer == "two":
        return [torch.optim.SGD(parameters[:2], 0.05, momentum=0.9), torch.optim.Adam(parameters[2:], **settings)]
    if spec.optimizer == "zero" and shared:
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, **settings)
    return torch.optim.Adam(parameters[::-1] if spec.optimizer == "reordered" and resumed else parameters, **settings)


def make_scheduler(spec, optimizer):
    return {
        "none": lambda: None,
        "steps": lambda: lr_scheduler.StepLR(optimizer, 7, 0.8),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 200),
        "warm-up": lambda: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3)),
        "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9),
    }[spec.schedule]()


class Callback:
    def __init__(self, kind, model):
        self.kind, self.losses = kind, collections.defaultdict(list)
        self.average = torch.optim.swa_utils.AveragedModel(model[4]) if kind == "average" else None

    def before_update(self, run):
        if self.kind == "scale gradients":
            run.model[4].weight.grad *= 3

    def on_step(self, run, metrics):
        self.losses[run.epoch].append(metrics["loss"])
        if self.kind == "average":
            self.average.update_parameters(run.model[4])
        if self.kind == "unfreeze" and run.step == 3:
            run.model[2].bias.requires_grad_(True)

    def state_dict(self):
        return {"average": self.average, "losses": self.losses}

    def load_state_dict(self, state):
        vars(self).update(state)


def build(spec, rank=0, resumed=False, shared=False):
    """The trainer's arguments. `shared` is whether there is a process group."""
    model = make_model(spec)
    optimizer = make_optimizer(spec, model, resumed, shared)
    train, val = loaders(spec, rank)
    return {
        "model": model,
        "optimizer": optimizer,
        "train_loader": train,
        "val_loader": val,
        "step_fn": make_step(spec),
        "scheduler": make_scheduler(spec, optimizer[-1] if spec.optimizer == "two" else optimizer),
        "callbacks": [Callback(spec.callback, model)],
    }
