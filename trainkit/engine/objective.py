"""From a batch to a loss, in whichever of the three ways the user chose."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainkit.data import batches
from trainkit.engine.fields import split_by_name

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_CONTEXT = nullcontext()
NO_LOSS = torch.zeros((), device="cpu")  # of a step that validates with a prediction alone, as a detector's does


class Outcome(NamedTuple):
    loss: Tensor
    metrics: dict[str, Any]
    output: Any = None  # the model's output and its target, or what step_fn gives as those
    target: Any = None
    loss_count: Any = None  # of the loss's targets, where they were counted; see targets.py


class Objective:
    def __init__(
        self,
        loss_fn: Callable[..., Any] | None,
        step_fn: Callable[..., Any] | None,
        precision: str,
        device: torch.device,
    ) -> None:
        self.loss_fn, self.step_fn = loss_fn, step_fn
        self._device, self._half = device, _HALF.get(precision)
        self._on_cpu = device.type == "cpu"

    def __call__(self, model: Callable[..., Any], data: Any) -> Outcome:
        # Containers are copied even on the CPU, since `batch.pop("labels")` must not spoil a replay.
        if not (self._on_cpu and isinstance(data, list | tuple | Tensor)):
            data = batches.to_device(data, self._device)
        if self.loss_fn is not None:
            args, kwargs, target = split_target(data)
            with self.autocast():
                output = model(*args, **kwargs)
            if self._half:
                output = batches.map_leaves(full_precision, output)
            return _outcome(self.loss_fn(output, target), "loss_fn", output, target)
        with self.autocast():
            if self.step_fn is not None:
                return _outcome(self.step_fn(model, data), "step_fn")
            parts = batches.named_parts(data)
            result = (
                model(**parts) if parts is not None else model(*data) if isinstance(data, list | tuple) else model(data)
            )
        logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
        return _outcome(result, "the model, with no loss_fn or step_fn,", logits, (parts or {}).get("labels"))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._half) if self._half else _NO_CONTEXT


def split_target(batch: Any) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """The model's arguments, its keyword arguments and the target, for `loss_fn(model(x), y)`."""
    if isinstance(batch, list | tuple):
        return batch[:-1] or batch, {}, batch[-1]
    return split_by_name(batch)


def full_precision(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in _HALF.values() else leaf


def _outcome(result: Any, source: str, output: Any = None, target: Any = None) -> Outcome:
    loss, metrics = result, {}
    if not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            loss = result.get("loss")
            metrics = {str(name): value for name, value in result.items() if name != "loss" and _is_scalar(value)}
            if source == "step_fn":
                output, target = result.get("prediction"), result.get("target")
                loss = NO_LOSS if loss is None and output is not None and not torch.is_grad_enabled() else loss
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
