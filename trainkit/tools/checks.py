"""Preflight's checks, one at a time. These only set a check up; all judging is in `trainkit.checks`."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from trainkit.analysis.gradients import measure_gradients
from trainkit.analysis.sandbox import sandbox
from trainkit.analysis.units import UnitCounter
from trainkit.checks.gradients.flow import judge_gradients
from trainkit.checks.model import units, weights
from trainkit.config import ChecksConfig, Config
from trainkit.data import Source
from trainkit.engine import Objective, Phase, Program, Step, check_objective, materialise
from trainkit.findings import Report, SettingsError
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy
from trainkit.preflight import in_stage
from trainkit.preflight.scan.scanner import scan_data
from trainkit.preflight.stages import run_preflight
from trainkit.storage.session import Session
from trainkit.tools import probe, verdicts
from trainkit.trainer import Trainer

_STAGE = "toolbox"


def check_gradients(model: nn.Module) -> verdicts.GradientCheck:
    """The gradient of each parameter, as the last `backward` left it."""
    gradients = measure_gradients(probe.unwrapped(model).named_parameters())
    return verdicts.GradientCheck(gradients, findings=in_stage(_STAGE, judge_gradients(gradients)))


def check_dead_neurons(model: nn.Module, sample_input: Any) -> verdicts.DeadNeurons:
    """The dead and the saturated units of each layer, in one pass in the model's present mode."""
    model = probe.unwrapped(model)
    probe.require_values(model)
    with sandbox({"model": model}), torch.no_grad():
        args, kwargs = probe.arguments(model, sample_input)
        with UnitCounter(model) as counter:
            model(*args, **kwargs)
        layers = counter.layers()
        return verdicts.DeadNeurons(layers, findings=in_stage(_STAGE, units.judge_units(layers, model)))


def validate_model(model: nn.Module) -> verdicts.ModelValidation:
    """Looks for non-finite weights, mixed devices and unregistered layers, without running the model."""
    model = probe.unwrapped(model)
    findings = [*weights.check_weights(model), *weights.check_devices(model)]
    if hidden := weights.unregistered(model):
        findings.append(weights.unregistered_finding(hidden))
    return verdicts.ModelValidation(
        type(model).__name__, sorted(weights.devices(model)), findings=in_stage(_STAGE, findings)
    )


def validate_data(loader: Iterable[Any]) -> verdicts.DataValidation:
    """Preflight's data scan, with no model. Past preflight's default budget it reads a sample."""
    with closing(probe.source_of(loader)) as source, sandbox(probe.loader_objects(source)):
        stage, findings = scan_data(source, None, seconds=ChecksConfig().budget)
    coverage = stage.details["coverage"]["train"]
    if not coverage["scanned"] and not findings:
        raise SettingsError("the loader gives no batches")
    return verdicts.DataValidation(
        **_stage_fields(Report([stage], findings)),
        scanned_samples=coverage["scanned"],
        total_samples=coverage["total"],
        class_counts=stage.details.get("class_counts", {}),
    )


def verify_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss_fn: Callable[..., Any], x: Any, y: Any
) -> verdicts.StepVerification:
    """Verifies the forward, loss, backward and update of `loss_fn(model(x), y)`, then undoes them."""
    model = probe.unwrapped(model)
    if not hasattr(optimizer, "param_groups") or isinstance(optimizer, torch.optim.LBFGS):
        raise SettingsError(f"expected an optimizer that steps without a closure, not {type(optimizer).__name__}")
    check_objective(loss_fn, None)
    probe.require_values(model)
    with sandbox({"model": model, "optimizer": optimizer}), torch.enable_grad():
        config, device = Config(seed=torch.initial_seed()), probe.device_of(model)
        args, kwargs = probe.arguments(model, x)
        objective = Objective(loss_fn, None, config.precision, device)
        if kwargs:  # only a step_fn can pass them
            objective = Objective(None, lambda net, b: loss_fn(net(**b[0]), b[1]), config.precision, device)
        source = probe.source_of([(kwargs, y) if kwargs else (*args, y)])
        step = Step(Program(model, [Phase(objective, [optimizer])], source), config, Strategy(Ranks(device)))
        materialise(step)
        if not model.training:
            model.train()
        # check_flow runs too, since it is what notices that only part of the model gets gradients.
        report = run_preflight(step, only=["verify_step", "check_flow"])
    stage, flow = report.stages
    phases = stage.details["phases"]
    if flow.status in ("warning", "failed"):
        phases["backward"]["status"] = flow.status
        stage = stage if stage.status == "failed" else replace(stage, status=flow.status)
    return verdicts.StepVerification(
        **_stage_fields(Report([stage], report.findings)),
        phases=[verdicts.Phase(name, **phase) for name, phase in phases.items()],
    )


def overfit(
    trainer: Trainer, data: Any = None, batch_size: int | None = None, epochs: int = 1, metric: str = "loss"
) -> verdicts.Sweep:
    """Tries to memorise 1, 2, 4, 8 and 16 samples and 1% of the data, for up to `100 * epochs` epochs each.

    `data` is a dataset or a loader, by default the trainer's. The verdicts go by the loss; the curves
    show `metric`, which is "loss", "accuracy" or one of step_fn's metrics.
    """
    session = probe.session_of(trainer)
    probe.require_counts(epochs=epochs, batch_size=1 if batch_size is None else batch_size)
    options: dict[str, Any] = {"batch_size": batch_size, "epochs": epochs, "metric": metric}
    report = _run_stage(session, data, batch_size, lambda step: run_preflight(step, only=["overfit sweep"], **options))
    runs = [
        verdicts.SweepRun(run["samples"], run["batch_size"], run["verdict"], run["losses"])
        for run in report.stages[0].details.get("runs", [])
    ]
    return verdicts.Sweep(**_stage_fields(report), metric=metric, runs=runs)


def check_flow(trainer: Trainer, data: Any = None) -> verdicts.FlowCheck:
    """The parameters that get no gradient, or a useless one, in the trainer's first few steps."""
    session = probe.session_of(trainer)
    report = _run_stage(session, data, None, lambda step: run_preflight(step, session.planned_steps(), ["check_flow"]))
    rows = report.stages[0].details.get("parameters", [])
    return verdicts.FlowCheck(**_stage_fields(report), parameters=[verdicts.ParameterFlow(**row) for row in rows])


def _run_stage(session: Session, data: Any, batch_size: int | None, run: Callable[[Step], Report]) -> Report:
    """If the stage has no result because the training step itself fails, this reports that failure instead."""
    train = session.program.train
    source = train if data is None else probe.source_of(_loader(train, data, batch_size))
    step = session.step.alone(train=source, vals={})
    with session.opened(write=False), sandbox(probe.loader_objects(source)):
        report = run(step)
        (stage,) = report.stages
        if stage.status == "inconclusive" or not any(stage.details.values()):
            with sandbox(source.objects()):
                if not source.peek(1):
                    raise SettingsError("the data gives no batches")
            if errors := [f for f in run_preflight(step, only=["verify_step"]).findings if f.severity == "error"]:
                return Report([replace(stage, status="failed", summary="The step itself fails.")], errors)
    return report


def _loader(train: Source, data: Any, batch_size: int | None) -> Any:
    """A dataset is batched and collated as the trainer's own is."""
    if isinstance(data, list | tuple) and data is not train.dataset:
        return data  # of batches
    if data is train.loader or not hasattr(data, "__getitem__"):
        if not hasattr(data, "__iter__"):
            raise SettingsError(f"data must be a dataset or a loader, not {type(data).__name__}")
        return data
    batched = getattr(train.loader, "batch_sampler", None) is not None
    return DataLoader(
        data,
        batch_size or train.batch_size or 16,
        shuffle=not isinstance(data, IterableDataset),
        collate_fn=train.loader.collate_fn if batched else None,
    )


def _stage_fields(report: Report) -> dict[str, Any]:
    (stage,) = report.stages
    return {"name": stage.name, "status": stage.status, "summary": stage.summary, "findings": report.findings}
