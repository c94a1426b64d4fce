"""Records one forward pass: each operation, the module that ran it, and whose results it used."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.data import batches
from trainkit.tools import probe
from trainkit.tools.probe import Shape

# These take only the size, type or device from their tensor.
_NO_DATA = ("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "_like")
_FIRST_ONLY = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_REFLECTED = (
    "radd",
    "rsub",
    "rmul",
    "rdiv",
    "rtruediv",
    "rpow",
    "rmatmul",
    "iadd",
    "isub",
    "imul",
    "ior",
    "iand",
)
_NAMES = {"getitem": "index", "setitem": "assign"}


@dataclass(eq=False)
class Operation:
    name: str
    role: str  # "input", "parameter", "operation" or "output"
    inputs: list[Operation]
    shapes: list[Shape]

    @property
    def signature(self) -> Hashable:
        """Without the number of rows, which differs from one expert to the next."""
        return self.role, self.role == "operation" and self.name, *(shape[1:] for shape in self.shapes)

    def operations(self) -> Iterator[Operation]:
        yield self


@dataclass(eq=False)
class Call:
    """One call of a module, with all that it ran, in order."""

    module: nn.Module
    path: str | None  # None if it is not registered in the model
    items: list[Call | Operation] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    parameters: int = 0

    @property
    def is_layer(self) -> bool:
        """A layer stays in one piece, unless it is the whole model and the user's own."""
        builtin = type(self.module).__module__.startswith("torch.")
        return probe.is_layer(self.module) and (builtin or self.path != "")

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two blocks that are built alike."""
        return hash((id(type(self.module)), self.parameters, *(item.signature for item in self.items)))

    def operations(self) -> Iterator[Operation]:
        for item in self.items:
            yield from item.operations()


def record(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call | Operation]:
    """The inputs, what the model ran, and the outputs."""
    recorder = _Recorder(model)
    for variable, value in _by_name(model, args, kwargs).items():
        for name, tensor in batches.tensors(value, variable).items():
            recorder.add(name, "input", [], [tensor])
    with probe.module_calls(recorder.enter, recorder.leave), recorder:
        output = model(*args, **kwargs)
    for name, tensor in batches.tensors(output, "output").items():
        recorder.top.items.append(Operation(name, "output", recorder.makers_of([tensor]), [probe.shape_of(tensor)]))
    _prune(recorder.top, set())
    return recorder.top.items


def _prune(call: Call, needed: set[Operation]) -> None:
    """Drops operations that feed nothing, such as assertions. An idle layer is news, and stays."""
    kept: list[Call | Operation] = []
    for item in reversed(call.items):
        if isinstance(item, Call):
            _prune(item, needed)
            kept += [item] if item.items else []
        elif item in needed or item.role in ("input", "output") or call.is_layer:
            needed.update(item.inputs)
            kept.append(item)
    call.items = kept[::-1]


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.top = Call(nn.ModuleList([model]), None)
        self._running = [self.top]
        self._paths = {module: path for path, module in model.named_modules()}
        self._weights = {id(parameter): path for path, parameter in model.named_parameters()}
        self._makers = WeakIdKeyDictionary()

    def enter(self, module: nn.Module) -> None:
        call = Call(module, self._paths.get(module))
        self._running[-1].items.append(call)
        self._running.append(call)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call, results = self._running[-1], _tensors(output)
        unseen = not call.items and any(result not in self._makers for result in results)
        if unseen and (inputs := self.makers_of(_tensors(args))):  # TorchScript or an extension did the work
            self.add(type(module).__name__, "operation", inputs, results)
        call.shapes, call.parameters = probe.shapes_of(output), probe.count(module.parameters())
        self._running.pop()

    def add(self, name: str, role: str, inputs: list[Operation], results: list[Tensor]) -> Operation:
        operation = Operation(name, role, inputs, [probe.shape_of(result) for result in results])
        self._running[-1].items.append(operation)
        for result in results:
            self._makers[result] = operation
        return operation

    def makers_of(self, tensors: Iterable[Tensor]) -> list[Operation]:
        """Only what comes from an input or a parameter has a maker. Constants are left out."""
        found = []
        for tensor in tensors:
            if path := self._weights.get(id(tensor)):  # drawn at each use, so that tied layers stay apart
                found.append(self.add(path, "parameter", [], [tensor]))
            elif tensor in self._makers:
                found.append(self._makers[tensor])
            elif tensor._base is not None and tensor._base in self._makers:
                found.append(self._makers[tensor._base])
        return found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = _name(function), [t for t in _tensors((args, kwargs)) if not is_lazy(t)]
        versions = [tensor._version for tensor in given]
        result = function(*args, **(kwargs or {}))
        written = [t for t, version in zip(given, versions, strict=True) if t._version != version]
        if "dropout" in name and any(result is tensor for tensor in given):
            result = result.view_as(result)  # in eval mode it returns its input, and would seem not to be there
        made = [t for t in _tensors(result) if not any(t is tensor for tensor in given)]
        written = [tensor for tensor in written if not isinstance(tensor, nn.Parameter)][:1]
        used = () if name.endswith(_NO_DATA) else given[:1] if name in _FIRST_ONLY else given
        if (made or written) and (inputs := self.makers_of(used)):
            operation = self.add(name, "operation", inputs, made or written)
            if written and (base := written[0]._base) is not None:  # writing to a slice changes the whole
                operation.inputs += self.makers_of([base])
                self._makers[base] = operation
        return result


def _tensors(value: Any) -> list[Tensor]:
    return list(batches.tensors(value).values())


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "operation")
    if name == "__get__":  # a property, such as `x.T`
        name = function.__self__.__name__
    name = name.strip("_")
    return name[1:] if name in _REFLECTED else _NAMES.get(name, name)


def _by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(model.forward).bind(*args).arguments) if args else kwargs
    except (TypeError, ValueError):
        return {"input": args[0] if len(args) == 1 else args}
