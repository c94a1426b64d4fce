"""The model's outputs on any data, with or without targets."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, cast

import torch
from torch import nn

from trainkit.data import Batch, Source, batches, map_leaves, named_parts, take_rows
from trainkit.engine import stand_ins
from trainkit.engine.counting import sample_count
from trainkit.engine.fields import TARGET_NAMES
from trainkit.engine.objective import Objective, Outcome, full_precision
from trainkit.engine.program import Phase
from trainkit.engine.schedules import required_arguments
from trainkit.engine.scores import on_cpu
from trainkit.engine.step import Step
from trainkit.findings import first_line, logger


class Predictor:
    """A step_fn may prepare its batch for the model, so it is used if it can run. Otherwise the model is called."""

    def __init__(self, step: Step, source: Source, predict_fn: Callable[..., Any] | None, fields: int | None) -> None:
        """`fields` is the length of a training batch, if that is known to be a tuple."""
        self._step, self._source, self._objective = step, source, step.program.phases[0].objective
        self._predict_fn, self._fields, self._rounds = predict_fn, fields, 0
        self._uses_step_fn = predict_fn is None and self._objective.step_fn is not None

    def outputs(self, own: Sequence[Batch]) -> list[Any]:
        """Those of one round of batches, from all ranks, in order. Call it inside `evaluating`."""
        for error in (batch.error for batch in own if batch.error is not None):
            raise error
        outputs = list(self._own_outputs(own))
        self._rounds += 1
        return [output for of_rank in self._source.ranks.gather(outputs) for output in of_rank]

    def _own_outputs(self, own: Sequence[Batch]) -> Iterator[Any]:
        phase = Phase(cast(Objective, self._predict), ())
        with closing(stand_ins.turns(self._step, own, self._source, listen=not self._rounds)) as turns:
            for batch, share, _ in turns:
                with suppress(stand_ins.Again):
                    output = map_leaves(on_cpu, cast(Any, self._step.forward(batch, "val/model", phase)))
                    if share == 1:
                        yield output
                    elif share:
                        samples = sample_count(batch, self._source)
                        yield take_rows(output, range(round(samples * share)), samples)

    def _predict(self, model: Any, data: Any) -> Any:
        return map_leaves(full_precision, self._output(model, data))

    def _output(self, model: Any, data: Any) -> Any:
        problem = None
        if self._uses_step_fn:
            try:
                if self._fields and isinstance(data, torch.Tensor):  # whose rows it would take for the fields
                    raise TypeError("it takes a tuple, and the batch is one tensor")
                return self._through_step_fn(model, data)
            except (LookupError, TypeError, ValueError, AttributeError) as error:  # as when it finds no target
                if self._rounds:
                    raise
                problem, self._uses_step_fn = first_line(error), False
        if problem is not None:
            logger.warning("step_fn gives no prediction for this data (%s), so the model is called on it.", problem)
        data = batches.to_device(data, self._step.device)
        with self._objective.autocast():
            if self._predict_fn is not None:
                return self._predict_fn(model, data)
            args, kwargs = _inputs(self._step.program.model, self._objective, data, self._fields)
            return model(*args, **kwargs)

    def _through_step_fn(self, model: Any, data: Any) -> Any:
        """Its "prediction", or else what its first call of the model gave."""
        seen: list[Any] = []
        # Through the base class, since a scripted model refuses hooks, and yet calls them.
        hook = nn.Module.register_forward_hook(self._step.program.model, lambda _, __, output: seen.append(output))
        with hook, torch.compiler.set_stance("force_eager"):
            outcome: Outcome = self._objective(model, data)
        if outcome.output is None and not seen:
            raise ValueError('it returns no "prediction", and calls only parts of the model')
        return seen[0] if outcome.output is None else outcome.output


def _inputs(
    model: nn.Module, objective: Objective, data: Any, fields: int | None
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The model's arguments, from a batch that may or may not have a target."""
    whole = objective.loss_fn is None and objective.step_fn is None  # the model takes the target itself
    needed = required_arguments(model.forward)
    if isinstance(data, list | tuple):
        has_no_target = len(data) <= max(len(needed), (fields or 0) - 1, 1)
        return data if whole or has_no_target else data[:-1], {}
    if (parts := named_parts(data)) is None:
        return [data], {}
    if whole:
        return [], parts
    parts = {name: part for name, part in parts.items() if name in needed or name not in TARGET_NAMES} or parts
    with suppress(TypeError, ValueError):
        if len(parts) > 1:
            inspect.signature(model.forward).bind(**parts)
            return [], parts
    if needed and all(name in parts for name in needed):  # beside fields that the model does not take, such as ids
        return [], {name: parts[name] for name in inspect.signature(model.forward).parameters if name in parts}
    return list(parts.values())[:1], {}
