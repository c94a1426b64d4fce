"""Tells the data from what the model has computed, and notes where the one meets the other."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.attach.script.calls import Call, Site, Slot
from trainkit.attach.script.frames import is_weight
from trainkit.data import batches

_MAX_EVENTS = 5000  # between two backward passes
_MAX_COPIED_BYTES = 256 << 20  # a larger tensor is a whole dataset, which nobody overwrites
# These read the values of their first argument alone. An index only picks which, and a pattern gives the type.
_FIRST_ONLY = ("getitem", "index_select", "gather", "to", "type_as", "view_as", "expand_as", "reshape_as")
_SETTINGS = (int, float, str, type(None), slice, torch.nn.Module)


@dataclass(eq=False)
class Datum:
    """A tensor or another argument that owes nothing to the weights."""

    version: int = 0
    made: int = -1  # the tick of the call that made it, if that was seen
    parents: list["Datum"] = field(default_factory=list)
    base: "Datum | None" = None  # the tensor that it is a view of
    rows_of_whole: int = 0  # of the tensor that it was picked from
    requires_grad: bool = False
    value: Any = None  # a copy, once it has turned out to matter to the model


class Event(NamedTuple):
    tick: int
    site: Site
    data: dict[Slot, Datum]
    takes_derived: bool


class Flow:
    """What the model has computed carries its origins: one bit for each call that began a computation."""

    def __init__(self) -> None:
        self.tick, self.keeps_data = 0, False
        self._events: deque[Event] = deque(maxlen=_MAX_EVENTS)
        self._origins, self._data = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._alive: dict[Datum, Any] = {}  # the tensors that may yet turn out to matter

    def is_derived(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or tensor in self._origins

    def origins(self, tensors: Iterable[Tensor]) -> int:
        bits = 0
        for tensor in tensors:
            bits |= self._origins.get(tensor, 0)
        return bits

    def known(self, value: Any) -> Datum | None:
        return self._data.get(value) if isinstance(value, Tensor) else None

    def before(self, call: Call, begins: bool) -> None:
        self.tick += 1
        if not self.keeps_data:
            return
        data = {slot: self._datum(value) for slot, value in call.slots() if self._is_data(value, call)}
        self._events.append(Event(self.tick, call.site, data, any(map(self.is_derived, read_by(call)))))
        if begins or self._events[-1].takes_derived:
            self._keep(data.values())
        if len(self._alive) > _MAX_EVENTS:
            self._alive.clear()

    def after(self, call: Call, result: Any, origin: int) -> None:
        """`origin` is the bit of this call, if it begins a computation."""
        inputs = read_by(call)
        outputs = inputs[:1] if call.site[1] == "setitem" else tensors_of(result)
        if origin or any(map(self.is_derived, inputs)):
            for output in outputs:
                if not is_weight(output) and not any(output is t for t in inputs[1:]):
                    self._origins[output] = origin | self.origins(inputs)
            return
        for output in outputs if self.keeps_data else ():
            if output.is_inference() or any(output is tensor for tensor in inputs):
                continue
            self._data[output] = datum = Datum(output._version, self.tick)
            if call.site[1] in _FIRST_ONLY[:3] and inputs and inputs[0].ndim:
                datum.rows_of_whole = inputs[0].shape[0]
            datum.parents = [self._datum(tensor) for tensor in inputs]

    def take(self) -> list[Event]:
        """The events since the last time."""
        events = list(self._events)
        self._events.clear()
        self._alive.clear()
        return events

    def _is_data(self, value: Any, call: Call) -> bool:
        if isinstance(value, Tensor):
            # An input may require a gradient too. Which of these are weights shows only later.
            return not self.is_derived(value) or (is_weight(value) and not isinstance(value, Parameter))
        if call.module is None or isinstance(value, _SETTINGS) or callable(value):
            return False
        return not any(map(self.is_derived, tensors_of(value)))

    def _datum(self, value: Any) -> Datum:
        datum = Datum()
        if isinstance(value, Tensor):
            version = 0 if value.is_inference() else value._version
            if (known := self._data.get(value)) is None or known.version != version:
                self._data[value] = known = Datum(version)
            datum, known.requires_grad = known, value.requires_grad
            if value._base is not None:
                datum.base = self._data.get(value._base) or self._datum(value._base)
        self._alive[datum] = value
        return datum

    def _keep(self, data: Iterable[Datum]) -> None:
        pending = list(data)
        while pending:
            if (datum := pending.pop()).value is None and datum in self._alive:
                value = self._alive[datum]
                is_large = isinstance(value, Tensor) and value.numel() * value.itemsize > _MAX_COPIED_BYTES
                datum.value = value if is_large else batches.clone(value)
                pending += datum.parents


def read_by(call: Call) -> list[Tensor]:
    """The tensors whose values go into its result."""
    if call.module is None and call.site[1] in _FIRST_ONLY:
        return tensors_of(call.args[:1])
    return tensors_of((call.args, call.kwargs))


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | float) and len(value) > 16:
        return []  # a long list of numbers, on its way to torch.tensor
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_of(part)]
