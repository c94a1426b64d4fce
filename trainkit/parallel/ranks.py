"""The device and the other ranks, as Accelerate sets them up."""

import atexit
import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from trainkit.findings import SettingsError

T = TypeVar("T")

FEW_RANKS = 8  # up to here, a small message is quickest if each rank sends it straight to every other

_UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor and context parallelism",
}


class Ranks:
    """A process that trains alone, and so has nobody to send messages to."""

    rank, size = 0, 1
    is_main = is_alone = True
    in_lockstep = True  # false once this rank has met an error that the others know nothing of

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def broadcast(self, value: T, sender: int = 0) -> T:
        """The sender's value, on every rank."""
        return value

    def greatest(self, *flags: int) -> list[int]:
        """The greatest value of each flag on any rank. It is quicker than `gather`."""
        return list(flags)

    def anywhere(self, flag: bool) -> bool:
        return any(self.greatest(flag))

    def differ(self, digest: Callable[[], Hashable]) -> bool:
        """Whether `digest` gives different results on different ranks."""
        return False

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 while the others wait. All get its result, or its exception."""
        return work()


class ProcessGroup(Ranks):
    """One of several ranks. All must make the same calls, in the same order."""

    def __init__(self, device: torch.device, rank: int, size: int) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.is_main, self.is_alone = rank == 0, False
        # Small messages go through a CPU group: they cost no GPU synchronisation, and ranks may
        # wait there for a slow preflight or checkpoint without tripping the gradients' time-out.
        self.group = dist.new_group(backend="gloo", timeout=timedelta(days=1))

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T, sender: int = 0) -> T:
        message = [value]
        dist.broadcast_object_list(message, src=sender, group=self.group)
        return message[0]

    def greatest(self, *flags: int) -> list[int]:
        values = torch.tensor(flags, dtype=torch.int64)
        everyone = values.new_empty(self.size, len(flags))
        # gloo's all-reduce would go twice round a ring of all ranks, however small the message.
        if self.size <= FEW_RANKS:
            dist.all_to_all_single(everyone, values.repeat(self.size, 1), group=self.group)
            return everyone.amax(0).tolist()
        dist.gather(values, list(everyone) if self.is_main else None, 0, self.group)
        values = everyone.amax(0) if self.is_main else values
        dist.broadcast(values, 0, self.group)
        return values.tolist()

    def differ(self, digest: Callable[[], Hashable]) -> bool:
        return len(set(self.gather(digest()))) > 1

    def on_main(self, work: Callable[[], T]) -> T:
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = work()
            except (SettingsError, OSError, FloatingPointError) as error:
                message[1] = error
        result, problem = self.broadcast(message)
        if problem is not None:
            raise problem
        return result

    def leave(self) -> None:
        # Without this, a rank that exits first can abort one that is still in a collective.
        if self.in_lockstep and dist.is_initialized():
            with suppress(RuntimeError):  # another rank is gone
                dist.monitored_barrier(self.group, timeout=timedelta(seconds=10))
                dist.destroy_process_group()


def join() -> Ranks:
    """This process's place in the launch. A launch that would train wrongly is put right or refused."""
    for variable, backend in _UNSUPPORTED.items():
        if os.environ.get(variable, "").lower() in ("true", "1"):
            raise SettingsError(f"{backend} is not supported yet; launch with DDP instead")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "WORLD_SIZE" not in os.environ:
        raise SettingsError(
            "srun started several tasks that know nothing of each other; start torchrun from srun, "
            "or set WORLD_SIZE=1 if they are separate runs"
        )
    return _join()


@cache
def _join() -> Ranks:
    # Without `cpu`, a launch with no GPU gives several "main" processes that never synchronise.
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    expected = int(os.environ.get("WORLD_SIZE", 1))
    owns_group = not dist.is_initialized()
    if not owns_group:
        expected = dist.get_world_size()
    state = PartialState(cpu=cpu or (expected > 1 and not torch.cuda.is_available()))
    if state.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        raise SettingsError(f"the Accelerate back end {state.distributed_type.value} is not supported yet")
    if state.num_processes != expected:
        raise SettingsError(
            f"{expected} processes were launched, but Accelerate joined {state.num_processes}; "
            "create the trainer before any Accelerator, and launch with torchrun or accelerate launch"
        )
    device = torch.device("cpu") if state.device.type == "cpu" else state.device
    if state.num_processes == 1:
        return Ranks(device)
    ranks = ProcessGroup(device, state.process_index, state.num_processes)
    if owns_group:
        atexit.register(ranks.leave)
    return ranks
