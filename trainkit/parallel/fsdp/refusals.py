"""What FSDP cannot shard. All of it is refused before the model is touched."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.parameter import is_lazy

from trainkit.findings import SettingsError, first_line
from trainkit.parallel import sharding
from trainkit.parallel.fsdp.grid import Grid

if TYPE_CHECKING:
    from trainkit.engine import Program

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")  # of torch's
_TRIAL_STEPS = 3
_JITTER = 2**-8  # bf16's rounding


def check_program(program: Program) -> None:
    if not hasattr(FSDPModule, "reset_iter_state"):
        raise SettingsError(f"parallel=fsdp needs torch 2.13 or later, and this is {torch.__version__}")
    for problem in _problems(program.model):
        raise _refusal(problem)
    for optimizer in (each for each in program.optimizers if hasattr(each, "consolidate_state_dict")):
        raise _refusal(f"{type(optimizer).__name__}, which shards its state itself; pass the optimizer inside it")


def check_dtypes(name: str, parameters: Mapping[str, Tensor]) -> None:
    """Of the parameters that are gathered together."""
    trained = {parameter.dtype: path for path, parameter in parameters.items() if parameter.requires_grad}
    if len(trained) > 1:
        examples = " and ".join(f"{path} is {dtype}" for dtype, path in trained.items())
        raise _refusal(f"{name}, which trains weights of several types: {examples}; give them one, and set precision")


def check_optimizer(optimizer: torch.optim.Optimizer, grid: Grid) -> None:
    """Tries a copy on small weights, whole and sharded. One that takes a shard's norm for the whole's differs."""
    name = type(optimizer).__name__
    if name in _ELEMENTWISE and type(optimizer) is getattr(torch.optim, name):
        return
    try:
        expected, jittered = (_trial(optimizer, grid, sharded=False, jitter=each) for each in (0, _JITTER))
    except Exception:  # it cannot be copied, or needs more than gradients, so only training can tell
        return
    try:
        found = _trial(optimizer, grid, sharded=True)
    except Exception as error:
        raise _refusal(f"with the optimizer {name}, which raises {first_line(error)} on shards") from None
    for ours, theirs, rounded in zip(found, expected, jittered, strict=True):
        # Some work in half precision and magnify its rounding, as Muon does.
        if not (ours - theirs).norm() <= 0.02 * theirs.norm() + 3 * (rounded - theirs).norm():
            raise _refusal(f"with the optimizer {name}, which makes other updates from shards than from whole weights")


def has_hooks(parameter: Tensor) -> bool:
    """FSDP would never call them."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _problems(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        path = path or "the model"
        if isinstance(module, torch.jit.ScriptModule) and any(True for _ in module.parameters()):
            yield f"{path}, which is TorchScript; pass the module that it was made from"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            yield f"{path}, which has sparse gradients; set sparse=False"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            yield f"{path}, whose max_norm writes to its weight in the forward pass; normalise the output instead"
    for path, parameter in model.named_parameters():
        if is_lazy(parameter):
            yield f"{path}, which is lazy; run a batch through the model before you build the optimizer"
        elif type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            yield f"{path}, which is a {type(parameter).__name__}"
        elif parameter.layout != torch.strided or parameter.is_complex() or parameter.is_quantized:
            yield f"{path}, which is sparse, complex or quantised"
        elif sharding.has_rows(parameter) and has_hooks(parameter):
            yield f"{path}, whose gradient's hook would be lost; do its work in a callback's before_update"


def _trial(optimizer: torch.optim.Optimizer, grid: Grid, sharded: bool, jitter: float = 0) -> list[Tensor]:
    """The updates of a small parameter for each kind in each group."""
    generator, device = torch.Generator().manual_seed(0), grid.ranks.device

    def draw(like: Tensor) -> Tensor:
        shape = [4 * grid.shards, *[4] * (like.ndim - 1)][: like.ndim]
        scale = torch.linspace(0.2, 2, shape[0]).view(-1, *[1] * (like.ndim - 1)) if shape else 1  # no two shards alike
        values, noise = torch.randn([2, *shape], generator=generator)
        values = (values * scale * (1 + jitter * noise)).to(device)
        return _spread(values, grid) if sharded and shape else values

    groups = optimizer.param_groups
    small = {id(p): nn.Parameter(draw(p)) for group in groups for p in group["params"]}
    tried = [small[id(p)] for group in groups for p in {p.ndim: p for p in group["params"]}.values()]
    twin = object.__new__(type(optimizer))
    own = {key: value for key, value in vars(optimizer).items() if key != "step" and not key.endswith("_hooks")}
    hooks: dict[str, Any] = {key: {} for key in vars(optimizer) if key.endswith("_hooks")}
    vars(twin).update(copy.deepcopy(own, small | {id(optimizer.state): defaultdict(dict)}) | hooks)
    for group in twin.param_groups:
        group["params"][:] = [parameter for parameter in group["params"] if parameter in set(tried)]
        group["lr"] = group.get("initial_lr", group.get("lr"))  # a warm-up may begin at zero
    before = [sharding.whole(parameter).detach().clone() for parameter in tried]
    with torch.random.fork_rng([]), implicit_replication():
        for _ in range(_TRIAL_STEPS):
            for parameter in tried:
                parameter.grad = draw(parameter)
            getattr(twin, "train", bool)()
            twin.step()
    return [sharding.whole(parameter).detach() - old for parameter, old in zip(tried, before, strict=True)]


def _spread(values: Tensor, grid: Grid) -> Tensor:
    placements = [*[Replicate()] * (grid.mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(values[grid.rows(len(values))].clone(), grid.mesh, placements)


def _refusal(problem: str) -> SettingsError:
    return SettingsError(f"parallel=fsdp cannot shard {problem}. parallel=ddp has no such limit")
