"""What a reader hands over: a log's rows, before episodes are settled and values checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array, Space
from deep_minmax.data.transitions import Origin

FLAGS = ("terminated", "truncated", "done")


@dataclass(eq=False)
class Steps:
    """N rows in order of time. A field that the log doesn't have is None."""

    obs: Array  # [N, D] flat rows.
    action: Array
    reward: Array
    observation_space: Space
    action_space: Space | None = None
    next_obs: Array | None = None
    # In place of `next_obs`: the rows after which one more observation was logged, and those observations.
    closing: tuple[Array, Array] | None = None
    terminated: Array | None = None
    truncated: Array | None = None
    done: Array | None = None  # An end of either kind.
    last: Array | None = None  # [N] bool: episodes' last rows, where the log numbers its episodes.
    episodes_are_stored: bool = False  # The format keeps episodes apart, so no flag starts a new one.
    episode_names: Sequence[Any] | None = None  # The log's own ids, for messages.
    probability: Array | None = None  # [N] of the logged action, or [N, n] of every action.
    origin: Origin = field(default_factory=Origin)
    notes: list[str] = field(default_factory=list)

    def place(self, row: int) -> str:
        """Where a row is, as the log itself marks episodes."""
        flags = [self.terminated, self.truncated, self.done] if self.last is None else [self.last]
        ends = np.flatnonzero(np.any([flag[:row] == 1 for flag in flags if flag is not None], axis=0))
        name = len(ends) if self.episode_names is None else self.episode_names[len(ends)]
        shown = name if str(name).isdigit() else repr(name)
        return f"episode {shown}, step {row - (ends[-1] + 1 if len(ends) else 0)}"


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
