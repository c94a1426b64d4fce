"""What a step is made of: the user's program, its objective, the step itself and validation."""

from trainkit.engine.arguments import make_program, materialise, open_source, open_validation, unwrap
from trainkit.engine.errors import BadStep, LoadError, NonFiniteError
from trainkit.engine.modes import evaluation_weights
from trainkit.engine.objective import Objective, Outcome, split_target
from trainkit.engine.phases import check_objective
from trainkit.engine.program import Phase, Program, numbered
from trainkit.engine.ranges import checked_ranges
from trainkit.engine.schedules import Schedules, learning_rates, optimizer_of, plateau_in
from trainkit.engine.signals import StopSignals, stop_requested
from trainkit.engine.step import Step
from trainkit.engine.tally import Measured
from trainkit.engine.totals import Totals, to_floats
from trainkit.engine.validation import accuracy, evaluate, evaluating, validate

__all__ = [
    "BadStep",
    "LoadError",
    "Measured",
    "NonFiniteError",
    "Objective",
    "Outcome",
    "Phase",
    "Program",
    "Schedules",
    "Step",
    "StopSignals",
    "Totals",
    "accuracy",
    "check_objective",
    "checked_ranges",
    "evaluate",
    "evaluating",
    "evaluation_weights",
    "learning_rates",
    "make_program",
    "materialise",
    "numbered",
    "open_source",
    "open_validation",
    "optimizer_of",
    "plateau_in",
    "split_target",
    "stop_requested",
    "to_floats",
    "unwrap",
    "validate",
]
