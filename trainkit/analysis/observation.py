"""One traced forward pass of the real step, with what the checks need to know about it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from trainkit.analysis.graph import Op, is_formula
from trainkit.analysis.operations import LOSSES, MOVES, NORMALISED_BY
from trainkit.analysis.properties import measured_activation
from trainkit.analysis.recognition import recognise
from trainkit.analysis.recorder import Recorder
from trainkit.analysis.tail import Call, Tail
from trainkit.analysis.terms import Term, prediction_at
from trainkit.data import Batch, batches, has_values, tensors_in
from trainkit.engine import NonFiniteError, Step

_MAX_KEPT_VALUES = 1 << 21  # values of a prediction; a language model's logits can outweigh the model


class LabelError(IndexError):
    """Raised ahead of the loss, since on a GPU the real error leaves the device unusable."""

    def __init__(self, term: Term, outside: Tensor) -> None:
        super().__init__(f"label {term.target[outside][0].item()} is outside 0 to {term.classes - 1}")
        self.term, self.outside = term, outside


class Observation(Recorder):
    """Large predictions are truncated unless `whole` is set. `outputs` also keeps every operation's output.

    `tail` keeps the Tail, and with it the whole graph.
    """

    def __init__(
        self, step: Step, batch: Batch, whole: bool = False, outputs: bool = False, tail: bool = False
    ) -> None:
        self.batch = batch
        self._data = batches.copy_to(batch.data, step.device)
        super().__init__(step.program.model, batches.tensors(self._data))
        self._step, self._whole, self._keeps_outputs = step, whole or outputs, outputs
        self.loss = Op("missing")
        self.value = math.nan
        self.error: Exception | None = None
        self.output: tuple[Op, Tensor] | None = None  # the model's first, if `whole` is set
        self.loss_calls: list[Term] = []  # metrics as well as terms of the loss
        self.spreads: dict[Op, float] = {}  # how much each layer's output differs from row to row
        self.outputs: dict[Op, Tensor] = {}
        self.has_half = False  # whether the model computed anything from the batch in half precision, or less
        self.tail: Tail | None = None
        self.arguments: list[Op] = []  # the tensors that the model was called with
        self.main_at: tuple[int, int] | None = None  # the number of terms in another pass, and which was its main one
        self._results: dict[Term, Tensor] = {}
        self._keeps_tail, self._calls = tail, list[Call]()  # since the last layer
        self._is_formula = is_formula(step.program.model)
        self._arguments: tuple[Sequence[Any], Mapping[str, Any]] = ((), {})  # of the operation that is running

    def run(self) -> Self:
        """An error, or a loss that is not finite, is kept in `error`."""
        try:
            # Through the base class, since a scripted model refuses hooks, and yet calls them.
            with (
                torch.nn.Module.register_forward_hook(self._step.program.model, self._keep_call, with_kwargs=True),
                self,
            ):
                outcome = self._step.forward(self.batch._replace(data=self._data))
            self.loss, self.value = self.maker(outcome.loss), outcome.loss.item()
            if not math.isfinite(self.value):
                raise NonFiniteError(f"the loss is {self.value}")
            self._read_tail(outcome.loss)
            self._weigh_terms(outcome.loss)
        except Exception as error:
            self.error = error.with_traceback(None)  # its frames would keep the activations alive
        self._data, self._results, self._calls, self._arguments = None, {}, [], ((), {})
        return self

    @cached_property
    def upstream(self) -> set[Op]:
        """All that flows into the loss."""
        return set(self.loss.ancestors())

    @cached_property
    def reached(self) -> set[Tensor]:
        """The parameters that the loss sends a gradient to."""
        return {op.leaf for op in self.loss.ancestors(trained=True) if op.leaf is not None}

    @property
    def terms(self) -> list[Term]:
        return [term for term in self.loss_calls if self.error or term.by_hand or term.op in self.upstream]

    @property
    def main(self) -> Term | None:
        """The term that makes up most of the loss."""
        if self.main_at and self.main_at[0] == len(self.terms):  # of two equal terms, either may be the larger
            return self.terms[self.main_at[1]]
        return max(self.terms, key=lambda term: abs(term.value * (term.weight or 1)), default=None)

    @cached_property
    def uses(self) -> dict[Tensor, list[Op]]:
        """The operations that take each parameter, in the order of first use."""
        found: dict[Tensor, list[Op]] = {}
        for op in self.ops:
            for source in op.inputs:
                if source.leaf is not None:
                    found.setdefault(source.leaf, []).append(op)
        return found

    @cached_property
    def layers(self) -> list[Op]:
        return [op for op in self.ops if op in self.upstream and op.is_layer]

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._arguments = args, kwargs
        if op.name not in LOSSES or len(args) < 2 or not (has_values(args[0]) and has_values(args[1])):
            return
        prediction, target = args[1::-1] if prediction_at(op) else args[:2]
        if op.name == "ctc_loss" and target.ndim == 2:  # remove the padding
            target = torch.cat([row[:length] for row, length in zip(target, args[3], strict=False)])
        term = self._add_term(op, prediction, target)
        if term.has_labels and prediction.ndim:
            outside = term.counted & ((term.target < 0) | (term.target >= term.classes))
            if outside.any() and args[1].shape == args[0].shape[:1] + args[0].shape[2:]:
                raise LabelError(term, outside)

    def after(self, op: Op, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        output = outputs[0]
        if (op.is_layer or (self._is_formula and op.weights and op.fields)) and op.requires_grad:
            self._calls = [Call(op, ((), {}), outputs)] if has_values(output) else []
        elif self._calls:
            self._calls.append(Call(op, self._arguments, outputs))
        if not has_values(output) or not output.is_floating_point():
            return
        self.has_half |= output.itemsize < 4 and op.learned and bool(op.fields)
        if self.loss_calls and self.loss_calls[-1].op is op:
            self.loss_calls[-1].value = output.detach().float().mean().item()
            self._results[self.loss_calls[-1]] = output
        if op.is_layer and output.ndim > 1 and len(output) > 1:
            rows = output.detach()[: max(2, _MAX_KEPT_VALUES // output[0].numel())].float()
            self.spreads[op] = (rows - rows[0]).abs().mean().item()
        if self._keeps_outputs and op.fields and op.name not in MOVES:
            self.outputs[op] = _copy(output)

    def _add_term(self, op: Op, prediction: Tensor, target: Tensor) -> Term:
        activation = self._activation(op, prediction)
        if not self._whole and prediction.numel() > _MAX_KEPT_VALUES and prediction.ndim > 1:
            rows = max(1, _MAX_KEPT_VALUES // prediction[0].numel())
            prediction = prediction[:rows]
            target = target[:rows] if target.is_floating_point() else target  # labels are small, and all are checked
        self.loss_calls.append(Term(op, _copy(prediction), _copy(target), activation=activation))
        return self.loss_calls[-1]

    def _activation(self, loss: Op, prediction: Tensor) -> str | None:
        """What was applied to the last layer's scores, apart from the normalisation that this loss asks for."""
        last = loss.inputs[prediction_at(loss)].origin()
        if last.name == NORMALISED_BY.get(loss.name) and (call := next((c for c in self._calls if c.op is last), None)):
            last, prediction = last.inputs[0].origin(), tensors_in(call.arguments)[0]
        if not self._calls or last is self._calls[0].op or last.nearest_layer() is not self._calls[0].op:
            return None
        return measured_activation(self._calls[0].outputs[0], prediction)

    def _keep_call(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            self.arguments += map(self.maker, batches.tensors([args, kwargs]).values())
            if self._whole and self.output is None:
                found = [t for t in batches.tensors(output).values() if has_values(t) and t.ndim]
                self.output = (self.maker(found[0]), _copy(found[0])) if found else None

    def _read_tail(self, loss: Tensor) -> None:
        if not self._calls or self._calls[0].op not in self.upstream or not loss.requires_grad:
            return
        tail = Tail(self._calls, loss, self.maker)
        self.tail = tail if self._keeps_tail else None
        if not self.terms:
            with suppress(RuntimeError):  # reentrant checkpointing refuses autograd.grad
                if found := recognise(tail):
                    term = self._add_term(found.op, found.prediction, found.target)
                    term.value, term.weight, term.by_hand = found.value, found.weight, True

    def _weigh_terms(self, loss: Tensor) -> None:
        results = {term: result for term, result in self._results.items() if result.requires_grad}
        if results and loss.requires_grad:
            slopes = torch.autograd.grad(loss, list(results.values()), allow_unused=True)
            for term, slope in zip(results, slopes, strict=True):
                term.weight = None if slope is None else slope.sum().item()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
