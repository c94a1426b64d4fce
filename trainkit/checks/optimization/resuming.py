"""Proves exact resume for this program: a few steps, save, load into the starting state, and compare."""

import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.analysis import objects
from trainkit.analysis.sandbox import step_objects
from trainkit.data import IndexedSource, batches, fingerprint, has_values
from trainkit.engine import NonFiniteError
from trainkit.findings import check, listed
from trainkit.parallel.sharding import is_borrowed
from trainkit.preflight import Lab, Note, OutOfTime, Results, whole_program
from trainkit.storage import optimizers, resume, store
from trainkit.storage.resume import INEXACT_RESUME
from trainkit.storage.state import TrainingState

_STEPS = 2  # before the save, and again after it
_BYTES_A_SECOND = 2e8  # a cautious guess at writing and reading back
_SMALL = 1 << 16  # bytes or items; anything larger is taken for data, not state
_CALLED = "_opt_called"  # torch's mark on an optimizer, which rightly differs after a load


@check("resume", cost=2, real_precision=True)
@whole_program
def check_resume(lab: Lab) -> Results:
    causes = resume.obstacles(lab.step)
    if not causes and not _fetch_is_repeatable(lab):
        causes["dataset"] = "the dataset gives different values when a batch is fetched again with the same seeds"
    # Sharded state can be saved only by all ranks together, and the checks run on one.
    sharded = "optimizer" if optimizers.is_sharded(lab.program.optimizer) else ""
    sharded = "model" if any(map(is_borrowed, lab.program.parameters)) else sharded
    tried = not sharded
    try:
        causes = (_replay(lab, bool(causes)) if tried else {}) | causes
    except NonFiniteError:
        yield Note("the loss is not finite after a few steps", inconclusive=True)
        return
    except OutOfTime:
        if not causes:
            raise
    if causes or tried:
        yield Note("not exact" if causes else f"bit-identical after a save and load at step {_STEPS}")
    else:
        yield Note(f"not tried, since the {sharded} is sharded", inconclusive=True)
    if causes:
        yield INEXACT_RESUME.finding(
            f"A resumed run will not be bit-identical: {'; '.join(filter(None, causes.values()))}.",
            list(causes),
            help="Keep state in buffers or in a state_dict method, and draw from the global generators, which are "
            "seeded for every batch.",
        )


def _replay(lab: Lab, explained: bool) -> dict[str, str]:
    """Why the steps after a load differ from those after the save, if they do."""
    size = 3 * sum(p.nbytes for p in lab.program.optimized)  # with the optimizer's moments
    rows = lab.sampler.size(lab.probe_batches[0])
    training = 3 * _STEPS * lab.budget.estimate(f"step{lab.prefix}", rows)  # seconds, in three runs
    if training + size / _BYTES_A_SECOND > lab.budget.left:
        raise OutOfTime
    lab.reset()
    state = TrainingState(lab.step)
    _train(lab, 0)
    with tempfile.TemporaryDirectory(prefix="trainkit-") as folder:
        store.write(Path(folder) / "state", state.state_dict(), {})
        saved, uninterrupted = dict(_values(lab)), _train(lab, _STEPS)
        lab.reset()
        state.load_state_dict(store.read(Path(folder) / "state"))
    loaded = dict(_values(lab))
    if _train(lab, _STEPS) == uninterrupted:
        return {}
    if lost := [path for path in saved if saved[path] != loaded.get(path)]:
        return {lost[0]: f"no checkpoint holds {listed(lost)}"} | dict.fromkeys(lost[1:], "")
    if explained:
        return {}
    lab.reset()
    _train(lab, 0)
    if _train(lab, _STEPS) == uninterrupted:
        return {"step": "the steps repeat, but not after a load, so they use state that no checkpoint holds"}
    return {"step": "the same step gives different results twice; on a GPU, set deterministic=true"}


def _train(lab: Lab, start: int) -> list[float]:
    """The losses, and the weights' fingerprints."""
    losses = [lab.take_step([lab.probe_batches[n % len(lab.probe_batches)]]) for n in range(start, start + _STEPS)]
    return [*losses, *map(fingerprint, [*lab.program.parameters, *lab.model.buffers()])]


def _values(lab: Lab) -> Iterator[tuple[str, Any]]:
    """The numbers and small tensors that the program holds, by path."""
    for path, value in objects.reachable(step_objects(lab.step, with_data=False)):
        if isinstance(value, Tensor):
            if has_values(value) and value.nbytes <= 64 * _SMALL:
                yield path, fingerprint(value)
        elif isinstance(value, np.ndarray):
            yield path, value.tobytes() if value.nbytes <= _SMALL else None
        for name, item in _parts(path, value):
            if isinstance(item, int | float | str):
                yield name, repr(item)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, CellType):
        with suppress(ValueError):  # not assigned yet
            yield path, value.cell_contents
    elif isinstance(value, FunctionType):
        yield from ((name, value.__globals__[name]) for name in objects.global_names(value))
    elif isinstance(value, dict | list | deque) and len(value) <= _SMALL:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{path}[{key!r}]", item) for key, item in items)
    yield from ((f"{path}.{name}", item) for name, item in objects.attributes(value).items() if name != _CALLED)


def _fetch_is_repeatable(lab: Lab) -> bool:
    source, batch = lab.program.train, lab.first.batch
    if not isinstance(source, IndexedSource) or batch.indices is None:
        return True
    first, second = (batches.digest(source.fetch(batch.indices, batch.epoch, batch.number).data) for _ in range(2))
    return first == second
