"""From a batch to a loss, in whichever of the three ways the user chose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit import batches
from trainkit.findings import SettingsError

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_CONTEXT = nullcontext()


class Outcome(NamedTuple):
    loss: Tensor
    metrics: dict[str, Any]
    output: Any = None  # the model's output and its target, unless step_fn hides them
    target: Any = None


class Objective:
    def __init__(
        self,
        loss_fn: Callable[..., Any] | None,
        step_fn: Callable[..., Any] | None,
        precision: str,
        device: torch.device,
    ) -> None:
        if loss_fn is not None and step_fn is not None:
            raise SettingsError("pass loss_fn or step_fn, not both")
        if isinstance(loss_fn, type):
            raise SettingsError(f"loss_fn is the class {loss_fn.__name__}; pass {loss_fn.__name__}() instead")
        if not all(function is None or callable(function) for function in (loss_fn, step_fn)):
            raise SettingsError(f"{'loss_fn' if step_fn is None else 'step_fn'} must be a function or a module")
        self.loss_fn, self.step_fn = loss_fn, step_fn
        self._device, self._half = device, _HALF.get(precision)
        self._on_cpu = device.type == "cpu"

    def __call__(self, model: Callable[..., Any], data: Any) -> Outcome:
        # Containers are copied even on the CPU, since `batch.pop("labels")` must not spoil a replay.
        if not (self._on_cpu and isinstance(data, list | tuple | Tensor)):
            data = batches.to_device(data, self._device)
        if self.loss_fn is not None:
            args, kwargs, target = batches.split_target(data)
            with self._autocast():
                output = model(*args, **kwargs)
            if self._half:
                output = batches.map_leaves(_full_precision, output)
            return _outcome(self.loss_fn(output, target), "loss_fn", output, target)
        with self._autocast():
            if self.step_fn is not None:
                return _outcome(self.step_fn(model, data), "step_fn")
            parts = batches.named_parts(data)
            result = (
                model(**parts) if parts is not None else model(*data) if isinstance(data, list | tuple) else model(data)
            )
        logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        return _outcome(result, "the model, with no loss_fn or step_fn,", logits, (parts or {}).get("labels"))

    def accuracy(self, outcome: Outcome) -> tuple[Tensor, Tensor] | None:
        """Right answers and all answers, if the outcome is a classifier's."""
        scores, target = outcome.output, outcome.target
        if not isinstance(scores, Tensor) or not isinstance(target, Tensor) or not scores.is_floating_point():
            return None
        if (threshold := self._binary_threshold()) is not None:
            right = (scores > threshold) == (target > 0.5)
            return right.sum(), torch.tensor(right.numel())
        soft = self.loss_fn is F.cross_entropy or isinstance(self.loss_fn, nn.CrossEntropyLoss)
        if soft and target.shape == scores.shape and scores.ndim > 1:
            target = target.argmax(1)
        # A model's own loss may shift or transpose sequence labels, so there only plain rows count.
        if scores.ndim < 2 or scores.shape[1] < 2 or (self.loss_fn is None and scores.ndim > 2):
            return None
        if target.is_floating_point() or target.shape != scores.shape[:1] + scores.shape[2:]:
            return None
        counted = target != getattr(self.loss_fn, "ignore_index", -100)
        return ((scores.argmax(1) == target) & counted).sum(), counted.sum()

    def _binary_threshold(self) -> float | None:
        if self.loss_fn is F.binary_cross_entropy_with_logits or isinstance(self.loss_fn, nn.BCEWithLogitsLoss):
            return 0.0
        return 0.5 if self.loss_fn is F.binary_cross_entropy or isinstance(self.loss_fn, nn.BCELoss) else None

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._half) if self._half else _NO_CONTEXT


def _full_precision(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in _HALF.values() else leaf


def _outcome(result: Any, source: str, output: Any = None, target: Any = None) -> Outcome:
    loss, metrics = result, {}
    if not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            loss = result.get("loss")
            metrics = {str(name): value for name, value in result.items() if name != "loss" and _is_scalar(value)}
        else:
            loss = result[0] if isinstance(result, tuple) and result else getattr(result, "loss", None)
    if not isinstance(loss, Tensor):
        raise TypeError(
            f'{source} must return a loss tensor or a dict with one under "loss", not {type(result).__name__}'
        )
    if loss.ndim:
        if loss.numel() != 1:
            raise ValueError(f"{source} must return one number as the loss, not a tensor of shape {list(loss.shape)}")
        loss = loss.reshape(())
    return Outcome(loss, metrics, output, target)


def _is_scalar(value: Any) -> bool:
    return value.ndim == 0 if hasattr(value, "ndim") else isinstance(value, int | float)
