"""A table's own names, text, times and gaps, and how they map to the flat rows that networks take."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed
from deep_minmax.data.spaces import Array, Space, categories, width
from deep_minmax.data.times import naive

_DAY = 86_400  # Seconds.
_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Column:
    """One observation column. Its kind says what it takes up in a flat row.

    number: itself. vector: its elements. duration: its seconds. category: the index of its label.
    coded: the number that its label stands for, as "yes" does for 1.
    time: the day and the second of the day, because float32 can't hold both in one number.
    """

    name: str
    kind: str = "number"
    labels: tuple[Any, ...] = ()  # None among a category's labels stands for a missing value.
    codes: tuple[float, ...] = ()  # The number of each coded label.
    filler: tuple[float, ...] | None = None  # Stands in for a missing value. A flag for that then follows.
    dtype: str = "float64"  # Of a number, as the log had it.
    decimals: int | None = None  # Rounding to these undoes the rounding to float32.
    shape: tuple[int, ...] = ()  # Of a vector.
    timezone: str | None = None

    @property
    def size(self) -> int:
        """The number of values, without the flag for a missing one."""
        return 2 if self.kind == "time" else math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.size + (self.filler is not None)

    def numbers(self, cells: pd.Series) -> Array:
        """[B, size], NaN where a value is missing."""
        if self.kind in ("category", "coded"):
            found, values = pd.factorize(cells)
            known = dict(zip(self.labels, self.codes or range(len(self.labels)), strict=True))
            values = [value if value in known else str(value) for value in values]  # Such as pandas' ranges.
            if unseen := [value for value in values if value not in known]:
                raise InputError(
                    f"The column {self.name!r} holds {listed(unseen)}, which the log never does. "
                    f"It has {listed([str(label) for label in self.labels])}."
                )
            return np.array([*map(known.get, values), known.get(None, np.nan)], float)[found, None]
        if self.kind == "time":
            return np.column_stack(np.divmod((naive(cells) - np.datetime64(0, "s")) / _SECOND, _DAY))
        if self.kind == "duration":
            return np.asarray(pd.to_timedelta(cells) / _SECOND)[:, None]
        if self.kind == "vector":
            return np.array(cells.tolist(), float).reshape(len(cells), self.size)
        values = np.asarray(cells.to_numpy(float, na_value=np.nan))
        return values[:, None]

    def filled(self, numbers: Array) -> Array:
        """[B, size] -> [B, width]."""
        if self.filler is None:
            return numbers
        missing = np.isnan(numbers).any(axis=1, keepdims=True)
        return np.hstack([np.where(missing, self.filler, numbers), missing])

    def cells(self, part: Array) -> Any:
        """[B, width] -> the values as the log wrote them."""
        values = part[:, : self.size].astype(np.float64)
        if self.filler is not None:
            values[part[:, -1] > 0.5] = np.nan
        if self.kind == "vector":
            return list(values.reshape(len(values), *self.shape))
        if self.kind == "time":
            times = pd.to_datetime(values @ [_DAY, 1], unit="s").round("ms")
            return times.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else times
        number = values[:, 0]
        if self.kind == "duration":
            return pd.to_timedelta(number, unit="s").round("ms")
        if self.kind != "number":
            codes = np.array(self.codes or range(len(self.labels)))
            order = codes.argsort(kind="stable")
            nearest = order[np.searchsorted((codes[order][1:] + codes[order][:-1]) / 2, number)]
            labels = [np.nan if label is None else label for label in self.labels]
            labels += [np.nan] * (self.filler is not None)
            return pd.Series(labels).array.take(np.where(np.isnan(number), -1, nearest))
        if self.decimals is not None:
            rounded = number.round(self.decimals)
            number = np.where(rounded.astype(np.float32) == number, rounded, number)
        # A model's or a simulator's rows need not be whole where the log's are.
        fits = "float" in self.dtype or (
            not (number % 1).any() and (number.astype(self.dtype) == number).all()
        )
        return number.astype(self.dtype) if fits else number


@dataclass(frozen=True)
class Table:
    """What a log with named columns calls its observations and actions."""

    columns: tuple[Column, ...]
    action_labels: tuple[Any, ...] | None = None  # Of each discrete action, in order.
    action_names: tuple[str, ...] = ()  # The action columns.

    @classmethod
    def unnamed(cls, space: Space) -> Self:
        """obs_0, obs_1, ... for a log that has no names."""
        whole = {column for column, _, _ in categories(space)}
        kinds = ("int64" if i in whole else "float64" for i in range(width(space)))
        return cls(tuple(Column(f"obs_{i}", dtype=kind) for i, kind in enumerate(kinds)))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def places(self) -> Iterator[tuple[Column, slice]]:
        """Each column, and where it lies in a flat row."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.width)
            start += column.width

    def frame(self, rows: Array) -> pd.DataFrame:
        """[B, D] -> the observation columns as the log wrote them."""
        rows = np.asarray(rows)
        return pd.DataFrame({column.name: column.cells(rows[:, place]) for column, place in self.places()})

    def rows(self, frame: pd.DataFrame) -> Array:
        """The inverse of `frame`: [B, D] float64. Other columns of the frame are ignored."""
        if absent := [name for name in self.names if name not in frame]:
            raise InputError(f"The table lacks {listed(absent)}. It needs {listed(self.names)}.")
        parts = []
        for column in self.columns:
            try:
                parts.append(column.filled(column.numbers(frame[column.name])))
            except InputError:
                raise
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"The column {column.name!r} must hold a {column.kind} in each row, as the log's does."
                ) from error
            if not np.isfinite(parts[-1]).all():
                raise InputError(
                    f"The column {column.name!r} has a missing or infinite value, which it never has in the "
                    "log. Fill it in."
                )
        return np.hstack(parts)

    def space(self) -> Space | None:
        """A Dict of the columns, or None where they are all plain numbers and so form one vector."""
        if all(column.kind != "category" and column.filler is None for column in self.columns):
            return None
        parts: dict[str, Space] = {}
        for column in self.columns:
            parts[column.name] = (
                spaces.Discrete(len(column.labels))
                if column.kind == "category"
                else spaces.Box(-np.inf, np.inf, (column.size,), np.float32)
            )
            if column.filler is not None:
                flag = f"{column.name} is missing"
                while flag in self.names:
                    flag += "_"
                parts[flag] = spaces.Discrete(2)
        return spaces.Dict(list(parts.items()))  # A list keeps its order.

    def described(self) -> dict[str, Any]:
        """Fit for JSON."""
        return asdict(self)

    @classmethod
    def from_described(cls, described: dict[str, Any]) -> Self:
        columns = tuple(Column(**with_tuples(column)) for column in described["columns"])
        return cls(**with_tuples(described | {"columns": columns}))


def with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    """A frozen record's fields, whose tuples JSON has turned into lists."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
