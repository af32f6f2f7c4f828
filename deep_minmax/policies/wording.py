"""Policies that speak in a log's own column names and action labels, and the translation of their answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Distribution

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed
from deep_minmax.data.spaces import Array, Space
from deep_minmax.data.table import Table
from deep_minmax.policies.calling import evaluating
from deep_minmax.policies.choices import ActionSpace

ROUNDING = 0.02  # How far probabilities may sum from 1, as they do when saved with two decimals.


def meaning(label: Any) -> float | str:
    """1, 1.0, "1" and True are one label, since a header or a spreadsheet turns each into another."""
    text = str(label).strip()
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(text.lower(), text))
    return text


@dataclass(frozen=True)
class Wording:
    """What a log calls its observations and actions. An error's message continues "The policy ..."."""

    table: Table
    action_space: ActionSpace
    is_named: bool
    # The action that each of a policy's numbers 0, 1, ... stands for, where it knows only numbers.
    numbering: Sequence[Any] | None

    @classmethod
    def of(
        cls,
        observation_space: Space,
        action_space: ActionSpace,
        table: Table | None,
        numbering: Sequence[Any] | None,
    ) -> Self:
        return cls(table or Table.unnamed(observation_space), action_space, table is not None, numbering)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.action_space, spaces.Discrete)

    @cached_property
    def labels(self) -> Sequence[Any]:
        assert isinstance(self.action_space, spaces.Discrete)
        first = int(self.action_space.start)
        return self.table.action_labels or range(first, first + int(self.action_space.n))

    @cached_property
    def _places(self) -> dict[float | str, int]:
        places = {key(label): i for key in (meaning, str) for i, label in enumerate(self.labels)}
        numbered = {float(i): self._place(label, places) for i, label in enumerate(self.numbering or ())}
        if self.numbering is None:
            return places
        return {key: i for key, i in places.items() if not isinstance(meaning(key), float)} | numbered

    def _place(self, label: Any, places: Mapping[float | str, int]) -> int:
        if (place := places.get(str(label), places.get(meaning(label)))) is None:
            fix = "Use one of those"
            if isinstance(meaning(label), float) and self.table.action_labels:
                fix += ", or say which its numbers 0, 1, ... stand for, with the policy option labels=[...]"
            raise InputError(
                f"gives the action {str(label)[:60]!r}, but the log's actions are "
                f"{listed([str(each) for each in self.labels])}. {fix}."
            )
        return place

    def places(self, labels: Iterable[Any]) -> Array:
        """Where each label comes among the log's actions."""
        return np.array([self._place(label, self._places) for label in labels], np.int64)

    def actions(self, answer: Any) -> Array:
        """Labels [B] -> the actions' numbers [B]. For a Box, numbers [B] or [B, A] -> floats [B, A]."""
        if isinstance(self.action_space, spaces.Box):
            names = list(self.table.action_names)
            if isinstance(answer, pd.DataFrame) and set(answer) == set(names):
                answer = answer[names]
            try:
                return np.array(answer, np.float32).reshape(len(answer), -1)
            except (TypeError, ValueError) as error:
                raise InputError(f"must give numbers, as the log's actions are ({error}).") from None
        codes, found = pd.factorize(answer if isinstance(answer, pd.Series) else np.ravel(answer))
        if (codes < 0).any():
            raise InputError(
                "gives no action for some rows. Give one for each, also where values are missing."
            )
        actions: Array = self.places(found)[codes] + int(self.action_space.start)
        return actions

    def gives_chances(self, answer: Any) -> bool:
        if not self.is_discrete or np.ndim(answer) != 2:
            return False
        is_label = isinstance(answer, pd.DataFrame) and meaning(answer.columns[0]) in self._places
        return np.shape(answer)[1] > 1 or (is_label and not isinstance(answer.columns, pd.RangeIndex))

    def chances(self, answer: Any) -> Array:
        """A frame with labels as its columns, or an array with a column for each action -> [B, n]."""
        frame = pd.DataFrame(answer)
        if not isinstance(answer, pd.DataFrame) and self.numbering is None:
            in_words = any(isinstance(meaning(label), str) for label in self.labels)
            if in_words or frame.shape[1] != len(self.labels):
                raise InputError(
                    f"gives {frame.shape[1]} probabilities a row without saying whose they are. Give a frame "
                    f"with columns from {listed([str(label) for label in self.labels])}, "
                    "or their order as the policy option labels=[...]."
                )
            frame.columns = sorted(self.labels, key=meaning)
        try:
            given = frame.to_numpy(np.float32, na_value=0, copy=True)
        except (TypeError, ValueError) as error:
            raise InputError(f"gives several columns, which must hold probabilities ({error}).") from None
        totals = given.sum(1)
        if (wrong := ~((abs(totals - 1) <= ROUNDING + 1e-6) & (given >= 0).all(1))).any():
            raise InputError(
                f"gives the probabilities {np.array2string(given[wrong][0], precision=3, threshold=12)} on a "
                "row. They must be 0 or more and sum to 1."
            )
        chances = np.zeros((len(frame), len(self.labels)), np.float32)
        for place, column in zip(self.places(frame.columns), given.T, strict=True):
            chances[:, place] += column / totals
        return chances

    def read(self, answer: Any) -> Array | Categorical:
        """An answer in the log's words, as any other policy would give it."""
        return categorical(self.chances(answer)) if self.gives_chances(answer) else self.actions(answer)

    def call(self, policy: Any, _: Space, rows: Array) -> Any:
        return policy.decide(self, rows)


def categorical(chances: Array) -> Categorical:
    return Categorical(torch.from_numpy(chances), validate_args=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePolicy(ABC):
    """It is loaded without the log, and learns the log's wording when it is bound."""

    numbering: Sequence[Any] | None = None
    table: Table | None = None  # That of a log given on loading, for a simulator, which has no names.

    @abstractmethod
    def __call__(self, frame: pd.DataFrame) -> Any:
        """Its answer, in its own words."""

    def check(self, wording: Wording) -> list[str]:
        """Raise if it doesn't fit this log, or give notes. Both continue "The policy ..."."""
        return []

    def decide(self, wording: Wording, rows: Array) -> Any:
        """Actions, or a Distribution, for flat rows."""
        return wording.read(self(wording.table.frame(rows)))


@dataclass(frozen=True, eq=False)
class FramePolicy(TablePolicy):
    """A function of a dataframe of observations."""

    function: Callable[[pd.DataFrame], Any]

    def __call__(self, frame: pd.DataFrame) -> Any:
        return self.function(frame)

    def decide(self, wording: Wording, rows: Array) -> Any:
        frame = wording.table.frame(rows)
        index = frame.index
        try:
            with torch.no_grad(), evaluating(self.function):
                answer = self.function(frame)
        except KeyError as error:
            raise InputError(
                f"looks for {error}. It gets the log's observation columns, {listed(wording.table.names)}. "
                "Add any other that it needs to log.columns.observation."
            ) from error
        if isinstance(answer, Distribution):
            return answer
        if isinstance(answer, Mapping):
            answer = pd.DataFrame(answer, index)
        elif np.isscalar(answer):
            answer = np.full(len(index), answer)
        elif isinstance(answer, pd.Series | pd.DataFrame) and answer.index.sort_values().equals(index):
            answer = answer.sort_index()  # Sorting or grouping may have moved its rows.
        return wording.read(answer)
