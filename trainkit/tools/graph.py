"""From a recorded pass to as many nodes as a person can read."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainkit.analysis.graph import ModuleCall, Op, Shape
from trainkit.tools.dataflow import stays_whole
from trainkit.tools.probe import count
from trainkit.tools.repeats import runs

_MOST_NODES = 44
_LONGEST_LABEL = 40
_FEWEST_OPERATIONS_FOLDED = 4
_ROLES = {"field": "input", "source": "parameter", "output": "output"}
_LABELS = {"getitem": "index", "setitem": "assign", "ior": "or", "iand": "and"}
_Item = ModuleCall | Op


@dataclass(frozen=True)
class Node:
    label: str  # a module's class, an operation, or the name of an input, an output or a parameter
    role: str  # "input", "parameter", "layer", "block", "repeat", "operation" or "output"
    path: str  # in the model, if it is a module
    shapes: list[Shape]  # of its results
    parameters: int = 0


@dataclass(frozen=True)
class Edge:
    """By position in the list of nodes, which is in the order of execution."""

    source: int
    target: int


def build(items: list[_Item], depth: int | None) -> tuple[list[Node], list[Edge]]:
    """Opens modules `depth` levels down or, with None, as far as stays readable."""
    for level in range(_depth(items), 0, -1) if depth is None else [depth]:
        for fold in (False, True):
            nodes, edges = _connect(list(_boxes(items, level + 1, fold)))
            if len(nodes) <= _MOST_NODES:
                return nodes, edges
    return nodes, edges


def _label(item: _Item) -> str:
    if isinstance(item, ModuleCall):
        return type(item.module).__name__
    return item.label or _LABELS.get(item.name, item.name)


def _signature(item: _Item) -> Hashable:
    """Equal for two blocks that are built alike. It leaves out the rows, which differ from one expert to the next."""
    if isinstance(item, ModuleCall):
        return hash((id(type(item.module)), count(item.module.parameters()), *map(_signature, item.items)))
    return item.name, *(shape[1:] for shape in item.shapes)


def _ops(item: _Item) -> list[Op]:
    return [op for inner in item.items for op in _ops(inner)] if isinstance(item, ModuleCall) else [item]


def _depth(items: Sequence[_Item]) -> int:
    return max((1 + _depth(item.items) for item in items if isinstance(item, ModuleCall)), default=0)


def _boxes(items: Sequence[_Item], levels: int, fold: bool) -> Iterator[tuple[Node, Sequence[_Item]]]:
    """Each node with what it stands for. That is always a stretch of the pass, so the graph has no cycle."""
    for run in runs([_signature(item) if fold else item for item in items]):
        copies = items[run.repeat : run.stop]
        calls = [item for item in copies if isinstance(item, ModuleCall)]
        if not calls and run.copies < _FEWEST_OPERATIONS_FOLDED:  # such as those on query, key and value
            copies = []
        for item in items[run.start : run.stop - len(copies)]:
            if isinstance(item, Op):
                yield Node(_label(item), _ROLES.get(item.name, "operation"), "", item.shapes), [item]
            elif levels > 1 and not stays_whole(item):
                yield from _boxes(item.items, levels - 1, fold)
            else:
                role = "layer" if stays_whole(item) else "block"
                path = "(not registered)" if item.path is None else item.path
                yield Node(_label(item), role, path, item.shapes, count(item.module.parameters())), [item]
        if copies:
            kinds = list(dict.fromkeys(map(_label, calls or copies)))
            label = f"{', '.join(kinds[:3])}{', …' if len(kinds) > 3 else ''} ({run.copies} more)"
            paths = " … ".join(dict.fromkeys(call.path for call in calls[:1] + calls[-1:] if call.path))
            weights = {call.module: count(call.module.parameters()) for call in calls}
            yield Node(label, "repeat", paths, copies[-1].shapes, sum(weights.values())), copies


def _connect(boxes: list[tuple[Node, Sequence[_Item]]]) -> tuple[list[Node], list[Edge]]:
    nodes = dict(enumerate(node for node, _ in boxes))
    home = {op: i for i, (_, items) in enumerate(boxes) for item in items for op in _ops(item)}
    sources: dict[int, set[int]] = {index: set() for index in nodes}
    for operation, index in home.items():
        sources[index].update(home[maker] for maker in operation.inputs if home[maker] != index)
    users = Counter(itertools.chain.from_iterable(sources.values()))
    for index in list(nodes):  # a straight run of operations becomes one node
        if nodes[index].role == "operation" and len(sources[index]) == 1:
            (before,) = sources[index]
            label = f"{nodes[before].label}, {nodes[index].label}"
            straight = nodes[before].role == "operation" and users[before] == 1 and len(sources[before]) <= 1
            if straight and len(label) <= _LONGEST_LABEL:
                nodes[index], sources[index] = replace(nodes[index], label=label), sources.pop(before)
                del nodes[before]
    position = {index: place for place, index in enumerate(nodes)}
    edges = [Edge(position[source], position[index]) for index in nodes for source in sorted(sources[index])]
    return list(nodes.values()), edges
