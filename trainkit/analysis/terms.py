"""One of PyTorch's losses, called or written by hand: what entered it, and how low it could go."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.analysis.graph import Op
from trainkit.analysis.operations import BINARY, CLASSIFYING, REGRESSING

IGNORED = -100  # the label that PyTorch's losses leave out by default


@dataclass(eq=False)
class Term:
    """`prediction` and `target` are copies in host memory; of a very large tensor, its first rows."""

    op: Op
    prediction: Tensor
    target: Tensor
    value: float = math.nan
    weight: float | None = None  # the derivative of the total loss by this term; None if no gradient reaches it
    by_hand: bool = False  # then `op` is no part of the graph, and stands for the operations that make up the loss
    activation: str | None = None  # what the values show was applied after the last layer, however it was written

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def predictor(self) -> Op:
        return self.op.inputs[prediction_at(self.op)]

    @property
    def labeller(self) -> Op:
        return self.op.inputs[1 - prediction_at(self.op)]

    @property
    def has_labels(self) -> bool:
        return self.name in CLASSIFYING and not self.target.is_floating_point()

    @property
    def class_axis(self) -> int:
        return min(1, self.prediction.ndim - 1)

    @property
    def classes(self) -> int:
        return self.prediction.shape[self.class_axis]

    @property
    def ignored(self) -> int:
        return self.op.settings.get("ignore_index", IGNORED)

    @property
    def counted(self) -> Tensor:
        """Which labels the loss does not ignore."""
        return self.target.long() != self.ignored

    @property
    def reduction(self) -> str:
        settings = self.op.settings
        if settings.get("size_average") is False and settings.get("reduce") is not False:  # the old spelling
            return "sum"
        return settings.get("reduction", "mean")

    @property
    def mean(self) -> float:
        """The value for one target, however the loss was reduced."""
        if self.reduction != "sum":
            return self.value
        if self.has_labels:
            return self.value / max(int(self.counted.sum()), 1)
        return self.value * (self.classes if self.name in CLASSIFYING else 1) / max(self.target.numel(), 1)


def prediction_at(loss: Op) -> int:
    """Which argument is the prediction. A regression loss is symmetric, and is often given the target first."""
    first, second = loss.inputs[:2]
    return int(loss.name in REGRESSING and second.requires_grad and not first.requires_grad)


def bounds(terms: Sequence[Term]) -> tuple[float, float] | None:
    """The mean loss on these targets of a perfect model, and of the best model that ignores its input."""
    first = terms[0]
    if len(first.op.inputs) > 2 or any(term.name != first.name for term in terms):  # a third input is the weights
        return None
    if first.name in CLASSIFYING:
        return _class_bounds(terms)
    if first.name == "kl_div" and first.target.ndim > 1:
        return _divergence_bounds(terms)
    if first.name not in BINARY | REGRESSING or not first.target.ndim:
        return None
    same = all(term.target.shape[1:] == first.target.shape[1:] for term in terms)
    targets = torch.cat([term.target if same else term.target.flatten() for term in terms]).float()
    if first.name in BINARY:
        floor, chance = (_entropy(torch.stack([t, 1 - t], -1)) for t in (targets, targets.mean(0)))
        return floor, chance
    scale = {key: value for key, value in first.op.settings.items() if key in ("beta", "delta")}
    return 0.0, getattr(F, first.name)(targets.mean(0).expand_as(targets), targets, **scale).item()


def _class_bounds(terms: Sequence[Term]) -> tuple[float, float] | None:
    classes, smoothing = terms[0].classes, terms[0].op.settings.get("label_smoothing", 0.0)
    if any(term.classes != classes for term in terms):
        return None
    if terms[0].has_labels:
        labels = torch.cat([term.target[term.counted].long() for term in terms])
        perfect = (torch.arange(classes) == 0).float()  # any one-hot row has the same entropy
        shares = labels.bincount(minlength=classes) / len(labels)
    else:
        perfect = torch.cat([term.target.movedim(term.class_axis, -1).reshape(-1, classes) for term in terms])
        shares = perfect.mean(0)
    floor, chance = (_entropy(p * (1 - smoothing) + smoothing / classes) for p in (perfect, shares))
    return floor, chance


def _divergence_bounds(terms: Sequence[Term]) -> tuple[float, float] | None:
    first = terms[0]
    if any(term.target.shape[1:] != first.target.shape[1:] for term in terms):
        return None
    targets = torch.cat([term.target for term in terms]).float()
    targets = targets.exp() if first.op.settings.get("log_target") else targets
    pointwise = torch.xlogy(targets, targets) - torch.xlogy(targets, targets.mean(0))
    return 0.0, (pointwise.sum() / len(targets) if first.reduction == "batchmean" else pointwise.mean()).item()


def _entropy(probabilities: Tensor) -> float:
    return torch.special.entr(probabilities.clamp(0, 1)).sum(-1).mean().item()
