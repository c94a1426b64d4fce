"""The one recorder: it turns whatever runs inside it into a graph of operations.

It sees functions, not only modules, so `F.relu` and the loss inside a step_fn are in the graph too. It changes no
result, and keeps no activation alive unless it is asked for values. A subclass measures in `before`, `after`,
`after_module` and `kernel`.
"""

import bisect
import itertools
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.analysis.graph import ModuleCall, Op, shape_of
from trainkit.analysis.operations import DROPOUTS, name_of
from trainkit.analysis.places import Locator
from trainkit.data import batches, tensors_in
from trainkit.parallel.fsdp.slots import current

_PROPERTIES = ("data", "T", "mT", "real", "imag")  # the others give no tensor that is computed from this one
_TO_PYTHON = {
    "item",
    "tolist",
    "numpy",
    "array",
    "bool",
    "int",
    "float",
    "index",
}  # recorded, though they give no tensor
_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty")  # they read no values
_SECOND_IS_A_PATTERN = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Recorder(TorchFunctionMode):
    """Records while it is entered, which it may be many times. `fields` names the batch's tensors."""

    keeps_values = False  # each operation's arguments
    follows_modules = False  # which fills `calls`
    follows_kernels = False  # also those of backward, which is how gradients are seen

    def __init__(self, model: nn.Module, fields: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.calls: list[ModuleCall] = []
        self.running = [ModuleCall(nn.ModuleList([model]), None)]  # the calls under way, inside one that holds all
        self.current: Op | None = None  # what is running, or was when it raised; in backward, whose gradient
        self.in_backward = False
        self.locator, self._numbers, self._makers = Locator(model), itertools.count(), WeakIdKeyDictionary()
        self._labels = {id(tensor): name for name, tensor in model.named_parameters()}
        for name, tensor in (fields or {}).items():
            known = self._makers[tensor].fields if tensor in self._makers else frozenset()
            self._makers[tensor] = Op("field", shapes=[shape_of(tensor)], fields=known | {name}, label=name)
            self.running[0].items.append(self._makers[tensor])

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Called ahead of each operation, even one that goes on to raise."""

    def after(self, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Called after each operation that gives tensors."""

    def after_module(self, call: ModuleCall, outputs: list[Tensor]) -> None:
        """Called after each module, if it follows them."""

    def kernel(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs each of the low-level kernels that operations and their gradients are made of, if it follows them."""
        return function(*args, **kwargs)

    def maker(self, tensor: Tensor) -> Op:
        """The operation that gave this tensor, or last wrote to it."""
        tensor = current(tensor)
        if tensor not in self._makers:
            trains = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
            self._makers[tensor] = Op(
                "source",
                shapes=[shape_of(tensor)],
                requires_grad=tensor.requires_grad,
                learned=trains,
                leaf=tensor if trains else None,
                label=self._labels.get(id(tensor), ""),
            )
        return self._makers[tensor]

    def descendants(self, sources: Iterable[Op]) -> list[Op]:
        """These operations and all that they flow into, in the order in which they ran."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.add(op)
        return [op for op in self.ops if op in reached]

    def __enter__(self) -> Self:
        self._exits, self._thread = ExitStack(), threading.get_ident()
        if self.follows_modules:  # global hooks reach unregistered and scripted modules too
            self._exits.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
            self._exits.enter_context(register_module_forward_pre_hook(self._enter_module))
            self._exits.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        if self.follows_kernels:
            self._exits.enter_context(_Kernels(self))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._exits.close()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, spelling = kwargs or {}, name_of(function), getattr(function, "__name__", "")
        if spelling in ("__get__", "__set__") and name not in _PROPERTIES:
            return function(*args, **kwargs)
        if name == "backward":
            return self._backward(function, args, kwargs)
        given = [] if name.endswith(_SHAPE_ONLY) else tensors_in((args, kwargs))
        op = self.current = self._new_op(name, given)
        op.function = function
        op.settings = {k: v for k, v in (*enumerate(args), *kwargs.items()) if isinstance(v, int | float | str)}
        if self.keeps_values:
            op.args, op.kwargs = args, kwargs
        self.before(op, args, kwargs)
        result = function(*args, **kwargs)
        self.current = None
        if given and result is given[0] and not (spelling.endswith("_") or kwargs.get("inplace") or "out" in kwargs):
            if name not in DROPOUTS:  # it did nothing, as `.to` the tensor's own device does
                return result
            result = result.view_as(result)  # in eval mode; or later users of its input would seem to follow it
        outputs = given[:1] if name == "setitem" else tensors_in(result)
        if outputs or name in _TO_PYTHON:
            self._add(op, given, outputs)
        return result

    def _new_op(self, name: str, given: list[Tensor]) -> Op:
        inputs = [self.maker(tensor) for tensor in (given[:1] if name in _SECOND_IS_A_PATTERN else given)]
        return Op(
            name,
            self.locator.here(),
            inputs,
            input_shapes=list(map(shape_of, given)),
            grad_enabled=torch.is_grad_enabled(),
            fields=frozenset().union(*(source.fields for source in inputs)),
            learned=any(source.learned for source in inputs),
            number=next(self._numbers),
            first_node=torch.autograd._get_sequence_nr(),
        )

    def _add(self, op: Op, given: list[Tensor], outputs: list[Tensor]) -> None:
        op.shapes, op.requires_grad = list(map(shape_of, outputs)), any(t.requires_grad for t in outputs)
        self.ops.append(op)
        self.running[-1].items.append(op)
        for output in outputs:
            if isinstance(output, nn.Parameter):  # it was changed in place, and is still a source
                continue
            self._makers[output] = op
            if len(given) > 1 and output is given[0] and output._base is not None:  # written through a view
                op.inputs.append(self.maker(output._base))
                self._makers[output._base] = op
        if outputs:
            self.after(op, given, outputs)

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() == self._thread:
            self.calls.append(ModuleCall(module, self.locator.paths.get(id(module))))
            self.running[-1].items.append(self.calls[-1])
            self.running.append(self.calls[-1])

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            call, outputs = self.running[-1], list(batches.tensors(output).values())
            if not call.items and any(tensor not in self._makers for tensor in outputs):
                # TorchScript or an extension did the work, out of our sight.
                self._add(self._new_op(type(module).__name__, tensors_in(args)), [], outputs)
            call.shapes = list(map(shape_of, outputs))
            self.after_module(self.running.pop(), outputs)

    def _backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Hooks on autograd's nodes keep `current` at the operation whose gradient is being computed."""
        pending, seen = [tensor.grad_fn for tensor in tensors_in(args[0]) if self.follows_kernels], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen and node.next_functions:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                self._exits.enter_context(node.register_prehook(partial(self._enter_node, node._sequence_nr())))
        self.in_backward = True
        function(*args, **kwargs)
        self.current, self.in_backward = None, False

    def _enter_node(self, node: int, gradients: Any) -> None:
        index = bisect.bisect_right(self.ops, node, key=lambda op: op.first_node)
        self.current = self.ops[index - 1] if index else None


class ModuleRecorder(Recorder):
    follows_modules = True


class _Kernels(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # what the hook computes is no part of the graph
            return self._recorder.kernel(function, args, kwargs or {})
