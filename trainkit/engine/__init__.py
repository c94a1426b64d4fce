"""What a step is made of: the user's program, its objective, the step itself and validation."""

from trainkit.engine.arguments import check_objective, make_program, materialise, open_source, unwrap
from trainkit.engine.errors import BadStep, LoadError, NonFiniteError
from trainkit.engine.objective import Objective, Outcome, split_target
from trainkit.engine.program import Phase, Program, numbered
from trainkit.engine.schedules import follows_validation, learning_rates, step_on_validation
from trainkit.engine.signals import StopSignals
from trainkit.engine.step import Step
from trainkit.engine.totals import Totals, to_floats
from trainkit.engine.validation import accuracy, evaluate, evaluating, validate

__all__ = [
    "BadStep",
    "LoadError",
    "NonFiniteError",
    "Objective",
    "Outcome",
    "Phase",
    "Program",
    "Step",
    "StopSignals",
    "Totals",
    "accuracy",
    "check_objective",
    "evaluate",
    "evaluating",
    "follows_validation",
    "learning_rates",
    "make_program",
    "materialise",
    "numbered",
    "open_source",
    "split_target",
    "step_on_validation",
    "to_floats",
    "unwrap",
    "validate",
]
