"""Records one forward pass, and reduces it to as many nodes as a person can read."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from trainkit.analysis.graph import ModuleCall, Op, Shape, shape_of
from trainkit.analysis.recorder import ModuleRecorder
from trainkit.data import batches, tensors_in
from trainkit.tools import probe
from trainkit.tools.repeats import runs

_MAX_NODES = 44
_MAX_LABEL_LENGTH = 40
_MIN_FOLDED_OPERATIONS = 4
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


def record(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Item]:
    """The inputs, what the model ran, and the outputs."""
    arguments = _name_arguments(model, args, kwargs).items()
    inputs = {name: t for variable, value in arguments for name, t in batches.tensors(value, variable).items()}
    with (
        ModuleRecorder(model, inputs) as recorder,
        nn.modules.module.register_module_forward_hook(partial(_link_constant_layer, recorder)),
    ):
        output = model(*args, **kwargs)
    root = recorder.running[0]
    root.items += [
        Op("output", inputs=[recorder.maker(tensor)], shapes=[shape_of(tensor)], label=name)
        for name, tensor in batches.tensors(output, "output").items()
    ]
    _prune(root, set())
    return root.items


def build(items: list[_Item], depth: int | None) -> tuple[list[Node], list[Edge]]:
    """Opens modules `depth` levels down or, with None, as far as stays readable."""
    for level in range(_depth(items), 0, -1) if depth is None else [depth]:
        for fold in (False, True):
            nodes, edges = _connect(list(_boxes(items, level + 1, fold)))
            if len(nodes) <= _MAX_NODES:
                return nodes, edges
    return nodes, edges


def _link_constant_layer(recorder: ModuleRecorder, module: nn.Module, args: Any, output: Any) -> None:
    """A position encoding reads only its input's shape. Without this link it would be dropped as a constant."""
    call = recorder.calls[-1]
    if call.module is module and _is_one_node(call) and not any(map(_is_variable, _ops(call))):
        inputs = [recorder.maker(tensor) for tensor in tensors_in(args)]
        for op in _ops(call):
            op.inputs, op.learned = inputs, any(source.learned for source in inputs)
            op.fields = frozenset().union(*(source.fields for source in inputs))


def _is_one_node(call: ModuleCall) -> bool:
    """A layer is not opened, unless it is the whole model and the user wrote it."""
    builtin = type(call.module).__module__.startswith("torch.")
    return probe.is_layer(call.module) and (builtin or call.path != "")


def _prune(call: ModuleCall, needed: set[Op]) -> None:
    """Drops constants and unused operations, such as assertions. A layer stays even if it is unused."""
    kept: list[_Item] = []
    for item in reversed(call.items):
        if isinstance(item, ModuleCall):
            _prune(item, needed)
            kept += [item] if item.items else []
        elif item in needed or item.label or (_is_one_node(call) and item.shapes and _is_variable(item)):
            # A parameter is drawn at each use, so that tied layers stay apart.
            item.inputs = [replace(op) if op.name == "source" else op for op in item.inputs if _is_variable(op)]
            needed.update(item.inputs)
            kept += [item, *(op for op in reversed(item.inputs) if op.name == "source")]
    call.items = kept[::-1]


def _is_variable(op: Op) -> bool:
    # Anything that depends on neither an input nor a parameter is a constant.
    return bool(op.label) if op.name == "source" else bool(op.fields) or op.learned


def _name_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(model.forward).bind(*args).arguments) if args else kwargs
    except (TypeError, ValueError):
        return {"input": args[0] if len(args) == 1 else args}


def _label(item: _Item) -> str:
    if isinstance(item, ModuleCall):
        return type(item.module).__name__
    return item.label or _LABELS.get(item.name, item.name)


def _signature(item: _Item) -> Hashable:
    """Equal for two blocks that are built alike. The number of rows is left out, since it differs between experts."""
    if isinstance(item, ModuleCall):
        return hash((id(type(item.module)), probe.count(item.module.parameters()), *map(_signature, item.items)))
    return item.name, *(shape[1:] for shape in item.shapes)


def _ops(item: _Item) -> list[Op]:
    return [op for inner in item.items for op in _ops(inner)] if isinstance(item, ModuleCall) else [item]


def _depth(items: Sequence[_Item]) -> int:
    return max((1 + _depth(item.items) for item in items if isinstance(item, ModuleCall)), default=0)


def _boxes(items: Sequence[_Item], levels: int, fold: bool) -> Iterator[tuple[Node, Sequence[_Item]]]:
    """Each node with the items that it stands for. Those always ran in a row, so the graph has no cycle."""
    for run in runs([_signature(item) if fold else item for item in items]):
        copies = items[run.repeat : run.stop]
        calls = [item for item in copies if isinstance(item, ModuleCall)]
        if not calls and run.copies < _MIN_FOLDED_OPERATIONS:  # such as those on query, key and value
            copies = []
        for item in items[run.start : run.stop - len(copies)]:
            if isinstance(item, Op):
                yield Node(_label(item), _ROLES.get(item.name, "operation"), "", item.shapes), [item]
            elif levels > 1 and not _is_one_node(item):
                yield from _boxes(item.items, levels - 1, fold)
            else:
                role = "layer" if _is_one_node(item) else "block"
                path = "(not registered)" if item.path is None else item.path
                yield Node(_label(item), role, path, item.shapes, probe.count(item.module.parameters())), [item]
        if copies:
            kinds = list(dict.fromkeys(map(_label, calls or copies)))
            label = f"{', '.join(kinds[:3])}{', …' if len(kinds) > 3 else ''} ({run.copies} more)"
            paths = " … ".join(dict.fromkeys(call.path for call in calls[:1] + calls[-1:] if call.path))
            weights = {call.module: probe.count(call.module.parameters()) for call in calls}
            yield Node(label, "repeat", paths, copies[-1].shapes, sum(weights.values())), copies


def _connect(boxes: list[tuple[Node, Sequence[_Item]]]) -> tuple[list[Node], list[Edge]]:
    nodes = dict(enumerate(node for node, _ in boxes))
    node_of = {op: i for i, (_, items) in enumerate(boxes) for item in items for op in _ops(item)}
    sources: dict[int, set[int]] = {index: set() for index in nodes}
    for operation, index in node_of.items():
        sources[index].update(node_of[maker] for maker in operation.inputs if node_of[maker] != index)
    users = Counter(source for used in sources.values() for source in used)
    for index in list(nodes):  # a straight run of operations becomes one node
        if nodes[index].role == "operation" and len(sources[index]) == 1:
            (before,) = sources[index]
            label = f"{nodes[before].label}, {nodes[index].label}"
            straight = nodes[before].role == "operation" and users[before] == 1 and len(sources[before]) <= 1
            if straight and len(label) <= _MAX_LABEL_LENGTH:
                nodes[index], sources[index] = replace(nodes[index], label=label), sources.pop(before)
                del nodes[before]
    position = {index: place for place, index in enumerate(nodes)}
    edges = [Edge(position[source], position[index]) for index in nodes for source in sorted(sources[index])]
    return list(nodes.values()), edges
