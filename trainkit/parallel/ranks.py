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
from accelerate.utils import get_distributed_backend, get_torch_accelerator_backend, is_torch_xla_available

from trainkit.config import launcher
from trainkit.findings import SettingsError
from trainkit.parallel import devices, network

T = TypeVar("T")

FEW_RANKS = 8  # up to here, a small message is quickest if each rank sends it straight to every other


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

    def wait(self) -> None:
        """For all ranks, with no time-out to speak of. It must come between one rank's work and a device collective."""
        self.greatest(0)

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
        self.group = _side_group()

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


_joined: dict[torch.device, Ranks] = {}


def join(device: str = "auto") -> Ranks:
    """This process's place in the launch, on the device that the setting names.

    A launch that would train wrongly is put right or refused.
    """
    launcher.refuse_unsupported()
    wanted = None if device.strip().lower() == "auto" else devices.named(device)
    state = _start(wanted)
    is_alone = state.num_processes == 1
    if wanted is None or (wanted.type == state.device.type and not is_alone):
        own = devices.CPU if state.device.type == "cpu" else state.device
    else:
        own = devices.take(wanted, -1 if is_alone else state.local_process_index)
    if is_alone:
        return _joined.setdefault(own, Ranks(own))
    ranks = _joined.get(own) or ProcessGroup(own, state.process_index, state.num_processes)
    if wanted is not None and wanted.index is not None and ranks.anywhere(wanted.index != state.local_process_index):
        raise SettingsError(
            f"device={device} would put several ranks on one device; set device={wanted.type}, which gives each its "
            "own, and choose among them with the launcher's --gpu_ids"
        )
    if own not in _joined and own != state.device and not own.type == state.device.type == "cpu":
        _require_collectives(own)
    return _joined.setdefault(own, ranks)


def _start(wanted: torch.device | None) -> PartialState:
    """Accelerate's state. The first call makes it, with the process group."""
    if is_torch_xla_available():  # Accelerate would take it, whatever the device
        raise SettingsError(f"{devices.NO_XLA}; set USE_TORCH_XLA=0 to train without it")
    owns_group = not dist.is_initialized()
    kind = get_torch_accelerator_backend()[0] if wanted is None else wanted.type
    # Without `cpu`, a launch on a device with no back end of its own gives "main" processes that never synchronise.
    if _launched() > 1:
        over_gloo = get_distributed_backend(kind) is None
    else:
        over_gloo = kind == "cpu" and "LOCAL_RANK" in os.environ
    try:
        state = PartialState(cpu=over_gloo or (launcher.is_on("ACCELERATE_USE_CPU") and wanted in (None, devices.CPU)))
    except ImportError as error:  # an option needs a package, as --enable_cpu_affinity does
        raise SettingsError(f"Accelerate cannot set up this launch: {error}") from error
    if state.distributed_type.value in ("DEEPSPEED", "MEGATRON_LM"):  # an Accelerator's plugin chose it
        raise SettingsError(f"the Accelerate back end {state.distributed_type.value} is not supported")
    if state.num_processes != _launched():
        raise SettingsError(
            f"{_launched()} processes were launched, but Accelerate joined {state.num_processes}; "
            "create the trainer before any Accelerator, and launch with torchrun or accelerate launch"
        )
    if owns_group and state.num_processes > 1:
        atexit.register(_leave)
    return state


def _launched() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _require_collectives(device: torch.device) -> None:
    try:
        dist.all_reduce(torch.zeros(1, device=device))
    except RuntimeError as error:
        raise SettingsError(
            f"device={device.type}: the ranks were joined over {dist.get_backend()}, which cannot send its tensors "
            f"({str(error).splitlines()[0]})"
        ) from None


def side_group(timeout: timedelta = timedelta(days=1)) -> dist.ProcessGroup:
    # Small messages go through a CPU group: they cost no GPU synchronisation, and ranks may
    # wait there for a slow preflight or checkpoint without tripping the gradients' time-out.
    with network.reachable_interface(timeout):
        return dist.new_group(backend="gloo", timeout=timeout)


_side_group = cache(side_group)


def _leave() -> None:
    # Without this, a rank that exits first can abort one that is still in a collective.
    if dist.is_initialized() and _joined and all(ranks.in_lockstep for ranks in _joined.values()):
        with suppress(RuntimeError):  # another rank is gone
            dist.monitored_barrier(_side_group(), timeout=timedelta(seconds=10))
            dist.destroy_process_group()
