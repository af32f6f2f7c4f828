"""Plain values from a config, checked against annotations and turned into records."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from deep_minmax.core.errors import InputError

Record = TypeVar("Record")
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


class _Mismatch(Exception):
    pass


def updated(record: Record, values: Any, path: str = "") -> Record:
    """A dataclass with `values` in place of its own. `path` is its prefix in the config."""
    assert is_dataclass(record)
    if not isinstance(values, Mapping):
        example = f"{path}{fields(record)[0].name}=..."
        raise InputError(f"{path[:-1]} is a section and can't be {values!r}. Set its parts, as in {example}")
    hints, changes = get_type_hints(type(record)), {}
    for key, value in values.items():
        if key not in (field.name for field in fields(record)):
            advice = suggestion(f"{path}{key}", _names(record, path))
            raise InputError(f"There is no setting {path}{key}. {advice}")
        if is_dataclass(getattr(record, key)):
            changes[key] = updated(getattr(record, key), value, f"{path}{key}.")
            continue
        try:
            changes[key] = _convert(hints[key], value)
        except _Mismatch:
            raise InputError(f"{path}{key} must be {_describe(hints[key])}, not {value!r}.") from None
    return replace(record, **changes)  # type: ignore[type-var]


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The nearest names, or all of the top-level ones."""
    names = list(known)
    close = [name for name in names if name.endswith(f".{typed}")]
    if close := close or difflib.get_close_matches(typed, names, n=1, cutoff=0.8):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from: {', '.join(name for name in names if name.count('.') <= typed.count('.'))}."


def _names(record: Any, path: str) -> Iterable[str]:
    for field in fields(record):
        yield path + field.name
        if is_dataclass(getattr(record, field.name)):
            yield from _names(getattr(record, field.name), f"{path}{field.name}.")


def _convert(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        # The value's own type goes first, so that 1 stays a number where text is allowed too.
        for part in sorted(parts, key=lambda part: part is not type(value)):
            with suppress(_Mismatch):
                return _convert(part, value)
    elif origin is Literal:
        if value in parts:
            return value
    elif origin in (dict, Mapping):
        if isinstance(value, Mapping):
            return {str(key): _convert(parts[1], item) for key, item in value.items()}
    elif origin in (list, tuple, Sequence):
        if value is not None and not isinstance(value, Mapping):
            items = [_convert(parts[0], item) for item in (value if isinstance(value, list) else [value])]
            return tuple(items) if origin is tuple else items
    elif kind is Any or type(value) is kind:
        return value
    elif kind in (int, float) and type(value) in (int, float, str):
        with suppress(ValueError):
            if kind is float or float(value).is_integer():  # Hydra reads 1e5 as a float.
                return kind(float(value))
    elif kind is str and type(value) is int:
        return str(value)
    elif isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    raise _Mismatch


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join(filter(None, dict.fromkeys(map(_describe, parts))))
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin in (list, tuple, Sequence):
        return f"a list, each item {_describe(parts[0])}"
    return "a mapping" if origin in (dict, Mapping) else _WORDS.get(kind, "")
