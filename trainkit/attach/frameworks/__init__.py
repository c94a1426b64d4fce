"""Lightning's and Transformers' trainers as Programs, and the callbacks for them. Neither library is imported here."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from trainkit.attach.frameworks.adapted import Adapted, adapting
from trainkit.attach.frameworks.adapter import Adapter, Unsupported
from trainkit.attach.frameworks.lightning import LightningAdapter
from trainkit.attach.frameworks.transformers import TransformersAdapter
from trainkit.attach.stack import locals_of
from trainkit.config import Config
from trainkit.preflight.rates import Span

__all__ = ["Adapted", "Unsupported", "adapt", "find_trainer", "span_of"]

_ADAPTERS: dict[str, Callable[[Any], Adapter]] = {
    "lightning": LightningAdapter,
    "pytorch_lightning": LightningAdapter,
    "transformers": TransformersAdapter,
}


def find_trainer(frames: Iterable[FrameType]) -> Any:
    """The trainer of which one of these frames runs a method, or None."""
    owners = (locals_of(frame).get("self") for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return next(filter(_adapter_for, owners), None)


def adapt(trainer: Any, config: Config, batch: Any = None) -> AbstractContextManager[Adapted]:
    """The trainer's step as ours. Inside, the trainer logs nothing. Raises Unsupported.

    `batch` is one that the trainer is about to train on. It stands in for data that reading would use up.
    """
    return adapting(_adapter(trainer), config, batch)


def span_of(trainer: Any) -> Span:
    """How long its run is, and how far it has got."""
    return _adapter(trainer).plan().span


def _adapter(trainer: Any) -> Adapter:
    if (kind := _adapter_for(trainer)) is None:
        raise Unsupported(f"{type(trainer).__name__} is neither Lightning's Trainer nor Transformers'")
    return kind(trainer)


def _adapter_for(value: Any) -> Callable[[Any], Adapter] | None:
    homes = (str(base.__module__).partition(".")[0] for base in type(value).__mro__ if base.__name__ == "Trainer")
    return next((_ADAPTERS[home] for home in homes if home in _ADAPTERS), None)
