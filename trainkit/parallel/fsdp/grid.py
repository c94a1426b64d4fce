"""The ranks as rows of shards, one row for each replica of the model, and the process groups that join them."""

import itertools
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainkit.findings import SettingsError
from trainkit.parallel.collectives import OWN_GROUP
from trainkit.parallel.ranks import ProcessGroup, side_group
from trainkit.parallel.sharding import share_of

_MEETING = timedelta(seconds=60)  # for every rank to notice that one has failed
_SECONDS_BEFORE_ALL = 5.0  # after which a rank is taken to wait in a collective of the user's
_numbers = itertools.count()


class Grid:
    """Its groups are its own, so that breaking them after a failure leaves the process able to train again."""

    def __init__(self, ranks: ProcessGroup, shards: int | None) -> None:
        self.ranks, self.shards = ranks, shards or ranks.size
        if ranks.size % self.shards:
            raise SettingsError(f"fsdp.shards={shards} does not divide the {ranks.size} ranks")
        self.shard, self.replica = ranks.rank % self.shards, ranks.rank // self.shards
        self._layout = torch.arange(ranks.size).view(-1, self.shards)
        self.group = _own_group(self._layout)  # of this replica
        self._mesh_groups = [self.group] if self.shards == ranks.size else [_own_group(self._layout.T), self.group]
        # torch takes meshes with the same names for one, and would use the groups of an earlier trainer's.
        number = next(_numbers)
        names = (f"replicate_{number}", f"shard_{number}")[-len(self._mesh_groups) :]
        layout = self._layout.squeeze(0)
        self.mesh = DeviceMesh.from_group(self._mesh_groups, ranks.device.type, layout, mesh_dim_names=names)
        self.votes = side_group()
        self.is_broken = False

    def rows(self, length: int) -> slice:
        return share_of(length, self.shard, self.shards)

    def gather(self, rows: Tensor, length: int) -> Tensor:
        """A whole tensor from its shards. Every rank of this replica must call it."""
        padded = rows.new_zeros(-(-length // self.shards), *rows.shape[1:], device=self._carrier)
        padded[: len(rows)] = rows
        joined = padded.new_empty(self.shards, *padded.shape)
        dist.all_gather(list(joined), padded, group=self.group)
        return joined.flatten(0, 1)[:length].to(rows.device)

    def scatter(self, tensor: Tensor, sender: int) -> Tensor:
        """This rank's rows of the sender's tensor. Every rank of the sender's replica must call it."""
        sent = tensor.to(self._carrier).contiguous()
        dist.broadcast(sent, sender, group=self.group)
        return sent[self.rows(len(sent))]

    def copy_to_replicas(self, rows: Tensor) -> None:
        """From the first replica. Every rank must call it."""
        if self.shards < self.ranks.size:
            dist.broadcast(rows, group=self._mesh_groups[0], group_src=0)

    def release(self) -> None:
        """Ends the collectives that this rank waits in. Another thread may call it."""
        self.is_broken = True
        for group in (*self._mesh_groups, self.votes):
            _hang_up(group)

    def regroup(self) -> bool:
        """Makes the collectives of all ranks raise, and meets them on the CPU. Returns whether they all came."""
        self.release()
        _hang_up(self.ranks.group)
        last_resort = threading.Timer(_SECONDS_BEFORE_ALL, _hang_up, [dist.group.WORLD])
        last_resort.start()
        try:
            dist.barrier(side_group(_MEETING))
        except RuntimeError:
            return False
        finally:
            last_resort.cancel()
        self.ranks.group, self.group = side_group(), _own_group(self._layout, "gloo")
        return True

    @property
    def _carrier(self) -> torch.device:
        return torch.device("cpu") if self.is_broken else self.ranks.device


def _own_group(rows: Tensor, backend: str | None = None) -> Any:
    """A group for each row of ranks. Returns the one that this rank is in."""
    return dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend, group_desc=OWN_GROUP)[0]


def _hang_up(group: Any) -> None:
    with suppress(RuntimeError):
        if dist.get_backend(group) != "gloo":
            group.abort()
            return
        # gloo ignores `abort`, but closes all of a group's connections when a receive times out.
        nothing = dist.irecv(torch.zeros(1), group=group, group_src=(group.rank() + 1) % group.size(), tag=77)
        assert nothing is not None
        nothing.wait(timedelta(milliseconds=1))
