"""Chooses the network interface of the gloo side group.

Left alone, gloo listens at the address of the machine's own name. On many systems that is a loopback address, so a
launch that NCCL can serve would fail to connect.
"""

import ipaddress
import os
import socket
from contextlib import AbstractContextManager, suppress
from datetime import timedelta

import psutil
import torch.distributed as dist
from accelerate.utils import patch_environment

_KEY = "trainkit/first-node"


def reachable_interface(timeout: timedelta) -> AbstractContextManager[None]:
    """Inside, a new gloo group listens where the other nodes can reach it. Every rank must call it."""
    # The first node may know its own name as a loopback address, so the last one looks it up for all.
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == dist.get_world_size() - 1:
        store.set(_KEY, _remote_address(os.environ.get("MASTER_ADDR", "localhost")))
    store.wait([_KEY], timeout)
    address = store.get(_KEY).decode()
    if not address or "GLOO_SOCKET_IFNAME" in os.environ:
        return patch_environment()
    name = interface_towards(address, os.environ.get("NCCL_SOCKET_IFNAME", ""))
    return patch_environment(GLOO_SOCKET_IFNAME=name) if name else patch_environment()


def interface_towards(address: str, nccl_names: str) -> str | None:
    """The one with the route to `address`, unless the user has told NCCL to use others."""
    family, source = socket.AF_INET6 if ":" in address else socket.AF_INET, None
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # which looks up the route, and sends nothing
        source = probe.getsockname()[0]
    addresses = {
        name: [entry.address for entry in entries if entry.family == family]
        for name, entries in psutil.net_if_addrs().items()
    }
    routed = [name for name, own in addresses.items() if source in own]
    others = [name for name, own in addresses.items() if own and not any(map(_is_loopback, own))] if nccl_names else []
    return next((name for name in (*routed, *others) if _is_allowed(name, nccl_names)), None)


def _remote_address(host: str) -> str:
    """Empty if it is this machine's loopback address: all ranks are here then, and any interface will do."""
    with suppress(OSError):
        address = str(socket.getaddrinfo(host, None, flags=socket.AI_ADDRCONFIG)[0][4][0])
        return "" if _is_loopback(address) else address
    return ""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_allowed(name: str, nccl_names: str) -> bool:
    """NCCL takes a list of prefixes. `=` before it makes them whole names, and `^` excludes them."""
    listed = tuple(nccl_names.lstrip("^=").split(","))
    is_listed = name in listed if "=" in nccl_names[:2] else name.startswith(listed)
    return is_listed != nccl_names.startswith("^")
