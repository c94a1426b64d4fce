"""Saves a failure, then explains it. An error in either must not hide the original one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainkit.analysis.places import short_path
from trainkit.analysis.sandbox import sandbox
from trainkit.data import Batch, IndexedSource, Source, tensors
from trainkit.failure import bundle, commands, devices, explain
from trainkit.findings import Finding, best_effort, first_line
from trainkit.storage.session import Session


def capture(session: Session, incident: bundle.Incident) -> tuple[Finding, BaseException]:
    """Returns the cause, and an exception to open a debugger on. The state must be as it was before the step."""
    source = session.step.val if incident.validating else session.program.train
    assert source is not None
    folder, notes = None, dict[str, str]()
    try:
        with suppress(RuntimeError):  # the dataset may lie on a device that is lost
            incident = incident._replace(batches=_as_loaded(incident.batches, source))
        folder = bundle.write(session, incident)
    except Exception as error:
        notes["not saved"] = first_line(error)
    finding, origin = explain.investigate(session.step, incident, source)
    finding = replace(finding, step=incident.step, rank=session.ranks.rank)
    with suppress(Exception):
        if devices.is_lost(session.ranks.device):
            notes["weights"] = _what_is_left(session)
        if folder is not None and incident.failure.activity not in ("callback", "between"):
            notes["replay"] = commands.replay_command(session, folder)
        elif folder is not None:
            notes["saved"] = short_path(str(folder))
        if not incident.skipped:
            notes["continue"] = commands.continue_command(session, incident, finding, folder)
    finding = replace(finding, evidence=finding.evidence | notes)
    if folder is not None:
        _add_explanation(folder, finding, incident, source)
    return finding, origin


def _what_is_left(session: Session) -> str:
    saved = session.claimed_folder.checkpoints.all()
    start = f"the checkpoint of step {saved[-1].step}" if saved else "the start, as there is no checkpoint yet"
    return f"lost with the device; replay or continue in a new process, which trains again from {start}"


def _as_loaded(batches: Sequence[Batch], source: Source) -> Sequence[Batch]:
    """Fetches again any batch that the step changed in place. That is cheaper than copying every batch."""

    def versions(batch: Batch) -> list[int]:
        return [tensor._version for tensor in tensors(batch.data).values()]

    def original(batch: Batch) -> Batch:
        if not isinstance(source, IndexedSource) or batch.indices is None or not any(versions(batch)):
            return batch
        with sandbox(source.objects()):
            fresh = source.fetch(batch.indices, batch.epoch, batch.number)
        # A version counts in-place writes. A batch arrives from a worker at 0, so then every write is the step's.
        changed = source.loader.num_workers or versions(fresh) != versions(batch)
        return fresh if changed and fresh.error is None else batch

    return [original(batch) for batch in batches]


def _add_explanation(folder: Path, finding: Finding, incident: bundle.Incident, source: Source) -> None:
    with best_effort("The failure's folder could not be completed"):
        from trainkit.report.samples import save_samples

        bundle.add_finding(folder, finding)
        save_samples(folder, incident.batches, source.dataset, finding.samples, source.loader)
