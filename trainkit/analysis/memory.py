"""How much memory this process uses right now, and how much there is."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@dataclass(frozen=True)
class DeviceMemory:
    """One accelerator's memory, in bytes."""

    name: str  # "cuda:0" or "mps"
    allocated: int  # held by live tensors
    cached: int  # held by torch's allocator, live tensors included
    peak: int | None  # the most that was ever allocated; MPS does not say
    total: int

    @property
    def used_share(self) -> float:
        return self.allocated / self.total if self.total else 0.0

    def __str__(self) -> str:
        peak = "" if self.peak is None else f", peak {format_bytes(self.peak)}"
        return (
            f"{self.name}: {format_bytes(self.allocated)} allocated, {format_bytes(self.cached)} cached"
            f"{peak}, of {format_bytes(self.total)}"
        )


@dataclass(frozen=True)
class Memory:
    """One reading, in bytes."""

    rss: int
    peak_rss: int
    total: int  # the machine's
    available: int  # what may still be taken, on the machine and under `limit`
    limit: int | None  # the control group's (a container's or a job's), if it is below `total`
    devices: tuple[DeviceMemory, ...]

    @property
    def used_share(self) -> float:
        """Of the main memory that this process may use, the share that it or others have taken."""
        return 1 - self.available / (self.limit or self.total)

    def __str__(self) -> str:
        limit = f" (limited to {format_bytes(self.limit)})" if self.limit else ""
        return "\n".join(
            [
                f"process: {format_bytes(self.rss)}, peak {format_bytes(self.peak_rss)}",
                f"system: {format_bytes(self.available)} available of {format_bytes(self.total)}{limit}",
                *map(str, self.devices),
            ]
        )


def read_memory() -> Memory:
    """Neither initialises CUDA nor waits for a device. Before CUDA is in use, its devices are not listed."""
    system, rss = psutil.virtual_memory(), resident_bytes()
    allowances = [(limit, left) for limit, left in cgroup_allowances() if limit < system.total]
    return Memory(
        rss=rss,
        peak_rss=max(rss, _peak_rss()),
        total=system.total,
        available=min([system.available, *(left for _, left in allowances)]),
        limit=min((limit for limit, _ in allowances), default=None),
        devices=device_memory(),
    )


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


def device_memory() -> tuple[DeviceMemory, ...]:
    devices = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        allocated, reserved = (stats.get(f"{kind}_bytes", {}).get("all", {}) for kind in ("allocated", "reserved"))
        total = torch.cuda.get_device_properties(index).total_memory
        now, cached, peak = allocated.get("current", 0), reserved.get("current", 0), allocated.get("peak", 0)
        devices.append(DeviceMemory(f"cuda:{index}", now, cached, peak, total))
    if torch.backends.mps.is_available():
        now, cached = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        devices.append(DeviceMemory("mps", now, cached, None, torch.mps.recommended_max_memory()))
    return tuple(devices)


def format_bytes(count: float) -> str:
    """Such as "512 B" or "1.5 GiB"."""
    power = 0
    while abs(count) >= 1024 and power < len(_UNITS) - 1:
        count, power = count / 1024, power + 1
    return f"{count:.{1 if power else 0}f} {_UNITS[power]}"


def cgroup_allowances(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[tuple[int, int]]:
    """The memory limit, and what is left of it, of this process's control group and of each above it."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:  # version 2
            top, files = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (top / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                limit, used = (int((folder / name).read_text()) for name in files[:2])
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The kernel drops idle page cache before it kills anything.
                yield limit, max(0, limit - used + int(stats.get(files[2], 0)))


@cache
def _process(pid: int) -> psutil.Process:  # cached by pid, since a forked child is another process
    return psutil.Process(pid)


def _peak_rss() -> int:
    with suppress(OSError, IndexError):  # on Linux, getrusage would count the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
