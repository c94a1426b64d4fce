"""Callbacks, and what they see of the run. The built-in ones, and the Babysitter, see no more than a user's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainkit.analysis.sandbox import is_self_contained, sandbox, step_objects
from trainkit.analysis.snapshot import Snapshot
from trainkit.callbacks.outlets import Outlet
from trainkit.config import Config
from trainkit.data import Batch
from trainkit.engine import Step
from trainkit.findings import Finding
from trainkit.parallel.ranks import Ranks

T = TypeVar("T")


@dataclass
class Run:
    """A callback is any object with some of these methods, each called on every rank:

        on_start(run)                  before the first step, also after a resume
        before_update(run)             the gradients are finite, unscaled and not yet clipped; once for each phase
        on_step(run, metrics)          after the update
        on_validation(run, metrics)    after each validation; a number that it adds to `metrics` is logged too
        on_epoch_end(run)              after an epoch's last step, and its validation
        on_end(run)                    after the final weights are written, which are written again if it changes them
        on_failure(run, findings)      after a failure is saved and explained

    One with `state_dict` and `load_state_dict` is checkpointed. Clipping measures the gradients again after
    `before_update`, unless the callback has `changes_gradients = False`.
    """

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer  # the first; in `before_update`, the first of that phase
    config: Config
    run_dir: Path | None
    report: Callable[[Finding], None]  # records and shows a finding; an error ends the run
    log: Callable[[Mapping[str, float], int], None]  # scalars and their step, to TensorBoard and the trackers
    _ranks: Ranks
    step: int = 0  # the update that is being made, or was just made
    epoch: int = 1
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    batches: Sequence[Batch] = ()  # this rank's, in this step; each has `indices` and `data`
    load_seconds: float = 0.0  # spent waiting for batches since the start
    stopping: bool = False
    resumable: bool = False  # whether it saves checkpoints, which a loop inside `watch` does not
    objects: Callable[[], Mapping[str, Any]] = dict  # by name, the user's objects that take part in a forward pass
    _step: Step | None = None
    phase: str | None = None  # in `before_update`, its name, if the program has phases
    saving: bool = False
    _outlets: list[Outlet] = field(default_factory=list)  # only the first rank has any

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """All of them; in `before_update`, those of that phase."""
        if self._step is None:
            return [self.optimizer]
        return self._step.program.optimizers if self.phase is None else list(self._step.phase.optimizers)

    @property
    def is_main(self) -> bool:
        return self._ranks.is_main

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.size

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the model: 1, except under FSDP."""
        return 1 if self._step is None else self._step.strategy.shards

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. All ranks must call it at the same step."""
        return self._ranks.gather(value)

    def with_whole_model(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank, where the model then acts as a whole one. All ranks must call it."""
        return self._ranks.on_main(work) if self._step is None else self._step.strategy.with_whole_model(work)

    def attended(self, work: Callable[[], None]) -> None:
        """Runs `work` on the first rank, which may use `sandboxed` in it. All ranks must call it at the same step."""
        if self._step is not None:
            self._step.strategy.attended(work)
        elif self.is_main:
            work()

    def stop(self) -> None:
        """Ends the run after this step, on all ranks, as if it had reached its limit."""
        self.stopping = True

    def save(self) -> None:
        """Writes a checkpoint once this step's hooks are done. One rank may ask for all."""
        self.saving = True

    def log_image(self, name: str, image: Any, step: int | None = None) -> None:
        """A tensor, array, PIL image or figure, to TensorBoard and the trackers. A batch or list becomes a grid."""
        if self._outlets:
            from trainkit.analysis.pictures import as_picture  # here, since it loads PIL

            picture = as_picture(image)
            for outlet in self._outlets:
                outlet.image(name, picture, self.step if step is None else int(step))

    def log_text(self, name: str, text: str, step: int | None = None) -> None:
        """To TensorBoard and the trackers."""
        for outlet in self._outlets:
            if not isinstance(text, str):
                raise TypeError(f"log_text takes a str, not {type(text).__name__}")
            # Half a surrogate pair, as decoding a model's bytes may give, cannot be written.
            outlet.text(name, text.encode(errors="replace").decode(), self.step if step is None else int(step))

    def rerun(self, within: AbstractContextManager[Any] | None = None) -> bool:
        """Repeats each phase's forward pass on this step's first batch, inside `within`, and leaves no trace of it.

        Register hooks in `within`, or what they collect is undone too.
        Returns False where it cannot: on several ranks the user's step may hold a collective.
        """
        if self._step is None or not self.batches or not self._ranks.is_alone:
            return False
        step, batch = self._step.alone(), self.batches[0].copy()
        with sandbox(self.objects()), within or nullcontext():
            for phase in step.program.phases:
                step.forward(batch, phase=phase)
        return True

    @contextmanager
    def sandboxed(self) -> Iterator[tuple[Step, Snapshot] | None]:
        """The step, for this rank alone, and a snapshot that is restored at the end. It does not cover the loaders.

        Gives None where there is no step, or where repeating it would have an effect that cannot be undone.
        """
        if self._step is None or not is_self_contained(objects := step_objects(self._step, with_data=False)):
            yield None
            return
        with self._step.strategy.solo(), sandbox(objects) as snapshot:
            yield self._step.alone(), snapshot
