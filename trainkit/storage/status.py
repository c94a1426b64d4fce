"""status.json: how the latest attempt at training ended. A resumed run's other files cannot tell."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainkit.findings import Interrupted
from trainkit.storage import store
from trainkit.storage.history import read_lines
from trainkit.storage.run_folder import FINDINGS

STATUS = "status.json"


@contextmanager
def recorded(run_dir: Path, step: int, is_main: bool = True) -> Iterator[None]:
    """Wraps training that starts after `step` updates. A kill leaves the state at `training`."""
    attempt = {"from_step": step, "earlier_findings": sum(1 for _ in read_lines(run_dir / FINDINGS))}

    def write(state: str, **more: str) -> None:
        if is_main:
            with suppress(OSError):
                store.write_text(run_dir / STATUS, json.dumps({"state": state, **attempt, **more}))

    write("training")
    try:
        yield
    except (Interrupted, KeyboardInterrupt):
        write("interrupted")
        raise
    except Exception as error:
        write("failed", error=f"{type(error).__name__}: {error}")
        raise
    write("finished")
