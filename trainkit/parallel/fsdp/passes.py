"""Runs a pass on the sharded model, and watches it for what FSDP would get wrong."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.parallel import sharding
from trainkit.parallel.fsdp import errors, whole_modules
from trainkit.parallel.fsdp.backward import Backward
from trainkit.parallel.fsdp.model import ShardedModel
from trainkit.parallel.fsdp.on_demand import GatherOnDemand
from trainkit.parallel.fsdp.order import Order
from trainkit.parallel.fsdp.serving import Serving

if TYPE_CHECKING:
    from trainkit.engine import Program

_CAREFUL_STEPS = 3


class Passes:
    def __init__(self, sharded: ShardedModel, order: Order, serving: Serving, program: Program) -> None:
        self._serving = serving
        self._sharded, self._order, self._backward = sharded, order, Backward(sharded, order)
        self.used: set[Tensor] = set()  # the sharded parameters that a backward pass on this rank has reached
        self._twins: dict[Tensor, Tensor] = {}  # for each, the whole one that FSDP runs with
        self._followed: set[Tensor] = set()  # the twins that have a hook to note their use
        self._careful_left = _CAREFUL_STEPS * len(program.phases)
        self._is_compiled = program.compiled is not None  # then a mode would change the graph, and so the rounding
        self._is_careful = False
        self._outside: list[ExitStack] = []
        self._owned = {unit: self._parameters_of(unit) for unit in (*sharded.blocks.values(), sharded.root)}
        for path, block in sharded.blocks.items():
            # torch's own hooks communicate, so those that must come before them are prepended.
            block.register_forward_pre_hook(_eager(self._before_block, path), prepend=True)
            block.register_forward_pre_hook(_eager(self._follow_gradients))
            block.register_forward_hook(_eager(self._after_block, path), prepend=True)
        in_blocks = {module for block in sharded.blocks.values() for module in block.modules()}
        for path, module in sharded.model.named_modules():
            if module not in in_blocks and (module._parameters or not path):
                module.register_forward_pre_hook(_unless_compiling(self._before_call, path), prepend=True)
                module.register_forward_hook(_unless_compiling(self._after_call), always_call=True)
        sharded.note_hooks(self._copy)

    def begin_step(self) -> None:
        self.used.clear()
        self._is_careful = self._order.always_asks = self._careful_left > 0
        self._careful_left -= 1

    def run(self, work: Callable[[], Any]) -> Any:
        """`work` gives an Outcome, or without gradients anything."""
        trains, results = torch.is_grad_enabled(), []

        def forward() -> Tensor | None:
            self._follow_gradients(self._sharded.root)
            with nullcontext() if self._is_compiled else self._on_demand():
                results.append(_with_outside_use_named(work))
            self._check_unchanged(self._sharded.root)
            self._order.reach("ends its forward pass")
            return self._backward.end_forward(results[0].loss) if trains else None

        with self._running("training" if trains else "evaluation"):
            self._order.reach("begins a pass")
            self._backward.begin_forward()
            loss = self._sharded.root(forward)
        outcome = results.pop()
        return outcome if loss is None else outcome._replace(loss=loss)

    def reset(self) -> None:
        """After a pass that was cut short."""
        self._backward.drop()
        self._sharded.root.reset_iter_state()

    @contextmanager
    def _running(self, kind: str) -> Iterator[None]:
        self._order.begin(kind)
        self._order.is_in_pass = True
        try:
            yield
        except BaseException:
            self.reset()
            raise
        finally:
            self._order.is_in_pass = False
        if not torch.is_grad_enabled():
            self._backward.drop()
            self._sharded.reshard()

    @contextmanager
    def _on_demand(self) -> Iterator[None]:
        with GatherOnDemand(self._sharded.names, self._twins, self._order, self.used) as mode:
            yield
        if self._is_careful:
            for parameter, whole in mode.gathered.items():
                self._compare(parameter, whole)

    def _before_block(self, path: str, block: nn.Module, _: Any) -> None:
        for parameter, held in self._gathered(block):
            if held is not parameter and held is not self._twins.get(parameter):
                raise errors.stood_in_for(self._sharded.names[parameter])
        self._order.reach("calls", path)
        self._backward.before_block()

    def _after_block(self, path: str, block: nn.Module, _: Any, output: Any) -> Any:
        self._check_unchanged(block)
        # A view of a weight is freed with it, and a write to any view would drop the hook that gathers for backward.
        if any(map(_is_view, tree_leaves(output))):
            output = tree_map_only(Tensor, lambda tensor: tensor.clone() if _is_view(tensor) else tensor, output)
        self._backward.after_block(path, output)
        return output

    def _follow_gradients(self, unit: nn.Module, *_: Any) -> None:
        for parameter, gathered in self._gathered(unit):
            self._twins[parameter] = gathered
            if gathered.requires_grad and gathered not in self._followed:
                self._followed.add(gathered)
                gathered.register_post_accumulate_grad_hook(partial(self._note_use, parameter))

    def _note_use(self, parameter: Tensor, _: Tensor) -> None:
        self.used.add(parameter)

    def _check_unchanged(self, unit: nn.Module) -> None:
        for parameter, gathered in self._gathered(unit) if self._is_careful else ():
            self._compare(parameter, gathered)

    def _compare(self, parameter: Tensor, gathered: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            rows = gathered.detach()[sharding.own_rows(parameter)]
            if not rows.isclose(sharding.local(parameter).view_as(rows), 0, 0, equal_nan=True).all():
                raise errors.written_in_pass(self._sharded.names[parameter])

    def _gathered(self, unit: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of a running unit's sharded parameters, with the whole one that torch has put in its place."""
        return ((parameter, getattr(*self._sharded.slots[parameter][0])) for parameter in self._owned[unit])

    def _parameters_of(self, unit: nn.Module) -> list[Tensor]:
        others = (block for block in self._sharded.blocks.values() if unit is self._sharded.root)
        taken = {parameter for block in others for parameter in block.parameters()}
        return [p for p in unit.parameters() if p in self._sharded.slots and p not in taken]

    def _before_call(self, path: str, *_: Any) -> None:
        """A callback, or the user after `fit`, calls the model as if it were whole."""
        if self._order.is_in_pass and not self._outside:
            return
        is_new = self._order.is_between_passes
        if is_new and self._serving.leads("calls", path or "the model"):
            return
        self._outside.append(stack := ExitStack())
        if is_new:
            stack.enter_context(self._running(f"outside {path}"))
            stack.enter_context(self._on_demand())

    def _copy(self, module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        if any(map(sharding.is_sharded, module.parameters())) and self._serving.leads("copies", "the model", True):
            return copy.deepcopy(module, memo)
        return whole_modules.whole_copy(module, self._sharded.unhooked, memo)

    def _after_call(self, *_: Any) -> None:
        if self._outside:
            self._outside.pop().close()


def _eager(hook: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    return torch.compiler.disable(lambda *others: hook(*arguments, *others))


def _unless_compiling(hook: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Only a step is compiled, and there it has nothing to do. So it need not break the graph."""
    eager = _eager(hook, *arguments)
    return lambda *others: None if torch.compiler.is_compiling() else eager(*others)


def _is_view(value: Any) -> bool:
    return isinstance(value, Tensor) and (value._base is not None or isinstance(value, nn.Parameter))


def _with_outside_use_named(work: Callable[[], Any]) -> Any:
    try:
        outcome = work()
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error):
            raise errors.used_outside() from error
        raise
    if any(map(sharding.is_sharded, (getattr(outcome, "loss", None), *getattr(outcome, "metrics", {}).values()))):
        raise errors.used_outside()
    return outcome
