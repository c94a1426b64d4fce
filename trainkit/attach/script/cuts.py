"""Where to cut the step out of the script's loop: just after the loader's batch arrives, or else at the model."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from trainkit.attach.script import source
from trainkit.attach.script.calls import Site
from trainkit.attach.script.fields import Fields, Use, find_fields
from trainkit.attach.script.frames import Spot, Variable
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.rounds import Arrival, Randomness, Round
from trainkit.attach.script.statements import ARGUMENTS, KEYWORDS, Body, call_at
from trainkit.attach.script.templates import Mixed, Part, is_equal, parts_of
from trainkit.data import tensors


class Trial(NamedTuple):
    """One recorded round, as a cut sees it."""

    round: Round
    spot: Spot  # where it begins, with the variables
    randomness: Randomness
    batch: Any
    indices: Any = None


@dataclass
class Cut:
    body: Body
    trials: list[Trial]  # the step starts from the variables of the first
    loader: DataLoader[Any] | None  # with none, the trials' batches are all the data
    templates: dict[str, Part | Mixed]  # the variables that get a part of the batch
    substitutes: dict[Use, Part] = field(default_factory=dict)  # and the arguments of calls that do
    first_call: Site | None = None  # before which the statements only make a batch that is not used
    whole_rows: int = 0  # of the tensor that the script picks its batch from, if it does


def cuts_of(rounds: Sequence[Round], recording: Recording) -> Iterator[Cut]:
    """The likelier first. The first round may differ from the others, so the second is tried as the base too."""
    for skipped in range(2 if len(rounds) > 2 else 1):
        if cut := _at_loader(rounds[skipped:]):
            yield cut
    for skipped in range(2 if len(rounds) > 2 else 1):
        if cut := _at_model(rounds[skipped:], recording):
            yield cut
    if cut := _at_variables(rounds):
        yield cut


def _at_loader(rounds: Sequence[Round]) -> Cut | None:
    arrivals = [(each, arrival) for each in rounds if (arrival := _arrival_in(each))]
    # A batch that serves several passes, whole or in pieces, is not the step's.
    if len(arrivals) < len(rounds):
        return None
    # What a loop does at step 0 and then only now and then, such as validating, is no part of its step.
    calls = [each.passes[-1].tick - arrival.tick for each, arrival in arrivals]
    if len(arrivals) > 2 and calls[0] > calls[1] == calls[2]:
        rounds, arrivals = rounds[1:], arrivals[1:]
    first = arrivals[0][1]
    trials = [Trial(each, a.spot, a.randomness, a.fetch.data, a.fetch.indices) for each, a in arrivals]
    return Cut(Body(first.spot, _ends(rounds[0], first.spot)), trials, first.fetch.reading.loader, first.templates)


def _arrival_in(round: Round) -> Arrival | None:
    """That of the innermost frame which is still there at each backward."""
    arrivals = round.passes[0].arrivals
    for spot in round.passes[0].spots:
        arrival = next((arrival for arrival in arrivals if spot.same_frame_in([arrival.spot])), None)
        if arrival is not None and arrival.spot.line <= spot.line and _lasts(arrival.spot, round):
            return arrival
    return None


def _at_model(rounds: Sequence[Round], recording: Recording) -> Cut | None:
    start = rounds[0].start
    if start is None or (spot := _start_in(rounds[0])) is None:
        return None
    rounds = [each for each in rounds if each.start and each.start.call.site == start.call.site and _start_in(each)]
    if (fields := find_fields(rounds, spot, recording.flow, recording.first.trained)) is None:
        return None
    # In `model(*next_batch())` the batch is ours to give, and the script's data must not be used up for nothing.
    call = call_at(source.statements_at(spot.code, spot.line), spot) if spot is start.spots[0] else None
    makes_batch = call is not None and any(map(_has_call, (*call.args, *call.keywords)))
    is_fixed = makes_batch and start.call.module is not None and fields.covers(start.call)
    given = (
        [Variable(None, ARGUMENTS, start.call.args), Variable(None, KEYWORDS, start.call.kwargs)] if is_fixed else []
    )
    trials = []
    for each, batch in fields.batches:
        own = _start_in(each)
        assert each.start is not None and own is not None
        trials.append(Trial(each, own._replace(variables=own.variables + given), each.start.randomness, batch))
    parts = fields.parts
    loader = None
    body = Body(spot, _ends(rounds[0], spot), is_fixed)
    if not _holds_a_size(body, trials[0]) and (found := _in_loader(fields, trials)) is not None:
        loader, paths, trials = found
        parts = {name: part._replace(path=paths[name]) for name, part in parts.items()}
    return Cut(
        body,
        trials,
        loader,
        {variable: parts[name] for variable, name in fields.variables.items()},
        {use: parts[name] for use, name in fields.uses.items()},
        start.call.site,
        fields.whole_rows,
    )


def _at_variables(rounds: Sequence[Round]) -> Cut | None:
    """For a model that a solver calls as often as it sees fit: the batch is the tensors that the lines read."""
    starts = [(each, spot, each.start.randomness) for each in rounds if each.start and (spot := _start_in(each))]
    if not starts:
        return None
    base, spot, _ = starts[0]
    starts = [start for start in starts if start[1].position == spot.position]
    body = Body(spot, _ends(base, spot))
    read = (v for v in spot.variables if v.namespace is None and v.name in body.inputs and not v.is_state)
    data = {v.name: v.value for v in read if type(v.value) is Tensor and not v.value.requires_grad}
    names = [name for name in data if not all(is_equal(data[name], own.locals.get(name)) for _, own, _ in starts)]
    trials = [Trial(each, own, drawn, {name: own.locals.get(name) for name in names}) for each, own, drawn in starts]
    return Cut(body, trials, None, {name: Part((name,), data[name].device) for name in names}) if names else None


def _start_in(round: Round) -> Spot | None:
    spots = round.start.spots if round.start else []
    lasting = [spot for spot in spots if _lasts(spot, round)]
    if round.passes[-1].site:
        return next(iter(lasting), None)
    # A crash does not show where backward would have been.
    return next((spot for spot in lasting if _may_call_backward(spot)), None)


def _lasts(spot: Spot, round: Round) -> bool:
    has_source = bool(source.statements_of(spot.code))
    ends = [spot.same_frame_in(each.spots) for each in round.passes]
    return has_source and all(ends) and (bool(round.passes[-1].site) or _crashed_in_step(spot, ends[-1]))


def _crashed_in_step(spot: Spot, crash: Spot | None) -> bool:
    """Whether it crashed in the loop that the spot is in, or in a function with none. Nothing else may be run again."""
    loops = source.loops_at(spot.code, spot.line)
    if crash is None or loops:
        return crash is not None and source.holds(loops[-1], crash.line)
    has_loop = any(isinstance(node, source.LOOPS) for node in source.nodes_in(source.statements_of(spot.code)))
    return spot.code.co_name != "<module>" and not has_loop


def _may_call_backward(spot: Spot) -> bool:
    return "backward" in spot.code.co_names


def _ends(round: Round, spot: Spot) -> list[int]:
    return [end.line for each in round.passes if each.site and (end := spot.same_frame_in(each.spots))]


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


def _holds_a_size(body: Body, trial: Trial) -> bool:
    """Whether the step may read a size that was taken from its first batch, and would be wrong for another."""
    sizes = {size for tensor in tensors(trial.batch).values() for size in tensor.shape if size > 1}
    names = body.inputs
    if loops := source.loops_at(trial.spot.code, trial.spot.line):  # a setting from before them may only happen to fit
        used = (node for node in ast.walk(loops[0]) if isinstance(node, ast.Name))
        names = names & {name.id for name in used if isinstance(name.ctx, ast.Store)}
    return any(type(value) is int and value in sizes for name, value in trial.spot.locals.items() if name in names)


def _in_loader(fields: Fields, trials: list[Trial]) -> tuple[DataLoader[Any], dict[str, Any], list[Trial]] | None:
    """If every field is a part of what one DataLoader gave, preflight can have the loader, and name its samples."""
    start = trials[0].round.start
    for latest in reversed(start.fetches if start else ()):
        parts = list(parts_of(latest.data))
        paths = {}
        for name in fields.parts:
            matching = (path for path, part in parts if _all_hold(trials, latest.reading.loader, name, path))
            paths[name] = next(matching, None)
        if None not in paths.values():
            fetched = [(trial, _fetch_of(trial, latest.reading.loader, paths)) for trial in trials]
            own = [trial._replace(batch=fetch.data, indices=fetch.indices) for trial, fetch in fetched if fetch]
            if len(own) == len(trials):
                return latest.reading.loader, paths, own
    return None


def _all_hold(trials: list[Trial], loader: DataLoader[Any], name: str, path: Any) -> bool:
    return all(_fetch_of(trial, loader, {name: path}) for trial in trials[:3])


def _fetch_of(trial: Trial, loader: DataLoader[Any], paths: dict[str, Any]) -> Any:
    for fetch in reversed(trial.round.start.fetches if trial.round.start else ()):
        parts = dict(parts_of(fetch.data))
        has_all = all(path in parts and is_equal(parts[path], trial.batch[name]) for name, path in paths.items())
        if fetch.reading.loader.dataset is loader.dataset and has_all:
            return fetch
    return None
