"""Explains a failure after which the device cannot be used, as when a CUDA kernel fails an assertion.

The weights are gone with it, but the batch is still in main memory, and a label or an index is out of range under any
weights. So the forward pass is run on the CPU with made-up ones. Whatever depends on the real ones is left to replay.
"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from trainkit.analysis.memory import read_memory
from trainkit.data import Batch, Source, tensors
from trainkit.engine import Step, evaluating
from trainkit.failure import exceptions
from trainkit.failure.attempt import Failure
from trainkit.failure.bundle import Incident
from trainkit.failure.devices import OnTheCpu, TooSlow
from trainkit.failure.differences import RecentSteps
from trainkit.failure.inquiry import Inquiry
from trainkit.failure.leftovers import LeanAttempt
from trainkit.findings import Code, Finding, logger

_SECONDS = 60.0
# The CPU's words for what a device finds by an assertion.
_OUT_OF_RANGE = re.compile(
    r"out of (DATA )?(bounds|range)|not in the valid range|between 0 and 1|Class values|probability tensor|multinomial"
)


DEVICE_LOST = Code(
    "device-lost",
    severity="error",
    stage="failure",
    means="a kernel failed on the device, which this process then cannot use or read, and the cause was not found on "
    "the CPU. Most often a label, an index or a probability was out of range.",
    measured="after the failure, the device raises on a trivial operation. The forward pass is then run on the CPU "
    f"with made-up weights, for up to {_SECONDS:.0f} seconds, and a bad label or index found so gets its own code.",
    fix="run the `replay` command, in a new process. It checks indices before each kernel, and names the sample.",
    limits="a device reports late, so the kernel may have been the last update's or a callback's. The fault may be the "
    "hardware's.",
)


def is_range_error(failure: Failure) -> bool:
    return failure.activity in ("forward", "backward") and bool(_OUT_OF_RANGE.search(str(failure.error)))


def cause(step: Step, incident: Incident, source: Source) -> Finding:
    error = incident.failure.headline
    try:
        if found := _on_the_cpu(step, incident, source):
            evidence = {name: value for name, value in found.evidence.items() if name != "inputs"}  # some are made up
            how = f"{error}; the cause was found on the CPU, with made-up weights"
            return replace(found, evidence=evidence | {"device": how})
    except (Exception, TooSlow):
        logger.debug("The step could not be run on the CPU", exc_info=True)
    batch = [index for batch in incident.batches for index in batch.indices or ()]
    return DEVICE_LOST.finding(
        f"A kernel failed on {step.device}, which this process can no longer use: {error}",
        evidence={"batch": batch} if batch else {},
        help="Most often a label or an index is out of range. Replay it in a new process, which names the sample.",
    )


class _ForwardPass(LeanAttempt):
    def _run(self, batches: Sequence[Batch], update: bool) -> None:
        with evaluating(self.step.program.model) if self.validating else nullcontext():
            for batch in batches:
                self.step.forward(batch, "val/model" if self.validating else "train/model")


def _on_the_cpu(step: Step, incident: Incident, source: Source) -> Finding | None:
    # No sandbox could read the device, and no training follows in this process that a trace could harm.
    size = sum(parameter.nbytes for parameter in step.program.parameters)
    if 2 * size > read_memory().available:
        return None
    readable = [batch for batch in incident.batches if all(field.is_cpu for field in tensors(batch.data).values())]
    attempt = _ForwardPass(step, lambda: None, incident.validating)
    with OnTheCpu(_SECONDS):
        for batch in readable:
            if (failure := attempt([batch])) is not None and is_range_error(failure):
                inquiry = Inquiry(attempt, [batch], source, failure, RecentSteps(specs=incident.past.specs))
                found = exceptions.cause(inquiry)
                return found if _holds_for_any_weights(inquiry, incident) else None
    return None


def _holds_for_any_weights(inquiry: Inquiry, incident: Incident) -> bool:
    if (op := inquiry.op) is None:
        return False
    indices = [maker for maker, tensor in zip(op.inputs, op.tensors, strict=False) if not tensor.is_floating_point()]
    if indices:  # an offset in a buffer, for one, has been made up too
        return not any(earlier.name == "source" for index in indices for earlier in index.ancestors())
    return bool(inquiry.rows) or not incident.past.rows  # other samples pass here, or none ever has on the device
