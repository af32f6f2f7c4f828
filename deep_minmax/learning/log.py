"""A log as the networks see it: scaled tensors, with each state stored once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import CPU, free_bytes
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.networks import time_inputs
from deep_minmax.learning.sampling import generator

FOLDS = 12  # So that 2, 3, 4 or 6 models can each hold out an equal share.
FEWEST_START_ROWS = 1024  # Few starts are repeated, so that a random policy's first action averages out.
MOST_TABLE_STATES = 20_000
MOST_SINGLE_PAIRS = 0.25  # Of a table's rows. Where more pairs are logged only once, counting can't do.
EARLY_STEPS = 100  # However long a return is, all of it rests on how the episode begins.
HIGHEST_ENDLESS_GAMMA = 0.99999  # Nearer to 1, rounding costs over 1% of an endless return.
_CHUNK_NUMBERS = 2**21

Work = TypeVar("Work")


@dataclass(frozen=True)
class Scales:
    """From a log's units to the networks'. Columns that never change are left out."""

    columns: Tensor
    state_mean: Tensor
    state_spread: Tensor
    action_mean: Tensor  # For Discrete actions, their numbers.
    action_spread: Tensor

    def states(self, features: Tensor) -> Tensor:
        return ((features[:, self.columns] - self.state_mean) / self.state_spread).float()

    def actions(self, actions: Tensor) -> Tensor:
        """[..., A] floats, or [...] integers, which become one-hot."""
        if self.action_mean.is_floating_point():
            return (actions - self.action_mean) / self.action_spread
        return (actions[..., None] == self.action_mean).float()


@dataclass(frozen=True)
class StateRows:
    """The raw observations of a log's states, in parts that are never copied together."""

    parts: tuple[Array, ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def chunks(self, width: int = 0) -> Iterator[tuple[slice, Array]]:
        """Small enough to be widened to `width` columns."""
        done = 0
        for part in self.parts:
            size = max(1, _CHUNK_NUMBERS // max(part.shape[1], width))
            for first in range(0, len(part), size):
                rows = part[first : first + size]
                yield slice(done, done + len(rows)), rows
                done += len(rows)


@dataclass(frozen=True, eq=False)
class Log:
    """N transitions among S states. Rewards and values are scaled: `returns` gives the log's units."""

    data: Transitions
    rows: StateRows
    scales: Scales
    gamma: float
    horizon: int | None
    effective_horizon: float  # The number of steps that matter: Σ γ^t, or the mean length at γ = 1.
    is_table: bool  # Actions are discrete and states repeat, so equal observations are one state.
    states: Tensor  # [S, F]
    state_step: Tensor  # [S]: the step of its episode, up to a last one. A table's states have none.
    state_fold: Tensor  # [S]
    state: Tensor  # [N] indices.
    next_state: Tensor  # [N] indices.
    start_rows: Array
    starts: Tensor  # Indices of `start_rows`, repeated in order.
    action: Tensor  # [N, A]
    reward: Tensor  # [N]
    discount: Tensor  # [N]: γ, or 0 where the next state is terminal.
    cut: Tensor  # [N] bool: the episode goes on, but the log doesn't show how.
    step: Tensor  # [N]
    block: Tensor  # [N]: episodes, with very long ones cut up. Blocks count as independent.
    fold: Tensor  # [N], the same throughout a block, if there are as many blocks as folds.
    reward_unit: float
    reward_shift: float
    value_range: tuple[float, float]
    shared: dict[object, Any] = field(default_factory=dict)  # See `once`.

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.data.action_space, spaces.Discrete)

    @property
    def storage(self) -> torch.device:
        return self.states.device

    @property
    def n_starts(self) -> int:
        return len(self.start_rows)

    @property
    def n_blocks(self) -> int:
        return int(self.block[-1]) + 1

    @property
    def mostly_ends(self) -> bool:
        """Whether most episodes end, and aren't cut. Such a log shows how policies fail."""
        return bool(2 * self.data.terminated.sum() >= self.data.n_episodes)

    @property
    def flow_discount(self) -> Tensor:
        """[N] the chance of going on. A finite horizon acts as the discount with the same sum."""
        if self.horizon is None:
            return self.discount
        return (self.discount > 0) * (1 - 1 / self.effective_horizon)

    @property
    def base_density(self) -> Tensor:
        """Half uniform, and half the logging policy's own early steps. [N], with mean 1."""
        early = (1 - 1 / min(self.effective_horizon, EARLY_STEPS)) ** (self.step - self.step.min()).float()
        density: Tensor = 0.5 + 0.5 * early / early.mean()
        return density

    @property
    def life(self) -> float:
        """The logging policy's discounted number of steps, which terminals shorten."""
        return 1 / float((1 - self.flow_discount).mean())

    @property
    def steps_that_matter(self) -> float:
        """To another policy, which may live several times as long."""
        return min(self.effective_horizon, 4 * self.life)

    @property
    def default_steps(self) -> int:
        return default_steps(len(self), self.steps_that_matter)

    def with_early(self, weight: Tensor, step: Tensor) -> list[Tensor]:
        """Weights of steps, and for a long return the same on early steps, whose gaps it would dilute."""
        early = 1 - 1 / EARLY_STEPS
        is_long = self.gamma > early and self.effective_horizon > EARLY_STEPS
        return [weight, weight * (early / self.gamma) ** step] if is_long else [weight]

    def once(self, key: object, make: Callable[[], Work]) -> Work:
        """Work that doesn't depend on the policy. Copies of this log by `replace` share it."""
        if key not in self.shared:
            self.shared[key] = make()
        work: Work = self.shared[key]
        return work

    def held_out(self, members: int) -> Tensor:
        """[members, N] bool: the rows that each of that many models never trains on."""
        return self.fold % members == torch.arange(members, device=self.storage)[:, None]

    def returns(self, value: float) -> float:
        """A scaled value in the log's own units."""
        return value * self.reward_unit + self.reward_shift * self.effective_horizon

    def scaled(self, returns: float) -> float:
        return (returns - self.reward_shift * self.effective_horizon) / self.reward_unit

    def time_left(self, rows: Tensor) -> Tensor | None:
        """The steps to go at these rows of the log."""
        return None if self.horizon is None else self.horizon - self.step[rows] % self.horizon

    def with_time(self, inputs: Tensor, remaining: Tensor | None) -> Tensor:
        """With a horizon, the networks also see the steps that remain."""
        if remaining is None or self.horizon is None:
            return inputs
        return torch.cat([inputs, time_inputs(remaining, self.gamma, self.horizon)], -1)

    @classmethod
    def build(
        cls,
        data: Transitions,
        starts: Array,
        gamma: float,
        horizon: int | None,
        device: torch.device = CPU,
        seed: int = 0,
    ) -> Self:
        size, effective = len(data), effective_horizon(data, gamma, horizon)
        _check_memory(data)
        follows = np.zeros(size, bool)
        follows[:-1] = (data.next_obs[:-1] == data.obs[1:]).all(1) & (data.step[1:] > 0)
        cut = ~follows & ~data.terminated
        next_state = np.where(cut, size + cut.cumsum() - 1, np.arange(size) + follows)
        repeated = np.tile(starts, (math.ceil(FEWEST_START_ROWS / len(starts)), 1))
        rows = StateRows((data.obs, data.next_obs[cut], repeated))

        block_steps = max(1000 if data.n_episodes >= 2 * FOLDS else 50, round(10 * effective))
        begins = (data.step % block_steps == 0) | (np.diff(data.episode, prepend=-1) > 0)
        block = begins.cumsum() - 1
        part = block if block[-1] + 1 >= FOLDS else np.arange(size) * FOLDS // size
        fold = torch.randperm(part[-1] + 1, generator=generator("folds", seed)).numpy()[part] % FOLDS
        state_fold = np.concatenate([fold, fold[cut], np.arange(len(repeated)) % FOLDS])
        state_step = np.concatenate([data.step, data.step[cut] + 1, np.zeros(len(repeated), int)])
        # Past its end the log says nothing of time, so its later half is taken for what follows.
        longest = int(data.step.max()) + 1
        last_tick = longest // 2 if cut.any() and (horizon or math.inf) > longest else longest
        state_step = state_step.clip(max=last_tick)
        index, visits = np.arange(len(rows)), None
        if table := _as_table(data, rows):
            index, first = table
            visits = np.bincount(index[:size], minlength=len(first))
            rows, state_fold = StateRows((np.concatenate(rows.parts)[first],)), state_fold[first]
            state_step = np.zeros(len(first), int)
        scales, states = _scaled_states(data, rows, visits)

        # Where nothing ends, a constant in the rewards only adds a constant to every value.
        shift = 0.0 if data.terminated.any() else float(data.reward.mean(dtype=np.float64))
        reward = data.reward.astype(np.float64) - shift
        # The second term keeps rare rewards from becoming huge.
        unit = float(max(np.abs(reward).mean(), math.sqrt(np.square(reward).mean() / effective))) or 1.0
        indices: dict[str, Any] = {
            "state_step": state_step,
            "state_fold": state_fold,
            "state": index[:size],
            "next_state": index[next_state],
            "starts": index[-len(repeated) :],
            "cut": cut,
            "step": data.step,
            "block": block,
            "fold": fold,
        }
        return cls(
            data=data,
            rows=rows,
            scales=scales,
            gamma=gamma,
            horizon=horizon,
            effective_horizon=effective,
            is_table=visits is not None,
            states=states.to(device),
            start_rows=starts,
            action=scales.actions(torch.tensor(data.action)).to(device),
            reward=torch.tensor(reward / unit, dtype=torch.float32, device=device),
            discount=torch.tensor(gamma * ~data.terminated, dtype=torch.float32, device=device),
            reward_unit=unit,
            reward_shift=shift,
            value_range=range_of_returns(data, reward / unit, gamma, horizon),
            shared={},
            **{name: torch.tensor(values, device=device) for name, values in indices.items()},
        )


def default_steps(size: int, effective_horizon: float) -> int:
    """More for a larger log, which has more to fit, and for a longer horizon, which needs more backups."""
    for_size = min(12_000 * (size / 500_000) ** 0.3, 16_000)
    for_horizon = min(max(math.sqrt(effective_horizon / 100), 0.3), 10)
    return 100 * max(round(for_size * for_horizon / 100), 6)


def discounted_steps(gamma: float, steps: float) -> float:
    """Σ γ^t for t below `steps`, which may be infinite."""
    return float(steps) if gamma == 1 else float((1 - gamma**steps) / (1 - gamma))


def needs_ends(gamma: float, horizon: int | None) -> bool:
    """Whether only the ends of episodes can bound a return."""
    return horizon is None and gamma > HIGHEST_ENDLESS_GAMMA


def effective_horizon(data: Transitions, gamma: float, horizon: int | None) -> float:
    if needs_ends(gamma, horizon) and not data.terminated.any():
        raise InputError(
            f"gamma={gamma:.15g} without a horizon needs episodes that end, and none in this log does. "
            f"Give a horizon, or gamma up to {HIGHEST_ENDLESS_GAMMA}."
        )
    if gamma < 1 or horizon is not None:
        return discounted_steps(gamma, horizon or math.inf)
    return len(data) / int(data.terminated.sum())


def longest_episode(data: Transitions) -> float:
    """The longest that was logged, or where time limits hide that, five mean lengths."""
    return max(float(data.step.max() + 1), 5 * len(data) / max(int(data.terminated.sum()), 1))


def range_of_returns(
    data: Transitions, reward: Array, gamma: float, horizon: int | None
) -> tuple[float, float]:
    """From any state, with the logged extremes of `reward`, in an episode that may end at any time.

    A reward that only ever ends an episode counts once.
    """
    steps = horizon or (math.inf if gamma < 1 else longest_episode(data))
    ends = []
    for signed in (-reward, reward):
        running, last = (float(signed[rows].max(initial=0)) for rows in (~data.terminated, data.terminated))
        to_the_end = running * discounted_steps(gamma, steps - 1) + gamma ** (steps - 1) * max(running, last)
        ends.append(max(last, to_the_end))
    return 0.0 - ends[0], ends[1]


def _check_memory(data: Transitions) -> None:
    actions = int(data.action_space.n) if isinstance(data.action_space, spaces.Discrete) else 0
    if 24 * len(data) * actions > min(free_bytes(CPU), 2**35):
        raise InputError(
            f"{len(data):,} transitions with {actions:,} actions each don't fit in memory. "
            "Group the actions, or if they are amounts, give log.action_kind=continuous."
        )


def _as_table(data: Transitions, rows: StateRows) -> tuple[Array, Array] | None:
    """Each row's state and each state's first row, if the log is a table."""
    if not isinstance(data.action_space, spaces.Discrete):
        return None
    direction = np.random.default_rng(0).random(data.obs.shape[1])
    # Not a matrix product, which may round equal rows differently.
    index, keys = pd.factorize(np.concatenate([(part * direction).sum(1) for _, part in rows.chunks()]))
    if len(keys) > min(MOST_TABLE_STATES, len(data)):
        return None
    pairs = index[: len(data)] * int(data.action_space.n) + data.action
    if (np.unique(pairs, return_counts=True)[1] == 1).sum() > MOST_SINGLE_PAIRS * len(data):
        return None
    return index, np.unique(index, return_index=True)[1]


def _scaled_states(data: Transitions, rows: StateRows, visits: Array | None) -> tuple[Scales, Tensor]:
    # Measured from the first row, so that float32 keeps the detail of a column with a large offset.
    origin = data.features(data.obs[:1])[0]
    share = torch.tensor((np.arange(len(rows)) < len(data) if visits is None else visits) / len(data))
    states = torch.empty(len(rows), len(origin))
    mean, squares, low, high = torch.zeros(4, len(origin), dtype=torch.float64)
    for where, chunk in rows.chunks(len(origin)):
        states[where] = shifted = data.features(chunk) - origin
        low, high = low.minimum(shifted.amin(0)), high.maximum(shifted.amax(0))
        mean, squares = mean + share[where] @ shifted, squares + share[where] @ shifted.square()
    # The floor keeps a rare category from becoming a huge input.
    spread = (squares - mean.square()).clamp(min=0).sqrt().maximum((high - low) / 16)
    columns = (high > low).nonzero()[:, 0] if (high > low).any() else torch.zeros(1, dtype=torch.int64)
    mean, spread = mean[columns], spread.where(spread > 0, 1)[columns]
    states = states if len(columns) == len(origin) else states[:, columns]
    scales = Scales(columns, origin[columns] + mean, spread, *_action_scales(data))
    return scales, states.sub_(mean.float()).div_(spread.float())


def _action_scales(data: Transitions) -> tuple[Tensor, Tensor]:
    if isinstance(data.action_space, spaces.Discrete):
        numbers = torch.arange(int(data.action_space.n)) + int(data.action_space.start)
        return numbers, torch.ones(len(numbers))
    spread, mean = torch.std_mean(torch.tensor(data.action), 0, correction=0)
    # Actions that fill their bounds come out near [−1, 1].
    return mean, 1.4 * spread.where(spread > 0, mean.abs().clamp(min=1) / 10)
