"""The validation metric that the best weights and a plateau schedule follow, and which way is better."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from trainkit.config import Config
from trainkit.engine.program import Program
from trainkit.engine.schedules import plateau_in
from trainkit.findings import SettingsError, nearest

AVERAGED = "val/ema/"  # the prefix of the metrics of the averaged weights
BEST = "best.metric"

_LOWER = re.compile(r"loss|err(or)?\d*|distance|r?m[sa]p?e|[wc]er|perplexity|ppl|nll|fid|ece|brier|lpips|cost", re.I)
_HIGHER = re.compile(
    r"(acc|accuracy|top|m?ap|precision|recall|hits?|ndcg|bleu|rouge)\d*l?|f1|fbeta|auc|auroc|auprc|sensitivity|"
    r"specificity|m?iou|dice|jaccard|psnr|ssim|r2|mcc|kappa|pearsonr?|spearmanr?|corr|mrr|em|match|reward",
    re.I,
)


def best_mode(config: Config, program: Program) -> str | None:
    return config.best.mode or direction(config.best.metric or "", program)


def direction(name: str, program: Program) -> str | None:
    """Whether `min` or `max` is better: as the metric says of itself, or else as its name suggests, if it does."""
    for own, metric in _with_members(program.metrics):
        if f"/{own}/" in f"{name}/" and isinstance(higher := getattr(metric, "higher_is_better", None), bool):
            return "max" if higher else "min"
    for start in (*program.vals, *(phase.prefix for phase in program.phases)):
        name = name.replace(f"/{start}", "/", 1)  # whose names say nothing of the metric
    words = [*re.findall(r"[A-Z][a-z]+", name), *re.findall(r"[A-Za-z0-9]+", name)]
    if any(word.lower() in ("neg", "negative", "minus") for word in words):
        return None
    if any(_LOWER.fullmatch(word) for word in words):
        return "min"
    return "max" if any(_HIGHER.fullmatch(word) for word in words) else None


def _with_members(metrics: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, metric in metrics.items():
        yield name, metric
        if isinstance(metric, nn.ModuleDict):  # a collection
            yield from ((f"{name}/{key}", member) for key, member in metric.items())


def plateau_metric(scheduler: Any, config: Config, program: Program) -> str:
    plateau = plateau_in(scheduler)
    assert plateau is not None
    if config.schedule_metric is not None:
        return config.schedule_metric
    if config.best.metric is not None and (best_mode(config, program) or "min") == plateau.mode:
        return config.best.metric
    phase = next((phase for phase in program.phases if plateau.optimizer in phase.optimizers), program.phases[0])
    return f"val/{next(iter(program.vals), '')}{phase.prefix}{'loss' if plateau.mode == 'min' else 'accuracy'}"


def followed_metrics(config: Config, program: Program) -> dict[str, str]:
    """Each metric that is followed, with what follows it."""
    followed = {plateau_metric(s, config, program): type(s).__name__ for s in program.schedulers if plateau_in(s)}
    return followed | ({config.best.metric: BEST} if config.best.metric else {})


def not_given(follower: str, name: str, given: Collection[str]) -> str:
    return f"{follower} follows {name}, but validation gives {', '.join(given)}; {nearest(name, given)}"


def check_settings(config: Config, program: Program) -> None:
    if config.best.metric is None and (config.best.mode or config.best.patience):
        raise SettingsError(f"best.{'mode' if config.best.mode else 'patience'} needs best.metric, such as val/loss")
    if config.resume is None:  # a stored run may be opened only to predict, with none of what its settings need
        require_followed(config, program)


def require_followed(config: Config, program: Program) -> None:
    if config.schedule_metric is not None and not any(map(plateau_in, program.schedulers)):
        raise SettingsError("schedule_metric needs a scheduler that follows a metric, such as ReduceLROnPlateau")
    for name, follower in followed_metrics(config, program).items():
        if not program.vals:
            raise SettingsError(f"{follower} follows {name}, so it needs a val_loader")


def check_names(config: Config, program: Program) -> None:
    """Refuses a name that no validation can give. Call it only if no callback may add one."""
    if config.resume is not None and not program.vals:
        return
    starts = [start + loader for start in ("val/", *([AVERAGED] if config.ema else [])) for loader in program.vals]
    ends = [phase.prefix + name for phase in program.phases for name in ("loss", "accuracy")] + [*program.metrics]
    known = [start + end for start in starts for end in ends]
    loss_fn = program.phases[0].objective.loss_fn
    # Anything but a loss of torch's may return metrics of its own.
    is_closed = getattr(loss_fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss")
    for name, follower in followed_metrics(config, program).items():
        fits = f"{name}/".startswith(tuple(f"{each}/" for each in known)) if is_closed else name.startswith((*starts,))
        if not fits or (name.startswith(AVERAGED) and not config.ema):
            raise SettingsError(not_given(follower, name, known))
