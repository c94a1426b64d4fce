"""Scores the checks on tests/cases: the faults whose cause is named, and the false alarms.

python scripts/score.py [--seeds 0 1 2] [--preflight-only] [--show] [name ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from checks import scoring


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only the cases whose name contains one of these")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--preflight-only", action="store_true", help="do not train")
    parser.add_argument("--show", action="store_true", help="print every stage and finding")
    options = parser.parse_args()

    def chosen(names):
        return [name for name in names if not options.names or any(part in name for part in options.names)]

    def run(name, broken, seed):
        with tempfile.TemporaryDirectory() as folder:
            outcome = scoring.run(name, broken, seed, Path(folder), train=not options.preflight_only)
        if options.show:
            print(outcome.text())
        return outcome

    faults, named, early = (
        chosen(scoring.FAULTS),
        dict.fromkeys(options.seeds, 0),
        dict.fromkeys(options.seeds, 0),
    )
    print(f"{'fault':40} {'seed':>4}  {'named':9} {'CPU s':>5}  warnings and errors")
    for name in faults:
        for seed in options.seeds:
            outcome = run(name, True, seed)
            when = outcome.when_named()
            named[seed] += when is not None
            early[seed] += when == "preflight"
            print(
                f"{name:40} {seed:4}  {when or 'MISSED':9} {outcome.seconds:5.1f}  {outcome.codes()}",
                flush=True,
            )

    correct, alarms = chosen([*scoring.FAULTS, *scoring.HEALTHY]), dict.fromkeys(options.seeds, 0)
    print(f"\n{'correct program':40} {'seed':>4}  {'':9} {'CPU s':>5}  warnings and errors")
    for name in correct:
        for seed in options.seeds:
            outcome = run(name, False, seed)
            alarms[seed] += bool(outcome.alarms)
            verdict = "ALARM" if outcome.alarms else "clean"
            print(f"{name:40} {seed:4}  {verdict:9} {outcome.seconds:5.1f}  {outcome.codes()}", flush=True)

    print(f"\n{'seed':>4}  {'cause named':>12}  {'in preflight':>12}  {'false alarms':>12}")
    for seed in options.seeds:
        counts = (named[seed], len(faults)), (early[seed], len(faults)), (alarms[seed], len(correct))
        print(f"{seed:4}  " + "  ".join(f"{f'{count} of {total}':>12}" for count, total in counts))
    return int(any(alarms.values()) or any(count < len(faults) - scoring.MOST_MISSED for count in named.values()))


if __name__ == "__main__":
    sys.exit(main())
