"""Compares the weights of DDP's ranks in a loop that is not ours.

A collective would hang if only some ranks watch, or if one has stood down. So each rank leaves its numbers in the
process group's store, and reads those that are there.
"""

import json
import math
import time
import zlib
from collections import Counter
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.attach.observer import instances_of
from trainkit.babysitter.ranks import Fingerprint, drift
from trainkit.babysitter.records import trainable
from trainkit.findings import Finding

# Seconds to wait at the end: for a rank that is known to watch too, and for one that has not been heard of.
_LONG_WAIT, _SHORT_WAIT = 10, 1
_keys: Counter[str] = Counter()  # how often each has been used


class Drift:
    """Make it after the first update, when the model has been wrapped. Outside DDP it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._looks: dict[str, Fingerprint] = {}  # the last two, by step
        self._agreed_at = 0
        self._parameters: dict[str, torch.Tensor] = {}
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        named, group = trainable(model), None
        for wrapper in instances_of(DistributedDataParallel):
            # Under `join`, the ranks make different numbers of steps.
            if "reducer" in vars(wrapper) and not wrapper._join_config.enable:
                ignored = wrapper.parameters_to_ignore
                shared = {p for name, p in wrapper.module.named_parameters() if name not in ignored}
                if own := {name: p for name, p in named.items() if p in shared}:
                    self._parameters |= own
                    group = wrapper.process_group
        if group is None:
            return
        # The ranks agree on this with no word between them: the model, and how many collectives there have been.
        shapes = repr([(name, parameter.shape) for name, parameter in self._parameters.items()])
        key = f"{zlib.crc32(shapes.encode())}/{group._get_sequence_number_for_group()}"
        _keys[key] += 1
        ranks = dist.get_process_group_ranks(group)
        self._store = dist.PrefixStore(f"trainkit/{key}/{_keys[key]}", dist.distributed_c10d._get_default_store())
        self._rank, self._ranks = dist.get_rank(), ranks
        self._others = ranks[1:] if self._rank == ranks[0] else ranks[:1]

    def on_step(self, step: int) -> Finding | None:
        if not self._parameters or not (step in (1, 2, 4) or step % (10 if step < 100 else 50) == 0):
            return None
        self._looks = dict([*self._looks.items(), (str(step), self._fingerprint())][-2:])
        with suppress(RuntimeError):  # the rank that holds the store is gone
            self._store.set(str(self._rank), json.dumps(self._looks))
        return self._compare(self._read())

    def on_end(self) -> Finding | None:
        if not self._looks:
            return None
        last, began = max(map(int, self._looks)), time.monotonic()
        while True:
            theirs = self._read()
            is_behind = any(max(map(int, looks)) < last for looks in theirs.values())
            patience = _LONG_WAIT if is_behind else _SHORT_WAIT if len(theirs) < len(self._others) else 0
            if time.monotonic() - began >= patience:
                return self._compare(theirs)
            time.sleep(0.05)

    @torch.no_grad()
    def _fingerprint(self) -> Fingerprint:
        tensors = list(self._parameters.values())
        norms = [*torch._foreach_norm(tensors, 2), *torch._foreach_norm(tensors, 1)]
        numbers = torch.stack([norm.float().to(norms[0].device) for norm in norms]).view(2, -1).tolist()
        rows = zip(self._parameters.items(), *numbers, strict=True)
        return {name: (norm, total / math.sqrt(p.numel())) for (name, p), norm, total in rows}

    def _read(self) -> dict[int, dict[str, Fingerprint]]:
        try:
            there = [rank for rank in self._others if self._store.check([str(rank)])]
            return {rank: json.loads(self._store.get(str(rank))) for rank in there}
        except RuntimeError:
            return {}

    def _compare(self, theirs: dict[int, dict[str, Fingerprint]]) -> Finding | None:
        for step, own in self._looks.items():
            found = {rank: looks[step] for rank, looks in theirs.items() if step in looks} | {self._rank: own}
            if finding := drift([found.get(rank, {}) for rank in self._ranks], self._agreed_at):
                return finding
            if len(found) > len(self._others):
                self._agreed_at = max(self._agreed_at, int(step))
        return None
