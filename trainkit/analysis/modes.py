"""Training in eval mode, which the trainer and `watch` both look for."""

from torch import nn

from trainkit.findings import Code, Finding, listed

TRAINING_IN_EVAL_MODE = Code(
    "training-in-eval-mode",
    severity="warning",
    stage="training",
    means="the model trains with dropout and batch statistics switched off.",
    measured="every module is in eval mode, and a part that is not frozen has dropout or running statistics. The "
    "trainer reports it when a callback has left the model so, and `watch` after three updates in a row.",
    fix="call `model.train()` before training, and again after each validation.",
    limits="some fine-tuning runs in eval mode on purpose.",
    about_learning=False,
)


def eval_mode_findings(model: nn.Module, since: int, hint: str, **evidence: object) -> list[Finding]:
    """Empty if the mode makes no difference to this model."""
    if not (affected := affected_by_mode(model)):
        return []
    message = (
        f"Since step {since} the whole model trains in eval mode, which switches off dropout "
        f"and batch statistics in {listed(affected)}."
    )
    return [TRAINING_IN_EVAL_MODE.finding(message, affected, step=since, evidence=evidence, help=hint)]


def affected_by_mode(model: nn.Module) -> list[str]:
    """The layers that behave differently in eval mode, outside parts that are frozen."""
    affected = []
    for name, module in model.named_modules():
        dropout = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
        if getattr(module, "track_running_stats", False) or (isinstance(dropout, float) and dropout > 0):
            owner = name  # dropout has no parameters, so the nearest parent that has some decides
            while owner and next(model.get_submodule(owner).parameters(), None) is None:
                owner = owner.rpartition(".")[0]
            if any(parameter.requires_grad for parameter in model.get_submodule(owner).parameters()):
                affected.append(name or type(module).__name__)
    return affected
