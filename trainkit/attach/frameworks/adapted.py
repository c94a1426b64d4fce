"""Makes a Step of another library's live trainer, and runs preflight on it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainkit.analysis.places import users_thread_is_running
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.attach.frameworks.adapter import Adapter, Parts, Unsupported
from trainkit.attach.frameworks.indices import is_indexed
from trainkit.config import Config
from trainkit.data import Source, batches, generators_kept
from trainkit.engine import Program, Step, evaluating, open_source
from trainkit.engine.phases import make_phases
from trainkit.findings import POOR_FIT, STAGES, Finding, Report, SettingsError, Stage
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy
from trainkit.preflight.rates import Span

_TRIED_BATCHES = 4
_USUAL_RATE = 1e-3
# These judge the learning rate, which is not known for the whole run where the user's own code sets it.
_ABOUT_THE_RATE = ("zero-learning-rate", "weights-unchanged", *POOR_FIT)
# Each phase runs the whole `training_step` again, and so calls the layers of the earlier phases once more.
_ABOUT_REPEATS = ("batchnorm-shared",)


class Adapted:
    def __init__(self, adapter: Adapter, step: Step, left_out: Mapping[str, str]) -> None:
        """`left_out` has the stages that cannot run, each with the reason."""
        self._adapter, self.step, self._left_out = adapter, step, left_out
        self._span = adapter.plan().span
        self.planned = self._span.steps_per_epoch, self._span.total_steps

    def losses(self, batch: Any, items: Any = None) -> list[float]:
        """What the trainer would run backward on, in each phase. `items` is Transformers' `num_items_in_batch`."""
        functions: list[Any] = [phase.objective.step_fn for phase in self.step.program.phases]
        losses = []
        for function in functions:
            with sandbox(step_objects(self.step, with_data=False)):
                data = batches.copy_to(batch, self.step.device)
                losses.append(self._adapter.backward_loss(function, data, items).item())
        return losses

    def ever_runs(self) -> bool:
        """Whether the step gives a loss for any of the first batches. If not, the fault may be in how we call it."""
        with sandbox(step_objects(self.step)) as snapshot:
            loaded = [batch for batch in self.step.program.train.peek(_TRIED_BATCHES) if batch.error is None]
            for batch in loaded:
                snapshot.restore()
                with suppress(Exception):
                    self.step.forward(batch)
                    return True
        return not loaded

    def preflight(self, span: Span | None = None) -> Report:
        """`span` has how far the run is, if the state has been put back to an earlier step than the trainer's."""
        from trainkit.preflight.stages import run_preflight  # here, since it loads every check

        stages = [name for name in STAGES if name not in self._left_out]
        span = span or self._span
        report = run_preflight(self.step, self.planned, stages, done=(span.steps_done, span.epochs_done))
        if self._adapter.doubt:
            raise Unsupported(self._adapter.doubt)
        by_name = {name: Stage(name, "skipped", reason) for name, reason in self._left_out.items() if reason}
        by_name |= {stage.name: stage for stage in report.stages}
        return Report([by_name[name] for name in STAGES if name in by_name], list(map(self._reworded, report.findings)))

    def _reworded(self, finding: Finding) -> Finding:
        advice = finding.help
        for ours, theirs in self._adapter.wording.items():
            advice = advice.replace(ours, theirs)
        return replace(finding, help=advice)


@contextmanager
def adapting(adapter: Adapter, config: Config, batch: Any) -> Iterator[Adapted]:
    adapter.require_whole_model()
    if len({parameter.device for parameter in adapter.model.parameters()}) > 1:
        raise Unsupported("the model lies on several devices")
    if any(map(is_lazy, adapter.model.parameters())):
        raise Unsupported("the model has lazy modules that have yet to see a batch")
    seed = torch.initial_seed() if config.seed is None else config.seed
    config, ranks = replace(config, seed=seed, **adapter.plan().settings), Ranks(adapter.device)
    left_out = {"resume": ""}  # it tests our own checkpoints
    with ExitStack() as exits:
        exits.enter_context(generators_kept(adapter.device))
        exits.enter_context(adapter.muted())
        exits.enter_context(torch.enable_grad())
        loader = adapter.train_loader()
        if batch is not None and not _is_rereadable(loader):
            if users_thread_is_running():  # which may be filling the stream, and the sandbox would undo its work
                raise Unsupported("the data is a stream, and a thread of yours is running")
            loader, adapter.is_transferred = [batches.clone(batch)], True
            left_out["data scan"] = "only the first batch was used, since reading more would change the run"
        elif loader is None:
            raise Unsupported("it trains on several loaders at once")
        exits.callback((train := open_source(loader, ranks, seed, "train")).close)
        parts = adapter.parts(lambda: _first_batch(train))
        try:
            # The step brings its own autocast.
            phases = make_phases(parts.optimizer, None, parts.step_fn, replace(config, precision="no"), ranks)
        except SettingsError as error:
            raise Unsupported(str(error)) from None
        program = Program(adapter.model, phases, train, schedulers=parts.schedulers)
        exits.enter_context(_set_aside(program, parts.is_steered))
        step = Step(program, _with_parts(config, parts), Strategy(ranks))
        vals = {} if adapter.is_transferred else _usable_validation(step, adapter.val_loaders())
        for source in vals.values():
            exits.callback(source.close)
        yield Adapted(adapter, Step(replace(program, vals=vals), step.config, step.strategy), left_out)


@contextmanager
def unseen_by_ddp(model: nn.Module) -> Iterator[None]:
    """DDP notes which parameters any backward pass reaches, and that would change its next update.

    So each parameter's innards, to which DDP's hooks are tied, give way to others with the same memory.
    """
    pairs = [(p, nn.Parameter(p.data)) for p in model.parameters() if p.requires_grad and type(p) is nn.Parameter]
    with ExitStack() as exits:
        for parameter, double in pairs:
            torch._C._swap_tensor_impl(parameter, double)
            exits.callback(torch._C._swap_tensor_impl, parameter, double)
        yield


def _with_parts(config: Config, parts: Parts) -> Config:
    ignored = [
        *config.checks.ignore,
        *(_ABOUT_THE_RATE if parts.is_steered else ()),
        *(_ABOUT_REPEATS if isinstance(parts.step_fn, Mapping) else ()),
    ]
    every: Any = parts.schedule_every
    return replace(config, schedule_every=every, checks=replace(config.checks, ignore=ignored))


@contextmanager
def _set_aside(program: Program, is_steered: bool) -> Iterator[None]:
    """Puts the gradients away. A rate that other code sets may be in its warm-up, and gives way to the full one."""
    grads: dict[Tensor, Tensor | None] = {parameter: parameter.grad for parameter in program.parameters}
    rates = [(o, group, group["lr"]) for o in program.optimizers for group in o.param_groups if "lr" in group]
    try:
        for parameter in grads:
            parameter.grad = None
        for optimizer, group, rate in rates if is_steered else ():
            group["lr"] = group.get("initial_lr") or rate or optimizer.defaults.get("lr") or _USUAL_RATE
        yield
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad
        for _, group, rate in rates:
            group["lr"] = rate


def _is_rereadable(loader: Any) -> bool:
    return type(loader) in (list, tuple) or is_indexed(loader)


def _first_batch(source: Source) -> Any:
    with sandbox(source.objects()):
        first = source.peek(1)
    if not first or first[0].error is not None:
        raise Unsupported("its first batch cannot be loaded")
    return first[0].data


def _usable_validation(step: Step, loaders: Mapping[str, Any]) -> dict[str, Source]:
    """Those that the training step can take. The trainer validates with other code, so they may well be unlike."""
    train, usable = step.program.train, {}
    for name, loader in loaders.items():
        if not _is_rereadable(loader):
            continue
        source = open_source(loader, train.ranks, train.seed, "val")
        source.training = train
        with suppress(Exception), sandbox(step_objects(step.alone(vals={"": source}))), evaluating(step.program.model):
            ours, theirs = train.peek(1)[0], source.peek(1)[0]
            if _layout(ours.data) == _layout(theirs.data):
                for phase in step.program.phases:
                    step.forward(theirs.copy(), phase=phase)
                usable[f"{name}/" if len(loaders) > 1 else ""] = source
    return usable


def _layout(batch: Any) -> dict[str, int]:
    return {name: tensor.ndim for name, tensor in batches.tensors(batch).items()}
