"""Reads one setting's value as people mean it: `1e5` steps, `precision=no`, `debug=True`."""

import math
import numbers
import os
import re
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from trainkit.findings import nearest

_NULLS = {"null", "none", "~", ""}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "1": True, "0": False}
_PRECISION_ALIASES = {
    **dict.fromkeys(("false", "off", "none", "null", "fp32", "float32", "32"), "no"),
    "bfloat16": "bf16",
    "float16": "fp16",
}
_QUOTED = re.compile(r"(['\"])(?:(?!\1).)*\1", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"[-+]?\d[\d_]*")


class RawText(str):
    """Unquoted text from the command line or a YAML file. The setting that it is for decides its type."""


def unquoted(value: Any) -> Any:
    """Quotes that reach us from the command line mark text, as they do in a YAML file."""
    return str(value[1:-1]) if isinstance(value, RawText) and _QUOTED.fullmatch(value) else value


def expand_home(path: str) -> str:
    """Leaves the path alone if it only exists under a folder that is really named `~`."""
    expanded = os.path.expanduser(path)
    return path if os.path.exists(path) and not os.path.exists(expanded) else expanded


def convert(value: Any, kind: Any) -> Any:
    """`value` as the annotation `kind`. Raises ValueError that says what was expected."""
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        is_null = value is None or (isinstance(value, RawText) and value.strip().lower() in _NULLS)
        return None if is_null else convert(value, next(o for o in options if o is not NoneType))
    if origin is Literal:
        return _choice(value, options)
    if origin is list:
        return [convert(item, options[0]) for item in _items(value)]
    return {bool: _boolean, int: _integer, float: _real, str: _text, Any: infer}[kind](value)


def infer(value: Any) -> Any:
    """The value of a setting that has no declared type."""
    if isinstance(value, list | tuple):
        return [infer(item) for item in value]
    if isinstance(value, dict):
        return {str(key): infer(item) for key, item in value.items()}
    if not isinstance(value := unquoted(value), RawText):
        return _plain_scalar(value)
    word = value.strip().lower()
    if word in _NULLS:
        return None
    if word in ("true", "false"):
        return word == "true"
    if word.startswith("["):
        return infer(_items(value))
    try:
        return int(word) if _WHOLE_NUMBER.fullmatch(word) else _real(word)
    except ValueError:
        return str(value)


def convert_like(value: Any, default: Any) -> Any:
    """The value of a recipe's setting, which takes its type from its default."""
    if default is None or infer(value) is None:
        return infer(value)
    if isinstance(default, list):
        return infer(_items(value))
    if type(default) is int and default == 0 and isinstance(infer(value), float):
        return infer(value)  # `weight_decay: 0` does not declare a whole number
    return convert(value, type(default))


class _RawTextLoader(yaml.SafeLoader):
    """Leaves unquoted scalars as RawText. YAML's own guesses read `no` as False and `010` as 8."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else RawText(node.value)
        return super().construct_object(node, deep=True)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep=True)


def parse_yaml(source: str | bytes) -> Any:
    return yaml.load(source, _RawTextLoader)


def _plain_scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return _text(value)


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected text")
    return str(os.fspath(unquoted(value)))


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[word]


def _integer(value: Any) -> int:
    try:
        number = Decimal(str(value).strip())
        # At most 20 digits, since int() of 1e999999999 would hang.
        if number.is_finite() and number.adjusted() < 20 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("expected a whole number")


def _real(value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("expected a number")
    return number


def _choice(value: Any, options: tuple[Any, ...]) -> Any:
    by_word = {str(option).lower(): option for option in options}
    word = str(value).strip().lower()
    as_boolean = str(_BOOLEANS.get(word, word)).lower()
    for spelling in (word, as_boolean, _PRECISION_ALIASES.get(word)):
        if spelling in by_word:
            return by_word[spelling]
    raise ValueError(f"expected one of {', '.join(by_word)}; {nearest(word, by_word)}")


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in _NULLS:
            return []
        try:
            value = parse_yaml(text if text.startswith("[") else f"[{text}]")
        except yaml.YAMLError:
            raise ValueError("expected a list such as [1,2]") from None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) else [value]
