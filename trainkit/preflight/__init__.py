"""The machinery that runs the checks, and all of it that a check needs."""

from trainkit.preflight.budget import OutOfTime
from trainkit.preflight.fitting import Fit, Goal, fit
from trainkit.preflight.influence import changed, few_rows, side_by_side
from trainkit.preflight.lab import LONGEST_WARM_UP, Lab
from trainkit.preflight.results import Note, Results, in_stage
from trainkit.preflight.sampling import Row, Sampler
from trainkit.preflight.scan.plan import is_reshuffled, plain_sampler
from trainkit.preflight.scan.reading import keeps_rows
from trainkit.preflight.scan.survey import Survey, files, in_order, or_skip, split_name, subject
from trainkit.preflight.scan.suspects import Suspects
from trainkit.preflight.scan.unloadable import misshapen

__all__ = [
    "LONGEST_WARM_UP",
    "Fit",
    "Goal",
    "Lab",
    "Note",
    "OutOfTime",
    "Results",
    "Row",
    "Sampler",
    "Survey",
    "Suspects",
    "changed",
    "few_rows",
    "files",
    "fit",
    "in_order",
    "in_stage",
    "is_reshuffled",
    "keeps_rows",
    "misshapen",
    "or_skip",
    "plain_sampler",
    "side_by_side",
    "split_name",
    "subject",
]
