"""A log as the networks see it: scaled tensors, with each state stored once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.networks import time_inputs

FEWEST_START_ROWS = 1024  # Few starts are repeated, so that a random policy's first action averages out.
_CHUNK_NUMBERS = 2**21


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
    """The observations, then the next observations that no row follows on from, then the starts."""

    parts: tuple[Array, ...]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        done = 0
        for part in self.parts:
            size = max(1, _CHUNK_NUMBERS // part.shape[1])
            for first in range(0, len(part), size):
                rows = part[first : first + size]
                yield slice(done, done + len(rows)), rows
                done += len(rows)


@dataclass(frozen=True, eq=False)
class Log:
    """N transitions and S states. Transition i leaves state i."""

    data: Transitions
    rows: StateRows
    scales: Scales
    gamma: float
    horizon: int | None
    states: Tensor  # [S, F]
    next_state: Tensor  # [N] indices.
    starts: Tensor  # Indices: the `n_starts` start states, repeated in order.
    n_starts: int
    action: Tensor  # [N, A]
    reward: Tensor  # [N], in `reward_unit`.
    discount: Tensor  # [N]: γ, or 0 where the next state is terminal.
    step: Tensor  # [N]
    block: Tensor  # [N]: episodes, with very long ones cut up. Blocks count as independent.
    reward_unit: float
    value_range: tuple[float, float]  # Of returns, in `reward_unit`.
    shared: dict[object, Any] = field(default_factory=dict)  # Work that doesn't depend on the policy.

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.data.action_space, spaces.Discrete)

    @property
    def n_blocks(self) -> int:
        return int(self.block[-1]) + 1

    @property
    def reach(self) -> float:
        """Σ γ^t over the horizon: the number of steps that matter."""
        return discounted_steps(self.gamma, self.horizon)

    @property
    def flow_discount(self) -> Tensor:
        """[N] the chance of going on. A finite horizon acts as the discount with the same reach."""
        return self.discount if self.horizon is None else (self.discount > 0) * (1 - 1 / self.reach)

    @property
    def default_steps(self) -> int:
        return default_steps(len(self), self.reach)

    def with_time(self, inputs: Tensor, remaining: Tensor | None) -> Tensor:
        """With a horizon, the networks also see the steps that remain."""
        if remaining is None or self.horizon is None:
            return inputs
        return torch.cat([inputs, time_inputs(remaining, self.gamma, self.horizon)], -1)

    @classmethod
    def build(
        cls, data: Transitions, starts: Array, gamma: float, horizon: int | None, device: torch.device
    ) -> Self:
        size, reach = len(data), discounted_steps(gamma, horizon)
        follows = np.zeros(size, bool)
        follows[:-1] = (data.next_obs[:-1] == data.obs[1:]).all(1) & (data.step[1:] > 0)
        loose = ~follows & ~data.terminated
        next_state = np.where(loose, size + loose.cumsum() - 1, np.arange(size) + follows)
        repeated = np.tile(starts, (math.ceil(FEWEST_START_ROWS / len(starts)), 1))
        rows = StateRows((data.obs, data.next_obs[loose], repeated))
        scales, states = _scaled_states(data, rows)

        reward = data.reward.astype(np.float64)
        # The second term keeps rare rewards from becoming huge.
        unit = float(max(np.abs(reward).mean(), math.sqrt(np.square(reward).mean() / reach))) or 1.0
        block = (data.step % max(1000, round(10 * reach)) == 0) | (np.diff(data.episode, prepend=-1) > 0)
        return cls(
            data=data,
            rows=rows,
            scales=scales,
            gamma=gamma,
            horizon=horizon,
            states=states.to(device),
            next_state=torch.tensor(next_state, device=device),
            starts=torch.arange(len(rows) - len(repeated), len(rows), device=device),
            n_starts=len(starts),
            action=scales.actions(torch.tensor(data.action)).to(device),
            reward=torch.tensor(reward / unit, dtype=torch.float32, device=device),
            discount=torch.tensor(gamma * ~data.terminated, dtype=torch.float32, device=device),
            step=torch.tensor(data.step, device=device),
            block=torch.tensor(block.cumsum() - 1, device=device),
            reward_unit=unit,
            # An episode may end at any time, so 0 is always in range.
            value_range=(
                min(float(reward.min()), 0) * reach / unit,
                max(float(reward.max()), 0) * reach / unit,
            ),
        )


def default_steps(size: int, reach: float) -> int:
    """More for a larger log, which has more to fit, and for a longer reach, which needs more backups."""
    for_size = min(12_000 * (size / 500_000) ** 0.3, 16_000)
    for_reach = min(max(math.sqrt(reach / 100), 0.3), 10)
    return 100 * max(round(for_size * for_reach / 100), 6)


def discounted_steps(gamma: float, horizon: int | None) -> float:
    """Σ γ^t for t below the horizon."""
    if horizon is None:
        return 1 / (1 - gamma)
    return float(horizon) if gamma == 1 else (1 - gamma**horizon) / (1 - gamma)


def _scaled_states(data: Transitions, rows: StateRows) -> tuple[Scales, Tensor]:
    # Measured from the first row, so that float32 keeps the detail of a column with a large offset.
    origin = data.features(data.obs[:1])[0]
    states = torch.empty(len(rows), len(origin))
    total, squares, low, high = torch.zeros(4, len(origin), dtype=torch.float64)
    for where, chunk in rows.chunks():
        states[where] = shifted = data.features(chunk) - origin
        low, high = low.minimum(shifted.amin(0)), high.maximum(shifted.amax(0))
        if where.stop <= len(data):
            total, squares = total + shifted.sum(0), squares + shifted.square().sum(0)
    mean = total / len(data)
    # The floor keeps a rare category from becoming a huge input.
    spread = (squares / len(data) - mean.square()).clamp(min=0).sqrt().maximum((high - low) / 16)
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
