"""The one table of steps that every reader hands over, before any of it is ordered, paired or checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from deep_minmax.core.errors import InputError
from deep_minmax.data.request import Request
from deep_minmax.data.rows import discrete_space, infer_space, numeric, observation_rows
from deep_minmax.data.spaces import Array, Space
from deep_minmax.data.table import Table
from deep_minmax.data.transitions import Origin

FLAGS = ("terminated", "truncated", "done")
PER_ROW = ("obs", "action", "next_obs", "probability", "last", "reward", *FLAGS, "first", "episode", "step")


@dataclass(eq=False)
class Steps:
    """N rows, as the log has them. A field that it doesn't have is None.

    The stages replace these arrays and never write to them, because they may be the caller's.
    """

    obs: Array  # [N, D] flat rows.
    action: Array  # NaN on a row that has none.
    reward: Array
    observation_space: Space
    action_space: Space | None = None
    next_obs: Array | None = None
    # In place of `next_obs`: the rows after which one more observation was logged, and those observations.
    final_obs: tuple[Array, Array] | None = None
    terminated: Array | None = None
    truncated: Array | None = None
    done: Array | None = None  # An end of either kind.
    first: Array | None = None  # RLDS's and Dreamer's `is_first`.
    episode: Any = None  # Ids of any kind, in an array or a Categorical. The rows may be in any order.
    step: Array | None = None  # Numbers or times that order the rows of an episode.
    step_name: str = "step"
    last: Array | None = None  # [N] bool, in place of ids: episodes' last rows, where the rows are in order.
    episodes_are_stored: bool = False  # The format keeps episodes apart, so no flag starts a new one.
    episode_names: Sequence[Any] | None = None  # The log's own ids, for messages.
    probability: Array | None = None  # [N] of the logged action, or [N, n] of every action.
    one_hot_actions: bool = False  # The format writes discrete actions so.
    untyped_actions: bool = False  # The format can't tell 2 from 2.0, so the values decide the kind.
    action_labels: dict[int, Any] = field(default_factory=dict)  # What the log wrote for each action.
    table: Table | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # Other columns, by row of the log.
    row: Array | None = None  # Each row's place in the log, once that has changed.
    final_row: Array | None = None  # Likewise for `final_obs`, where those were rows.
    origin: Origin = field(default_factory=Origin)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.reward)

    def take(self, rows: Array) -> None:
        """Keep these rows. One array at a time, so that each is freed before the next is copied."""
        self.row = self.log_rows()[rows]
        for name in PER_ROW:
            if (values := getattr(self, name)) is not None:
                setattr(self, name, values[rows])

    def log_rows(self) -> Array:
        return np.arange(len(self)) if self.row is None else self.row

    def flagged(self) -> Array:
        """[N] bool: the rows with an end flag of any kind."""
        flags = [flag == 1 for name in FLAGS if (flag := getattr(self, name)) is not None]
        return np.asarray(np.any([np.zeros(len(self), bool), *flags], axis=0))

    def without_action(self) -> Array:
        """[N] bool."""
        return np.asarray(np.isnan(self.action).reshape(len(self), -1).all(axis=1))

    def place(self, row: int) -> str:
        """Where a row is, as the log itself marks episodes."""
        ends = np.flatnonzero((self.flagged() if self.last is None else self.last)[:row])
        name = str(len(ends) if self.episode_names is None else self.episode_names[len(ends)])
        shown = name if name.isdigit() else repr(name)
        return f"episode {shown}, step {row - (ends[-1] + 1 if len(ends) else 0)}"


def steps_from(fetch: Callable[[str], Any], request: Request, origin: Origin) -> Steps:
    """`fetch` gives the values for a role, or None. It is asked once for each."""

    def whole(role: str) -> Any:
        values = fetch(role)
        return None if values is None else numeric(values, f"the {role} field")[:]

    obs, following = fetch("observation"), fetch("next_observation")
    space, kind = request.observation_space, request.options.observation_kind
    notes = []
    if space is None:
        space = infer_space(obs, "the observations", kind)
        if isinstance(space, Discrete) and following is not None:
            # A terminal state occurs only as a next one.
            states = [numeric(values, "the observations")[:].reshape(-1) for values in (obs, following)]
            space = discrete_space(np.concatenate(states))
        if isinstance(space, Discrete) and kind == "auto":
            notes.append(
                f"The observations are read as {space}. For amounts, set log.observation_kind=continuous."
            )
    request.check(space)
    obs = observation_rows(space, obs, "the observations")
    if following is not None:
        # Casting to uint8 would wrap values round, where the other types round them.
        dtype = None if obs.dtype == np.uint8 else obs.dtype
        following = observation_rows(space, following, "the next observations", dtype)
        obs = obs.astype(following.dtype, copy=False)
    probability, logarithms = whole("probability"), whole("log_probability")
    if probability is None and logarithms is not None and logarithms.any():  # All 0 is a placeholder.
        with np.errstate(over="ignore"):
            probability = np.exp(logarithms, dtype=np.float64)
    return Steps(
        obs=obs,
        next_obs=following,
        observation_space=space,
        action_space=request.action_space,
        **{role: whole(role) for role in ("action", "reward", *FLAGS, "first")},
        episode=fetch("episode"),
        step=fetch("step"),
        probability=probability,
        origin=origin,
        notes=notes,
    )


def empty_log(origin: Origin) -> InputError:
    return InputError(f"The log ({origin.source}) is empty. Give one with at least one transition.")


def last_rows(lengths: Any) -> Array:
    """[N] bool, true on the last row of each of these episodes."""
    ends = np.cumsum(lengths, dtype=np.int64)
    last = np.zeros(ends[-1] if len(ends) else 0, bool)
    last[ends[ends > 0] - 1] = True
    return last


def lengths_of(last: Array) -> Array:
    return np.diff(np.flatnonzero(last), prepend=-1)


def step_numbers(last: Array) -> Array:
    """Each row's index within its episode. The final row must be a last row."""
    lengths = lengths_of(last)
    step = np.ones(len(last), np.int64)
    step[0] = 0
    step[np.cumsum(lengths[:-1])] = 1 - lengths[:-1]
    return np.cumsum(step, out=step)


def counted(count: Any, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"
