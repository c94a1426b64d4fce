"""How many targets a loss is the mean of. Its graph says: a mean knows what it divided by.

The loss is followed back through sums and constant factors to its terms. Where they do not agree, samples count.
"""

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
_IGNORED = -100  # Hugging Face's label for no target


class Count(NamedTuple):
    kind: str
    value: Any  # a number, or a tensor where reading it would wait for the accelerator


class _Term(NamedTuple):
    kind: str
    count: Any  # what its own mean divides by; None for a sum
    divisor: Any  # what it is divided by after that, if anything
    loss: Any = None  # the node of one of torch's losses


def count_in(loss: Tensor, samples: int) -> Count | None:
    """None if the graph does not show it. Call it before the backward pass, which frees what it reads."""
    if _is_times_zero(loss.grad_fn):  # how a step answers a batch with no targets, and still has a graph
        return Count(TARGETS, 0.0)
    terms = list(_terms(loss.grad_fn))
    # Beside a loss of torch's, other terms are taken for penalties. Beside a mean, so are sums.
    chosen = (
        [term for term in terms if term.kind in (TARGETS, CLASS_WEIGHTS)]
        or [term for term in terms if term.kind == VALUES]
        or [term for term in terms if term.count is not None or term.divisor is not None]
        or terms
    )
    if not chosen:
        return None
    first, others = chosen[0], chosen[1:]
    if all(term.count is None and term.divisor is first.divisor for term in chosen):
        return Count(SUM, 1.0) if first.divisor is None else Count(DIVISOR, first.divisor)
    if first.count is None or not all(_same_target(first, term) for term in others):
        return Count(SAMPLES, samples)
    if first.kind == DIVISOR:
        return Count(DIVISOR, _times(first.divisor, first.count))
    # A mean over the samples' own means looks like a single loss when the batch has one sample.
    is_lone_sample = samples == 1 and isinstance(first.divisor, float) and first.divisor == 1
    return Count(SAMPLES, 1) if is_lone_sample else Count(first.kind, first.count)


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
    pending, seen = [(root, None)], set()
    while pending:
        node, divisor = pending.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        name, inputs = _name(node), [source for source, _ in node.next_functions]
        if name in _LINEAR:
            pending += [(source, divisor) for source in reversed(inputs)]
        elif name == "Div" and (by := _divisor(node)) is not None:
            pending.append((inputs[0], _times(divisor, by)))
        elif name in ("Mean", "Sum"):
            shape = _input_shape(node)
            count = float(shape.numel()) if name == "Mean" else None
            if not shape or (len(shape) == 1 and _name(inputs[0]) == "Stack"):  # of losses, and not of values
                pending.append((inputs[0], _times(divisor, count) if shape else divisor))
            elif _name(inputs[0]) != "Mean":  # or else the samples may have been averaged already
                yield _Term(DIVISOR, count, divisor)
        elif (term := _loss_term(node, divisor)) is not None:
            yield term


def _loss_term(node: Any, divisor: Any) -> _Term | None:
    reduction, has_labels = getattr(node, "_saved_reduction", None), _name(node).startswith("NllLoss")
    if reduction not in (_MEAN, _SUM) or (target := _saved(node, "target")) is None:
        return None
    kind = VALUES if not has_labels else TARGETS if node._saved_weight is None else CLASS_WEIGHTS
    if reduction == _SUM:
        return _Term(kind, None, divisor, node)
    if not has_labels:
        return _Term(kind, float(target.numel()), divisor, node)
    count = node._saved_total_weight
    if count.itemsize < 4 and kind == TARGETS:  # half precision has rounded it
        ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # which torch gives without its sign
        count = (target != ignored).sum()
    return _Term(kind, number(count), divisor, node)


def _divisor(node: Any) -> Any:
    by = _saved(node, "other") if hasattr(node, "_raw_saved_other") else node._saved_other
    if by is None or (isinstance(by, Tensor) and by.numel() != 1):
        return None
    by = abs(number(by.detach().reshape(()) if isinstance(by, Tensor) else by))
    if isinstance(by, Tensor) or not by:  # a batch with no targets has no weight, and 0 / 0 must not spoil the rest
        node.register_hook(lambda grads, _: tuple(g if g is None else g.where(_is_set(by, g), 0) for g in grads))
    return by


def _is_times_zero(node: Any) -> bool:
    factor = _saved(node, "other") if _name(node) == "Mul" and node.next_functions[-1][0] is None else None
    return factor is not None and factor.is_cpu and not factor.any()


def _is_set(value: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(value, device=like.device) != 0


def _saved(node: Any, name: str) -> Tensor | None:
    """None under activation checkpointing, where asking would run the forward pass again."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return None if raw is None or raw.unpack_hook is not None else getattr(node, f"_saved_{name}")


def _same_target(one: _Term, other: _Term) -> bool:
    if one.loss is None or other.loss is None:
        return False
    ours, theirs = one.loss._saved_target, other.loss._saved_target
    return ours.numel() == theirs.numel() and (ours.data_ptr() == theirs.data_ptr() or torch.equal(ours, theirs))


def _input_shape(node: Any) -> torch.Size:
    return torch.Size(node._saved_self_sym_sizes)


def _name(node: Any) -> str:
    return type(node).__name__.rpartition("Backward")[0]


def _times(one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else one * other
