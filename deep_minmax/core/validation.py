"""Settings checked against their annotations by pydantic, with its errors put as one plain sentence."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from deep_minmax.core.errors import InputError

Record = TypeVar("Record")

# A description completes "NAME must be ...".
Count = Annotated[int, Field(gt=0, description="a positive whole number")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, description="a number above 0")]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False, description="a number, at least 0")]
Share = Annotated[float, Field(ge=0, le=1, description="a number, at least 0 and at most 1")]

_CONFIG = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
_WORDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text"}
_WORDS |= {"dict": "a mapping", "list": "a list", "tuple": "a list"}


def validated(kind: type, name: str, value: Any, prefix: str) -> Any:
    """`value` as the type of a dataclass's field: Hydra reads 1e5 as a float, and gives lists for tuples."""
    hint, adapter = _field(kind, name)
    try:
        try:
            result = adapter.validate_python(value)
        except ValidationError as error:
            wants_list = any(each["type"] in ("list_type", "tuple_type") for each in error.errors())
            if value is None or not wants_list:
                raise
            result = adapter.validate_python([value])  # A list of one needs no brackets.
        if not isinstance(value, bool) or isinstance(result, bool):
            return result
        found = ["a number"]  # pydantic takes true for 1.
    except ValidationError as error:
        found = [
            _WORDS.get(each["type"].split("_")[0], each["msg"].removeprefix("Input should be "))
            for each in error.errors()
        ]
    wanted = next(_descriptions(hint), " or ".join(dict.fromkeys(found)))
    raise InputError(f"{prefix}{name} must be {wanted}, not {value!r}.")


def validate_fields(record: Any, prefix: str) -> None:
    """For a frozen dataclass's `__post_init__`: check and convert each field that isn't at its default."""
    for field in fields(record):
        if (value := getattr(record, field.name)) is not field.default:
            object.__setattr__(record, field.name, validated(type(record), field.name, value, prefix))


def updated(record: Record, values: Any, prefix: str = "") -> Record:
    """A dataclass with `values` in place of its own, in the dataclasses inside it too."""
    assert is_dataclass(record)
    names = [field.name for field in fields(record)]
    if not isinstance(values, Mapping):
        raise InputError(
            f"{prefix[:-1]} is a section and can't be {values!r}. Set its parts, as in {prefix}{names[0]}=..."
        )
    changes = {}
    for key, value in values.items():
        if key not in names:
            advice = suggestion(f"{prefix}{key}", _dotted_names(record, prefix))
            raise InputError(f"There is no setting {prefix}{key}. {advice}")
        if is_dataclass(old := getattr(record, key)):
            changes[key] = updated(old, value, f"{prefix}{key}.")
        elif type(value) is not type(old) or value != old:
            changes[key] = validated(type(record), key, value, prefix)
    return replace(record, **changes)  # type: ignore[type-var]


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The nearest names, or all of the top-level ones."""
    names = list(known)
    close = [name for name in names if name.endswith(f".{typed}")]
    if close := close or difflib.get_close_matches(typed, names, n=1, cutoff=0.8):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from: {', '.join(name for name in names if name.count('.') <= typed.count('.'))}."


@cache
def _field(kind: type, name: str) -> tuple[Any, TypeAdapter[Any]]:
    try:
        hint = get_type_hints(kind, include_extras=True)[name]
    except NameError:  # A user's class may name types that only a type checker sees.
        hint = Any
    return hint, TypeAdapter(hint, config=None if is_dataclass(hint) else _CONFIG)


def _descriptions(hint: Any) -> Iterator[str]:
    for part in get_args(hint):
        yield from filter(None, [part.description]) if isinstance(part, FieldInfo) else _descriptions(part)


def _dotted_names(record: Any, prefix: str) -> Iterator[str]:
    for field in fields(record):
        yield prefix + field.name
        if is_dataclass(getattr(record, field.name)):
            yield from _dotted_names(getattr(record, field.name), f"{prefix}{field.name}.")
