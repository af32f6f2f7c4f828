"""A log's observations and actions as named numbers, for statements in the user's own words."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from deep_minmax.data.spaces import Array
from deep_minmax.data.table import Column
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.wording import Wording

_DAY = pd.Timedelta(days=1)


class Steps(NamedTuple):
    """Flat observations and raw actions. Step i has the observation `obs[state[i]]`."""

    obs: Array
    state: Array
    action: Array

    def at(self, index: Array) -> "Steps":
        return Steps(self.obs[self.state[index]], np.arange(len(index)), self.action[index])


def plain_number(value: float) -> str:
    return f"{value + 0:.12g}"


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    read: Callable[[Steps], Array]  # Floats, and NaN where a value is missing.
    show: Callable[[float], str] = plain_number
    is_category: bool = False
    is_action: bool = False


def observed(data: Transitions) -> Iterator[Variable]:
    """One for each column, or for each element of a column of vectors."""
    for column, place in Wording.of(
        data.observation_space, data.action_space, data.table, None
    ).table.places():
        if column.kind == "vector":
            for i in range(column.size):
                yield Variable(f"{column.name}[{i}]", partial(_element, place.start + i))
        elif column.kind in ("category", "coded"):
            labels = dict(zip(column.codes or range(len(column.labels)), column.labels, strict=True))
            yield Variable(column.name, partial(_codes, column, place), partial(_label, labels), True)
        else:
            example = pd.Series(column.cells(data.obs[:1, place]))
            is_category = data.table is None and column.dtype == "int64"
            yield Variable(column.name, partial(_numbers, column, place), shown_like(example), is_category)


def chosen(data: Transitions) -> list[Variable]:
    """The discrete action, or each element of a continuous one."""
    if isinstance(space := data.action_space, spaces.Discrete):
        labels = {i + int(space.start): data.action_label(i) for i in range(space.n)}
        return [Variable("", lambda steps: steps.action.astype(float), partial(_label, labels), True, True)]
    size = data.action.shape[1]
    names: Sequence[str] = data.table.action_names if data.table else ()
    names = names if len(names) == size else [f"action_{i}" for i in range(size)]
    return [Variable(name, partial(_action, i), is_action=True) for i, name in enumerate(names)]


def as_numbers(cells: pd.Series) -> Array:
    """Times count in days, on their own clock, and durations in seconds."""
    if cells.dtype.kind == "M":
        return np.asarray((cells.dt.tz_localize(None) - pd.Timestamp(0)) / _DAY)
    return np.asarray(cells.dt.total_seconds() if cells.dtype.kind == "m" else cells, float)


def shown_like(cells: pd.Series) -> Callable[[float], str]:
    """The inverse of `as_numbers`, as text."""
    if cells.dtype.kind == "M":
        return lambda days: str((pd.Timestamp(0) + days * _DAY).round("s")).removesuffix(" 00:00:00")
    return (lambda seconds: str(pd.Timedelta(seconds=seconds))) if cells.dtype.kind == "m" else plain_number


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` up to, but not at, `high`."""
    first = -math.floor(math.log10(max(abs(low), abs(high)))) - 1
    rounded = (round(math.ceil(round(low * 10.0**n, 9)) / 10.0**n, n) for n in range(first, first + 13))
    return next((each for each in rounded if low <= each < high), low)


def _label(labels: dict[Any, Any], code: float) -> str:
    return str(labels[min(labels, key=lambda known: abs(known - code))])


def _element(place: int, steps: Steps) -> Array:
    return np.array(steps.obs[steps.state, place], float)


def _action(place: int, steps: Steps) -> Array:
    return steps.action[:, place].astype(float)


def _numbers(column: Column, place: slice, steps: Steps) -> Array:
    return as_numbers(pd.Series(column.cells(steps.obs[steps.state, place])))


def _codes(column: Column, place: slice, steps: Steps) -> Array:
    cells = pd.Series(column.cells(steps.obs[steps.state, place]))
    return np.where(cells.isna(), np.nan, column.numbers(cells)[:, 0])
