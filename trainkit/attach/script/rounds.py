"""What a recording holds: backward passes, and the rounds of the script's loop that they make up."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainkit.attach.script.calls import Call
from trainkit.attach.script.fetches import Fetch
from trainkit.attach.script.flow import Event
from trainkit.attach.script.frames import Position, Spot, site_of
from trainkit.data import generator_state, set_generator_state


class Randomness:
    """The state of the global generators."""

    def __init__(self) -> None:
        shared = [torch.default_generator, random._inst, np.random.mtrand._rand]
        shared += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._states = [(generator, generator_state(generator)) for generator in shared]

    def restore(self) -> None:
        for generator, state in self._states:
            set_generator_state(generator, state)


class Arrival(NamedTuple):
    """A frame just after it got a batch from a DataLoader."""

    tick: int
    spot: Spot
    randomness: Randomness
    fetch: Fetch  # with a copy of the data
    templates: dict[str, Any]  # for each variable that holds some of the batch, which parts and how


class Start(NamedTuple):
    """The first call of a computation with the weights."""

    number: int  # of its bit in the Flow's origins
    tick: int
    call: Call
    spots: list[Spot]
    randomness: Randomness
    fetches: tuple[Fetch, ...]  # the latest


@dataclass
class Pass:
    """One call of backward. What takes memory is there only for the first few."""

    site: tuple[Position, ...]
    epoch: int  # how many times the training loader has been begun
    ticks: Mapping[Any, float]  # each scheduler's count
    in_closure: bool
    cleared: bool = True  # whether it began with no gradients
    loss: float = 0.0
    tick: int = 0
    randomness: Randomness | None = None  # after the fetch or the pass before it
    by_hand: bool = False  # whether weights then changed with no optimizer
    in_trainkit: bool = False
    spots: list[Spot] = field(default_factory=list)
    start: Start | None = None
    arrivals: list[Arrival] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    modes: dict[nn.Module, bool] = field(default_factory=dict)
    called: list[nn.Module] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    autocast: dict[str, torch.dtype] = field(default_factory=dict)  # by the type of device
    stepped: list[Optimizer] = field(default_factory=list)  # before the next pass


class Round(NamedTuple):
    """Once round the innermost loop. Mostly that is one pass, and for a GAN two or three."""

    passes: list[Pass]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(each.site for each in self.passes)

    @property
    def start(self) -> Start | None:
        return min((each.start for each in self.passes if each.start), key=lambda start: start.tick, default=None)

    @property
    def losses(self) -> list[float]:
        return [each.loss for each in self.passes]

    def shares_weights_with(self, other: "Round") -> bool:
        """One loop may train several models in turn."""
        return self is other or not set(self.passes[0].weights).isdisjoint(other.passes[0].weights)

    @property
    def modes(self) -> dict[nn.Module, bool]:
        return {module: mode for each in reversed(self.passes) for module, mode in each.modes.items()}


def rounds_of(passes: Sequence[Pass]) -> list[Round]:
    """A round begins whenever the loop's first backward comes again. A trial pass before the loop is left out."""
    counts = Counter(each.site for each in passes)
    lead = next((each.site for each in passes if counts[each.site] > 1), passes[0].site if passes else None)
    rounds: list[Round] = []
    leads = {lead}
    for each in passes:
        if rounds and _begins_again(rounds[-1].passes[0], each):  # as when only every fourth pass is to synchronise
            leads.add(each.site)
        if each.site in leads:
            rounds.append(Round([]))
        if rounds:
            rounds[-1].passes.append(each)
    return rounds


def _begins_again(first: Pass, later: Pass) -> bool:
    """Whether a later pass has its own batch from the same line, or makes the same first call anew."""
    if first.start is None or later.start is None or later.start is first.start:
        return False
    fetched = {arrival.spot.position for arrival in first.arrivals} & {each.spot.position for each in later.arrivals}
    return bool(fetched) or site_of(first.start.spots) == site_of(later.start.spots)


def fullest(rounds: Sequence[Round]) -> list[Round]:
    """Those that do the most, as when a generator is trained only in every fifth. The last may be unfinished."""
    counts = Counter(each.shape for each in rounds if each.passes[-1].spots)
    shape = max(counts, key=lambda shape: (counts[shape] > 1, len(shape), counts[shape]), default=None)
    alike = [each for each in rounds if each.shape == shape and each.passes[-1].spots]
    return [each for each in alike if each.shares_weights_with(alike[0])]
