"""Policies written out row by row: a column of the log, columns of probabilities, or an array."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed
from deep_minmax.data.rows import blocks
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.wording import FramePolicy, TablePolicy, Wording, categorical

NEXT = "next_"  # The column next_X holds X at each next observation.


def _hashes(rows: Array) -> Array:
    """[B, D] -> [B] uint64. Equal values give equal hashes, whatever their dtype or the sign of a zero."""
    weights = pd.util.hash_array(np.arange(1, rows.shape[1] + 1)) | np.uint64(1)
    hashes = np.empty(len(rows), np.uint64)
    for block in blocks(rows):
        values = rows[block].astype(np.float64) + 0.0
        hashes[block] = pd.util.hash_array(values.ravel()).reshape(values.shape) @ weights
    return hashes


class OneOf(Distribution):
    """For each row, any of `count` actions from `first` on. Their mean could be an action that no row has."""

    def __init__(self, actions: Array, first: Array, count: Array) -> None:
        self.actions, self.first, self.count = map(torch.from_numpy, (actions, first, count))
        super().__init__(self.first.shape, self.actions.shape[1:], validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shares = torch.rand(*sample_shape, len(self.first), dtype=torch.float64)
        return self.actions[self.first + (shares * self.count).long()]


@dataclass(frozen=True, eq=False)
class ColumnPolicy(TablePolicy):
    """Known on the log's observations only. Where equal ones have different entries, it is their mixture."""

    wording: Wording
    hashes: Array  # [G] of the distinct observations, in order.
    entries: Array  # For each of those an action or chances. With `edges`, all its continuous actions.
    edges: Array | None = None  # [G + 1]
    mixed_rows: int = 0

    def __call__(self, frame: pd.DataFrame) -> Any:
        raise InputError("A policy given row by row can be evaluated on its log, but not called.")

    def check(self, wording: Wording) -> list[str]:
        if wording.table != self.wording.table:
            raise InputError("was read from another log. Load it with this one as data=.")
        note = (
            f"has different entries for equal observations, on {self.mixed_rows:,} rows, so there it draws "
            "one of them at random. If it depends on other columns, add them to log.columns.observation."
        )
        return [note] if self.mixed_rows else []

    def decide(self, wording: Wording, rows: Array) -> Any:
        asked = _hashes(rows)
        places = self.hashes.searchsorted(asked).clip(max=len(self.hashes) - 1)
        if (self.hashes[places] != asked).any():
            raise InputError(
                "is known only on the log's own rows, and was asked about another observation. "
                "To go beyond the log, give the function or the model that made it."
            )
        if self.edges is not None:
            return OneOf(self.entries, self.edges[places], self.edges[places + 1] - self.edges[places])
        entries = self.entries[places]
        return categorical(entries) if wording.is_discrete and entries.ndim == 2 else entries


def load_columns(pattern: str, data: Transitions, numbering: Sequence[Any] | None) -> TablePolicy:
    """The column of this name, or those that match a `*`, which stands for an action's label."""
    observed = data.table.names if data.table else []
    offered = [*data.extra, *observed]
    before, star, after = pattern.partition("*")
    expression = re.compile(f"{re.escape(before)}(.+){re.escape(after)}")
    if pattern in offered or not star:
        keys = {pattern: pattern} if pattern in offered else {}
    else:
        keys = {name: match[1] for name in offered if (match := expression.fullmatch(name))}
        keys = {
            name: key for name, key in keys.items() if name.removeprefix(NEXT) not in keys.keys() - {name}
        }
    if not keys:
        raise InputError(
            "matches no column of the log. Those that can hold a policy are: "
            f"{listed(offered) or 'none'}. For the logged actions, use the policy clone."
        )
    if pattern not in offered:
        keys = {name: _action_name(key, data) for name, key in keys.items()}

    def gathered(read: Any, prefix: str = "") -> pd.DataFrame | Array:
        if pattern in offered:
            column = np.asarray(read(prefix + pattern))
            return np.stack(column.tolist()) if isinstance(column[0], np.ndarray | list) else column
        return pd.DataFrame({key: read(prefix + name) for name, key in keys.items()})

    if set(keys) <= set(observed):
        return FramePolicy(lambda frame: gathered(frame.get), numbering=numbering, table=data.table)
    if among := [name for name in keys if name in observed]:
        raise InputError(f"also matches the observations {listed(among)}. Give a narrower pattern.")
    if all(NEXT + name in data.extra for name in keys):
        following, has_next = gathered(data.extra.get, NEXT), np.ones(len(data), bool)
    else:
        following, has_next = gathered(data.extra.at_next), data.extra.has_next
    return _by_observation(data, gathered(data.extra.get), following, has_next, numbering)


def _action_name(key: str, data: Transitions) -> str:
    """The continuous action's column that ends in `key`, so that the order of the columns doesn't matter."""
    names = data.table.action_names if data.table and data.action.ndim > 1 else ()
    return next((name for name in names if name == key or name.endswith(f"_{key}")), key)


def load_array(values: Any, data: Transitions, numbering: Sequence[Any] | None) -> TablePolicy:
    """An action, or probabilities, for each row: each transition, and perhaps each final observation."""
    if data.origin.reordered:
        raise InputError(
            "is an array, and the log's rows were sorted on reading, so it could be in either order. "
            "Add it to the table as a column, and give column:NAME."
        )
    values = values if isinstance(values, pd.DataFrame) else np.asarray(values)
    is_last = data.is_last
    for has_final in (np.zeros(len(data), bool), is_last & ~data.terminated, is_last):
        if np.shape(values)[:1] == (len(data) + has_final.sum(),):
            row = np.arange(len(data)) + has_final.cumsum() - has_final
            own, following = (values.take(each, axis=0) for each in (row, row + has_final))
            return _by_observation(data, own, following, has_final, numbering)
    raise InputError(
        f"has shape {np.shape(values)}, but the log has {len(data):,} transitions in {data.n_episodes:,} "
        "episodes. Give a row for each, or add it to the table as a column, and give column:NAME."
    )


def _by_observation(
    data: Transitions, own: Any, following: Any, has_next: Array, numbering: Sequence[Any] | None
) -> ColumnPolicy:
    """From the entries at each observation, and at each next one that `has_next`."""
    wording = Wording.of(data.observation_space, data.action_space, data.table, numbering)
    if (blank := _is_blank(own, wording)).any():
        row = int(blank.argmax())
        raise InputError(
            f"is blank on {blank.sum():,} of the log's steps, first at step {data.step[row]} of episode "
            f"{data.episode[row]}, counting from 0. Fill them in."
        )
    here, after = _hashes(data.obs), _hashes(data.next_obs)
    # Any other next observation is the following transition's own, and counts there.
    is_last = data.is_last | (after != np.roll(here, -1))
    given = is_last & ~data.terminated & has_next & ~_is_blank(following, wording)
    hashes = np.concatenate([here, after[given]])
    unknown = is_last & ~pd.Index(after).isin(hashes)
    if count := np.sum(unknown & ~data.terminated):
        raise InputError(
            f"has no entry for the final observation of {count:,} episodes that were cut off, and their "
            f"value goes on from there. Give one after each such episode's last step or, for a column X, in "
            f"{NEXT}X. Or leave out the log's next observations, so that each last row is the final one."
        )
    read = wording.chances if wording.gives_chances(own) else wording.actions
    entries = read(own)
    # Nothing follows a termination, so any entry serves there. But it may be asked for.
    hashes = np.concatenate([hashes, after[unknown]])
    final = read(following[given]) if given.any() else entries[:0]
    entries = np.concatenate([entries, final, entries[np.zeros(unknown.sum(), int)]])

    order = hashes.argsort(kind="stable")
    hashes, entries = hashes[order], entries[order]
    first = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    edges = np.append(first, len(hashes))
    counts = np.diff(edges)
    differs = (entries != entries[first.repeat(counts)]).reshape(len(entries), -1).any(1)
    mixed_rows = int(counts[np.logical_or.reduceat(differs, first)].sum())
    policy = ColumnPolicy(wording, hashes[first], entries[first], mixed_rows=mixed_rows, table=data.table)
    if not mixed_rows:
        return policy
    if not wording.is_discrete:
        return replace(policy, entries=entries, edges=edges)
    if entries.ndim == 1:
        entries = entries[:, None] - getattr(data.action_space, "start", 0) == np.arange(len(wording.labels))
    return replace(policy, entries=np.add.reduceat(entries, first, dtype=np.float64) / counts[:, None])


def _is_blank(entries: Any, wording: Wording) -> Array:
    """[N] bool. Among probabilities, a blank beside others is a zero."""
    missing = np.asarray(pd.isna(entries)).reshape(len(entries), -1)
    return np.asarray(missing.all(1) if wording.is_discrete else missing.any(1))
