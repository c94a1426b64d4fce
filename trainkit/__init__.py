"""A PyTorch trainer on Accelerate with a built-in debug mode."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.babysitter import Babysitter as Babysitter
    from trainkit.callbacks import Run as Run
    from trainkit.config import Config as Config
    from trainkit.debug_trainer import DebugTrainer as DebugTrainer
    from trainkit.findings import Finding as Finding
    from trainkit.findings import Interrupted as Interrupted
    from trainkit.findings import PreflightError as PreflightError
    from trainkit.findings import Report as Report
    from trainkit.findings import SettingsError as SettingsError
    from trainkit.findings import TrainingFailure as TrainingFailure
    from trainkit.trainer import Trainer as Trainer

__version__ = "0.1.0"

# The whole public surface. Each name loads on first use, so that `--help` need not wait for torch.
_HOMES = {
    "Babysitter": "babysitter",
    "Config": "config",
    "DebugTrainer": "debug_trainer",
    "Finding": "findings",
    "Interrupted": "findings",
    "PreflightError": "findings",
    "Report": "findings",
    "Run": "callbacks",
    "SettingsError": "findings",
    "Trainer": "trainer",
    "TrainingFailure": "findings",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(f"trainkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
