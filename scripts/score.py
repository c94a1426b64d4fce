"""Scores the checks on tests/cases: the faults whose cause is named, and the false alarms.

python scripts/score.py [--seeds 0 1 2] [--precision bf16] [--preflight-only] [--show] [name or set ...]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from checks import scoring


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these sets, and the cases whose name contains one of these")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--precision", choices=scoring.PRECISIONS, default="fp32", help="tf32: fp32 with TF32 on")
    parser.add_argument("--budget", type=float, help="checks.budget, for a slow or busy machine")
    parser.add_argument("--preflight-only", action="store_true", help="do not train")
    parser.add_argument("--show", action="store_true", help="print every stage and finding")
    parser.add_argument("--only", choices=["broken", "correct"], help="leave out the other kind of program")
    parser.add_argument("--cases", type=Path, help="a folder of other cases, with faults/ and healthy/ in it")
    return parser.parse_args()


def main() -> int:
    options = parse()
    if options.cases:
        scoring.PATHS = {path.stem: path for path in sorted(options.cases.resolve().glob("*/*.py"))}
    names = [
        name
        for name in scoring.PATHS
        if not options.names or any(part in name or part == scoring.set_of(name) for part in options.names)
    ]
    faults = [name for name in names if scoring.PATHS[name].parent.name == "faults"]
    programs = [(name, True) for name in faults if options.only != "correct"]
    programs += [(name, False) for name in names if options.only != "broken"]
    budget = {"checks": {"budget": options.budget}} if options.budget else {}
    counts: dict[tuple[str, int], Counter[str]] = {}
    print(f"{'case':48} {'seed':>4}  {'outcome':9} {'CPU s':>5}  warnings and errors")
    for name, broken in programs:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder, scoring.computing_in(options.precision) as settings:
                outcome = scoring.run(name, broken, seed, Path(folder), not options.preflight_only, **settings | budget)
            verdict = (outcome.when_named() or "MISSED") if broken else "ALARM" if outcome.alarms else "clean"
            counts.setdefault((scoring.set_of(name), seed), Counter())[verdict] += 1
            if options.show:
                print(outcome.text())
            print(f"{name:48} {seed:4}  {verdict:9} {outcome.seconds:5.1f}  {outcome.codes()}", flush=True)

    print(f"\n{'set':10} {'seed':>4}  {'cause named':>12}  {'in preflight':>12}  {'false alarms':>12}")
    for (group, seed), count in counts.items():
        named, correct = count["preflight"] + count["training"], count["ALARM"] + count["clean"]
        broken = named + count["MISSED"]
        cells = (f"{named} of {broken}", f"{count['preflight']} of {broken}", f"{count['ALARM']} of {correct}")
        print(f"{group:10} {seed:4}  " + "  ".join(f"{cell:>12}" for cell in cells))
    return int(any(count["ALARM"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
