"""Explains the script's crash: as a failed step if its lines can be run again, and else from its traceback."""

import ast
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import nn

from trainkit.analysis.fields import describe
from trainkit.analysis.places import Locator, Place, is_scripts
from trainkit.analysis.sandbox import sandbox, step_objects
from trainkit.attach.script import Refusal, parts, source
from trainkit.attach.script.cuts import Cut, cuts_of
from trainkit.attach.script.fetches import Fetch
from trainkit.attach.script.frames import Spot, position_of, site_of, users_place
from trainkit.attach.script.rebuilding import Rebuilt
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.replay import Replay
from trainkit.attach.script.rounds import Pass, Round
from trainkit.attach.script.statements import read_first
from trainkit.attach.script.trainers import FrameworkRun
from trainkit.checks.optimization.verify import STATE_NOT_DETACHED
from trainkit.config import Config
from trainkit.data import Batch, IndexedSource, tensors_in
from trainkit.engine import Objective, Phase, Program, Step, open_source
from trainkit.failure.attempt import Attempt
from trainkit.failure.exceptions import EXCEPTION, OUT_OF_MEMORY, is_out_of_memory
from trainkit.failure.explain import explain
from trainkit.findings import FAILED_STEP, Finding, best_effort, first_line, listed, share_samples
from trainkit.parallel.ranks import Ranks
from trainkit.parallel.strategy import Strategy

_SURE = (NameError, AttributeError, TypeError, ImportError)  # no shortened epoch causes these


def is_scripts_own(error: Exception, recording: Recording, diverted: Collection[str]) -> bool:
    """Not if the check may have caused it: by ending an epoch early, by undoing the updates, or by diverting a file."""
    if isinstance(error, OSError) and any(os.path.basename(path) in str(error) for path in diverted):
        return False
    if not recording.passes:
        return True
    fetches, raised = recording.arrivals.fetches, recording.raised
    if fetches and not fetches[-1].reading.has_ended:  # in the middle of an epoch or a validation
        return fetches[-1].error is error or not (isinstance(error, OSError) and diverted)
    if recording.progress.has_cut:
        return isinstance(error, _SURE) and not isinstance(error, UnboundLocalError) and "NoneType" not in str(error)
    in_step = raised is not None and raised.error is error and raised.in_step
    # An assertion may be that the loss has fallen.
    return in_step or not (isinstance(error, AssertionError) or (isinstance(error, OSError) and diverted))


def explain_crash(
    error: Exception, recording: Recording, framework: FrameworkRun | None, config: Config
) -> list[Finding]:
    plain, found = _from_traceback(error, recording), []
    fetch = next((fetch for fetch in recording.arrivals.fetches if fetch.error is error), None)
    with best_effort("The crash could not be run again"):
        if fetch is not None:
            found = _in_loader(error, fetch, config)
        elif framework is not None:
            found = _in_framework(error, recording, framework, config)
        elif not is_out_of_memory(error):
            found = _in_step(error, plain, recording, config)
    with best_effort("The operation that raised could not be run again"):
        found = found or _in_operation(error, plain, recording, config)
    return [replace(each, where=each.where or plain.where) for each in found or [plain]]


def merged(crashes: list[Finding], others: list[Finding]) -> tuple[list[Finding], list[Finding]]:
    """The crashes whose cause preflight has not found too, and its findings with what the rest add to them."""
    new, findings = [], list(others)
    for crashed in crashes:
        twin = next((number for number, cause in enumerate(findings) if _is_twin(crashed, cause)), None)
        if twin is None:
            new.append(crashed)
        else:
            cause = findings[twin]
            where = list(dict.fromkeys([*cause.where, *crashed.where]))
            findings[twin] = replace(cause, where=where, evidence=crashed.evidence | cause.evidence)
    return new, findings


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Outermost first."""
    return list(traceback.walk_tb(error.__traceback__))


def _explain_batch(error: Exception, step: Step, batch: Batch, validating: bool = False) -> Finding | None:
    """None unless the step fails on this batch as the script did."""
    with sandbox(step_objects(step)) as snapshot:
        failure = Attempt(step, snapshot.restore, validating)([batch], update=True)
        if failure is None or not _is_same(error, failure.error):
            return None
        return explain(step, [batch], step.program.train, snapshot.restore, validating)


def _from_traceback(error: Exception, recording: Recording) -> Finding:
    frames = frames_of(error)
    modules = (frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name == "forward")
    model = next((module for module in modules if isinstance(module, nn.Module)), nn.Module())
    place = Locator(model).place(reversed(frames))
    if isinstance(error, SyntaxError) and error.filename:
        place = Place(None, error.filename, error.lineno or 0)
    evidence = {"line": place.source}
    if (raised := recording.raised) is not None and raised.error is error and raised.operation:
        inputs = tensors_in((raised.again.args, raised.again.keywords)) if raised.again else []
        evidence |= {"operation": raised.operation, "inputs": "\n".join(map(describe, inputs[:3]))}
    evidence = {name: value for name, value in evidence.items() if value}
    when = f"After backward pass {len(recording.passes)}" if recording.passes else "Before its first backward pass"
    code = OUT_OF_MEMORY if is_out_of_memory(error) else EXCEPTION
    message = f"{when}, the script raised {first_line(error)}"
    return code.finding(
        message, place.where(), evidence=evidence, help="Mend the line that raised, or what it was given."
    )


def _as_batch(step: Step, data: Any, indices: Any) -> Batch:
    train = step.program.train
    if not isinstance(train, IndexedSource) or indices is None:
        return Batch(0, 0, None, data)
    return Batch(0, 0, list(map(_plain, indices)) if train.order.batched else [indices], data)


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _step_of(work: Callable[[], Any], fetch: Fetch, config: Config) -> Step:
    """A step on this fetch's loader that has no model, and does only `work`."""
    ranks = Ranks(torch.device("cpu"))
    train = open_source(parts.plain(fetch.reading.loader), ranks, config.seed or 0, "train")
    objective = Objective(None, lambda model, batch: work(), "no", ranks.device)
    phase = Phase(objective, [parts.StandIn([torch.zeros(1)])])
    return Step(Program(nn.Module(), [phase], train), config, Strategy(ranks))


def _in_loader(error: Exception, fetch: Fetch, config: Config) -> list[Finding]:
    step = _step_of(lambda: torch.zeros((), requires_grad=True), fetch, config)
    if not isinstance(train := step.program.train, IndexedSource):
        return []
    batch = train.fetch(_as_batch(step, None, fetch.indices).indices or [])
    return list(filter(None, [_explain_batch(error, step, batch)]))


def _in_operation(error: Exception, plain: Finding, recording: Recording, config: Config) -> list[Finding]:
    """Outside the step, as in a validation, the one operation still shows a label or an index that is out of range."""
    if (raised := recording.raised) is None or raised.error is not error or raised.again is None:
        return []
    found = []
    for fetch in () if is_out_of_memory(error) else recording.arrivals.fetches:  # a trainer may have read ahead
        step = _step_of(raised.again, fetch, config)
        finding = _explain_batch(error, step, _as_batch(step, fetch.data, fetch.indices), raised.validating)
        if finding is not None and finding.code not in FAILED_STEP and finding.samples:
            fields = [place for place in finding.where if place.startswith("batch")]
            found = [replace(finding, where=[*fields, *plain.where], evidence=finding.evidence | plain.evidence)]
    return found


def _in_framework(error: Exception, recording: Recording, framework: FrameworkRun, config: Config) -> list[Finding]:
    with framework.adapted(config) as adapted:
        # The trainer may have read ahead, so the batch that failed is one of the last.
        batches = [_as_batch(adapted.step, fetch.data, fetch.indices) for fetch in recording.arrivals.fetches]
        found = (_explain_batch(error, adapted.step, batch) for batch in batches)
        return list(filter(None, [next(filter(None, found), None)]))


def _in_step(error: Exception, plain: Finding, recording: Recording, config: Config) -> list[Finding]:
    if recording.passes and (kept := _kept_graph(error, recording.passes[-1], plain)):
        return [kept]
    recording.first.find_objects()
    crashed = Round([recording.unfinished(list(_spots(error.__traceback__))[::-1])])
    for cut in cuts_of([crashed], recording):
        if recording.passes and not _is_training(cut, recording):
            continue
        rebuilt, trial = Rebuilt(Replay(cut, recording), [crashed], recording, config), cut.trials[0]
        if finding := _explain_batch(error, rebuilt.step, _as_batch(rebuilt.step, trial.batch, trial.indices)):
            causes = []
            with suppress(Refusal):  # this stage knows causes that no traceback shows, such as a cut in the graph
                causes = rebuilt.preflight(("verify_step",)).findings if finding.code in FAILED_STEP else []
            causes = [cause for cause in causes if cause.severity == "error" and cause.code not in FAILED_STEP]
            return [*causes, replace(finding, where=list(dict.fromkeys([*finding.where, *plain.where[-1:]])))]
    return []


def _is_training(cut: Cut, recording: Recording) -> bool:
    """Whether these lines are those of the steps so far, and not of a validation."""
    code, lines = cut.trials[0].spot.code, cut.body.statements
    spots = (spot for each in recording.passes for spot in each.spots if spot.code is code)
    return any(source.holds(statement, spot.line) for spot in spots for statement in lines)


def _spots(trace: TracebackType | None) -> Iterator[Spot]:
    while trace is not None:
        frame = trace.tb_frame
        if is_scripts(frame.f_code.co_filename):
            yield Spot(id(frame), frame.f_code, frame.f_globals, position_of(frame, trace.tb_lasti), [])
        trace = trace.tb_next


def _is_twin(crashed: Finding, cause: Finding) -> bool:
    has_code = cause.code == crashed.code and cause.code not in FAILED_STEP
    return cause.severity == "error" and (has_code or cause.message == crashed.message or share_samples(crashed, cause))


def _is_same(error: Exception, again: Exception) -> bool:
    return first_line(error).partition(": ")[2] == first_line(again).partition(": ")[2]


def _kept_graph(error: Exception, last: Pass, plain: Finding) -> Finding | None:
    """Blames the variables that had the last step's graph, and that the next step reads before it assigns them."""
    signs = ("backward through the graph a second time", "modified by an inplace operation")
    is_next_step = site_of(list(_spots(error.__traceback__))[::-1]) == last.site
    if not is_next_step or not any(sign in str(error) for sign in signs):
        return None
    kept: dict[str, None] = {}
    for spot in last.spots:
        loops = source.loops_at(spot.code, spot.line)
        block = loops[-1].body if loops else source.statements_of(spot.code)
        read, stored = read_first(block) if loops else set(), _attributes_stored_first(block)
        with_graph = (variable for variable in spot.variables if variable.has_graph)
        carried = (v for v in with_graph if (v.name in read if v.namespace is None else v.name not in stored))
        kept |= dict.fromkeys(variable.name for variable in carried)
    if not kept:
        return None
    return STATE_NOT_DETACHED.finding(
        f"{listed(kept)} is kept from one batch to the next without being detached, so the second backward pass runs "
        "into the graph of the first.",
        [*kept, *users_place(last.start.spots if last.start else ()).where(), *plain.where],
        evidence={"error": first_line(error).partition(". ")[0]},
        help="Store it as tensor.detach(), which keeps the values and drops their history.",
    )


def _attributes_stored_first(block: list[ast.stmt]) -> set[str]:
    """Such as `self.loss`, which has a graph, but takes it into no later step."""
    nodes = [node for node in source.nodes_in(block) if isinstance(node, ast.Attribute)]
    first = {node.attr: node for node in sorted(nodes, key=lambda n: (-n.lineno, isinstance(n.ctx, ast.Load)))}
    return {name for name, node in first.items() if isinstance(node.ctx, ast.Store)}
