"""A script for `accelerate launch`. Each rank writes down what the launcher's options have done."""

import json
import os
from pathlib import Path

import torch
from accelerate.utils.operations import DistributedOperationException, gather
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainkit import Trainer


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x) + int(torch.compiler.is_compiling())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(4, 4, bias=False), Block(4, 4, bias=False)])

    def forward(self, x):
        first, second = (block(x) for block in self.blocks)
        seen.update(
            dtype=str(first.dtype), block_compiled=bool(first.any()), all_compiled=torch.compiler.is_compiling()
        )
        return first + second


seen, model = {}, Net()
loader = DataLoader(TensorDataset(torch.zeros(8, 4), torch.ones(8, 4)), 2)
config = {"run_dir": "run", "report": False, "device": "cpu"}
Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loader, nn.MSELoss(), config=config).fit()
rank = int(os.environ["RANK"])
try:
    gather(torch.zeros(rank + 1))
except DistributedOperationException:
    seen["shapes_checked"] = True
Path(f"rank-{rank}.json").write_text(json.dumps(seen | {"threads": os.environ["OMP_NUM_THREADS"]}))
