"""Under FSDP, two batches of one step that call different blocks."""

from contextlib import ExitStack, suppress
from functools import partial
from itertools import combinations, zip_longest
from typing import Any

from trainkit.data import Batch
from trainkit.findings import check
from trainkit.parallel.fsdp.errors import blocks_differ
from trainkit.preflight import Lab, Results

_MOST_BATCHES = 8


@check("verify_step")
def check_blocks(lab: Lab) -> Results:
    if not lab.whole.blocks:
        return
    ranks, by_turn = lab.program.train.ranks.size, dict[int, list[tuple[Batch, list[str]]]]()
    for batch in _first_batches(lab, ranks):
        with suppress(Exception):  # a pass that fails is another check's to explain
            by_turn.setdefault(batch.number // ranks, []).append((batch, _calls(lab, batch)))
    for (first, ours), (second, theirs) in (pair for turn in by_turn.values() for pair in combinations(turn, 2)):
        for one, other in (pair for pair in zip_longest(ours, theirs) if pair[0] != pair[1]):
            yield blocks_differ(
                f"Batches {first.number} and {second.number} go to different ranks in one step, and where the first "
                f"calls {one or 'no more blocks'}, the second calls {other or 'no more blocks'}.",
                [path for path in (one, other) if path],
            )
            return


def _first_batches(lab: Lab, ranks: int) -> list[Batch]:
    """A stream gives only this rank's. Each is then also run with the next rank's random numbers."""
    found = [batch for batch in lab.sampler.first(_MOST_BATCHES) if batch.error is None]
    if any(batch.number % ranks for batch in found):
        return found
    return [batch._replace(number=batch.number + rank) for batch in found[: _MOST_BATCHES // 2] for rank in (0, 1)]


def _calls(lab: Lab, batch: Batch) -> list[str]:
    """The blocks in the order of their calls."""
    calls: list[str] = []

    def note(path: str, *_: Any) -> None:
        calls.append(path)

    with lab.budget.spend(f"forward{lab.prefix}", lab.sampler.size(batch)), ExitStack() as hooks:
        lab.reset()
        lab.lead_up([batch])
        for path, block in lab.whole.blocks.items():
            hooks.enter_context(block.register_forward_pre_hook(partial(note, path)))
        lab.step.forward(batch.copy())
    return calls
