"""All that needs a real GPU: the speed table, the tests, and every case in fp32, TF32 and bf16.

    python scripts/gpu.py [--minutes 9.5] [--workers N] [--out FOLDER] [--rehearse]

The speed table has the GPU to itself. The tests and the cases then share it, since their models are too small to fill
it. What is not done in time is stopped, and listed. It exits with 0 if all was done, the tests passed and no correct
program got a warning, with 2 if there is no GPU, and otherwise with 1.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
CASES = {path.stem: path.parent.name == "faults" for path in sorted(ROOT.glob("tests/cases/**/*.py"))}  # is it a fault?
PRECISIONS = ("fp32", "tf32", "bf16")
CASES_A_JOB = 8  # each job pays for importing torch and starting CUDA
BYTES_A_WORKER = 2 << 30  # of the GPU's memory
MOST_WORKERS = 16  # they slow each other, and the checks have a budget of time
SPEED_SHARE = 0.35  # of the time
VERDICT = re.compile(r"^(\w+) +\d+ +(preflight|training|MISSED|clean|ALARM) ", re.MULTILINE)


@dataclass
class Job:
    log: Path
    arguments: Sequence[str]  # for Python
    code: int | None = None  # None if it was stopped, or never began

    def run(self, deadline: float) -> None:
        with self.log.open("w") as log:
            if time.monotonic() >= deadline:
                return
            command = [sys.executable, *self.arguments]
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
            try:
                self.code = process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                pass
            finally:
                if self.code is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its loaders' workers
                    process.wait()

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def ending(self) -> str:
        return {None: "OUT OF TIME", 0: "done"}.get(self.code, "FAILED") + f", see {self.log}"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="stop whatever still runs after this long")
    parser.add_argument("--workers", type=int, help="processes that share the GPU; by default as many as fit")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="a folder for each job's output")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, with two cases")
    options = parser.parse_args()
    if options.minutes <= 0 or (options.workers is not None and options.workers < 1):
        parser.error("--minutes and --workers must be positive")
    return options


def workers_that_fit(has_gpu: bool) -> int:
    cores = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    return max(1, min(cores, torch.cuda.mem_get_info()[0] // BYTES_A_WORKER)) if has_gpu else cores


def case_jobs(out: Path, names: Sequence[str]) -> list[tuple[str, Job]]:
    """The precisions take turns, so that each has got as far if time runs out."""
    count, jobs = -(-len(names) // CASES_A_JOB), []
    for part in range(count):
        for precision in PRECISIONS:
            arguments = ["scripts/score.py", "--precision", precision, *names[part::count]]
            jobs.append((precision, Job(out / f"cases-{precision}-{part}.txt", arguments)))
    return jobs


def score(names: Sequence[str], outputs: Iterable[str]) -> tuple[str, bool]:
    """A summary of what score.py printed, and whether every program ran and none had a false alarm."""
    broken, correct = dict[str, str](), dict[str, str]()
    for name, verdict in (found for output in outputs for found in VERDICT.findall(output)):
        if name in names:  # score.py also takes a name as a part of a longer one
            (correct if verdict in ("clean", "ALARM") else broken)[name] = verdict
    lists = {
        "missed": [name for name, verdict in broken.items() if verdict == "MISSED"],
        "FALSE ALARMS": [name for name, verdict in correct.items() if verdict == "ALARM"],
        "NOT RUN": [name for name in names if name not in correct or (CASES[name] and name not in broken)],
    }
    named, alarms = len(broken) - len(lists["missed"]), len(lists["FALSE ALARMS"])
    lines = [f"{named} of {len(broken)} causes named, {alarms} of {len(correct)} correct programs with a warning"]
    lines += [f"  {label}: {', '.join(sorted(found))}" for label, found in lists.items() if found]
    return "\n".join(lines), not alarms and not lists["NOT RUN"]


def main() -> int:
    options, started = parse(), time.monotonic()
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        title, models = "A REHEARSAL on the CPU, which says nothing of a GPU", ["mlp"]
        names = ["added_rows_labelled_minus_one", "mixup_label_smoothing"]
    elif torch.cuda.is_available():
        title, models, names = torch.cuda.get_device_name(), ["mlp", "resnet18", "gpt2"], list(CASES)
    else:
        message = f"There is no GPU that torch {torch.__version__} can use, so nothing was run."
        print(f"{message} To try this script on the CPU, pass --rehearse.", file=sys.stderr)
        return 2
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    out, seconds = options.out.resolve(), 60 * options.minutes
    out.mkdir(parents=True, exist_ok=True)
    print(f"{title}; torch {torch.__version__}", flush=True)

    contenders = ["--only", "Trainer", "DebugTrainer", "--rounds", "2"]
    speed = Job(out / "speed.txt", ["scripts/speed.py", "--models", *models, *contenders])
    speed.run(started + SPEED_SHARE * seconds)
    print(f"\nSpeed: {speed.ending}\n{speed.output}", flush=True)

    tests = Job(out / "tests.txt", ["-m", "pytest", "--quiet", "-m", "gpu", "tests/test_gpu.py"])
    cases = case_jobs(out, names)
    with ThreadPoolExecutor(options.workers or workers_that_fit(not options.rehearse)) as pool:
        list(pool.map(lambda job: job.run(started + seconds), [tests, *(job for _, job in cases)]))
    print(f"Tests: {tests.ending}\n{''.join(tests.output.splitlines()[-1:])}\n")
    is_sound = speed.code == tests.code == 0
    for precision in PRECISIONS:
        summary, passed = score(names, (job.output for own, job in cases if own == precision))
        print(f"Cases in {precision}: {summary}")
        is_sound &= passed
    verdict = "passed" if is_sound else "FAILED"
    print(f"\n{title}: {verdict} in {time.monotonic() - started:.0f} s. The logs are in {out}")
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
