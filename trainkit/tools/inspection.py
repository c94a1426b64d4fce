"""`inspect_batch` and `inspect_tensor`: what some tensors hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from trainkit.analysis.fields import Field, measure_field, measure_fields
from trainkit.findings import Code, Finding, SettingsError, counted
from trainkit.tools.result import Part, Table, Verdict, number

NON_FINITE_VALUES = Code(
    "non-finite-values",
    severity="warning",
    stage="toolbox",
    means="a tensor holds NaN or infinity. From `inspect_tensor` and `inspect_batch`.",
    measured="the counts of NaN and of infinite values. Infinities among nothing but zeros look like an attention "
    "mask, and get only `info`.",
    fix="look for a division by zero, the logarithm of zero or a missing value where the tensor is made. "
    "`validate_data` names the samples.",
    limits="when NaN marks missing targets that the loss leaves out. "
    "`inspect_tensor` and `inspect_batch` do not see the loss; preflight does.",
)


@dataclass(frozen=True, repr=False)
class BatchInspection(Verdict):
    fields: list[Field]

    def _headline(self) -> str:
        return f"A batch of {counted(len(self.fields), 'field')}: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        yield _table(self.fields)


@dataclass(frozen=True, repr=False)
class TensorInspection(Verdict, Field):
    def _headline(self) -> str:
        return f"{self.dtype}{self.shape}: {self._verdict()}"

    def _parts(self) -> Iterator[Part]:
        yield _table([self])


def inspect_batch(batch: Any) -> BatchInspection:
    """Shape, dtype, device, range and non-finite counts of each field, however they are nested."""
    if isinstance(batch, DataLoader):
        raise SettingsError("expected one batch, such as next(iter(loader)); validate_data takes a loader")
    fields = measure_fields(batch)
    return BatchInspection(fields, findings=[finding for field in fields for finding in _judge(field)])


def inspect_tensor(x: Tensor) -> TensorInspection:
    """Shape, dtype, device, range and non-finite counts of one tensor."""
    if not isinstance(x, Tensor | np.ndarray):
        raise SettingsError(f"expected a tensor, not {type(x).__name__}; inspect_batch takes containers")
    field = measure_field(x)
    return TensorInspection(**vars(field), findings=list(_judge(field)))


def _judge(field: Field) -> Iterator[Finding]:
    if field.nan or field.inf:
        is_mask = not field.nan and field.min == field.max == 0  # an additive attention mask is 0 and -inf
        counts = {"NaN": field.nan, "infinite": field.inf}
        held = " and ".join(counted(count, f"{kind} value") for kind, count in counts.items() if count)
        yield NON_FINITE_VALUES.finding(
            f"{field.name} holds {held}{' among zeros, as a mask does' if is_mask else ''}.",
            [field.name],
            severity="info" if is_mask else "warning",
            evidence={"nan": field.nan, "inf": field.inf},
            help="Look for a division by zero, the logarithm of zero or a missing value where it is made.",
        )


def _table(fields: Sequence[Field]) -> Table:
    columns = ["field", "shape", "dtype", "device", ">min", ">max", ">NaN", ">Inf", "requires_grad"]
    rows = [
        [f.name, str(f.shape), f.dtype, f.device, *map(number, (f.min, f.max, f.nan, f.inf)), str(f.requires_grad)]
        if f.device  # only tensors and arrays have one
        else [f.name, str(f.shape or ""), f.dtype]
        for f in fields
    ]
    return Table(columns, rows, [index for index, field in enumerate(fields) if field.nan or field.inf])
