"""Shards a program's modules in place, one block at a time, so that no device ever holds them whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from trainkit.config import FsdpConfig
from trainkit.findings import SettingsError
from trainkit.parallel import meta, sharding
from trainkit.parallel.fsdp import blocks, refusals, slots, whole_modules
from trainkit.parallel.fsdp.grid import Grid

if TYPE_CHECKING:
    from trainkit.engine import Program

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class _Root(nn.Module):
    """Holds the model, and runs a whole objective as its forward pass. A step_fn may then call any of its layers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class ShardedModel:
    """Scalars cannot be sharded, so every rank keeps them whole, as it does the parameters outside the model."""

    def __init__(self, program: Program, settings: FsdpConfig, grid: Grid) -> None:
        self.model, self._grid, self.reshards = program.model, grid, settings.reshard
        self.root: Any = _Root(self.model)
        refusals.check_program(program)
        self.blocks = blocks.choose(self.model, settings)
        self._old_slots = slots.slots_in(self.model)
        units = self._units()
        for optimizer in program.optimizers:
            refusals.check_optimizer(optimizer, grid)
        if settings.checkpointing:
            self._checkpoint_blocks()
        self._classes = {block: type(block) for block in self.blocks.values()}
        self._own_hooks = {key for hooks in self._hook_tables() for key in hooks}

        self.blank = grid.ranks.broadcast(meta.blank_names(self.model))  # these still need their first values
        self._place_the_rest(program)
        for unit, parameters in units.items():
            self._shard(unit, parameters)
        self._follow_in_optimizers(program)
        self.slots = {p: places for p, places in slots.slots_in(self.model).items() if sharding.is_sharded(p)}
        self.names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        with torch.no_grad():
            self.root(bool)  # torch takes the first module that runs for the root
        self.reshard()
        self._added_hooks: set[int] = set()

    def note_hooks(self, copy: Callable[..., nn.Module]) -> None:
        """Call it once all that sharding needs are registered."""
        for module in self.model.modules():
            vars(module)["__deepcopy__"] = whole_modules.Added(copy, module)
            if module._parameters:
                module.register_load_state_dict_pre_hook(whole_modules.keep_own_rows)
        self._added_hooks = {key for hooks in self._hook_tables() for key in hooks} - self._own_hooks

    def reshard(self) -> None:
        """torch leaves weights gathered for a backward pass, and until then would ignore changes to their shards."""
        for unit in (*self.blocks.values(), self.root):
            unit.reshard()  # type: ignore[operator]

    def replaced(self) -> str | None:
        """The name of a sharded parameter that its module no longer holds."""
        held = ((p, module._parameters.get(name)) for p, places in self.slots.items() for module, name in places)
        return next((self.names[parameter] for parameter, now in held if now is not parameter), None)

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """Inside, the modules are as the user made them, but for their parameters."""
        with whole_modules.without_added_attributes(self.model), ExitStack() as stack:
            for block, kind in self._classes.items():
                stack.callback(setattr, block, "__class__", type(block))
                block.__class__ = kind
            for hooks in (hooks for hooks in self._hook_tables() if not self._added_hooks.isdisjoint(hooks)):
                own = {key: hook for key, hook in hooks.items() if key not in self._added_hooks}
                stack.enter_context(slots.refilled(hooks, own))
            yield

    def _hook_tables(self) -> list[dict[int, Any]]:
        return [getattr(module, table) for module in self.model.modules() for table in _HOOKS]

    def _units(self) -> dict[nn.Module, list[Tensor]]:
        """The parameters that are gathered together. The root comes last, and has those that no block has."""
        left: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters() if sharding.has_rows(p)}
        layout = [(name, p.shape, p.dtype) for p, name in left.items()], list(self.blocks)
        if self._grid.ranks.differ(lambda: repr(layout)):
            raise SettingsError("parallel=fsdp needs the same model on every rank, but their parameters differ")
        units = {}
        for path, unit in (*self.blocks.items(), ("the model", self.root)):
            named = {left.pop(parameter): parameter for parameter in unit.parameters() if parameter in left}
            refusals.check_dtypes(path, named)
            units[unit] = list[Tensor](named.values())
        return units

    def _checkpoint_blocks(self) -> None:
        if getattr(self.model, "supports_gradient_checkpointing", False):  # which also turns off its cache of keys
            self.model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
            return
        if not self.blocks:
            raise SettingsError("fsdp.checkpointing needs blocks, and the model has none; name them in fsdp.wrap")
        for block in self.blocks.values():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def _place_the_rest(self, program: Program) -> None:
        """Buffers, scalars, and what the loss holds."""
        device, sharded = self._grid.ranks.device, set(filter(sharding.has_rows, self._old_slots))
        for part in (part for part in program.forward_objects().values() if isinstance(part, nn.Module)):
            for tensor in (tensor for tensor in (*part.parameters(), *part.buffers()) if tensor not in sharded):
                if tensor.is_meta:
                    meta.allocate(tensor, device)
                tensor.data = tensor.data.to(device)
        for parameter in (parameter for parameter in program.parameters if parameter not in sharded):
            parameter.data = self._as_on_first_rank(parameter).data

    def _shard(self, unit: nn.Module, parameters: list[Tensor]) -> None:
        for old in parameters:
            slots.fill(self._old_slots[old], self._as_on_first_rank(old))
        scalars = {parameter for parameter in unit.parameters() if not sharding.has_rows(parameter)}
        reshard = self.reshards and unit is not self.root
        fully_shard(unit, mesh=self._grid.mesh, reshard_after_forward=reshard, ignored_params=scalars)
        unit.set_reduce_scatter_unused_params(True)  # type: ignore[operator]  # or leaving one out would shift the rest
        for old in parameters:
            vars(getattr(*self._old_slots[old][0])).update(vars(old))
            slots.Moved.forward(old, self._old_slots[old][0])

    def _as_on_first_rank(self, parameter: Tensor) -> nn.Parameter:
        """torch sends nothing, so ranks that were seeded differently would each give a slice of their own weights."""
        device = self._grid.ranks.device
        values = meta.blank_like(parameter, device) if parameter.is_meta else parameter.detach().to(device).contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), 0)
        return nn.Parameter(values, parameter.requires_grad)

    def _follow_in_optimizers(self, program: Program) -> None:
        new = {old: slots.current(old) for old in self._old_slots}
        for optimizer in program.optimizers:
            slots.repoint(optimizer, new)
            for old in list(optimizer.state):  # Adagrad fills it when it is built
                entries, parameter = optimizer.state.pop(old), new.get(old, old)
                if not any(isinstance(value, Tensor) and value.is_meta for value in entries.values()):
                    optimizer.state[parameter] = {key: _beside(value, parameter) for key, value in entries.items()}


def _beside(value: Any, parameter: Tensor) -> Any:
    is_alike = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
    return sharding.spread_like(value.to(parameter.device), parameter) if is_alike else value
