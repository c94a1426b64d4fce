"""Finds the batch of a loop that has no DataLoader: the data that reaches the model and the loss, and that changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from trainkit.attach.script.calls import Call, Site, Slot
from trainkit.attach.script.flow import Datum, Flow
from trainkit.attach.script.frames import Spot
from trainkit.attach.script.rounds import Round
from trainkit.attach.script.templates import Part, is_equal


class Use(NamedTuple):
    """An argument of one call, which is the same in every round."""

    site: Site
    occurrence: int
    slot: Slot


@dataclass
class Fields:
    parts: dict[str, Part]  # by the fields' names
    uses: dict[Use, str]
    variables: dict[str, str]  # those of the script that hold a field, with its name
    batches: list[tuple[Round, dict[str, Any]]]
    whole_rows: int

    def covers(self, call: Call) -> bool:
        """Whether all tensors that this first call of a round takes are fields."""
        tensors = [slot for slot, value in call.slots() if not isinstance(value, int | float | str | None)]
        return all(Use(call.site, 0, slot) in self.uses for slot in tensors)


def find_fields(rounds: Sequence[Round], spot: Spot, flow: Flow, weights: Iterable[Tensor]) -> Fields | None:
    trained = set(map(flow.known, weights))
    seen = [{use: datum for use, datum in _uses_in(each).items() if datum not in trained} for each in rounds]
    base, start = seen[0], rounds[0].start
    assert start is not None

    def varies(use: Use) -> bool:
        others = (each[use] for each in seen[1:] if use in each and each[use] is not base[use])
        return any(other.value is not None and not is_equal(other.value, base[use].value) for other in others)

    rows = next(filter(None, (_rows(datum) for datum in base.values())), 0)
    # What the rows are picked from is no field, though it changes when it is shuffled or refilled for each epoch.
    picks = (datum for datum in base.values() if _rows(datum) == rows and datum.rows_of_whole >= 2 * rows > 0)
    wholes = {parent for datum in picks for parent in datum.parents}
    first_uses = _pick(base, start.tick, lambda use: base[use] not in wholes and varies(use))
    # Where nothing changes, as in training on all the data at once, it is what has a row for each sample.
    first_uses = first_uses or _pick(base, start.tick, lambda use: _rows(base[use]) == rows > 0)
    held = {datum: name for name, value in spot.locals.items() if (datum := flow.known(value)) in first_uses}
    # A view of a variable that is a field follows it, as `x[:, :-1]` does.
    first_uses = {d: use for d, use in first_uses.items() if d in held or d.base not in held}
    if not first_uses:
        return None
    names: dict[Datum, str] = {}
    for datum, use in first_uses.items():
        name = held.get(datum) or (use.slot[0] if isinstance(use.slot[0], str) else _role(use, start.call.site))
        names[datum] = name if name not in names.values() else f"{name} {len(names) + 1}"
    batches = [
        (each, {names[datum]: uses[use].value for datum, use in first_uses.items()})
        for each, uses in zip(rounds, seen, strict=True)
        if all(use in uses and uses[use].value is not None for use in first_uses.values())
    ]
    return Fields(
        {name: Part((name,), getattr(d.value, "device", None), d.requires_grad) for d, name in names.items()},
        {use: names[datum] for use, datum in base.items() if datum in names},
        {name: names[datum] for name, value in spot.locals.items() if (datum := flow.known(value)) in names},
        batches,
        seen[-1].get(next(iter(first_uses.values())), Datum()).rows_of_whole,
    )


def _uses_in(round: Round) -> dict[Use, Datum]:
    assert round.start is not None
    counts, found = Counter[Site](), dict[Use, Datum]()
    for event in (event for each in round.passes for event in each.events if event.tick >= round.start.tick):
        found |= {Use(event.site, counts[event.site], slot): datum for slot, datum in event.data.items()}
        counts[event.site] += 1
    return found


def _pick(uses: dict[Use, Datum], tick: int, is_field: Callable[[Use], bool]) -> dict[Datum, Use]:
    """Each field with its first use. What the step computes from a field is none: it will be computed again."""
    fields: dict[Datum, Use] = {}
    follows: set[Datum] = set()
    for use, datum in uses.items():
        if datum.value is None or datum in follows:
            continue
        if datum.made >= tick and not follows.isdisjoint(datum.parents):
            follows.add(datum)
        elif is_field(use):
            fields[datum] = use
            follows.add(datum)
    return fields


def _rows(datum: Datum) -> int:
    return len(datum.value) if isinstance(datum.value, Tensor) and datum.value.ndim else 0


def _role(use: Use, first_call: Site) -> str:
    return "input" if use.site == first_call else "target"
