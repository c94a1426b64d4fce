"""Autograd graphs and memory that grow from step to step."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from trainkit.analysis.memory import device_memory, format_bytes, read_memory, resident_bytes
from trainkit.analysis.objects import reachable
from trainkit.babysitter.curve import Trend, add_point
from trainkit.callbacks import Run
from trainkit.findings import Code, Finding, listed

_MAX_OBJECTS, _MAX_NODES = 100_000, 1_000_000
_LONG_CONTAINER = 32  # a container of this many items is judged by its first and last
_GROWING_STEPS = 50
_MIN_GROWTH = 128 * 2**20  # bytes
_FROM_FIRST_INDEX = re.compile(r"\[\d+\].*")  # cutting it off turns `losses[3].value` into `losses`


GRAPH_GROWING = Code(
    "graph-growing",
    severity="warning",
    stage="babysitter",
    means="tensors that still carry their autograd graph pile up, as in `total += loss`. `where` names the holder.",
    measured="the objects reachable from the model, `loss_fn` and `step_fn` are searched, and in `watch` the loop's "
    "variables. For 50 steps, one holder has gained a graph node or more a step and has kept its oldest.",
    fix="keep `value.item()` or `value.detach()`, not the tensor itself.",
    limits="the holder may be emptied later, such as at the end of each epoch.",
    about_learning=False,
)

MEMORY_GROWING = Code(
    "memory-growing",
    severity="warning",
    stage="babysitter",
    means="the process's or a device's memory grows steadily. The message says when it would run out.",
    measured="over the latter half of the readings, memory grew by 128 MiB and 10% or more, with over a tenth of that "
    "in each quarter. Growth in the first epoch counts only if memory would run out before the run ends. It is a "
    "warning from the second epoch on, or if memory would run out and a container holds half of the growth in "
    "tensors. Otherwise it is `info`.",
    fix="look for a list or a cache that gains an entry at every step.",
    limits="a replay buffer or a cache may still be filling up to its limit.",
    about_learning=False,
)


class Graphs(NamedTuple):
    oldest: int  # autograd numbers its nodes as it makes them
    nodes: int


@dataclass
class GraphGrowth:
    """Searching the program's objects is slow, so it is done ever more rarely unless something has grown."""

    due: float = 10  # the step of the next search
    searched_at: int = 0
    held: dict[str, Graphs] = field(default_factory=dict)
    growing: dict[str, tuple[int, int]] = field(default_factory=dict)  # holder -> step and nodes when it began

    def on_look(self, run: Run) -> Finding | None:
        if run.step < self.due:
            return None
        before, self.held = self.held, graph_holders(run.objects())
        # A holder is growing if it has kept its oldest node, and gained at least one node a step.
        self.growing = {
            holder: self.growing.get(holder, (self.searched_at, before[holder].nodes))
            for holder, (oldest, nodes) in self.held.items()
            if holder in before
            and oldest == before[holder].oldest
            and nodes - before[holder].nodes >= run.step - self.searched_at
        }
        suspicious = self.growing or self.held.keys() - before.keys()
        self.searched_at, self.due = run.step, run.step + (0 if suspicious else min(run.step, 2000))
        leaking = [holder for holder, (step, _) in self.growing.items() if run.step - step >= _GROWING_STEPS]
        if not leaking:
            return None
        self.due = math.inf
        (first_step, first_nodes), nodes = self.growing[leaking[0]], self.held[leaking[0]].nodes
        rate = (nodes - first_nodes) / (run.step - first_step)
        began = max(1, round(run.step - nodes / rate) + 1)
        return GRAPH_GROWING.finding(
            f"Tensors that still carry their autograd graph pile up in {listed(leaking)}, so every "
            f"step's graph since step {began} stays alive and memory grows.",
            leaking,
            step=began,
            evidence={"graph_nodes": nodes, "nodes_per_step": rate},
            help="Keep `value.item()` or `value.detach()` there, not the tensor itself.",
        )


@dataclass
class MemoryGrowth:
    used: dict[str, Trend] = field(default_factory=dict)
    done: bool = False

    def on_look(self, run: Run) -> Finding | None:
        if self.done:
            return None
        devices = {device.name: device for device in device_memory()}
        readings = {"process": resident_bytes()} | {name: device.allocated for name, device in devices.items()}
        for name, used in readings.items():
            trend = self.used.setdefault(name, [])
            add_point(trend, run.step, used)
            if trend[-1][0] != run.step or not (span := _steady_growth(trend)):
                continue
            (began, before), (_, now) = span
            rate = (now - before) / (run.step - began)
            left = devices[name].total - now if name in devices else read_memory().available
            runs_out = run.total_steps is not None and left < rate * (run.total_steps - run.step)
            # Caches fill during the first epoch, and replay buffers for much longer.
            if began <= (run.steps_per_epoch or 0) and not runs_out:
                continue
            self.done = True
            began = _growing_since(trend, began, rate)
            holders = [h for h, size in tensor_holders(run.objects()).items() if size >= (now - before) / 2]
            return MEMORY_GROWING.finding(
                f"The memory in use ({name}) has grown by {format_bytes(rate)} a step since step "
                f"{began:.0f}, to {format_bytes(now)}, and at that rate runs out in {left / rate:,.0f} steps."
                + (f" Tensors pile up in {listed(holders)}." if holders else ""),
                holders,
                severity="warning" if run.epoch > 1 or (holders and runs_out) else "info",
                step=began,
                evidence={
                    "grown": format_bytes(now - before),
                    "threshold": format_bytes(max(_MIN_GROWTH, before / 10)),
                },
                help="Look for a list or a cache that gains an entry at every step.",
            )
        return None


def graph_holders(roots: Mapping[str, Any]) -> dict[str, Graphs]:
    """The autograd graphs that each attribute or container keeps alive."""
    held: dict[str, Graphs] = {}
    seen: dict[str, set[Any]] = {}
    for holder, tensor, copies in _held_tensors(roots):
        known, waiting, numbers = seen.setdefault(holder, set()), [tensor.grad_fn], []
        while waiting and len(known) < _MAX_NODES:
            # A node without parents stands for a parameter, and is shared by all steps.
            if (node := waiting.pop()) is not None and node not in known and node.next_functions:
                known.add(node)
                numbers.append(node._sequence_nr())
                waiting.extend(parent for parent, _ in node.next_functions)
        if numbers:
            oldest, nodes = held.get(holder, (numbers[0], 0))
            held[holder] = Graphs(min(oldest, *numbers), nodes + len(numbers) * copies)
    return held


def tensor_holders(roots: Mapping[str, Any]) -> Counter[str]:
    """The bytes in each long container of tensors."""
    sizes: Counter[str] = Counter()
    for holder, tensor, copies in _held_tensors(roots):
        if copies > 1 and not is_lazy(tensor):
            sizes[holder] += tensor.numel() * tensor.element_size() * copies
    return sizes


def _held_tensors(roots: Mapping[str, Any]) -> Iterator[tuple[str, Tensor, int]]:
    """Each tensor's holder, the tensor, and how many like it the holder has. A holder is a variable or attribute."""
    handled: set[str] = set()
    for path, value in islice(reachable(roots), _MAX_OBJECTS):
        holder = _FROM_FIRST_INDEX.sub("", path)
        if isinstance(value, deque) and value.maxlen is not None:  # it cannot grow for long
            handled.add(holder)
        elif isinstance(value, list | deque | dict) and len(value) >= _LONG_CONTAINER and _is_sequential(value):
            # Walking a long list is slow, so its last item stands for all but the first.
            items = value.values() if isinstance(value, dict) else value
            ends = ((next(reversed(items)), len(value) - 1), (next(iter(items)), 1))
            for end, copies in () if holder in handled else ends:
                inside = islice(reachable({"": end}), _LONG_CONTAINER)
                yield from ((holder, item, copies) for _, item in inside if isinstance(item, Tensor))
            handled.add(holder)
        elif isinstance(value, Tensor) and holder not in handled:
            yield holder, value, 1


def _is_sequential(container: Any) -> bool:
    # A dict counts if its keys are numbers, such as steps.
    return not isinstance(container, dict) or isinstance(next(reversed(container)), int)


def _steady_growth(trend: Trend) -> tuple[list[float], list[float]] | None:
    """The first and last point of the trend's latter half, if memory grew much there, and in each quarter of it."""
    half = [point for point in trend if point[0] >= (trend[0][0] + trend[-1][0]) / 2]
    if len(half) < 5 or (grown := half[-1][1] - half[0][1]) < max(_MIN_GROWTH, half[0][1] / 10):
        return None
    quartiles = [half[i * (len(half) - 1) // 4][1] for i in range(5)]
    return (half[0], half[-1]) if all(b - a > grown / 10 for a, b in pairwise(quartiles)) else None


def _growing_since(trend: Trend, step: float, rate: float) -> float:
    """Goes back from `step` for as long as memory grew at half of `rate` or more."""
    for (earlier, less), (later, more) in reversed(list(pairwise(trend))):
        if later == step and more - less >= rate * (later - earlier) / 2:
            step = earlier
    return step
