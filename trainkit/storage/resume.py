"""Picks the checkpoint to resume from, loads it, and says what keeps the resume from being exact."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainkit.analysis import objects
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.config import RECIPE_SECTIONS, Config, flatten
from trainkit.data import IndexedSource, Position, Source, StreamSource, length
from trainkit.engine import Step
from trainkit.findings import Code, Finding, SettingsError, Severity, listed
from trainkit.storage import codec, store
from trainkit.storage.checkpoints import Checkpoints
from trainkit.storage.run_folder import WEIGHTS, run_of
from trainkit.storage.state import TrainingState

DAMAGED_CHECKPOINT = Code(
    "damaged-checkpoint",
    severity="warning",
    stage="resume",
    means="a newer checkpoint was passed over, and the run resumes from an older one.",
    measured="its manifest is unreadable, or a file is missing or does not match its checksum. If no checkpoint is "
    "whole, it is a `SettingsError`.",
    fix="none: the steps since the older checkpoint are trained again. If it recurs, check the disk.",
    limits="the checkpoint may still be being copied, or have been edited on purpose.",
)

INEXACT_RESUME = Code(
    "inexact-resume",
    severity="info",
    stage="resume",
    means="a resumed run will not be bit-identical to one that never stopped. The message gives each reason.",
    measured="preflight takes two steps, saves, and compares the next two with and without a load. It also fetches a "
    "batch twice, and looks for generators that no checkpoint holds and for a stream's persistent workers. All that "
    "is `info`. A resume looks for the last two as well, and for a change in the rank count, `accumulate`, precision, "
    "device, torch version, CPU threads, dataset length, batch size, seed or a stream's worker count. In mid-epoch, "
    "the last four, a sampler whose order has changed, or a stream that is read again and begins otherwise, make it a "
    "warning, since the epoch may repeat or miss samples. So does saved state that did not come back, an optimizer "
    "that gets another rank's state, or a callback that cannot be told from another of its class.",
    fix="keep state in buffers or in a `state_dict` method, and draw from the global generators. On a GPU, set "
    "`deterministic=true`. Change the data's settings at the end of an epoch.",
    limits="a generator that is never drawn from, or a change that does not alter the arithmetic, is listed too.",
    about_learning=False,
)

SETTINGS_CHANGED = Code(
    "settings-changed",
    severity="info",
    stage="resume",
    means="the resumed run uses other settings than the checkpoint's, from the next step on. It is always `info`.",
    measured="the values under `data`, `model` and `optim`, the optimizer's hyperparameters as the program builds "
    "them, and settings in an object that a callback or the scheduler saves whole, against the saved ones.",
    fix="none, if you meant to change them.",
    limits="the weights come from the checkpoint, so a `model` setting that only initialises them has no effect.",
)


class Choice(NamedTuple):
    path: Path
    damaged: tuple[str, ...] = ()  # what is wrong with each newer checkpoint


def choose(folder: Path, config: Config) -> Choice | None:
    """None if the run ended before its first checkpoint, and so starts again from step 0."""
    if run_of(folder) != folder:
        if config.resume_step is not None:
            raise SettingsError(f"resume_step needs a run folder, but {folder} is a single checkpoint")
        store.verify(folder)
        return Choice(folder)
    checkpoints = Checkpoints(folder)
    found, damaged = checkpoints.newest_whole(config.resume_step)
    if found is not None:
        return Choice(found.path, tuple(damaged))
    if steps := sorted({checkpoint.step for checkpoint in checkpoints.all()}):
        raise SettingsError(f"resume_step={config.resume_step} is before every checkpoint; {folder} has steps {steps}")
    if (folder / WEIGHTS).exists():
        raise SettingsError(f"{folder} holds a finished run but no checkpoint to resume from")
    return None


def run_conditions(config: Config, source: Source) -> dict[str, Any]:
    """What must stay the same for a resume to be exact. Saved with each checkpoint."""
    indexed = isinstance(source, IndexedSource)
    return {
        "dataset length": length(source.dataset),
        "batch size": source.batch_size,
        "rank count": source.ranks.size,
        "accumulate": config.accumulate,
        "seed": config.seed,
        "weighting": config.weighting,
        "schedule_every setting": config.schedule_every,
        "precision": config.precision,
        "compile setting": config.compile,
        **{f"dynamo.{name} setting": value for name, value in vars(config.dynamo).items()},
        "deterministic setting": config.deterministic,
        "device": source.ranks.device.type,
        "torch version": str(torch.__version__),
        "thread count": torch.get_num_threads() if source.ranks.device.type == "cpu" else None,
        "worker count": None if indexed else getattr(source.loader, "num_workers", None),
    }


def load(choice: Choice, state: TrainingState, config: Config) -> tuple[int, list[Finding]]:
    """Puts the checkpoint into `state`. Returns its branch, and what the user should know."""
    saved, source = store.read(choice.path), state.step.program.train
    if "model" not in saved:
        raise SettingsError(f"{choice.path} holds no weights; resume from its run instead")
    if saved.get("optimizer_is_whole") is False:
        raise SettingsError(f"{choice.path} lacks the state of its sharded optimizer; resume from its run instead")
    before, now = dict(flatten(saved["recipe_settings"])), dict(flatten(recipe_settings(config)))
    overrides = [key for key in now if key in before and before[key] != now[key]]
    if config.max_steps is not None and config.max_steps < saved["step"]:
        raise SettingsError(
            f"max_steps={config.max_steps} is before the checkpoint at step {saved['step']}; see resume_step"
        )
    if config.epochs is not None and (config.epochs, 0) < tuple(saved["position"][:2]):
        raise SettingsError(
            f"epochs={config.epochs} ends before the checkpoint at step {saved['step']}; see resume_step"
        )
    if config.recipe is None:
        _refuse_unused_settings({key: value for key, value in now.items() if before.get(key) != value}, state)
    try:
        hyperparameters = state.load_state_dict(saved)
    except SettingsError as error:
        cause = f" with another {', '.join(overrides)}" if overrides else ""
        raise SettingsError(f"cannot resume from {choice.path}{cause}: {error}") from None
    if isinstance(source, StreamSource):
        source.first_batch.expect(saved.get("first_batch"), lambda: source.report_once(_other_batches()))
    step = state.progress.step
    findings = [
        DAMAGED_CHECKPOINT.finding(f"{problem}; resuming from step {step} instead.", step=step)
        for problem in choice.damaged
    ]
    if overrides or hyperparameters:
        findings.append(_settings_changed(overrides, hyperparameters, now, step))
    with sandbox(source.objects()):  # asking a sampler for its order may change it
        reasons = list(_changed_conditions(saved["circumstances"], state, source, config))
    reasons += _not_restored(saved, state)
    reasons += [("info", reason) for reason in obstacles(state.step, state.progress.position.epoch).values()]
    if reasons:
        severity: Severity = "warning" if any(level == "warning" for level, _ in reasons) else "info"
        message = f"This resume is not exact: {'; '.join(reason for _, reason in reasons)}."
        findings.append(INEXACT_RESUME.finding(message, severity=severity, step=step))
    return saved["branch"], findings


def recipe_settings(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.to_dict().items() if name in RECIPE_SECTIONS}


def obstacles(step: Step, epoch: int = 1) -> dict[str, str]:
    """The parts of the program that prevent an exact resume in `epoch`, since no checkpoint holds their state."""
    source = step.program.train
    roots = step_objects(step, with_data=False) | source.objects()
    roots.pop("sampler", None)  # its generators are reseeded
    # The first epoch of a stream is read again from its start, and workers begin each epoch with fresh copies.
    in_workers = getattr(source.loader, "num_workers", 0)
    if isinstance(source, StreamSource) and epoch and not in_workers and not hasattr(source.loader, "state_dict"):
        roots["dataset"] = source.dataset
    roots = {name: root for name, root in roots.items() if name == "model" or not hasattr(root, "state_dict")}
    found = {
        path: f"{path} is a generator of its own, which no checkpoint holds" for path in objects.own_generators(roots)
    }
    if isinstance(source, IndexedSource) and epoch and source.batches_per_epoch():
        with sandbox(source.objects()):
            if source.order.is_stateful():
                found["sampler"] = "the sampler keeps state from epoch to epoch; give it a set_epoch method instead"
    if not isinstance(source, IndexedSource) and getattr(source.loader, "persistent_workers", False):
        found["train_loader"] = "a stream's persistent workers carry their random state from epoch to epoch"
    return found


def _other_batches() -> Finding:
    return INEXACT_RESUME.finding(
        "This resume is not exact: the stream does not begin this epoch as it did, so it may repeat or miss samples.",
        severity="warning",
        help="Give the stream state_dict and load_state_dict, or seed its order from set_epoch.",
    )


def _not_restored(saved: codec.Stored, state: TrainingState) -> Iterator[tuple[Severity, str]]:
    if state.lost:
        yield "warning" if any(state.lost.values()) else "info", f"{listed(state.lost)} could not be restored"
    if state.guessed:
        doubt = "the number of callbacks of that class has changed, and their attributes do not tell them apart"
        yield "warning", f"{listed(state.guessed)} may have got another's state, since {doubt}"
    by_rank, size = saved.nodes.get("by_rank"), state.step.strategy.ranks.size
    names = set(saved.get("of_one_rank", ()))  # a failure's bundle has only the state of the rank that wrote it
    if by_rank and by_rank["count"] != size:
        names.update(*by_rank["ranks"].values())
    if names := state.ranks_own(names):
        reason = f"the state of {listed(sorted(names))} differed by rank, and every rank now has the same one"
        yield "warning" if "optimizer" in names else "info", reason


def _changed_conditions(
    before: dict[str, Any], state: TrainingState, source: Source, config: Config
) -> Iterator[tuple[Severity, str]]:
    now, position = run_conditions(config, source), state.progress.position
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    if None in (before.get("dataset length"), now["dataset length"]):  # some loaders know it only while they are read
        changed = [name for name in changed if name != "dataset length"]
    for name in changed:
        reorders = name in ("dataset length", "batch size", "seed", "worker count") and position.batch > 0
        effect = ", so this epoch may repeat or miss samples" if reorders else ""
        yield "warning" if reorders else "info", f"the {name} changed from {before.get(name)} to {now[name]}{effect}"
    if not isinstance(source, IndexedSource):
        return
    # With another batch size, move the position so that about as many samples have been seen.
    if "batch size" in changed and before["batch size"] and now["batch size"]:
        state.progress.position = Position(position.epoch, position.batch * before["batch size"] // now["batch size"])
    elif not {"dataset length", "seed"} & set(changed) and not _order_matches(source, position):
        yield (
            "warning",
            "the sampler's order depends on more than the seed and the epoch, so this epoch may repeat or miss samples",
        )


def _order_matches(source: IndexedSource, position: Position) -> bool:
    """Whether the batch just before `position` has the same indices as when the position was saved."""
    return not position.batch or repr(source.order.batch(position.epoch, position.batch - 1)) == repr(position.mark)


def _refuse_unused_settings(settings: dict[str, Any], state: TrainingState) -> None:
    # Without a recipe nothing reads `optim.lr`, so a new value that the optimizer lacks would be silently ignored.
    for key, value in settings.items():
        name = key.removeprefix("optim.")
        used = [g[k] for g in state.step.program.param_groups for k in (name, f"initial_{name}") if k in g]
        if isinstance(value, int | float) and used and value not in used:
            raise SettingsError(f"{key}={value} is read only by a recipe; build the optimizer with that {name}")


def _settings_changed(keys: list[str], hyperparameters: list[str], values: dict[str, Any], step: int) -> Finding:
    parts = [f"{key}={values[key]}" for key in keys]
    message = f"From step {step + 1} the run uses {', '.join(parts) or 'the new ' + ', '.join(hyperparameters)}."
    if any(key.startswith("model.") for key in keys) or (keys and not hyperparameters):
        message += (
            " Weights and buffers come from the checkpoint, so a setting that only initialises them has no effect."
        )
    return SETTINGS_CHANGED.finding(
        message, keys, step=step, evidence={"optimizer": hyperparameters} if hyperparameters else {}
    )
