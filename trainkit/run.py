"""The command line: `python -m trainkit.run recipe=shapes debug=true`."""

from __future__ import annotations

import inspect
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainkit.config import Config, moved, recipe, settings
from trainkit.config.usage import usage
from trainkit.config.values import expand_home, unquoted
from trainkit.failure import folders
from trainkit.findings import Interrupted, PreflightError, SettingsError, TrainingFailure, registry
from trainkit.findings.terminal import printable

if TYPE_CHECKING:  # torch is imported only once the settings have proved sound
    from trainkit.trainer import Trainer

DONE, FAILED, BAD_INPUT, PREFLIGHT_ERROR = range(4)
_SUPERVISED = "TRAINKIT_SUPERVISED"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return _run(arguments)
    except SettingsError as error:
        _complain(str(error))
        return BAD_INPUT
    except PreflightError:  # its findings have been shown, as a failure's have
        return PREFLIGHT_ERROR
    except TrainingFailure:
        return FAILED
    except Interrupted as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(arguments: Sequence[str]) -> int:
    if not arguments or {"--help", "-h", "help"} & set(arguments):
        named = settings.lookup(settings.from_arguments(a for a in arguments if a.startswith("recipe=")), "recipe")
        print(usage(recipe.find(named) if named else None))
        return DONE if arguments else BAD_INPUT
    if arguments[0] == "report" and len(arguments) == 2:
        from trainkit.report.html import write_report

        print(printable(str(write_report(expand_home(arguments[1])))))
        return DONE
    given = settings.from_arguments(arguments)
    if "config" in given:
        given = settings.overlay(settings.from_file(Path(expand_home(unquoted(given.pop("config"))))), given)
    if (code := settings.lookup(given, "explain")) is not None:
        print(registry.explain(code))
        return DONE
    found, config = _configure(given)
    if config.replay is None:
        _trainer(found, config).fit()
        return DONE
    failure = Path(config.replay)
    if folders.may_kill(failure) and _SUPERVISED not in os.environ:
        return _replay_in_child(arguments)
    return FAILED if _trainer(found, config).replay(failure).reproduced else DONE


def _configure(given: settings.Layer) -> tuple[recipe.Recipe, Config]:
    earlier = settings.resumed_folder(given)
    if (replayed := settings.lookup(given, "replay")) is not None:
        if earlier is not None:
            raise SettingsError("give replay or resume, not both")
        earlier = folders.newest_failure(Path(replayed))
        given["replay"] = str(earlier)
    saved = settings.from_saved(earlier) if earlier else {}
    name = settings.lookup(given, "recipe")
    if name is None and earlier is not None and (recorded := settings.lookup(saved, "recipe")) is not None:
        name, remark = moved.recipe_of(earlier, recorded)
        if remark and os.environ.get("RANK", "0") == "0":
            print(printable(remark), file=sys.stderr)
    if name is None:
        settings.resolve(given)  # `recipe` may be there, mistyped
        if earlier is not None:
            raise SettingsError(f"{earlier} was trained from Python; go on there, or name a recipe=FILE.py")
        raise SettingsError(f"name a recipe: recipe={' or recipe='.join(recipe.built_in())} or recipe=FILE.py")
    found = recipe.find(name)
    config = settings.resolve(given, saved=saved, recipe=found.defaults())
    config.recipe, config.seed = found.name, config.seed or 0
    return found, config


def _trainer(found: recipe.Recipe, config: Config) -> Trainer:
    from trainkit.data import seed_everything
    from trainkit.debug_trainer import DebugTrainer
    from trainkit.parallel.ranks import join
    from trainkit.trainer import Trainer

    join(config.device)  # first, so that the recipe may ask for its rank
    seed_everything(config.seed or 0)
    try:
        arguments = found.build(config, inspect.signature(Trainer).parameters.keys() - {"config"})
    except SettingsError:
        raise
    except Exception as error:
        if not isinstance(error, OSError):  # a missing file needs no traceback
            traceback.print_exc()
        raise SettingsError(f"the recipe {found.name} raised {type(error).__name__}: {error}") from error
    return (DebugTrainer if config.debug else Trainer)(**arguments, config=config)


def _replay_in_child(arguments: Sequence[str]) -> int:
    """What killed the run may kill its replay, and that must still end in exit code 1."""
    command = [sys.executable, "-X", "faulthandler", "-m", "trainkit.run", *arguments]
    code = subprocess.run(command, env=os.environ | {_SUPERVISED: "1"}, check=False).returncode
    if code >= 0:
        return code
    print(f"Reproduced: the replay was killed too, by {signal.Signals(-code).name}.", file=sys.stderr)
    return FAILED


def _complain(message: str) -> None:
    # The first rank has most likely met the same error. Once it has said so, the launcher ends this one.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)
    print(f"error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
