"""The `device` setting: which devices this machine has, and which of them is a rank's own."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from trainkit.findings import SettingsError

CPU = torch.device("cpu")
NO_XLA = "XLA is not supported, since trainkit reads each step's loss and gradients before the update"


def named(setting: str) -> torch.device:
    """The device that the setting names, if this machine has it."""
    try:
        device = torch.device(setting.strip().lower())
    except RuntimeError:
        raise SettingsError(f"device={setting!r}: expected auto, or a device such as cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return CPU
    if device.type == "xla":
        raise SettingsError(f"device={setting}: {NO_XLA}")
    if not (count := _count(device.type)):
        raise SettingsError(f"device={setting}: torch {torch.__version__} finds no {device.type} device to train on")
    if device.index is not None and not 0 <= device.index < count:
        present = f"{device.type}:0" + (f" to {device.type}:{count - 1}" if count > 1 else "")
        raise SettingsError(f"device={setting}: torch finds only {present} here")
    return device


def take(device: torch.device, local_rank: int) -> torch.device:
    """Makes it torch's current device. With no index, it is the local rank's, or else the one that is current."""
    if device == CPU:
        return device
    module = torch.get_device_module(device)
    if device.index is None:
        current = getattr(module, "current_device", int)
        device = torch.device(device.type, local_rank % _count(device.type) if local_rank >= 0 else current())
    if hasattr(module, "set_device"):
        module.set_device(device.index)
    return device


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Seeds go to torch's current device, which another trainer or the user may have changed."""
    if device.index is None or _count(device.type) < 2:
        return nullcontext()
    return torch.accelerator.device_index(device.index)


def _count(kind: str) -> int:
    module: Any = getattr(torch, kind, None)  # torch knows the names of many back ends that are not installed
    if not hasattr(module, "is_available") or not module.is_available():
        return 0
    return module.device_count() if hasattr(module, "device_count") else 1
