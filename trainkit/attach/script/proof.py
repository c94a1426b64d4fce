"""Proves that a rebuilt step is the script's: it gives the script's own losses, and does so on other batches too."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainkit.attach.script import Refusal
from trainkit.attach.script.cuts import Cut, Trial, cuts_of
from trainkit.attach.script.flow import tensors_of
from trainkit.attach.script.recording import Recording
from trainkit.attach.script.replay import Replay
from trainkit.attach.script.rounds import Round
from trainkit.attach.script.templates import is_equal
from trainkit.attach.script.weights import weights_behind
from trainkit.data import batches, length, row_count
from trainkit.findings import first_line
from trainkit.parallel.norms import norms

_OTHER_BATCHES = 3
_SAMPLING = ("multinomial", "bernoulli", "normal")
_TOLERANCE, _TOLERANCE_ON_DEVICE = 1e-5, 2e-3  # an accelerator may add in any order


class Proof(NamedTuple):
    replay: Replay
    batches: int  # the different ones that it was shown on
    carries_state: bool  # from step to step, which preflight holds as it was at first


class _BatchUnused(Refusal):
    """The step may still make its own batches, and have the loader only to count them."""


def prove(rounds: Sequence[Round], recording: Recording) -> Proof:
    """The first cut that holds. One that needs nothing but the batch beats one that needs the script's state too."""
    refusals, carrying = list[Refusal](), list[Proof]()
    for cut in cuts_of(rounds, recording):
        try:
            proof = _prove(cut, Replay(cut, recording), recording)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        if proof.batches == 1 and any(isinstance(refusal, _BatchUnused) for refusal in refusals):
            continue
        if not proof.carries_state:
            return proof
        carrying.append(proof)
    if carrying:
        carrying[0].replay.start_from(carrying[0].replay.cut.trials[0])
        return carrying[0]
    raise (refusals or [Refusal("no lines of the script lead from a batch through the model to backward()")])[0]


def agree(wanted: Sequence[float], got: Sequence[float], on_cpu: bool) -> bool:
    tolerance = _TOLERANCE if on_cpu else _TOLERANCE_ON_DEVICE
    pairs = zip(wanted, got, strict=False)
    return len(wanted) == len(got) and all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b)) for a, b in pairs
    )


def mismatch(wanted: Sequence[float], got: Sequence[float]) -> str:
    return (
        f"{', '.join(f'{loss:.7g}' for loss in got)} where the script had {', '.join(f'{loss:.7g}' for loss in wanted)}"
    )


def distinct(trials: Sequence[Trial], most: int | None = None) -> list[Trial]:
    found: dict[int, list[Trial]] = {}
    for trial in trials:
        alike = found.setdefault(batches.digest(trial.batch), [])
        if sum(map(len, found.values())) != most and not any(is_equal(trial.batch, each.batch) for each in alike):
            alike.append(trial)
    return [trial for alike in found.values() for trial in alike]


def _prove(cut: Cut, replay: Replay, recording: Recording) -> Proof:
    base, *others = distinct(cut.trials, 1 + _OTHER_BATCHES)
    on_cpu = all(weight.device.type == "cpu" for weight in base.round.passes[0].weights)
    if is_recorded := cut.first_call is not None or cut.loader is None:
        _require_no_actions(base.round)

    # A layer that is built anew in each step has other weights each time.
    lasting = set(_weights_of(base)).intersection(_weights_of(cut.trials[-1]) if len(cut.trials) > 1 else ())

    def losses(trial: Trial, with_state: bool = False) -> list[float]:
        replay.start_from(trial, with_state)
        try:
            found = replay.losses(batches.clone(trial.batch), len(trial.round.passes), cut.body.function, trial)
        except Exception as error:
            raise Refusal(f"the step that was rebuilt raises {first_line(error)}, and the script's did not") from None
        reached = set(weights_behind(found))
        if any(isinstance(w, nn.Parameter) and w in lasting and w not in reached for w in _weights_of(trial)):
            raise Refusal("the script's loss reaches weights that the rebuilt one does not")
        return [loss.item() for loss in found]

    recording.first.restore()
    if not agree(base.round.losses, got := losses(base), on_cpu):
        raise Refusal(
            f"the step that was rebuilt gives the loss {mismatch(base.round.losses, got)}, so the script's depends on "
            "something that cannot be put back, such as a clock, a file or a generator of its own"
        )
    _require_backward(replay)
    carries_state = False
    # A late round, since a script may change its ways after a while. With one batch, any other round will do.
    for trial in (*others, *(last for last in cut.trials[1:][-1:] if not any(last is each for each in others))):
        try:
            is_exact = agree(trial.round.losses, losses(trial), on_cpu)
        except Refusal:  # the state may have another shape
            is_exact = False
        if not is_exact and not agree(trial.round.losses, got := losses(trial, with_state=True), on_cpu):
            raise Refusal(
                f"on a later batch the step that was rebuilt gives the loss {mismatch(trial.round.losses, got)}, so "
                "it does not get all that changes from step to step"
            )
        carries_state |= not is_exact
    if is_recorded:
        _require_free_batch(base.round, carries_state)
    if not others:
        _require_whole_data(cut, carries_state)
    elif not is_recorded and all(_ignores(replay, base, trial.batch) for trial in others):
        raise _BatchUnused("the batches do not vary: the step is the same whichever batch the loader has given")
    replay.start_from(base)
    return Proof(replay, 1 + len(others), carries_state)


def _require_backward(replay: Replay) -> None:
    """Or else preflight would blame the script for a backward that only the rebuilt step cannot take."""
    base = replay.cut.trials[0]
    for number in range(len(base.round.passes)):
        replay.start_from(base)
        try:
            replay.step_fn(number, number + 1, 1)(nn.Module(), batches.clone(base.batch)).backward()
        except Exception as error:
            raise Refusal(
                f"backward raises {first_line(error)} on the rebuilt step's loss, and not in the script"
            ) from None


def _ignores(replay: Replay, base: Trial, batch: Any) -> bool:
    """Whether the step learns the same from this batch. A last layer of zeros gives all the same loss, but no more."""

    def losses(data: Any) -> list[Tensor]:
        replay.start_from(base)
        return replay.losses(batches.clone(data), len(base.round.passes), replay.cut.body.function, base)

    def gradient_norms(data: Any) -> list[float]:
        loss = losses(data)[-1]
        return [norm.item() for norm in norms(torch.autograd.grad(loss, weights_behind([loss])))]

    with suppress(Exception):  # such as a reentrant checkpoint, which has no `grad`
        if agree(base.round.losses, [loss.item() for loss in losses(batch)], on_cpu=True):
            own = gradient_norms(base.batch)
            return any(own) and own == gradient_norms(batch)  # with no gradient, preflight will say why
    return False


def _weights_of(trial: Trial) -> list[Tensor]:
    return [weight for each in trial.round.passes for weight in each.weights]


def _require_free_batch(round: Round, carries_state: bool) -> None:
    """Recorded data makes a batch only if it is all that the model reads."""
    assert round.start is not None
    if carries_state and not tensors_of((round.start.call.args, round.start.call.kwargs)):
        raise Refusal("the model takes no tensor, so it reads its data by itself, and cannot be given another batch")


def _require_no_actions(round: Round) -> None:
    """Recorded data makes no batch if it answers what the model did."""
    assert round.start is not None
    events = (event for each in round.passes for event in each.events if event.tick >= round.start.tick)
    if any(event.takes_derived and event.site[1] in _SAMPLING for event in events):
        raise Refusal("the step samples actions from its model, and the rewards that were recorded fit no other ones")


def _require_whole_data(cut: Cut, carries_state: bool) -> None:
    """One batch for ever is right only if it is all that there is."""
    rows, steps = row_count(cut.trials[0].batch), len(cut.trials)
    if cut.loader is not None and (length(cut.loader) or 2) > 1:
        raise Refusal(f"the batches do not vary: the loader gave the same one in each of {steps} steps")
    if cut.loader is None and cut.whole_rows > 2 * rows:
        raise Refusal(f"the batches do not vary: each of {steps} steps took the same {rows} of {cut.whole_rows} rows")
    if carries_state and any(type(v.value) is int for v in cut.trials[0].spot.variables) and cut.loader is None:
        raise Refusal("the loss changes from step to step, but no batch that varies was found")
