"""Holds many random programs to the laws of tests/laws, and prints each one that breaks a law.

python scripts/random_programs.py [--programs 1000] [--ranks 1] [--seed 0]
"""

import argparse
import io
import os
import random
import sys
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from laws.laws import check
from laws.parts import CHOICES, Spec


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options, broken = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    # Each is drawn afresh. Hypothesis would spend many of them on small changes to the one before.
    choose = random.Random(options.seed).choice
    for _ in range(options.programs):
        spec = Spec(**{part: choose(choices) for part, choices in CHOICES.items()}, ranks=options.ranks)
        try:
            with redirect_stdout(io.StringIO()):  # preflight's tables
                check(spec)
        except Exception:
            broken += 1
            print(spec, traceback.format_exc(limit=-3), sep="\n", flush=True)
    print(f"{options.programs - broken:,} of {options.programs:,} programs keep every law")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
