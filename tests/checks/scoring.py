"""Runs the programs in tests/cases and marks the findings. The tests and scripts/score.py share it."""

import importlib.util
import logging
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from trainkit import DebugTrainer, Report, TrainingFailure
from trainkit.findings.terminal import render_report

CASES = Path(__file__).parent.parent / "cases"
HEALTHY = sorted(path.stem for path in (CASES / "healthy").glob("*.py"))
MOST_MISSED = 2

# The code whose message states each case's CAUSE. Model-labelled.
FAULTS = {
    "added_rows_labelled_minus_one": "label-out-of-range",
    "argmax_before_loss": "graph-cut",
    "class_sorted_without_shuffle": "sorted-by-class",
    "copy_pasted_norm_leaves_others_unused": "unused-parameters",
    "decoder_without_causal_mask": "sees-the-future",
    "deep_plain_convnet_vanishes": "signal-vanishes",
    "embedding_resized_after_optimizer": "stale-optimizer",
    "epoch_schedule_stepped_per_batch": "schedule-decays-early",
    "every_target_ignored": "all-targets-ignored",
    "files_and_labels_in_different_order": "no-signal",
    "functional_dropout_stays_on": "dropout-in-eval",
    "hard_coded_batch_size": "short-last-batch",
    "layers_in_plain_list": "unregistered-layer",
    "meters_keep_the_graph": "graph-growing",
    "mse_column_against_vector": "loss-broadcasts",
    "pairwise_distance_sqrt_of_zero": "non-finite-gradient",
    "random_backbone_left_frozen": "frozen-at-init",
    "raw_clinical_features": "unscaled-input",
    "recurrent_state_not_detached": "state-not-detached",
    "relu_on_logits": "activation-on-logits",
    "silent_clip_peak_normalised": "non-finite-sample",
    "softmax_before_cross_entropy": "activation-twice",
    "tied_head_inherits_unit_init": "first-loss-too-high",
    "transformer_learning_rate_too_high": "learning-rate-too-high",
    "validation_overlaps_training": "validation-overlap",
    "view_instead_of_transpose": "samples-mixed",
    "weight_decay_far_too_large": "weight-decay-too-high",
    "workers_share_augmentation_rng": "augmentation-repeats",
}


@dataclass
class Outcome:
    name: str
    report: Report
    alarms: list  # the warnings and errors of the whole run
    seconds: float  # of CPU time, in preflight
    trainer: DebugTrainer

    def when_named(self):
        """ "preflight", "training", or None if no finding has both the cause and one of the places."""
        places = load(self.name).WHERE
        for finding in self.alarms:
            named = [*finding.where, *map(str, finding.samples)]
            if finding.code == FAULTS[self.name] and (not places or any(p in n for p in places for n in named)):
                return "preflight" if finding in self.report.findings else "training"
        return None

    def codes(self):
        return ", ".join(finding.code for finding in self.alarms)

    def text(self):
        later = [finding for finding in self.alarms if finding not in self.report.findings]
        return render_report(Report(self.report.stages, self.report.findings + later)).plain


def load(name):
    if f"case_{name}" not in sys.modules:
        spec = importlib.util.spec_from_file_location(f"case_{name}", next(CASES.glob(f"*/{name}.py")))
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[f"case_{name}"]


def arguments(name, broken, seed, folder):
    case = load(name)
    config = {"max_steps": case.STEPS, "seed": seed, "run_dir": str(folder), "report": False, "verbose": 0}
    return {**(case.build(broken) if name in FAULTS else case.build()), "config": config}


def run(name, broken, seed, folder, train=True):
    logging.getLogger("trainkit").addHandler(_SILENCE)
    try:
        trainer = DebugTrainer(**arguments(name, broken, seed, folder))
        started = time.process_time()
        report = trainer.preflight()
        seconds, failures = time.process_time() - started, []
        if train and report.ok:
            try:
                trainer.fit()
            except TrainingFailure as failure:
                failures = [finding for finding in failure.findings if finding not in trainer.findings]
    finally:
        logging.getLogger("trainkit").removeHandler(_SILENCE)
    alarms = [finding for finding in (*trainer.findings, *failures) if finding.severity != "info"]
    return Outcome(name, report, alarms, seconds, trainer)


_SILENCE = logging.NullHandler()
