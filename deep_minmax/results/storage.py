"""Records to and from strict JSON."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_hints = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """Records and arrays as strict JSON values: NaN becomes null, and infinities "inf" and "-inf"."""
    if type(value) is float and math.isfinite(value):  # Most of a result, so it is tried first.
        return value
    if is_dataclass(value):
        return {entry.name: to_json(getattr(value, entry.name)) for entry in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def from_json(kind: Any, value: Any) -> Any:
    """Undo `to_json`, by the annotations."""
    if kind is float:
        return math.nan if value is None else float(value)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else from_json(parts[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{key: from_json(hints[key], item) for key, item in value.items() if key in hints})
    if origin is dict:
        return {key: from_json(parts[1], item) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(from_json(parts[0], item) for item in value)
    if origin is Literal and value not in parts:
        raise ValueError(f"{value!r} is not one of {parts}")
    return kind(value) if kind in (int, str) else value
