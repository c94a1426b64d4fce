"""The callbacks that settings turn on, beside the user's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainkit.callbacks.average import WeightAverager
from trainkit.callbacks.best import BestWeightsKeeper
from trainkit.callbacks.hooks import collect_hooks, is_babysitters
from trainkit.config import Config
from trainkit.engine import Program, following
from trainkit.storage.session import Session


class BuiltIn:
    def __init__(self, users: Sequence[Any], config: Config, program: Program) -> None:
        self.users = users
        adders = collect_hooks(users)["on_validation"]
        if all(map(is_babysitters, adders)):
            following.check_names(config, program)
        self.average = None if config.ema is None else WeightAverager(config.ema)
        mode = following.best_mode(config, program)
        self.best = None if config.best.metric is None else BestWeightsKeeper(config.best, mode, self.average)
        self.saved = [callback for callback in (self.average, self.best) if callback is not None]  # in checkpoints
        self._trackers = None
        if config.trackers and config.replay is None:  # a replay needs none of the run's libraries
            from trainkit.callbacks.trackers import Trackers

            self._trackers = Trackers(config.trackers)

    def tracking(self, session: Session) -> AbstractContextManager[None]:
        """Inside, the tracked runs are open. They end as the block does: finished, failed or interrupted."""
        return nullcontext() if self._trackers is None else self._trackers.opened(session)

    def around(self, *always: Any) -> list[Any]:
        """All the built-in callbacks, in their order. The saved ones come first, so that no error costs them a step."""
        return [*self.saved, *always, *([] if self._trackers is None else [self._trackers])]
