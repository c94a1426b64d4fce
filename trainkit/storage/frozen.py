"""`checkpoint.trainable_only`: the frozen weights that a checkpoint leaves out, since the program builds them again."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.data import fingerprint
from trainkit.findings import SettingsError, listed
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.sharding import is_sharded, local, whole


class FrozenWeights:
    """Those that were frozen when the model was built. One that has changed since, as a teacher's do, is saved."""

    def __init__(self, model: nn.Module, enabled: bool, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        frozen = _frozen(model) if enabled else {}
        marks = {parameter: _mark(parameter) for parameter in frozen.values()}
        self._built = {name: marks[p] for name, p in frozen.items() if marks[p]["crc32"]}  # 0 if it cannot be read
        self._glances = {name: _glance(frozen[name]) for name in self._built}
        self._own_rows = {name: fingerprint(frozen[name]) for name in self._built if is_sharded(frozen[name])}
        self.left_out: Collection[str] = ()  # of the last checkpoint

    def unchanged(self) -> dict[str, dict[str, Any]]:
        """By name, with what it takes to know each again. If the model is sharded, every rank must call it."""
        now, found = _frozen(self._model) if self._built else {}, {}
        for name in (name for name in self._built if name in now):
            if (glance := _glance(now[name])) == self._glances[name] or self._is_as_built(name, now[name]):
                found[name], self._glances[name] = self._built[name], glance
        if self._own_rows:
            everywhere = set.intersection(*self._ranks.gather(set(found)))
            found = {name: mark for name, mark in found.items() if name in everywhere}
        self.left_out = found
        return found

    def _is_as_built(self, name: str, tensor: Tensor) -> bool:
        if name in self._own_rows:  # the other ranks may have no cause to look
            return fingerprint(tensor) == self._own_rows[name]
        return _mark(tensor) == self._built[name]


def verify(model: nn.Module, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuses a model whose frozen weights are not those that the saved run had."""
    live = dict(model.named_parameters(remove_duplicate=False))
    if changed := [name for name, mark in saved.items() if name not in live or _mark(live[name]) != mark]:
        first, was = changed[0], saved[changed[0]]
        now = _mark(live[first]) if first in live else {}
        how = next(
            (f"its {k} was {was[k]}, and is now {now[k]}" for k in ("shape", "dtype") if now and now[k] != was[k]), ""
        )
        raise SettingsError(
            f"the frozen base has changed, in {listed(changed)}{f' ({how})' if how else ''}. With "
            "checkpoint.trainable_only the checkpoint does not hold it: build the model from the same weights and seed"
        )


def _frozen(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    named = model.named_parameters(remove_duplicate=False)
    return {
        name: parameter for name, parameter in named if not parameter.requires_grad and state.get(name) is parameter
    }


def _mark(tensor: Tensor) -> dict[str, Any]:
    if not (checksum := fingerprint(whole(tensor))):
        return {"shape": None, "dtype": None, "crc32": 0}
    return {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch."), "crc32": checksum}


def _glance(tensor: Tensor) -> tuple[Any, ...]:
    """Much quicker than a checksum, and on the tensor's own device. A write through `.data` shows only in the sum."""
    tensor = local(tensor)
    raw = tensor.detach().reshape(-1).view(torch.uint8)
    words = raw.view(torch.int64) if len(raw) % 8 == raw.storage_offset() % 8 == 0 else raw
    return tensor.data_ptr(), tensor.shape, 0 if tensor.is_inference() else tensor._version, int(words.sum())
