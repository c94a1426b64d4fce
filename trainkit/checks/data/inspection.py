"""Batch inspection: the fields, the labels, and the batches that an epoch reaches only at its end."""

import itertools
from collections import Counter
from dataclasses import asdict, replace

from trainkit.analysis.fields import describe, measure_fields
from trainkit.analysis.observation import LabelError, Observation
from trainkit.data import Batch, class_names, tensors
from trainkit.engine import NonFiniteError
from trainkit.failure.exceptions import LABEL_OUT_OF_RANGE
from trainkit.findings import Code, Finding, check, listed
from trainkit.preflight import (
    Lab,
    Note,
    Results,
    Sampler,
    batches_per_update,
    named_by_loader,
    passes_beside,
    passes_validation,
    whole_program,
)

_MAX_CLASSES = 1000  # beyond which they are a vocabulary, and counts from a few batches say nothing


NO_BATCHES = Code(
    "no-batches",
    severity="error",
    stage="batch inspection",
    means="`train_loader` gives no batches.",
    measured="the first epoch has none.",
    fix="see whether the dataset is empty, or smaller than one batch with `drop_last=True`.",
    limits="never: there is nothing to train on.",
)


@check("batch inspection", cost=1)
@whole_program
def inspect_fields(lab: Lab) -> Results:
    if not lab.sampled[0]:
        lab.blocker = "there are no batches"
        yield NO_BATCHES.finding(
            "train_loader gives no batches.",
            help="Is the dataset empty, or smaller than one batch with drop_last=True?",
        )
    elif (batch := lab.first.batch).error is None:
        shown = [describe(tensor).partition(" from ")[0] for tensor in tensors(batch.data).values()]
        yield Note(listed(shown), {"fields": [asdict(field) for field in measure_fields(batch.data)]})


@check("batch inspection", cost=1)
def check_labels(lab: Lab) -> Results:
    for trace in lab.passes:
        if isinstance(trace.error, LabelError):
            finding = explain_pass(lab, trace, trace.error)
            yield lab.downgrade_if_skipped(finding) if lab.observations else finding
            break
    terms = [term for trace in lab.observations if (term := trace.main) and term.has_labels]
    if terms and terms[0].labeller.fields and terms[0].classes <= _MAX_CLASSES:
        counts = Counter(label for term in terms for label in term.target[term.counted].tolist())
        names = class_names(lab.program.train.dataset)
        if not len(names) == len(set(names)) == terms[0].classes:
            names = [str(label) for label in range(terms[0].classes)]
        yield Note(
            f"{len(counts)} of {terms[0].classes} classes in {len(terms)} batches",
            {"class_counts": {name: counts[label] for label, name in enumerate(names)}},
        )


@check("batch inspection", cost=1)
@whole_program
def check_other_batches(lab: Lab) -> Results:
    """Reports a batch that fails while others work. If all fail, verify_step explains why."""
    for trace in lab.passes if all(phase.observations for phase in lab.phases) else ():
        if trace.error is not None and not isinstance(trace.error, LabelError):
            yield lab.downgrade_if_skipped(lab.explain_failure([trace.batch], trace.error))
            return


@check("batch inspection", cost=1, real_precision=True)
@whole_program
def check_last_batch(lab: Lab) -> Results:
    last = lab.sampled[1]
    if last is None or not lab.observations:
        return
    if (error := lab.attempt([last])) is None:
        yield Note(f"the last batch of {lab.sampler.size(last)} works")
    elif not _is_carried(lab, last, error) and lab.attempt([lab.first.batch]) is None:
        finding = lab.downgrade_if_skipped(lab.explain_failure([last], error))
        reached = not (lab.total_steps and lab.steps_per_epoch) or lab.total_steps >= lab.steps_per_epoch
        yield finding if reached else replace(finding, severity="warning")


def _is_carried(lab: Lab, last: Batch, error: Exception) -> bool:
    """Whether it only lacks targets, and shares its update with other batches."""
    is_alone = (lab.program.train.batches_per_epoch() or 0) % batches_per_update(lab.step) == 1
    lab.reset()
    return isinstance(error, NonFiniteError) and not is_alone and passes_beside(lab.scratch, last, lab.first.batch)


@check("batch inspection", cost=1, real_precision=True)
@whole_program
def check_validation_batches(lab: Lab) -> Results:
    if not all(phase.observations for phase in lab.phases):
        return
    for prefix, source in lab.program.vals.items():
        lab.step.val = source
        first, last = Sampler(source).spread(1)
        batches = [*first, *([last] if last and lab.config.val_batches is None else [])]
        for batch, phase in itertools.product(batches, lab.phases):
            trace = phase.observe(batch, in_eval=True)
            if isinstance(trace.error, NonFiniteError) and passes_validation(lab.step, batch, source):
                continue  # it has no targets, and adds nothing
            if trace.error is not None:
                finding = explain_pass(phase, trace, trace.error, validating=True)
                yield named_by_loader(lab.downgrade_if_skipped(finding), prefix)
                break


def explain_pass(lab: Lab, trace: Observation, error: Exception, validating: bool = False) -> Finding:
    """Why a traced forward pass failed. A bad label was caught ahead of the loss, and needs no second run."""
    if not isinstance(error, LabelError):
        return lab.explain_failure([trace.batch], error, validating=validating)
    term, indices = error.term, trace.batch.indices or []
    samples = indices if len(indices) == 1 else []
    if len(indices) > 1 and error.outside.numel() % len(indices) == 0:
        samples = list(itertools.compress(indices, error.outside.reshape(len(indices), -1).any(1)))
    layer = term.predictor.nearest_layer()
    labels = listed(map(str, term.target[error.outside].unique().tolist()))
    return LABEL_OUT_OF_RANGE.finding(
        f"A {'validation ' if validating else ''}batch has label {labels}, "
        f"but the model's {term.classes} outputs allow 0 to {term.classes - 1}.",
        [*sorted(term.labeller.fields), *(layer.place.where() if layer else []), *term.op.place.where()],
        samples,
        help="Number the classes from 0, or give the last layer an output for each.",
    )
