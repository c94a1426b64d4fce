"""How many targets a loss is the mean of. Its graph says: a mean knows what it divided by.

The loss is followed back through sums and constant factors to its terms. Where they do not agree, samples count.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

GIVEN = "loss_count"  # the key under which a step gives the count itself

# Kinds of count. Two counts can be compared only if they are of one kind.
TARGETS = "targets"  # labels that are not ignored, or what the step gave
CLASS_WEIGHTS = "class weights"  # the sum of the labels' weights
VALUES = "values"  # the elements under one of torch's other losses
DIVISOR = "divisor"  # of a mean that was made by hand, which may or may not be one over the batch
SUM = "sum"  # a summed loss: each batch counts once
SAMPLES = "samples"

_LINEAR = {"Add", "Sub", "Rsub", "Mul", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack", "Alias"}
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's reduction
_MINOR = 0.5  # of the largest factor
_IGNORED = -100  # Hugging Face's label for no target


class Count(NamedTuple):
    kind: str
    value: Any  # a number, or a tensor where reading it would wait for the accelerator


class _Path(NamedTuple):
    """What happens to a term on its way to the loss."""

    factor: float = 1.0  # the size of the constants that multiply it
    divisor: Any = None  # the product of what it is divided by, if anything
    over_one: bool = False  # whether one of those is 1, as in a mean over a lone sample

    def divided(self, by: Any) -> _Path:
        is_one = isinstance(by, float) and by == 1
        return self._replace(divisor=_times(self.divisor, by), over_one=self.over_one or is_one)


class _Term(NamedTuple):
    kind: str
    size: Any  # what its own mean divides by; None for a sum
    path: _Path
    loss: Any = None  # the node of one of torch's losses


def count_in(loss: Tensor, samples: int) -> Count | None:
    """None if the graph does not show it. Call it before the backward pass, which frees what it reads."""
    if not (terms := list(_terms(loss.grad_fn))):
        return None
    if not any(term.path.factor for term in terms):  # `0 * x` is how a step answers a batch with no targets
        return Count(TARGETS, 0.0)
    first, *others = chosen = _main_terms([term for term in terms if term.path.factor])
    if samples == 1 and first.path.over_one:  # a mean over the samples' own means looks like a single one
        return Count(SAMPLES, 1)
    if all(term.size is None and term.path.divisor is first.path.divisor for term in chosen):
        return Count(SUM, 1.0) if first.path.divisor is None else Count(DIVISOR, first.path.divisor)
    if first.size is None or not all(_same_target(first, term) for term in others):
        return Count(SAMPLES, samples)
    return Count(first.kind, _times(first.path.divisor, first.size) if first.kind == DIVISOR else first.size)


def _main_terms(terms: list[_Term]) -> list[_Term]:
    """Without the penalties: sums beside a mean, terms with small factors, and anything beside a loss of torch's."""
    means = [t for t in terms if t.loss is not None or t.size is not None or t.path.divisor is not None] or terms
    largest = max(term.path.factor for term in means)
    major = [term for term in means if term.path.factor >= _MINOR * largest]
    kinds = {term.kind for term in major} - {DIVISOR}  # each whole, since mixup's factors vary from batch to batch
    return [term for term in means if term.kind in kinds] or major


def count_of_labels(model: nn.Module, data: Any) -> Count | None:
    """For a Hugging Face model whose loss is compiled or fused, and so has no graph to read."""
    labels = data.get("labels") if isinstance(data, Mapping) else None
    if not isinstance(labels, Tensor) or labels.ndim < 2 or labels.is_floating_point():
        return None
    if (owner := next((module for module in model.modules() if "loss_type" in vars(module)), None)) is None:
        return None
    shifts = owner.can_generate() and not owner.config.is_encoder_decoder  # type: ignore[operator, union-attr]
    return Count(TARGETS, number(((labels[..., 1:] if shifts else labels) != _IGNORED).sum()))


def number(value: Any) -> Any:
    """A float, unless it lies on an accelerator."""
    return value.detach().float() if isinstance(value, Tensor) and not value.is_cpu else float(value)


def _terms(root: Any) -> Iterator[_Term]:
    pending, seen = [(root, _Path())], set()
    while pending:
        node, path = pending.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        name, inputs = _name(node), [source for source, _ in node.next_functions]
        if name in _LINEAR:
            path = path._replace(factor=path.factor * _constant(node)) if name == "Mul" else path
            pending += [(source, path) for source in reversed(inputs)]
        elif name == "Div" and (by := _divisor(node)) is not None:
            pending.append((inputs[0], path.divided(by)))
        elif name in ("Mean", "Sum"):
            shape = torch.Size(node._saved_self_sym_sizes)
            size = float(shape.numel()) if name == "Mean" else None
            if not shape or (len(shape) == 1 and _name(inputs[0]) == "Stack"):  # of losses, and not of values
                pending.append((inputs[0], path.divided(size) if shape and size else path))
            elif _name(inputs[0]) != "Mean":  # or else the samples may have been averaged already
                yield _Term(DIVISOR, size, path)
        elif not isinstance(getattr(inputs[0], "variable", None), nn.Parameter) and (term := _loss_term(node, path)):
            yield term


def _loss_term(node: Any, path: _Path) -> _Term | None:
    reduction, has_labels = getattr(node, "_saved_reduction", None), _name(node).startswith("NllLoss")
    if reduction not in (_MEAN, _SUM) or (target := _saved(node, "target")) is None:
        return None
    kind = VALUES if not has_labels else TARGETS if node._saved_weight is None else CLASS_WEIGHTS
    if reduction == _SUM:
        return _Term(kind, None, path, node)
    if not has_labels:
        return _Term(kind, float(target.numel()), path, node)
    count = node._saved_total_weight
    if count.itemsize < 4 and kind == TARGETS:  # half precision has rounded it
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # which torch gives without its sign
        count = (target != ignored).sum()
    return _Term(kind, number(count), path, node)


def _constant(node: Any) -> float:
    """The size of a product's factor that has no gradient, or 1 if it cannot be read at no cost."""
    sides = zip(("self", "other"), node.next_functions, strict=False)
    factor = next((_saved(node, side) for side, (source, _) in sides if source is None), None)
    size = abs(factor.item()) if factor is not None and factor.is_cpu and factor.numel() == 1 else 1.0
    return size if math.isfinite(size) else 1.0


def _divisor(node: Any) -> Any:
    by = _saved(node, "other") if hasattr(node, "_raw_saved_other") else node._saved_other
    if by is None or (isinstance(by, Tensor) and by.numel() != 1):
        return None
    by = abs(number(by.detach().reshape(()) if isinstance(by, Tensor) else by))
    if isinstance(by, Tensor) or not by:  # a batch with no targets has no weight, and 0 / 0 must not spoil the rest
        node.register_hook(lambda grads, _: tuple(g if g is None else g.where(_is_set(by, g), 0) for g in grads))
    return by


def _is_set(value: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(value, device=like.device) != 0


def _saved(node: Any, name: str) -> Tensor | None:
    """None under activation checkpointing, where asking would run the forward pass again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if raw is None or raw.unpack_hook is not None else getattr(node, f"_saved_{name}")


def _same_target(one: _Term, other: _Term) -> bool:
    if one.loss is None or other.loss is None or one.kind != other.kind:
        return False
    ours, theirs = one.loss._saved_target, other.loss._saved_target
    return ours.numel() == theirs.numel() and (ours.data_ptr() == theirs.data_ptr() or torch.equal(ours, theirs))


def _name(node: Any) -> str:
    return type(node).__name__.rpartition("Backward")[0]


def _times(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else one * other
