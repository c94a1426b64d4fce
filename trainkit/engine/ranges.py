"""Checks indices and probabilities before an accelerator's kernel gets them.

The CPU raises on a label or an index that is out of range. CUDA fails an assertion inside the kernel, after which the
process can never use the device again, and MPS computes with garbage. Each check waits for the device, so they are for
experiments and replay, and not for training. They sit in torch's dispatcher, where they see every spelling and the
backward pass, and cost other operations nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from trainkit.data import has_values, tensors_in

Arguments = dict[str, Any]  # by their names in the kernel's schema

_KEY = torch.DispatchKey.BackendSelect  # the last stop before the kernel, on any device
_libraries: list[torch.library.Library] = []


@contextmanager
def checked_ranges(device: torch.device) -> Iterator[None]:
    """Inside, a kernel that would fail an assertion raises what the CPU's does, and the device stays usable."""
    if device.type in ("cpu", "meta") or _libraries:  # torch allows only one registration
        yield
        return
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    try:
        for kernel, is_sound in _kernels():
            library.impl(kernel, partial(_run, kernel, is_sound), _KEY.name, with_keyset=True)
        yield
    finally:
        _libraries.pop()._destroy()


def _run(kernel: OpOverload, is_sound: Callable[[Arguments], bool], keys: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            given = tensors_in((args, kwargs))
            if all(map(has_values, given)) and not all(tensor.is_cpu for tensor in given):
                names = (argument.name for argument in kernel._schema.arguments)
                if not is_sound(dict(zip(names, args, strict=False)) | kwargs):
                    host_args, host_kwargs = tree_map_only(Tensor, _host_copy, (args, kwargs))
                    kernel(*host_args, **host_kwargs)  # the CPU has the last word, and raises its own error
            return kernel.redispatch(keys.remove(_KEY), *args, **kwargs)
    except Exception as error:
        error.__traceback__ = None  # failures are told apart by their last frame, which must not be this one
        raise


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _within(values: Tensor, low: float, high: float, ignored: int | None = None) -> bool:
    """Both ends count as within, and NaN does not."""
    inside = (values >= low) & (values <= high)
    return bool((inside if ignored is None else inside | (values == ignored)).all())


def _length(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if -tensor.ndim <= axis < tensor.ndim else 1


def _labels(given: Arguments) -> bool:
    classes = _length(given["self"], 1 if given["self"].ndim > 1 else 0)
    return _within(given["target"], 0, classes - 1, given.get("ignore_index"))


def _along_an_axis(given: Arguments) -> bool:
    return _within(given["index"], 0, _length(given["self"], given["dim"]) - 1)


def _flat(given: Arguments) -> bool:
    return _within(given["index"], -given["self"].numel(), given["self"].numel() - 1)


def _subscripts(given: Arguments) -> bool:
    axis = 0
    for index in given["indices"]:
        is_mask, length = index is not None and index.dtype in (torch.bool, torch.uint8), _length(given["self"], axis)
        if index is not None and not is_mask and not _within(index, -length, length - 1):
            return False
        axis += index.ndim if is_mask else 1
    return True


def _rows(given: Arguments) -> bool:
    table = given["weight" if "weight" in given else "self"]
    return _within(given["indices"], 0, _length(table, 0) - 1)


def _probabilities(given: Arguments) -> bool:
    return all(_within(given[name], 0, 1) for name in ("self", "target") if name in given)


def _odds(given: Arguments) -> bool:
    odds = given["self"]
    return bool((odds.isfinite() & (odds >= 0)).all() & (odds.sum(-1) > 0).all())


def _condition(given: Arguments) -> bool:
    return bool(given["self"].all())


# `embedding`, `one_hot`, `cross_entropy` and the like are made of these.
_RULES: dict[Callable[[Arguments], bool], tuple[str, ...]] = {
    _labels: ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"),
    _along_an_axis: (
        *("index_select", "gather", "scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce"),
        *("scatter_reduce_", "index_add", "index_add_", "index_copy", "index_copy_", "index_fill_"),
        *("index_reduce", "index_reduce_"),
    ),
    _flat: ("take", "put_"),
    _subscripts: ("index", "_index_put_impl_"),
    _rows: ("_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm_"),
    _probabilities: ("binary_cross_entropy",),
    _odds: ("multinomial",),
    _condition: ("_assert_async",),
}


@cache
def _kernels() -> list[tuple[OpOverload, Callable[[Arguments], bool]]]:
    """Each overload that is a kernel. The others are made of those, or exist only in TorchScript."""
    found = []
    for rule, names in _RULES.items():
        for packet in (getattr(torch.ops.aten, name) for name in names):
            overloads = (getattr(packet, overload) for overload in packet.overloads())
            found += [(kernel, rule) for kernel in overloads if _is_kernel(kernel)]
    return found


def _is_kernel(overload: OpOverload) -> bool:
    name = overload.name()
    return torch._C._dispatch_has_kernel(name) and not overload.has_kernel_for_dispatch_key(
        torch.DispatchKey.CompositeImplicitAutograd
    )
