"""Draws a graph twice: as a matplotlib figure, and as lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from trainkit.findings import printable
from trainkit.tools.graph import Edge, Node
from trainkit.tools.layout import Layout, place
from trainkit.tools.result import shapes_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TEXT_COLOUR, _MUTED_COLOUR, _EDGE_COLOUR = "#1f2328", "#59636e", "#8c959f"
_COLOURS = {  # fill and border
    "input": ("#dafbe1", "#4ac26b"),
    "output": ("#dafbe1", "#4ac26b"),
    "parameter": ("#fff8c5", "#d4a72c"),
    "weights": ("#ddf4ff", "#54aeff"),  # a layer with parameters
    "layer": ("#f6f8fa", "#afb8c1"),
    "block": ("#fbefff", "#c297ff"),
    "repeat": ("#fbefff", "#c297ff"),
    "operation": ("#ffffff", "#afb8c1"),
}
# Lengths are in points.
_TITLE_FONT, _SMALL_FONT, _PADDING, _MARGIN = 9.0, 7.0, 9.0, 14.0
_TALL_BOX, _SHORT_BOX, _ROW_GAP = 30.0, 19.0, 20.0
_MAX_TEXT_LENGTH = 44  # characters


def figure(nodes: Sequence[Node], edges: Sequence[Edge]) -> Figure:
    from matplotlib.figure import Figure

    texts = [_texts(node) for node in nodes]
    widths = [_width(*text) for text in texts]
    layers = [width for node, width in zip(nodes, widths, strict=True) if node.role in ("layer", "block")]
    common_width = max(layers, default=0.0)  # boxes of one width are easier to read
    widths = [max(width, common_width) if _is_tall(node) else width for node, width in zip(nodes, widths, strict=True)]
    layout = place(widths, edges)
    heights = [_TALL_BOX if _is_tall(node) else _SHORT_BOX for node in nodes]
    bands = _row_bounds(layout.rows, heights)
    ends = [x + side * widths[node] / 2 for node, x in layout.xs.items() for side in (-1, 1)]
    ends += layout.lanes.values()
    left, right, bottom = min(ends) - _MARGIN, max(ends) + _MARGIN, bands[-1][1] + _MARGIN

    result = Figure(figsize=((right - left) / 72, bottom / 72), facecolor="white")  # 72 points an inch
    axes = result.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, 0))
    axes.set_axis_off()
    boxes = [
        (layout.xs[index], sum(bands[layout.rows[index]]) / 2, widths[index], heights[index])
        for index in range(len(nodes))
    ]
    _draw_edges(axes, edges, layout, boxes, bands)
    for node, text, box in zip(nodes, texts, boxes, strict=True):
        _draw_node(axes, node, text, *box)
    return result


def _is_tall(node: Node) -> bool:
    return node.role in ("layer", "block", "repeat")


def _texts(node: Node) -> tuple[str, str, str, str]:
    """Top left, top right, bottom left and bottom right."""
    weights = _parameters_text(node.parameters) if node.parameters else ""
    return _clipped(node.label), shapes_text(node.shapes, 2), _clipped(node.path), weights


def _clipped(text: str) -> str:
    text, half = printable(text).replace("\n", "\\n"), _MAX_TEXT_LENGTH // 2
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _parameters_text(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.1f}{'kMB'[power - 1]} params" if power else f"{count} params"


def _width(title: str, shapes: str, path: str, weights: str) -> float:
    from matplotlib import font_manager, textpath

    def measure(text: str, size: float, weight: Any = "normal") -> float:
        font = font_manager.FontProperties(family="DejaVu Sans", size=size, weight=weight)
        return textpath.text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]

    upper = measure(title, _TITLE_FONT, "bold" if path else "normal") + measure(shapes, _SMALL_FONT + 0.5)
    return 1.08 * max(upper, measure(path + weights, _SMALL_FONT)) + 3 * _PADDING  # hinted or other fonts run wider


def _row_bounds(rows: list[int], heights: list[float]) -> list[tuple[float, float]]:
    """The top and the bottom of each row."""
    tallest = dict(sorted(zip(rows, heights, strict=True))).values()  # each row's last height is its greatest
    tops = accumulate((height + _ROW_GAP for height in tallest), initial=_MARGIN)
    return [(top, top + height) for top, height in zip(tops, tallest, strict=False)]


def _draw_node(axes: Axes, node: Node, texts: Sequence[str], x: float, y: float, width: float, height: float) -> None:
    from matplotlib.patches import FancyBboxPatch

    fill, border = _COLOURS["weights" if node.role == "layer" and node.parameters else node.role]
    style = f"round,pad=0,rounding_size={4 if _is_tall(node) else height / 2}"
    for offset in (5, 2.5, 0) if node.role == "repeat" else (0,):  # a stack of cards
        corner = x - width / 2 + offset, y - height / 2 + offset
        axes.add_artist(FancyBboxPatch(corner, width, height, boxstyle=style, fc=fill, ec=border, lw=0.8, zorder=2))
    left, right = x - width / 2 + _PADDING, x + width / 2 - _PADDING
    upper, lower = (y - 2.5, y + 9) if _is_tall(node) else (y + 3, y)
    spots = [
        (left, upper, "left", _TITLE_FONT, _TEXT_COLOUR, "bold" if node.path else "normal"),
        (right, upper, "right", _SMALL_FONT + 0.5, _TEXT_COLOUR, "normal"),
        (left, lower, "left", _SMALL_FONT, _MUTED_COLOUR, "normal"),
        (right, lower, "right", _SMALL_FONT, _MUTED_COLOUR, "normal"),
    ]
    for text, (at, line, side, size, colour, weight) in zip(texts, spots, strict=True):
        font: dict[str, Any] = {"size": size, "weight": weight, "family": ["DejaVu Sans", "sans-serif"]}
        axes.text(at, line, text, font, ha=side, color=colour, parse_math=False, usetex=False)


def _draw_edges(
    axes: Axes,
    edges: Sequence[Edge],
    layout: Layout,
    boxes: Sequence[tuple[float, float, float, float]],
    bands: Sequence[tuple[float, float]],
) -> None:
    from matplotlib.patches import PathPatch, Polygon
    from matplotlib.path import Path

    def above(edge: Edge) -> float:
        """Where the edge leaves the row above its target."""
        near = layout.rows[edge.target] - layout.rows[edge.source] == 1
        return layout.xs[edge.source] if near else layout.lanes[edge.source]

    for edge in edges:
        (x, y, _, height), (to_x, to_y, to_width, to_height) = boxes[edge.source], boxes[edge.target]
        first, last = layout.rows[edge.source], layout.rows[edge.target]
        # Arrows from the sides land beside the straight one, in the order in which they come.
        shift = above(edge) - to_x
        between = [e for e in edges if e.target == edge.target and 0 <= (above(e) - to_x) * shift <= shift**2]
        rank = sum(above(e) != to_x for e in between) if shift else 0
        to_x += (1 if shift > 0 else -1) * min(10.0 * rank, abs(shift), to_width / 2 - 8)
        tip = to_y - to_height / 2
        bends = [(x, bands[first][1], above(edge), bands[first + 1][0])] if last - first > 1 else []
        bends.append((above(edge), bands[last - 1][1], to_x, bands[last][0] - 4))
        points, codes = [(x, y + height / 2)], [Path.MOVETO]
        for x0, y0, x1, y1 in bends:
            points += [(x0, y0), (x0, y1 - (y1 - y0) / 4), (x1, y0 + (y1 - y0) / 4), (x1, y1)]
            codes += [Path.LINETO, *[Path.CURVE4] * 3]
        line = Path([*points, (to_x, tip - 3)], [*codes, Path.LINETO])
        axes.add_artist(PathPatch(line, fill=False, ec=_EDGE_COLOUR, lw=0.9, snap=False))
        axes.add_artist(Polygon([(to_x - 2.4, tip - 4.5), (to_x + 2.4, tip - 4.5), (to_x, tip)], fc=_EDGE_COLOUR, lw=0))


def text_graph(count: int, edges: Sequence[Edge]) -> Iterator[str]:
    """A line for each node, as `git log --graph` draws them: a result runs down a lane until its last use."""
    last_use = {edge.source: edge.target for edge in edges}
    lanes: list[int | None] = []  # the node whose result each lane carries
    for node in range(count):
        used = [lanes.index(edge.source) for edge in edges if edge.target == node]
        ending = [lane for lane in used if last_use[lanes[lane] or 0] == node]
        if not ending and None not in lanes:
            lanes.append(None)
        own = min(ending) if ending else lanes.index(None)
        low, high = min([own, *used]), max([own, *used])
        line = ""
        for lane, holder in enumerate(lanes):
            if lane == own:
                mark = "●"
            elif lane in used:
                left, middle, right = "╰┴╯" if lane in ending else "├┼┤"
                mark = {low: left, high: right}.get(lane, middle)
            elif holder is not None:
                mark = "│"
            else:
                mark = "─" if low < lane < high else " "
            line += mark + ("─" if low <= lane < high else " ")
        yield (line if used else line.replace("●", "○")).rstrip()
        lanes = [None if lane in ending else holder for lane, holder in enumerate(lanes)]
        lanes[own] = node if node in last_use else None
