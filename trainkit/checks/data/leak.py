"""A column of the input that is the target itself."""

import numpy as np

from trainkit.findings import Code, check
from trainkit.preflight import Results, Survey

_MIN_SAMPLES = 64
_MIN_CORRELATION = 1 - 1e-7  # a correlation that leaves room for rounding alone


TARGET_IN_INPUT = Code(
    "target-in-input",
    severity="warning",
    stage="data scan",
    means="a column of a table, or the last step of a sequence, is the target itself.",
    measured="a correlation of 1, up to rounding, over 64 samples or more. A rescaled copy of a real-valued target is "
    "`info`.",
    fix="drop the column. In a forecast, end the window before the target.",
    limits="a toy task may be to copy a column.",
)


@check("data scan", reads="training")
def leaked_target(survey: Survey) -> Results:
    sketch, targets = survey.sketch, survey.targets
    if targets is None or survey.target is None or targets.shape[1] != 1 or sketch.size < _MIN_SAMPLES:
        return
    target = targets[: sketch.size, 0]
    if not np.isfinite(target).all() or (target != np.median(target)).sum() < _MIN_SAMPLES / 4:
        return
    for name in sorted(sketch.floats):
        shape = sketch.exact_shape(name)
        if len(shape) not in (1, 2):  # neither a table nor a sequence
            continue
        values = sketch.values(name).astype(np.float64)
        varying = (np.ptp(values, axis=0) > 0).nonzero()[0]
        # With three columns or fewer, copying one may well be the task.
        # In a sequence only the last step counts: recalling an earlier one is a task in its own right.
        columns = varying[varying >= values.shape[1] - shape[-1]] if len(varying) > 3 else ()
        for column in columns:
            if (correlation := abs(float(np.corrcoef(values[:, column], target)[0, 1]))) >= _MIN_CORRELATION:
                # A rescaled copy of a real-valued target is also what a noiseless toy problem looks like.
                certain = survey.labels is not None or np.allclose(values[:, column], target, rtol=1e-6)
                place = f"{name}[:, {'-1, ' * (len(shape) - 1)}{column % shape[-1]}]"
                yield TARGET_IN_INPUT.finding(
                    f"The target leaks into the input: {place} is a copy of {survey.target.field}.",
                    [name, survey.target.field],
                    severity="warning" if certain else "info",
                    evidence={"correlation": correlation, "threshold": _MIN_CORRELATION, "compared": sketch.size},
                    help="Drop that column. In a forecast, end the window before the target.",
                )
                return
