"""Names each option of `accelerate launch` that has no effect on this run."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil

from trainkit.config import Config, flatten, launcher, launcher_fsdp, settings
from trainkit.findings import Code, Finding
from trainkit.parallel.ranks import Ranks

LAUNCHER_OPTION_IGNORED = Code(
    "launcher-option-ignored",
    severity="warning",
    stage="training",
    means="an option of `accelerate launch`, or of its config file, has no effect on this run.",
    measured="what the launcher passes on, against the run's settings and ranks. The two options that it keeps to "
    "itself, `--gradient_accumulation_steps` and `--gradient_clipping`, are read from its command line. "
    "`checks.strict` leaves it a warning.",
    fix="give the setting that the message names, or take the option out.",
    limits="you may be overriding Accelerate's config file on purpose.",
    about_learning=False,
)

_NOT_PASSED_ON = {"gradient_accumulation_steps": "accumulate", "gradient_clipping": "clip_norm"}


def ignored_options(config: Config, ranks: Ranks) -> list[Finding]:
    problems = (*_overridden(config), *_not_passed_on(config), *_without_effect(ranks))
    return [LAUNCHER_OPTION_IGNORED.finding(message, help=advice) for message, advice in problems]


def _overridden(config: Config) -> Iterator[tuple[str, str]]:
    used, asked = dict(flatten(config.to_dict())), launcher.choices()
    for key, value in asked.items():
        if key == "device" and used[key] == "auto":  # which follows the launcher
            continue
        if (wanted := value if isinstance(used[key], str) else settings.lookup(asked, key)) != used[key]:
            winners = "The command line and the config argument win over the launcher"
            if key in launcher.YIELDING:
                winners += ", as do a Config's defaults and the settings of a resumed run"
            yield (
                f"The launcher's {launcher.FLAGS[key]} asks for {key}={wanted}, but the run has {key}={used[key]}.",
                f"{winners}. Set {key} there.",
            )
        elif key.startswith("dynamo.") and wanted and not (config.compile or "compile" in asked):
            yield f"{launcher.FLAGS[key]} has no effect, since nothing is compiled.", "Give --dynamo_backend too."


def _not_passed_on(config: Config) -> Iterator[tuple[str, str]]:
    command = _launchers_arguments() if launcher.is_accelerate() else ""
    for option, key in _NOT_PASSED_ON.items():
        found = re.search(rf"--{option.replace('_', '[-_]')}[ =](\d+\.?\d*)", command)
        if found and float(found[1]) != getattr(config, key):
            yield (
                f"Accelerate passes --{option} on only to DeepSpeed, so the run has {key}={getattr(config, key)}.",
                f"Set {key}={found[1]} instead.",
            )


def _launchers_arguments() -> str:
    """The parent's command line ends in this program's own arguments, which may have the same names."""
    with suppress(psutil.Error):
        command, own = psutil.Process(os.getppid()).cmdline(), sys.argv[1:]
        start = len(command) - len(own)
        if command[start:] == own and any("accelerate" in word for word in command[:3]):
            return " ".join(command[:start])
    return ""


def _without_effect(ranks: Ranks) -> Iterator[tuple[str, str]]:
    if launcher.is_on("ACCELERATE_CPU_AFFINITY") and ranks.device.type != "cuda":
        yield (
            f"--enable_cpu_affinity has no effect on {ranks.device.type}: it binds a rank to the cores near its GPU.",
            "Bind the ranks with numactl or taskset.",
        )
    for flag in launcher_fsdp.without_effect() if launcher.uses_fsdp() else ():
        yield f"{flag} has no effect: it is an option of FSDP's version 1, and the run uses FSDP2.", "Take it out."
    # The launcher of a single process gives an address to meet at only when it was asked for several.
    if launcher.is_accelerate() and ranks.is_alone and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        yield (
            "Accelerate has started one process only: --num_processes and --num_machines have no effect here.",
            "Launch with --multi_gpu, and with device=cpu for ranks on the CPU.",
        )
