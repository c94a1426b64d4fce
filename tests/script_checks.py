"""Runs `python -m trainkit.check` on a small script, in a real process."""

import json
import sys
import textwrap
from pathlib import Path

from processes import Process

PRELUDE = """\
import itertools, os, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
X, VX = torch.randn(200, 8), torch.randn(48, 8)
Y, VY = X[:, :3].argmax(1), VX[:, :3].argmax(1)
loader = DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(VX, VY), batch_size=16)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""


def command_line(*arguments):
    from trainkit.check import main

    sys.exit(main(arguments))


class Checked:
    """The script is PRELUDE and then `text`."""

    def __init__(self, text, *settings, name="train.py", command=None, env=None):
        self.source = PRELUDE + textwrap.dedent(text)
        Path(name).write_text(self.source)
        settings = ("run_dir=out", "checks.budget=3", "report=false", *settings)
        process = Process(command_line, *settings, *(command or [name]), env=env).wait()
        self.code, self.output = process.code, process.output
        assert Path("out/preflight.json").exists(), self.output
        self.stages = {stage["name"]: stage for stage in json.loads(Path("out/preflight.json").read_text())["stages"]}
        self.findings = [json.loads(line) for line in Path("out/findings.jsonl").read_text().splitlines()]

    @property
    def alarms(self):
        return [finding["code"] for finding in self.findings if finding["severity"] != "info"]

    @property
    def unreached(self):
        return self.stages["loop"]["details"]["not reached"]

    def finding(self, code):
        found = [finding for finding in self.findings if finding["code"] == code]
        assert found, self.output
        return found[0]

    def place(self, text):
        """That of the last line which holds this text."""
        return f"train.py:{max(n for n, line in enumerate(self.source.splitlines(), 1) if text in line)}"
