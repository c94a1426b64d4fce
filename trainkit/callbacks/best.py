"""The built-in callback behind `best.*`: keeps the best weights so far, and stops when there is no more gain."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainkit.callbacks import Run
from trainkit.callbacks.average import WeightAverager
from trainkit.config import BestConfig
from trainkit.engine.following import AVERAGED
from trainkit.findings import logger
from trainkit.storage import weights
from trainkit.storage.history import read_lines
from trainkit.storage.run_folder import BEST, METRICS


@dataclass
class _Record:
    metric: str
    mode: str
    value: float | None = None
    step: int = 0
    waited: int = 0  # validations since then
    seen: int = 0  # the step of the last validation


class BestWeightsKeeper:
    """A checkpoint holds the best weights too, so that the file is right after a resume from any step, anywhere."""

    first_rank_serves = True  # a checkpoint holds only that rank's state

    def __init__(self, settings: BestConfig, mode: str | None, average: WeightAverager | None) -> None:
        assert settings.metric is not None
        self._record, self._patience = _Record(settings.metric, mode or "min"), settings.patience
        self._is_guess = mode is None
        self._average = average if settings.metric.startswith(AVERAGED) else None
        self._path: Path | None = None  # on the first rank, once it has started
        self._loaded: weights.Packed | None = None  # until then
        self.left_out: Callable[[], Collection[str]] = tuple  # the weights that checkpoints do not hold

    def on_start(self, run: Run) -> None:
        loaded, self._loaded = self._loaded, None
        if run.is_main and run.run_dir is not None:
            self._path = run.run_dir / BEST
            if self._is_guess:
                logger.warning("A lower %s counts as better. Set best.mode to min or max.", self._record.metric)
            if run.total_steps is None or run.step < run.total_steps:  # or else that validation comes again
                self._set_aside_unrecorded(self._path, run.step)
        if loaded is not None:
            frozen = dict(run.model.named_parameters(remove_duplicate=False))
            tensors = {name: frozen[name] for name in loaded["left_out"]} | loaded["tensors"]
            weights.write_packed(tensors, loaded["metadata"], self._path)
        run._ranks.wait()  # the user's hook comes next, and may hold a collective

    def on_validation(self, run: Run, metrics: Mapping[str, float]) -> None:
        record = self._record
        if (value := metrics.get(record.metric)) is None or run.step == record.seen:
            return
        record.seen = run.step
        if not self._is_gain(value):
            record.waited += 1
        else:
            with self._average.applied(run.model) if self._average else nullcontext():
                state = run.model.state_dict()  # on every rank, since it may be a collective
                weights.write(state, self._path)
            run._ranks.wait()
            record.value, record.step, record.waited = value, run.step, 0
        if self._patience is not None and record.waited >= self._patience and not run.stopping:
            logger.info("Stopping: %s has not improved in %d validations.", record.metric, record.waited)
            run.stop()

    def on_end(self, run: Run) -> None:
        if (record := self._record).value is not None:
            which = "highest" if record.mode == "max" else "lowest"
            logger.info("The %s %s was %.4g, at step %d: %s", which, record.metric, record.value, record.step, BEST)

    def state_dict(self) -> dict[str, Any]:
        packed = self._loaded
        if self._record.value is not None and self._path is not None and self._path.exists():
            packed = weights.mapped(self._path, without=self.left_out())
        return {"record": asdict(self._record), "weights": packed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = _Record(**state["record"])
        if (saved.metric, saved.mode) == (self._record.metric, self._record.mode):  # or else it starts afresh
            self._record, self._loaded = saved, state["weights"]

    def _set_aside_unrecorded(self, path: Path, step: int) -> None:
        """A run's closing validation comes after its last checkpoint, so the weights that won it are in no state."""
        kept = path.parent / "earlier" / f"best-step-{step}.safetensors"
        if not path.exists() or kept.exists() or self._record.seen == step:
            return
        rows = (row for row in read_lines(path.parent / METRICS) if row["step"] == step)
        if (value := next(rows, {}).get(self._record.metric)) is not None and self._is_gain(value):
            kept.parent.mkdir(exist_ok=True)
            path.replace(kept)
            logger.info("The best weights of the validation that ended the run are kept as %s", kept)

    def _is_gain(self, value: float) -> bool:
        best, sign = self._record.value, 1 if self._record.mode == "max" else -1
        return not math.isnan(value) and (best is None or sign * value > sign * best)
