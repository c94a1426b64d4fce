"""Follows NaN and infinity through a step's operations, back to the one that made them.

Each non-finite tensor is tagged with its origin, which its results inherit. Only the tag that reaches
the loss or a gradient is blamed, so an infinity that a softmax absorbs is not.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainkit.analysis.places import Locator, Place


class Call(NamedTuple):
    """A torch function as the user's code called it."""

    number: int
    name: str
    place: Place
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_node: int  # autograd numbers its nodes in order, which leads from backward to the call

    @property
    def inputs(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]


class Origin(NamedTuple):
    call: Call | None  # that made the value, or was the first to use one that came from outside
    in_backward: bool = False
    source: str | None = None  # the batch field, weight or buffer that it came from
    mask: Place | None = None  # where an infinity was put in on purpose
    harmless: bool = False  # so far it is only that infinity


class Tracer:
    def __init__(self, model: nn.Module, fields: Mapping[str, Tensor], stop_after: int | None = None) -> None:
        """With `stop_after`, the call of that number raises, to give a debugger its frame."""
        self._locator, self._stop_after = Locator(model), stop_after
        named = {**dict(model.named_parameters()), **dict(model.named_buffers()), **fields}
        self._names = {_key(tensor): name for name, tensor in named.items()}
        self._fields = set(fields)
        self._origins: dict[int, Origin] = {}
        self.calls: list[Call] = []
        self._hooks: list[Any] = []
        self.current: Call | None = None  # what is running, or was when it raised
        self.in_backward = False

    @contextmanager
    def active(self) -> Iterator[Tracer]:
        try:
            with _Functions(self._call), _Operations(self._operation):
                yield self
        finally:
            for hook in self._hooks:
                hook.remove()

    def origin_of(self, tensor: Tensor | None) -> Origin | None:
        return self._origin(tensor) if tensor is not None and _is_bad(tensor) else None

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if name == "backward":
            self._follow_backward(tree_leaves(args[0])[0])
            result = function(*args, **kwargs)
            self.in_backward = False
            return result
        node = torch.autograd._get_sequence_nr()
        call = self.current = Call(len(self.calls), name.strip("_"), self._locator.here(), args, kwargs, node)
        self.calls.append(call)
        result = function(*args, **kwargs)
        self.current = None
        if call.number == self._stop_after:
            raise FloatingPointError(f"{call.name} is where the non-finite value began")
        return result

    def _follow_backward(self, loss: Tensor) -> None:
        self.in_backward = True
        pending, seen = [loss.grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                if node.next_functions:
                    self._hooks.append(node.register_prehook(self._entering(node._sequence_nr())))

    def _entering(self, node: int) -> Callable[[Any], None]:
        def hook(_: Any) -> None:
            index = bisect.bisect_right(self.calls, node, key=lambda call: call.first_node)
            self.current = self.calls[index - 1] if index else None

        return hook

    def _operation(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = tree_leaves((args, kwargs))
        with torch._C.DisableTorchFunction():
            # An in-place operation overwrites the evidence.
            bad = self._bad_inputs(given) if operation._schema.is_mutable else None
            result = operation(*args, **kwargs)
            if outputs := [leaf for leaf in tree_leaves(result) if _is_bad(leaf)]:
                bad = self._bad_inputs(given) if bad is None else bad
                origin = self._trace(operation.__name__, given, bad, any(map(_has_nan, outputs)))
                self._origins |= {_key(output): origin for output in outputs}
        return result

    def _bad_inputs(self, given: list[Any]) -> list[tuple[Origin, bool, int]]:
        return [(self._origin(leaf), _has_nan(leaf), leaf.numel()) for leaf in given if _is_bad(leaf)]

    def _trace(self, name: str, given: list[Any], bad: list[tuple[Origin, bool, int]], nan: bool) -> Origin:
        here = Origin(self._here(name.partition(".")[0]), self.in_backward)
        assert here.call is not None
        if "empty" in name:  # whatever was in that memory, which is about to be overwritten
            return here._replace(harmless=True)
        if not bad:
            on_purpose = not nan and any(isinstance(leaf, float) and math.isinf(leaf) for leaf in given)
            return here._replace(mask=here.call.place, harmless=True) if on_purpose else here
        origin, had_nan, size = min(bad, key=lambda entry: (entry[0].harmless, not entry[1]))
        if origin.harmless and nan and not had_nan:
            return here._replace(mask=origin.mask)
        unused = origin.source is not None and (origin.call is None or not origin.call.place.where())
        # If a mask's infinity reaches the loss, the last operation to pick it out is the one to show.
        return origin._replace(call=here.call) if unused or (origin.harmless and size > 1) else origin

    def _here(self, name: str) -> Call:
        # A backward that the user wrote has a line of its own.
        place = self._locator.here() if self.in_backward or self.current is None else Place()
        if self.current is None:
            return Call(-1, name, place, (), {}, 0)
        return self.current._replace(name=name, place=place) if place.file else self.current

    def _origin(self, tensor: Tensor) -> Origin:
        if _key(tensor) in self._origins:
            return self._origins[_key(tensor)]
        source, values = self._names.get(_key(tensor), "a constant"), _values(tensor)
        is_mask = not _has_nan(values) and len(values[values.isfinite()].unique()) <= 1
        is_mask = is_mask and not (source in self._fields and values.isposinf().any())
        return Origin(None, source=source, mask=Place(source) if is_mask else None, harmless=is_mask)


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


class _Operations(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(operation, args, kwargs or {})


def _values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor.detach()


def _is_bad(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta or value.is_nested:
        return False
    values = _values(value)
    if values.layout != torch.strided or not values.numel():
        return False
    return not torch.stack(values.aminmax()).isfinite().all()


def _has_nan(tensor: Tensor) -> bool:
    return bool(_values(tensor).isnan().any())


def _key(tensor: Tensor) -> int:
    """By storage, which views and autograd's saved copies share."""
    values = tensor._values() if tensor.is_sparse else tensor
    return values.untyped_storage()._cdata if values.layout == torch.strided else id(tensor)
