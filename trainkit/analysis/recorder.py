"""The data flow of one forward pass: each torch operation, what fed it, and where it ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.analysis.places import Locator, Place

CONVOLUTIONS = {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
CASTS = {"to", "float", "double", "half", "bfloat16", "type", "type_as", "contiguous", "clone"}
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
TRANSPOSES = {"transpose", "permute", "t", "T", "mT", "movedim", "moveaxis", "swapaxes"}
MOVES = CASTS | RESHAPES | TRANSPOSES | {"getitem"}  # they change no value

_ESCAPES = {
    "item",
    "tolist",
    "numpy",
    "array",
    "bool",
    "int",
    "float",
    "index",
    "setitem",
}  # return no tensor
_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty")
_SECOND_IS_A_PATTERN = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


@dataclass(eq=False)
class Op:
    """One operation, or a source: a field of the batch, or a tensor that was there before."""

    name: str
    place: Place = field(default_factory=Place)
    inputs: list[Op] = field(default_factory=list, repr=False)
    shape: tuple[int, ...] = ()
    input_shapes: list[tuple[int, ...]] = field(default_factory=list)
    requires_grad: bool = False
    grad_enabled: bool = True
    fields: frozenset[str] = frozenset()  # the batch's fields that flow into it
    learned: bool = False  # whether a parameter flows into it
    settings: dict[int | str, Any] = field(default_factory=dict)  # plain arguments, by keyword or position
    leaf: Tensor | None = field(default=None, repr=False)  # a parameter, or any leaf that takes gradients

    @property
    def weights(self) -> list[Tensor]:
        """The parameters that this operation itself uses, transposed or not."""
        origins = (source.origin() for source in self.inputs)
        return [origin.leaf for origin in origins if origin.leaf is not None]

    @property
    def is_layer(self) -> bool:
        return self.name not in MOVES and bool(self.fields) and any(w.ndim > 1 for w in self.weights)

    def origin(self, through: set[str] = MOVES) -> Op:
        """The operation that computed these values, before they were moved about."""
        op = self
        while op.name in through and op.inputs:
            op = op.inputs[0]
        return op

    def ancestors(self, trained: bool = False) -> list[Op]:
        """This operation and all that flows into it, nearest first. `trained` keeps those its gradient reaches."""
        found, seen = [self], {self}
        for op in found:
            fresh = [s for s in dict.fromkeys(op.inputs) if s not in seen and (s.requires_grad or not trained)]
            seen.update(fresh)
            found += fresh
        return found

    def nearest_layer(self) -> Op | None:
        return next((op for op in self.ancestors() if op.is_layer), None)


class Trace(TorchFunctionMode):
    """Records while it is entered, and keeps no activation alive. Subclasses measure in `before` and `after`."""

    def __init__(self, model: nn.Module, fields: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._locator = Locator(model)
        self._makers = WeakIdKeyDictionary()
        for name, tensor in fields.items():
            known = self._makers[tensor].fields if tensor in self._makers else frozenset()
            self._makers[tensor] = Op("field", shape=tuple(tensor.shape), fields=known | {name})

    def before(self, op: Op, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Called ahead of each operation, even one that goes on to raise."""

    def after(self, op: Op, output: Tensor) -> None:
        """Called with each operation's first output."""

    def maker(self, tensor: Tensor) -> Op:
        if tensor not in self._makers:
            trains = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
            self._makers[tensor] = Op(
                "source", shape=_shape(tensor), requires_grad=tensor.requires_grad, learned=trains,
                leaf=tensor if trains else None,
            )  # fmt: skip
        return self._makers[tensor]

    def descendants(self, sources: Iterable[Op]) -> list[Op]:
        """These operations and all that they flow into, in the order in which they ran."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.add(op)
        return [op for op in self.ops if op in reached]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if getattr(func, "__name__", "") == "__get__" and name not in ("data", "T", "mT", "real", "imag"):
            return func(*args, **kwargs)
        given = [] if name.endswith(_SHAPE_ONLY) else list(tensors_in((*args, *kwargs.values())))
        inputs = [self.maker(tensor) for tensor in (given[:1] if name in _SECOND_IS_A_PATTERN else given)]
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        op = Op(
            name, self._locator.here(), inputs, input_shapes=list(map(_shape, given)),
            grad_enabled=torch.is_grad_enabled(),
            fields=frozenset().union(*(source.fields for source in inputs)),
            learned=any(source.learned for source in inputs),
            settings={k: v for k, v in arguments if isinstance(v, int | float | str)},
        )  # fmt: skip
        self.before(op, func, args, kwargs)
        result = func(*args, **kwargs)
        outputs = given[:1] if name == "setitem" else list(tensors_in((result,)))
        if outputs or name in _ESCAPES:
            self.ops.append(op)
        if outputs:
            op.shape, op.requires_grad = _shape(outputs[0]), any(t.requires_grad for t in outputs)
            self._assign(op, outputs, given)
            self.after(op, outputs[0])
        return result

    def _assign(self, op: Op, outputs: list[Tensor], given: list[Tensor]) -> None:
        for output in outputs:
            if isinstance(output, nn.Parameter):  # changed in place, or `.to` did nothing: still a source
                continue
            self._makers[output] = op
            if len(given) > 1 and output is given[0] and output._base is not None:  # written through a view
                op.inputs.append(self.maker(output._base))
                self._makers[output._base] = op


def name_of(function: Any) -> str:
    """One name for an operation's spellings: `add` for `torch.add`, `+`, `+=` and `add_`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `.data`
        return str(getattr(function.__self__, "__name__", name))
    if name.startswith("__") and name[3:-2] in ("add", "sub", "mul", "div", "truediv", "matmul", "pow"):
        name = name[3:]
    name = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    return "div" if name == "truediv" else name


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
