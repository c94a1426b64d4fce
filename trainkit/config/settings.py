"""Builds a Config from layers of users' input, and reads and writes it as YAML."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.config import RECIPE_SECTIONS, SECTIONS, Config, Section, flatten, launcher
from trainkit.config.values import RawText, convert, convert_like, expand_home, infer, parse_yaml, unquoted
from trainkit.findings import SettingsError, nearest

Layer = dict[str, Any]  # dotted key -> value

HEADER = "# The resolved settings of a trainkit run.\n"
_MAX_FILE_BYTES = 1_000_000
_MAX_VALUES = 200_000
_LIMITS = ("max_steps", "epochs")
_PATHS = ("recipe", "run_dir", "resume", "replay")
_HEADINGS = (*RECIPE_SECTIONS, *SECTIONS)  # a YAML file may leave these empty
_NOT_INHERITED = ("run_dir", "resume", "resume_step", "replay", "refetch", "explain", "checks.on_resume", "device")


@cache
def schema(owner: type = Config, prefix: str = "") -> dict[str, tuple[Field[Any], Any]]:
    """The field and annotation of each of the trainer's own settings, by dotted key."""
    found: dict[str, tuple[Field[Any], Any]] = {}
    kinds = get_type_hints(owner)
    for f in fields(owner):
        if is_dataclass(kinds[f.name]):
            found |= schema(kinds[f.name], f"{prefix}{f.name}.")
        elif f.name not in RECIPE_SECTIONS:
            found[prefix + f.name] = (f, kinds[f.name])
    return found


def from_arguments(arguments: Iterable[str]) -> Layer:
    layer: Layer = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            hint = nearest(key.lstrip("-").replace("-", "_"), schema()).replace("?", "=VALUE?")
            raise SettingsError(f"{argument!r} is not of the form key=value; {hint}")
        layer[key.lstrip("-")] = RawText(os.path.expanduser(value) if value.startswith("~/") else value)
    return layer


def from_file(path: Path) -> Layer:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over 1 MB, too large for a settings file")
        content = parse_yaml(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{path}{line} is not valid YAML: {error.problem}{_unseen_cause(path)}") from None
    except yaml.YAMLError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise SettingsError(f"{path} is nested too deeply for a settings file") from None
    if not content:
        return {}
    if not isinstance(content, dict):
        raise SettingsError(f"{path} must hold lines of the form `key: value`, with a space after the colon")
    _refuse_alias_bomb(content, path)
    return {str(key): value for key, value in flatten(content)}


def from_saved(folder: Path) -> Layer:
    """What a resumed or replayed run inherits from the run, checkpoint or failure in `folder`."""
    layer = {k: v for k, v in from_file(folder / "config.yaml").items() if k not in _NOT_INHERITED}
    if str(layer.get("debug")) == "only":
        layer["debug"] = True
    if str(layer.get("on_failure")) == "pdb":
        layer["on_failure"] = "stop"
    layer.setdefault("weighting", "batch")  # as every run was weighted before there was a choice
    return layer


def lookup(layer: Layer, key: str) -> Any:
    """One of the trainer's own settings, as this layer has it, or None."""
    return _convert(key, _interpolate(layer).get(key) if "${" in str(layer.get(key)) else layer.get(key))


def overlay(below: Layer, above: Layer) -> Layer:
    """Merges two layers. Setting `max_steps` or `epochs` clears the inherited other, which could end the run first."""
    names_a_limit = any(infer(above.get(key)) is not None for key in _LIMITS)
    return below | (dict.fromkeys(_LIMITS) if names_a_limit else {}) | above


def resumed_folder(layer: Layer) -> Path | None:
    """The folder that these settings continue, if any."""
    resume, run_dir = lookup(layer, "resume"), lookup(layer, "run_dir")
    if resume is None:
        return None
    if resume == "auto":
        if run_dir is None:
            raise SettingsError("resume=auto needs run_dir, to know which run to continue")
        return Path(run_dir) if holds_settings(Path(run_dir)) else None
    folder = Path(resume)
    if not (folder / "config.yaml").is_file():
        problem = "is not a run or checkpoint folder" if folder.exists() else "does not exist"
        raise SettingsError(f"resume: {folder} {problem}")
    return folder


def holds_settings(folder: Path) -> bool:
    """Whether trainkit wrote the config.yaml in `folder`."""
    path = folder / "config.yaml"
    return path.is_file() and (HEADER.strip().encode() in path.read_bytes() or (folder / ".lock").exists())


def resolve(given: Layer, *, saved: Layer | None = None, recipe: Layer | None = None) -> Config:
    """Merges the layers. From lowest priority to highest: defaults, `recipe`, the launcher, `saved`, `given`.

    Most of the launcher's choices are about this launch and not the run, so they replace the saved ones.
    """
    asked = launcher.choices()
    saved = {key: value for key, value in (saved or {}).items() if key not in asked or key in launcher.YIELDING}
    declared = {k: infer(v) for k, v in (recipe or {}).items() if k.split(".")[0] in RECIPE_SECTIONS}
    merged = dict(flatten(Config().to_dict()))
    for layer in (recipe or {}, asked, saved, given):
        filled = {key: item for key, item in layer.items() if key not in _HEADINGS or infer(item) is not None}
        for key in filled:
            _refuse_unknown(key, declared if layer is given else {})
        merged = overlay(merged, filled)
    if merged["precision"] == asked.get("precision") == "fp8":
        raise SettingsError("--mixed_precision fp8 is not supported; launch with bf16 or fp16 instead")
    values = {key: _convert(key, value, declared.get(key)) for key, value in _interpolate(merged).items()}
    if values["resume"] not in (None, "auto") and "debug" in given and values["debug"]:
        values["checks.on_resume"] = True
    if values["resume_step"] is not None and values["resume"] is None:
        raise SettingsError("resume_step needs resume=RUN")
    values["weighting"] = values["weighting"] or lookup(saved, "weighting") or "count"
    nested = _nest(values)
    nested |= {name: Section(nested.get(name)) for name in RECIPE_SECTIONS}
    nested |= {name: section(**nested[name]) for name, section in SECTIONS.items()}
    config = Config(**nested)
    config._is_resolved = True
    return config


def from_argument(config: Config | Mapping[str, Any] | None) -> Layer:
    """The trainer's `config` argument as a layer."""
    if OmegaConf.is_config(config):
        config = OmegaConf.to_container(config, resolve=True)  # type: ignore[assignment]
    if not isinstance(config, Config | Mapping | None):
        raise SettingsError(f"config must be a mapping or a Config, not {type(config).__name__}")
    given = dict(flatten(config.to_dict() if isinstance(config, Config) else config or {}))
    if given.get("seed") is None:
        given.pop("seed", None)
    if isinstance(config, Config) and not config._is_resolved:
        for key in launcher.choices().keys() - launcher.YIELDING:
            if given[key] == schema()[key][0].default:
                del given[key]
    return given


def from_python(config: Config | Mapping[str, Any] | None) -> Config:
    """A checked Config from the trainer's `config` argument. A mapping inherits from the run it resumes."""
    given = from_argument(config)
    folder = resumed_folder(given)
    resolved = resolve(given, saved=from_saved(folder) if folder else None)
    if isinstance(config, Config):
        resolved.checks.on_resume = config.checks.on_resume
    return resolved


def device_of(config: Config | Mapping[str, Any] | None) -> str:
    """The `device` in the trainer's `config` argument. The ranks need it to meet, before they share the rest."""
    given = from_argument(config)
    return lookup(given, "device") if "device" in given else "auto"


def to_yaml(config: Config) -> str:
    return HEADER + yaml.dump(config.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that would otherwise be read back as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = text.startswith("[") or "${" in text or infer(RawText(text)) != text
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def _unseen_cause(path: Path) -> str:
    """Text that was copied from a web page has spaces that YAML takes for letters."""
    for number, line in enumerate(path.read_text("utf-8", "replace").splitlines(), 1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"; line {number} has a no-break space, which looks like a plain one"
    return ""


def _refuse_alias_bomb(content: Any, path: Path) -> None:
    # With nested aliases, a small YAML file can expand to billions of values.
    pending = [content]
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise SettingsError(f"{path} expands to over {_MAX_VALUES:,} values, too many for a settings file")


def _refuse_unknown(key: str, declared: Layer) -> None:
    """A recipe that declares no settings accepts any under its sections."""
    section, dot, _ = key.partition(".")
    if key in schema() or key in declared or (section in RECIPE_SECTIONS and dot and not declared):
        return
    names = [*schema(), *declared]
    inside = [name for name in names if name.startswith(f"{key}.")]
    raise SettingsError(f"unknown setting {key!r}; {nearest(key, inside or names)}")


def _interpolate(merged: Layer) -> Layer:
    """Fills in `${other.key}` and `${oc.env:NAME}` in unquoted text."""
    pending = [key for key, value in merged.items() if isinstance(value, RawText) and "${" in value]
    if not pending:
        return merged
    scalars = {k: str(unquoted(v)) for k, v in merged.items() if k in pending or "${" not in str(v)}
    try:
        tree = OmegaConf.create(_nest(scalars))
        filled = {key: str(OmegaConf.select(tree, key)) for key in pending}
    except OmegaConfBaseException as error:
        raise SettingsError(f"{', '.join(pending)}: {str(error).splitlines()[0]}") from None
    return merged | {key: text if _is_text(merged[key], merged) else RawText(text) for key, text in filled.items()}


def _is_text(template: RawText, merged: Layer) -> bool:
    """Whether it is in quotes, or is `${key}` alone and that key's value is."""
    referred = merged.get(template.removeprefix("${").removesuffix("}"))
    return any(type(unquoted(value)) is str for value in (template, referred))


def _convert(key: str, value: Any, default: Any = None) -> Any:
    try:
        if key not in schema():
            return convert_like(value, default)
        f, kind = schema()[key]
        if key == "verbose" and str(value).lower() in ("true", "false", "yes", "no", "on", "off"):
            value = int(convert(value, bool))
        if key == "device" and type(value).__module__ == "torch":
            value = str(value)
        result = convert(value, kind)
        least, above, below = map(f.metadata.get, ("least", "above", "below"))
        if result is None:
            return None
        if key in _PATHS:
            return expand_home(result)
        for number in result if isinstance(result, list) else [result]:
            if least is not None and number < least:
                raise ValueError(f"expected {least} or more")
            if above is not None and number <= above:
                raise ValueError(f"expected more than {above}")
            if below is not None and number >= below:
                raise ValueError(f"expected less than {below}")
    except ValueError as error:
        raise SettingsError(f"{key}={str(value)[:80]!r}: {error}") from None
    return result


def _nest(flat: Layer) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in sorted(flat.items(), key=lambda item: item[0].count(".")):
        *parents, leaf = key.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                raise SettingsError(f"{key} cannot be set, because {parent} is a single value")
        level[leaf] = value
    return nested
