"""Inputs that are constant, far too large or small, or scaled differently for validation."""

from __future__ import annotations

import numpy as np

from trainkit.analysis.arrays import Array
from trainkit.findings import Finding, Severity
from trainkit.findings.wording import listed
from trainkit.preflight.scan.survey import STAGE, Survey, files, or_skip, subject

# Initialisers assume inputs of about 1. Raw pixels are about 100, and pixels divided by 255 twice 0.002.
_LARGE, _TINY = 30.0, 3e-3
_LARGE_OUTPUT = 5.0
_EXTREME = 1000.0
_MISMATCH = 3.0
_ENOUGH = 16


def constant_inputs(survey: Survey) -> list[Finding]:
    count = len(survey.once)
    if count < _ENOUGH or len(set(survey.digests)) != 1 or survey.inputs != survey.roles.inputs:
        return []
    # Copies of one sample are a deliberate test. Different targets for one input cannot be met.
    varied = survey.targets is None or len(np.unique(survey.targets, axis=0)) > 1
    return [
        Finding(
            "constant-input",
            "warning" if varied else "info",
            STAGE,
            f"The input {listed(survey.inputs)} is constant: it is the same in all {count:,} samples.",
            where=survey.inputs,
            evidence={"distinct inputs": 1, "scanned": count},
            help="Check that __getitem__ uses its index, and that no cast or clamp wipes the values out.",
        )
    ]


def unscaled_inputs(survey: Survey) -> list[Finding]:
    found = (_unscaled(survey, name) or _extreme(survey, name) for name in survey.inputs)
    return [finding for finding in found if finding]


def _unscaled(survey: Survey, name: str) -> Finding | None:
    peaks, entry = _peaks(survey, name), survey.roles.entries.get(name)
    if entry is None and (survey.roles.traced or name not in survey.sketch.floats):
        return None
    values = survey.sketch.values(name).astype(np.float64)
    size, peak = float(np.median(np.sqrt(np.square(values).mean(1)))), float(np.median(peaks))
    # The data says what is typical, and the trace whether the model rescales it before its first layer.
    large = size > _LARGE and (entry is None or (entry.before > _LARGE / 2 and entry.after > _LARGE_OUTPUT))
    tiny = 0 < peak < 3 * _TINY and size < _TINY and (entry is None or entry.before < _TINY)
    if not (large or tiny):
        return None
    low, high = np.nanmin(_extents(survey, name)), np.nanmax(_extents(survey, name))
    message = f"The input {name} is not standardised: its values run from {low:.5g} to {high:.5g}"
    evidence: dict[str, object] = {"typical size": size, "threshold": _LARGE if large else _TINY}
    if large and survey.sketch.is_exact(name) and len(next(iter(survey.sketch.shapes[name]))) == 1:
        evidence["large columns"] = (np.median(np.abs(values), 0) > _LARGE).nonzero()[0][:16].tolist()
    severity: Severity = "info" if entry and entry.normalised else "warning"
    if entry is not None:
        message += f", and reach {entry.layer or 'the first layer'} at that scale"
        message += ", though a normalisation follows it" if entry.normalised else ""
    hint = "Subtract the training set's mean and divide by its deviation, for each column or channel."
    hint += " Was it divided by 255 twice?" if tiny else ""
    where = [name, *([entry.layer] if entry and entry.layer else [])]
    return Finding("unscaled-input", severity, STAGE, f"{message}.", where, evidence=evidence, help=hint)


def _extreme(survey: Survey, name: str) -> Finding | None:
    entry, peaks = survey.roles.entries.get(name), _peaks(survey, name)
    if len(peaks) < 100 or (entry is None and (survey.roles.traced or name not in survey.sketch.floats)):
        return None
    usual = float(np.quantile(peaks, 0.95))
    positions = (peaks > _EXTREME * max(usual, 1.0)).nonzero()[0]
    # A heavy tail has values all the way up. A sentinel such as -9999 stands alone.
    if not len(positions) or peaks[positions].min() < 100 * np.delete(peaks, positions).max():
        return None
    samples = survey.named(positions)
    return Finding(
        "extreme-sample",
        "warning" if entry is None or entry.direct else "info",
        STAGE,
        f"{name} reaches {peaks.max():.5g} in {subject(survey.source, samples, len(positions))}, "
        f"where other samples stay near {usual:.3g}.",
        where=[name, *files(survey.source, samples)],
        samples=samples,
        evidence={"times the 95th percentile": float(peaks.max()) / max(usual, 1.0), "threshold": _EXTREME},
        help=f"Look for a code that means 'missing', or for other units.{or_skip(survey.source, samples)}",
    )


def validation_scale(train: Survey, val: Survey) -> list[Finding]:
    for name in train.inputs:
        if name not in train.sketch.floats & val.sketch.floats or min(len(train.ids), len(val.ids)) < _ENOUGH:
            continue
        if min(survey.sketch.values(name).shape[1] for survey in (train, val)) < 4:
            continue
        spans = [np.diff(np.nan_to_num(_extents(survey, name)))[:, 0] for survey in (train, val)]
        small, large = sorted(spans, key=np.median)
        # Most samples of one split must lie beyond most of the other's, so that chance cannot do it.
        if np.median(large) > _MISMATCH * np.median(small) and np.quantile(large, 0.1) > np.quantile(small, 0.9):
            ours, theirs = (float(np.median(span)) for span in spans)
            return [
                Finding(
                    "validation-scale-differs",
                    "warning",
                    STAGE,
                    f"{name} is scaled differently for validation: a sample spans {theirs:.3g} there, "
                    f"and {ours:.3g} in training.",
                    where=[name],
                    evidence={"training span": ours, "validation span": theirs, "threshold ratio": _MISMATCH},
                    help="Normalise both splits in the same way, with the training set's statistics.",
                )
            ]
    return []


def _extents(survey: Survey, name: str) -> Array:
    extents = np.concatenate(survey.extents[name])
    return np.where(np.isfinite(extents), extents, np.nan)


def _peaks(survey: Survey, name: str) -> Array:
    return np.nan_to_num(np.abs(_extents(survey, name)).max(1))
