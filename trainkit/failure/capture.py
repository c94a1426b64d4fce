"""Saves a failure, then explains it. Neither may hide the error itself."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainkit.analysis.places import short_path
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.data import Batch, IndexedSource, Source, tensors
from trainkit.engine import Step
from trainkit.failure import bundle, commands, explain
from trainkit.failure.attempt import Attempt
from trainkit.failure.bundle import Incident
from trainkit.failure.exceptions import EXCEPTION, is_out_of_memory
from trainkit.failure.inquiry import Inquiry
from trainkit.findings import Finding, first_line, logger
from trainkit.storage.session import Session


def capture(session: Session, incident: Incident) -> tuple[Finding, BaseException]:
    """Returns the cause, and an exception that leads to its frame. Op it with the state before the step."""
    source = session.program.val if incident.validating else session.program.train
    assert source is not None
    folder, notes = None, dict[str, Any]()
    try:
        incident = incident._replace(batches=_as_loaded(incident.batches, source))
        folder = bundle.write(session, incident)
    except Exception as error:
        notes["not saved"] = first_line(error)
    finding, origin = investigate(session.step, incident, source)
    finding = replace(finding, step=incident.step, rank=session.ranks.rank)
    with suppress(Exception):
        if folder is not None and incident.failure.activity not in ("callback", "between"):
            notes["replay"] = commands.replay(session, folder)
        elif folder is not None:
            notes["saved"] = short_path(str(folder))
        if not incident.skipped:
            notes["continue"] = commands.carry_on(session, incident, finding, folder)
    finding = replace(finding, evidence=finding.evidence | notes)
    if folder is not None:
        _annotate(folder, finding, incident, source)
    return finding, origin


def investigate(step: Step, incident: Incident, source: Source) -> tuple[Finding, BaseException]:
    step, failure = step.alone(), incident.failure

    def inquiry(reset: Any) -> Inquiry:
        attempt = Attempt(step, reset, incident.validating)
        return Inquiry(attempt, incident.batches, source, failure, incident.past)

    try:
        if failure.activity in ("load", "forward", "backward") and not is_out_of_memory(failure.error):
            with sandbox(step_objects(step)) as snapshot:
                finding = explain.cause(opened := inquiry(snapshot.restore))
                return (
                    finding,
                    opened.error_at_origin() if step.config.on_failure == "pdb" else failure.error,
                )
        return explain.symptom(inquiry(None)), failure.error
    except Exception as error:
        logger.debug("The failure could not be explained", exc_info=True)
        evidence = {"not explained": first_line(error)}
        message = f"The step failed with {failure.headline}"
        return EXCEPTION.finding(message, evidence=evidence), failure.error


def _as_loaded(batches: Sequence[Batch], source: Source) -> Sequence[Batch]:
    """A step may have changed its batch in place. Fetching it again then costs less than copying each one."""

    def writes(batch: Batch) -> list[int]:
        return [tensor._version for tensor in tensors(batch.data).values()]

    def original(batch: Batch) -> Batch:
        if not isinstance(source, IndexedSource) or batch.indices is None or not any(writes(batch)):
            return batch
        with sandbox(source.objects()):
            fresh = source.fetch(batch.indices, batch.epoch, batch.number)
        changed = source.loader.num_workers or writes(fresh) != writes(batch)  # a worker's writes do not count
        return fresh if changed and fresh.error is None else batch

    return [original(batch) for batch in batches]


def _annotate(folder: Path, finding: Finding, incident: Incident, source: Source) -> None:
    try:
        from trainkit.report.samples import save_samples

        bundle.add_finding(folder, finding)
        save_samples(folder, incident.batches, source.dataset, finding.samples)
    except Exception:
        logger.debug("The failure's folder could not be completed", exc_info=True)
