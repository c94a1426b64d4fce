"""Reports a run that died with no chance to save, from its in-flight records."""

import re
import shutil
from pathlib import Path

from trainkit.analysis.places import is_users, short_path
from trainkit.failure import folders
from trainkit.findings import Code, Finding
from trainkit.storage.session import Session

_DOING = {"load": "loading a batch", "step": "computing", "validation": "validating", "save": "saving"}


KILLED = Code(
    "killed",
    severity="info",
    stage="failure",
    means="an earlier attempt died with no chance to save, as by SIGKILL or a segmentation fault. It is always `info`.",
    measured="each rank keeps its step, phase and samples in `in-flight/`, and removes the record on a normal "
    "exit. A resume or a replay finds it. After a crash, the finding also has the reason and your line.",
    fix="resume. If it dies at the same step again, replay the run, and look at `samples` and at memory.",
    limits="the samples were in flight, but a kill from outside has nothing to do with them.",
)


def finding(run_dir: Path) -> Finding | None:
    records = folders.in_flight(run_dir)
    if not records:
        return None
    first = records[0]
    reason, where = _crash(folders.stacks_file(run_dir, first["rank"]))
    ranks = f" on rank {', '.join(str(record['rank']) for record in records)}" if first["ranks"] > 1 else ""
    doing = _DOING.get(first["phase"], "between steps")
    return KILLED.finding(
        f"The run was killed{ranks} at step {first['step']}, while {doing}{reason}.",
        where,
        [index for record in records for batch in record["samples"] or () for index in batch or ()],
        step=first["step"],
        evidence={"in flight": f"batch {first['batch']} of epoch {first['epoch'] + 1}"},
        rank=first["rank"],
    )


def report_earlier_kill(session: Session) -> None:
    """Call this before training, which overwrites the in-flight records of the attempt that was killed."""
    if found := finding(session.run_dir):
        session.journal.report(found)
    shutil.rmtree(session.run_dir / folders.IN_FLIGHT, ignore_errors=True)


def _crash(stacks: Path) -> tuple[str, list[str]]:
    """The reason and the user's line, where faulthandler had time to write them."""
    text = stacks.read_text(errors="replace") if stacks.exists() else ""
    crash = re.search(r"Fatal Python error: (.+)\n(?s:.*?)Current thread((?s:.*))", text)
    if crash is None:
        return "", []
    frames = re.findall(r'File "(.+)", line (\d+)', crash[2])
    return f": {crash[1]}", [f"{short_path(file)}:{line}" for file, line in frames if is_users(file)][:1]
