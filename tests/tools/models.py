"""Small models and helpers for the toolbox's tests."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, TensorDataset

import trainkit

QUIET = {"report": False, "verbose": 0, "seed": 0}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


def deep(pairs=250):
    return nn.Sequential(*(layer for _ in range(pairs) for layer in (nn.Linear(4, 4), nn.ReLU())))


def dataset(count=96):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :3].argmax(1))


def loader(count=96, **options):
    return DataLoader(dataset(count), batch_size=16, **options)


def trainer(model, data=None, kind="Trainer", lr=1e-2, config=(), **options):
    if "step_fn" not in options:
        options.setdefault("loss_fn", F.cross_entropy)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    data = loader(shuffle=True) if data is None else data
    return getattr(trainkit, kind)(model, optimizer, data, config=QUIET | dict(config), **options)


def gpt2(layers=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": 8, "n_head": 2, "vocab_size": 20, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.drop, self.head = nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 3)

    def forward(self, x):
        h = self.inner(self.drop(x))
        h += x
        return self.head(h)


class Detached(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.encoder(x).relu().detach())


def codes(result):
    return [finding.code for finding in result.findings if finding.severity != "info"]


def state(model, optimizer=None):
    """Everything that a tool must leave alone, as plain values."""

    def plain(tensor):
        return None if tensor is None else "lazy" if is_lazy(tensor) else tensor.tolist()

    hooks = nn.modules.module
    return {
        "tensors": {name: plain(t) for name, t in (*model.named_parameters(), *model.named_buffers())},
        "gradients": [(p.requires_grad, plain(p.grad)) for p in model.parameters()],
        "modules": [
            (type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in model.modules()
        ],
        "plain attributes": {k: v for k, v in vars(model).items() if isinstance(v, int)},
        "optimizer": optimizer and [{k: plain(v) for k, v in s.items()} for s in optimizer.state.values()],
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch's generator": torch.get_rng_state().tolist(),
        "global hooks": (len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)),
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
    }
