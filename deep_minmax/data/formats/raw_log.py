"""What the readers hand over, and the steps that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from deep_minmax.data.arrays import read_arrays
from deep_minmax.data.limits import check_depth, is_image
from deep_minmax.data.names import REQUIRED, listed, named_by_user
from deep_minmax.data.options import ROLES
from deep_minmax.data.request import Request
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, counted
from deep_minmax.data.tables import read_dataframe
from deep_minmax.data.transitions import Origin


@dataclass
class RawLog:
    """Columns under the library's own names, with one row a step, and the role of each."""

    format: str
    columns: Any  # A dict of arrays, or a dataframe.
    roles: dict[str, Any] = field(default_factory=dict)  # As in `LogOptions.columns`. Empty: the usual names.
    notes: list[str] = field(default_factory=list)
    reordered: bool = False

    def steps(self, request: Request, source: str) -> Steps:
        """The user's settings come before the format's."""
        roles = {role: "" for role in ROLES if self.roles and role not in REQUIRED} | self.roles
        given = {role: names for role, names in request.options.columns.items() if names is not None}
        if self.roles.get("observation") == "observation":  # `observe` has followed this setting.
            given.pop("observation", None)
        options = replace(request.options, columns=roles | given)
        read = read_arrays if isinstance(self.columns, dict) else read_dataframe
        unscaled = self.format in ("rllib", "tianshou", "dreamer")
        origin = Origin(source, self.format, reordered=self.reordered, may_be_unscaled=unscaled)
        steps = read(self.columns, replace(request, options=options), origin)
        steps.one_hot_actions |= self.format in ("torchrl", "dreamer", "reagent")
        steps.notes += self.notes
        return steps

    def observe(self, names: list[str], request: Request, following: str | None = None) -> None:
        """Make the observation of the parts that the user named, or else of these. Several form a dict.

        `following` is the prefix of the next observation's parts.
        """
        chosen = named_by_user(list(self.columns), request.options, "observation")
        if chosen is None:
            small = [name for name in names if not is_image(np.shape(self.columns[name])[1:])]
            chosen = names if request.has_encoder else small or names
            if images := [name for name in names if name not in chosen]:
                self.notes.append(f"The images {listed(images)} are left out, as no encoder was given.")
            if len(chosen) > 1:
                self.notes.append(
                    f"The observation is {listed(chosen)}. Change it with log.columns.observation."
                )
        for role, prefix in (("observation", ""), ("next_observation", following)):
            if chosen and prefix is not None:
                parts = {
                    name.removeprefix("observation/"): self.columns.pop(prefix + name) for name in chosen
                }
                self.columns[role], self.roles[role] = parts if len(parts) > 1 else parts.popitem()[1], role

    def select(self, rows: Array) -> None:
        """By a mask, or by indices in their new order."""
        self.reordered |= rows.dtype != bool and bool((np.diff(rows) < 0).any())
        self.columns = mapped(self.columns, itemgetter(rows))

    def pair_up(self, last: Array, arriving: Sequence[str] = ()) -> None:
        """Make steps of rows whose `last` in each episode holds only the final observation.

        The `arriving` columns describe the step that led to their row.
        """
        rows = np.flatnonzero(~last)
        later = {name: self.columns[name] for name in arriving}
        later["next_observation"] = self.columns["observation"]
        self.select(rows)
        self.columns |= mapped(later, itemgetter(rows + 1))
        self.roles["next_observation"] = "next_observation"

    def number_episodes(self, first: Array, doubtful: Array) -> None:
        """Number the episodes that begin at `first`, and drop those whose first row may not be a start.

        A policy's value is an average over starts, so a state from the middle of an episode would bias it.
        """
        episode = np.cumsum(first) - 1
        self.columns["episode"], self.roles["episode"] = episode, "episode"
        headless = doubtful[first][episode]
        if headless.all():
            self.notes.append("No episode's start is in the log. The oldest steps left stand in for them.")
        elif headless.any():
            self.select(~headless)
            self.notes.append(
                f"{counted(headless.sum(), 'step')} dropped: the start of their episode may be missing."
            )

    def follows_an_end(self) -> Array:
        """[N] bool: the rows after an end flag of any kind."""
        flags = [self.columns[self.roles[role]].reshape(-1) for role in FLAGS if role in self.roles]
        return np.asarray(np.roll(np.any(flags, axis=0), 1))

    def follows_a_reset(self) -> Array:
        """Also the rows that don't begin where the one before ended: a collector may reset at any time."""
        found = self.follows_an_end()

        def mark(pair: Sequence[Array]) -> None:
            found[1:] |= (pair[0][1:] != pair[1][:-1]).any(axis=tuple(range(1, pair[0].ndim)))

        if "next_observation" in self.roles:
            combined([self.columns[self.roles[role]] for role in ("observation", "next_observation")], mark)
        return found


def combined(parts: Sequence[Any], join: Callable[[Sequence[Any]], Any], depth: int = 0) -> Any:
    """`join` applied to each leaf of several dicts or tuples with one structure."""
    check_depth(depth)
    if isinstance(parts[0], Mapping):
        return {key: combined([part[key] for part in parts], join, depth + 1) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(combined(leaves, join, depth + 1) for leaves in zip(*parts, strict=True))
    return join(parts)


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """`change` applied to each leaf of a dict or a tuple."""
    return combined([tree], lambda leaves: change(leaves[0]))


def changes(ids: Array) -> Array:
    """[N] bool, true on the first row of each run of equal ids."""
    return np.append(True, ids[1:] != ids[:-1])


def arrow_values(column: Any) -> Array:
    """An Arrow column of values, or of lists of one size, as an array."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if not isinstance(column, pa.FixedSizeListArray) and len(column.value_lengths().unique()) > 1:
        raise ValueError("a column's rows differ in length")
    values = arrow_values(column.flatten())
    return values.reshape(len(column), -1, *values.shape[1:])
