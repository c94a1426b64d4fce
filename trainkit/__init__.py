"""A PyTorch trainer on Accelerate with a built-in debug mode."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.attach.frameworks.callbacks import (
        for_lightning as for_lightning,
        for_transformers as for_transformers,
    )
    from trainkit.attach.watching import watch as watch
    from trainkit.babysitter.callback import Babysitter as Babysitter
    from trainkit.callbacks import Run as Run
    from trainkit.config import Config as Config
    from trainkit.debug_trainer import DebugTrainer as DebugTrainer
    from trainkit.findings import (
        Finding as Finding,
        Interrupted as Interrupted,
        PreflightError as PreflightError,
        Report as Report,
        SettingsError as SettingsError,
        TrainingFailure as TrainingFailure,
    )
    from trainkit.report.html import write_report as write_report
    from trainkit.report.plots import plot_history as plot_history
    from trainkit.tools.checks import (
        check_dead_neurons as check_dead_neurons,
        check_flow as check_flow,
        check_gradients as check_gradients,
        overfit as overfit,
        validate_data as validate_data,
        validate_model as validate_model,
        verify_step as verify_step,
    )
    from trainkit.tools.diagram import visualize_model as visualize_model
    from trainkit.tools.inspection import inspect_batch as inspect_batch, inspect_tensor as inspect_tensor
    from trainkit.tools.layers import summary as summary
    from trainkit.tools.line_shapes import shape as shape
    from trainkit.tools.memory import memory_report as memory_report, profile_memory as profile_memory
    from trainkit.tools.timing import profile_training as profile_training
    from trainkit.trainer import Trainer as Trainer

__version__ = "0.1.0"

# A wheel has recipes/ and configs/ inside this package. A checkout has them beside it.
if not Path(__file__).with_name("recipes").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# The whole public surface. Each name loads on first use, so that `--help` need not wait for torch.
_HOMES = {
    "Babysitter": "babysitter.callback",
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
    "check_dead_neurons": "tools.checks",
    "check_flow": "tools.checks",
    "check_gradients": "tools.checks",
    "for_lightning": "attach.frameworks.callbacks",
    "for_transformers": "attach.frameworks.callbacks",
    "inspect_batch": "tools.inspection",
    "inspect_tensor": "tools.inspection",
    "memory_report": "tools.memory",
    "overfit": "tools.checks",
    "plot_history": "report.plots",
    "profile_memory": "tools.memory",
    "profile_training": "tools.timing",
    "shape": "tools.line_shapes",
    "summary": "tools.layers",
    "validate_data": "tools.checks",
    "validate_model": "tools.checks",
    "verify_step": "tools.checks",
    "visualize_model": "tools.diagram",
    "watch": "attach.watching",
    "write_report": "report.html",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    return getattr(import_module(f"trainkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
