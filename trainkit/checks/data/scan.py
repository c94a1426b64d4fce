"""Runs the data scan, which shows the data to this package's other checks."""

from trainkit.findings import check
from trainkit.preflight import Lab, Results, whole_program
from trainkit.preflight.scan.scanner import Scan


@check("data scan", cost=1.5, needs_step=False, real_precision=True)
@whole_program
def scan_splits(lab: Lab) -> Results:
    term = lab.first.main if lab.sampled[0] else None
    lab.reset()
    classes = term.classes if term and term.has_labels else None
    scan = Scan(lab.step, classes, tolerate_bad=lab.config.on_failure == "skip")
    yield scan.run(lab.program.train, lab.program.vals, lab.budget.left)
    yield from scan.findings
