"""The columns of a log that have no role in it, such as a proposed action or a patient's age group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from deep_minmax.data.spaces import Array
from deep_minmax.data.times import naive


def stored(name: str, values: Any) -> dict[str, Any]:
    """A column as `Extra` holds it, or nothing if it holds objects that have no place in a table."""
    if values.dtype.kind == "M":
        return {name: naive(values) if values.ndim == 1 else values}
    if values.dtype.kind in "biufm":
        return {name: np.asarray(values)}
    try:
        cell = np.asarray(values[:1])[0]
        if isinstance(cell, list | tuple | np.ndarray):
            return {name: np.array(values.tolist(), float)}
        return {name: pd.Categorical(values)}
    except (TypeError, ValueError):
        return {}


@dataclass(frozen=True, eq=False, repr=False)
class Extra(Mapping[str, Array]):
    """Name -> an array with a row for each transition. Text comes as objects, and a blank as NaN."""

    stored: dict[str, Any] = field(default_factory=dict)  # Arrays and Categoricals, by row of the log.
    row: Array = field(default_factory=lambda: np.empty(0, int))  # [N]: each transition's row.
    next_row: Array = field(default_factory=lambda: np.empty(0, int))  # Its next observation's, or -1.

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.stored[name][self.row])

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __repr__(self) -> str:
        return f"Extra({list(self)})"

    @property
    def has_next(self) -> Array:
        """[N] bool: the next observation is a row of the log, be it a transition or an episode's last row."""
        return self.next_row >= 0

    def at_next(self, name: str) -> Array:
        """The column at each next observation. Where `has_next` is false, the transition's own value."""
        return np.asarray(self.stored[name][np.where(self.has_next, self.next_row, self.row)])

    def select(self, kept: Array) -> "Extra":
        """For the transitions of this mask, with nothing left of the other rows."""
        if not self.stored:
            return self
        row, next_row = self.row[kept], self.next_row[kept]
        used = np.union1d(row, next_row[next_row >= 0])
        stored = {
            name: values[used].remove_unused_categories()
            if isinstance(values, pd.Categorical)
            else values[used]
            for name, values in self.stored.items()
        }
        return Extra(stored, used.searchsorted(row), np.where(next_row < 0, -1, used.searchsorted(next_row)))
