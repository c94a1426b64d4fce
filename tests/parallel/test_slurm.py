"""When configs/launch/slurm.sbatch asks for a requeue. Short shell scripts stand in for Slurm's commands."""

import os
import subprocess
from pathlib import Path

import pytest
from processes import TIMEOUT

SCRIPT = Path(__file__).parents[2] / "configs/launch/slurm.sbatch"
COMMANDS = {
    "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> requests',
    "scancel": 'echo "$@" > signalled',
    "squeue": "cat job-state",
    "srun": """
        run=runs/slurm-7
        save() { mkdir "$run/checkpoints/step-00000020"; }
        state() { echo "{\\"state\\": \\"$1\\", \\"from_step\\": 10}" > "$run/status.json"; }
        warn() { kill -USR1 $PPID; for _ in $(seq 3000); do [ -s signalled ] && return; sleep 0.01; done; exit 99; }
        cancel() { echo COMPLETING > job-state; kill -TERM $PPID; }
        eval "$ATTEMPT"
    """,
}


@pytest.mark.parametrize(
    ("attempt", "requeued", "code"),
    [
        pytest.param("warn; save; state interrupted; exit 1", True, 1, id="time limit"),
        pytest.param("state training; save; warn; exit 137", True, 137, id="killed in the last save"),
        pytest.param("save; state finished", False, 0, id="finished"),
        pytest.param("warn; save; state finished; exit 1", False, 0, id="finished just in time"),
        pytest.param("exit 2", False, 2, id="crash at the start"),
        pytest.param("warn; exit 1", False, 1, id="no progress before the limit"),
        pytest.param("save; warn; state failed; exit 1", False, 1, id="failure at the limit"),
        pytest.param("cancel; save; state interrupted; exit 1", False, 1, id="scancel"),
        pytest.param("save; state interrupted; exit 1", False, 1, id="scancel of the step"),
        pytest.param("warn; cancel; save; state interrupted; exit 1", False, 1, id="scancel in the last save"),
        pytest.param("warn; save; echo COMPLETING > job-state; exit 1", False, 1, id="scancel whose signal is late"),
    ],
)
def test_only_a_job_that_ran_out_of_time_and_got_further_is_requeued(attempt, requeued, code):
    Path("runs/slurm-7/checkpoints/step-00000010").mkdir(parents=True)
    Path("runs/slurm-7/status.json").write_text('{"state": "interrupted"}')  # from the attempt before
    Path("job-state").write_text("RUNNING\n")
    for name, body in COMMANDS.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "ATTEMPT": attempt}
    assert subprocess.run(["bash", SCRIPT, "recipe=shapes"], env=env, timeout=TIMEOUT, check=False).returncode == code
    assert [path.read_text() for path in Path().glob("requests")] == ["requeue 7\n"] * requeued
