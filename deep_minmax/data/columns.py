"""Describing a table's observation columns from their cells, and laying them out as flat rows."""

import re
from dataclasses import replace
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from deep_minmax.core.errors import InputError
from deep_minmax.data.cells import Cells
from deep_minmax.data.limits import MAX_ACTIONS, MAX_FEATURES, check_memory
from deep_minmax.data.names import Roles, listed, plain
from deep_minmax.data.options import LogOptions
from deep_minmax.data.rows import cast, storage_type, thinned
from deep_minmax.data.spaces import Array
from deep_minmax.data.table import Column

_MOST_LABELS = 1_000  # More, beside other columns, are likelier ids or free text than categories.


def read(
    columns: dict[str, pd.Series],
    roles: Roles,
    cells: Cells,
    options: LogOptions,
    is_text: bool,
) -> tuple[tuple[Column, ...], Array, Array | None, list[str]]:
    """The description of each column, the observations, the next ones if there are any, and notes.

    `is_text` says that the source has no types, as a CSV file hasn't. `columns` is emptied as it is read.
    """
    names, following = roles["observation"], roles.get("next_observation", [])
    declared = options.categories or []
    if unknown := [name for name in declared if name not in names]:
        raise InputError(f"log.categories names {listed(unknown)}, but the observations are {listed(names)}.")
    count, paired = len(columns[names[0]]), len(following) == len(names)
    most_labels = MAX_FEATURES if len(names) == 1 else _MOST_LABELS
    described, parts, next_parts, gaps = [], [], [], []
    for i, name in enumerate(names):
        # A label may occur only in a next observation.
        pair = [columns[name], columns[following[i]]] if paired else [columns[name]]
        both = pd.concat(pair).rename(name)
        are_ids = len(names) == 1 and options.observation_kind == "discrete" and _spans(both, MAX_FEATURES)
        if name in declared or are_ids:
            column, numbers = _category(both, count, MAX_FEATURES, checked=False), None
        else:
            column, numbers = _described(both, count, cells, is_text, most_labels)
        numbers = column.numbers(both).astype(np.float32) if numbers is None else numbers
        column, missing = _with_filler(column, pair[0], numbers[:count])
        described.append(column)
        gaps += [f"{missing:,} in {name!r}"] if missing else []
        # Plain numbers are taken from their column again later, so that only one is held twice at a time.
        are_plain = column.kind == "number" and both.dtype.kind in "iuf"
        parts.append(pair[0] if are_plain else numbers[:count])
        next_parts.append(pair[-1] if are_plain else numbers[count:])
    notes = [f"Missing values, which the networks see as missing: {', '.join(gaps)}."] if gaps else []
    if labelled := [column.name for column in described if column.kind == "category"]:
        notes.append(f"Read as categories: {listed(labelled)}.")
    next_obs = None
    if following and not paired:
        next_obs = np.hstack([cells.numbers(columns[name]).reshape(count, -1) for name in following])
    columns.clear()
    obs = _rows(described, parts)
    if paired:
        next_obs = _rows(described, next_parts, obs.dtype)
    return tuple(described), obs, next_obs, notes


def _with_filler(column: Column, cells: pd.Series, numbers: Array) -> tuple[Column, int]:
    """The column, with the median to stand in for missing values if it has any, and their number."""
    if column.kind in ("category", "vector"):
        return column, int(cells.isna().sum()) if column.kind == "category" else 0
    numbers = numbers.reshape(len(numbers), column.size)
    missing = np.isnan(numbers[:, 0])
    if not missing.any():
        return column, 0
    filler = np.zeros(column.size) if missing.all() else np.median(numbers[~missing], axis=0)
    return replace(column, filler=tuple(filler.tolist())), int(missing.sum())


def labelled_actions(column: pd.Series, cells: Cells, options: LogOptions, is_text: bool) -> Column | None:
    """The labels of one column of actions, or None where its cells are the actions' own numbers."""
    are_codes = options.action_kind == "discrete" and _spans(column, MAX_ACTIONS)
    if are_codes or (options.action_kind != "continuous" and cells.kind(column) == "category"):
        return _category(column, 0, MAX_ACTIONS, checked=options.action_kind == "auto")
    try:
        numbers = cells.numbers(column, " For labels, set log.action_kind=discrete.")
    except InputError:
        if options.action_kind != "discrete":
            raise
        return _category(column, 0, MAX_ACTIONS, checked=False)
    return _coded(column, numbers, is_text)


def _spans(column: pd.Series, limit: int) -> bool:
    """Whether these are numbers too far apart to serve as indices."""
    return bool(column.dtype.kind in "iuf" and column.abs().max() >= limit)


def _described(
    column: pd.Series, count: int, cells: Cells, is_text: bool, most_labels: int
) -> tuple[Column, Array | None]:
    """With its numbers, where finding the description has already read them."""
    name, kind = str(column.name), cells.kind(column)
    if kind == "category":
        return _category(column, count, most_labels), None
    if kind == "duration":
        return Column(name, kind), None
    if kind == "time":
        times = cells.times(column)
        described = Column(name, kind, timezone=times.dt.tz and str(times.dt.tz))
        return described, described.numbers(times).astype(np.float32)
    numbers = cells.numbers(column, f" If the column holds labels, set log.categories=[{name}].")
    if kind == "vector":
        return Column(name, kind, shape=numbers.shape[1:]), numbers
    sample = thinned(numbers, 20_000).astype(np.float64)
    decimals = next((n for n in range(10) if np.array_equal(sample.round(n), sample, equal_nan=True)), None)
    described = Column(name, dtype=str(numbers.dtype), decimals=decimals)
    return _coded(column, numbers, is_text) or described, numbers


def _category(column: pd.Series, count: int, limit: int, checked: bool = True) -> Column:
    """A blank among the first `count` cells is a label of its own."""
    name, values = str(column.name), pd.Index(column.dropna().unique())
    if len(values) > limit:
        raise InputError(
            f"The column {name!r} has {len(values):,} different labels, such as {str(values[0])[:60]!r}, and "
            f"the limit is {limit:,}. Leave it out if it holds ids or free text, or group its labels."
        )
    labels = [value if isinstance(value, str | int | float) else str(value) for value in values.tolist()]
    labels.sort(key=lambda label: (isinstance(label, str), label))
    seen: dict[str, Any] = {}
    for label in labels:
        if re.search(r"\\x[89a-f][0-9a-f]", str(label)):
            raise InputError(
                f"The column {name!r} holds {label!r}, so the file is in another encoding. Save it as "
                "CSV UTF-8, or name its encoding, as in log.encoding=cp1252."
            )
        spelling = " ".join(normalize("NFKC", str(label)).lower().split()).rstrip(".")
        if checked and (other := seen.setdefault(spelling, label)) != label:
            setting = f"log.categories=[{name}]" if count else "log.action_kind=discrete"
            raise InputError(
                f"The column {name!r} holds both {other!r} and {label!r}. Spell them one way, or set "
                f"{setting} if they differ."
            )
    return Column(name, "category", (*labels, *[None] * column.iloc[:count].hasnans))


def _coded(column: pd.Series, numbers: Array, is_text: bool) -> Column | None:
    """Where the log wrote words or digits for these numbers, a policy should get them back."""
    if column.dtype.kind in "iuf" or numbers.ndim > 1:
        return None
    first = ~column.duplicated().to_numpy() & ~np.isnan(numbers)
    labels = column[first].tolist()
    has_words = any(isinstance(label, bool) or str(label).strip().isalpha() for label in labels)
    if not 0 < len(labels) <= _MOST_LABELS or not all(isinstance(label, str | bool) for label in labels):
        return None
    blanks = column[column.notna().to_numpy() & np.isnan(numbers)].unique().tolist()  # Such as "none".
    if (is_text and not has_words) or blanks:
        return None
    return Column(str(column.name), "coded", tuple(labels), tuple(numbers[first].astype(float).tolist()))


def _rows(columns: list[Column], parts: list[Any], like: Any = None) -> Array:
    """Arrays and Series side by side, in the type `like`, or else the smallest that loses nothing."""
    first, count = columns[0], len(parts[0])

    def numbers(i: int) -> Array:
        return Cells().numbers(parts[i]) if isinstance(parts[i], pd.Series) else np.asarray(parts[i])

    def filled(i: int) -> Array:
        return columns[i].filled(numbers(i).reshape(count, -1))

    # A name such as obs_0 is one element of a vector, even when it is the only one.
    is_element = first.kind != "vector" and plain(first.name)[-1:].isdigit()
    if len(parts) == 1 and first.kind in ("number", "coded", "vector") and not (first.filler or is_element):
        return numbers(0)  # Its own type and shape say what space it is in.
    if like is None or like == np.uint8:
        like = np.result_type(*(storage_type(filled(i)) for i in range(len(parts))))
    check_memory(2 * count * sum(column.width for column in columns) * like.itemsize, "The observations")
    for i in range(len(parts)):  # In place, so that each column is freed before the next is converted.
        parts[i] = cast(filled(i), like)
        pa.default_memory_pool().release_unused()
    rows = np.hstack(parts)
    parts.clear()
    return rows
