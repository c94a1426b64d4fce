"""Places a graph's nodes in rows, top to bottom, with its main path straight and its branches beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from trainkit.tools.graph import Edge

_GAP = 8.0  # on each side of a node or a lane


@dataclass
class Layout:
    rows: list[int]  # of each node
    xs: dict[int, float] = field(default_factory=dict)  # of each node's centre
    lanes: dict[int, float] = field(default_factory=dict)  # by source: where its longer edges run down


def place(widths: Sequence[float], edges: Sequence[Edge]) -> Layout:
    sources = [[edge.source for edge in edges if edge.target == node] for node in range(len(widths))]
    targets = [[edge.target for edge in edges if edge.source == node] for node in range(len(widths))]
    layout = Layout(_rows(sources, targets))
    rows, xs = layout.rows, layout.xs
    taken: dict[int, list[tuple[float, float]]] = {}  # by row, the left and right ends of what is there

    while len(xs) < len(widths):
        chain = _longest_chain([node for node in range(len(widths)) if node not in xs], sources, rows)
        # A branch also keeps the way free below it, for the edge on which it rejoins.
        end, width = chain[-1], max(widths[node] for node in chain)
        below = range(rows[end] + 1, max((rows[node] for node in targets[end]), default=0))
        needs = {rows[node]: width for node in chain} | dict.fromkeys(below, 0.0)
        neighbours = [xs[node] for node in sources[chain[0]] + targets[end] if node in xs]
        x = _claim(taken, needs, fmean(neighbours or [0.0]))
        xs.update(dict.fromkeys(chain, x))
        if below:
            layout.lanes[end] = x
    spans = {node: range(rows[node] + 1, max(rows[t] for t in after)) for node, after in enumerate(targets) if after}
    for node in sorted(spans, key=lambda node: len(spans[node])):  # short ones inside, so that they nest
        if spans[node] and node not in layout.lanes:
            layout.lanes[node] = _claim(taken, dict.fromkeys(spans[node], 0.0), xs[node])
    return layout


def _rows(sources: list[list[int]], targets: list[list[int]]) -> list[int]:
    rows: list[int] = []
    movable: list[bool] = []  # an input or a parameter, and all that follows from it alone
    for before in sources:
        rows.append(max((rows[node] + 1 for node in before), default=0))
        movable.append(all(movable[node] and len(targets[node]) == 1 for node in before))
    # Those move down to just above their first use.
    for node in reversed(range(len(rows))):
        if movable[node] and targets[node]:
            rows[node] = min(rows[target] for target in targets[node]) - 1
    return rows


def _longest_chain(free: list[int], sources: list[list[int]], rows: list[int]) -> list[int]:
    """The longest path through free nodes that skips no row."""
    chains: dict[int, list[int]] = {}
    for node in free:
        above = [chains[source] for source in sources[node] if source in chains and rows[source] == rows[node] - 1]
        chains[node] = [*max(above, key=len, default=[]), node]
    return max(chains.values(), key=len)


def _claim(taken: dict[int, list[tuple[float, float]]], widths: dict[int, float], preferred_x: float) -> float:
    """Takes the free x nearest to `preferred_x`, with the given width in each row."""
    blocked = [
        (left - width / 2 - _GAP, right + width / 2 + _GAP)
        for row, width in widths.items()
        for left, right in taken.get(row, ())
    ]
    options = sorted(
        {preferred_x, *(end for span in blocked for end in span)}, key=lambda x: (round(abs(x - preferred_x)), -x)
    )
    x = next(x for x in options if not any(left < x < right for left, right in blocked))
    for row, width in widths.items():
        taken.setdefault(row, []).append((x - width / 2 - _GAP, x + width / 2 + _GAP))
    return x
