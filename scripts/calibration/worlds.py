"""A vectorised simulator with its two policies: the logs that it gives, and its true value."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

Policy = Callable[[Tensor], Tensor | Distribution]
Outcome = tuple[Tensor, Tensor, Tensor]  # Next states, rewards, and which episodes end.
NEGLIGIBLE = 1e-5  # The discount at which a return is cut off.


class Steps(NamedTuple):
    """Under the names that `load_dataset` reads."""

    episode: Tensor
    step: Tensor
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminals: Tensor


class Truth(NamedTuple):
    value: float
    standard_error: float
    scale: float  # The size of the value or, if that is larger, the spread of one episode's return.


@dataclass(frozen=True)
class World:
    start: Callable[[int], Tensor]
    step: Callable[[Tensor, Tensor], Outcome]
    logger: Policy  # For discrete actions, it gives a Categorical.
    policy: Policy
    gamma: float
    time_limit: int  # Of the logged episodes.
    horizon: int | None = None
    hidden: int = 0  # This many leading columns of the state are seen by neither policy, and not logged.
    surprise: Callable[[Tensor, Tensor], Tensor] | None = None  # Which observations and actions meet one.

    @property
    def steps_that_count(self) -> int:
        return self.horizon or (math.ceil(math.log(NEGLIGIBLE, self.gamma)) if self.gamma < 1 else 1000)

    def run(self, policy: Policy, episodes: int, steps: int) -> Iterator[Steps]:
        """Each step of the episodes that are still going on."""
        episode, state = torch.arange(episodes), self.start(episodes)
        for step in range(steps):
            seen = state[:, self.hidden :]
            action = policy(seen)
            action = action.sample() if isinstance(action, Distribution) else action
            state, reward, ended = self.step(state, action)
            yield Steps(
                episode, torch.full_like(episode, step), seen, action, reward, state[:, self.hidden :], ended
            )
            if ended.all():
                return
            if ended.any():
                episode, state = episode[~ended], state[~ended]

    def sample(self, policy: Policy, episodes: int, steps: int) -> Steps:
        """By episode, and then by step."""
        rows = Steps(*map(torch.cat, zip(*self.run(policy, episodes, steps), strict=True)))
        order = rows.episode.argsort(stable=True)
        return Steps(*(column[order] for column in rows))

    def mean_length(self, policy: Policy, steps: int) -> float:
        return sum(len(each.episode) for each in self.run(policy, 200, steps)) / 200

    def log(self, rows: int) -> dict[str, np.ndarray]:
        """About this many rows, in whole episodes."""
        episodes = round(rows / self.mean_length(self.logger, self.time_limit))
        steps = self.sample(self.logger, episodes, self.time_limit)
        timeouts = (steps.step == self.time_limit - 1) & ~steps.terminals
        return {name: column.numpy() for name, column in (steps._asdict() | {"timeouts": timeouts}).items()}

    def truth(self, rows: int) -> Truth:
        """By Monte Carlo, on about this many steps."""
        episodes = min(round(rows / self.mean_length(self.policy, self.steps_that_count)), rows // 8)
        returns = torch.zeros(episodes, dtype=torch.float64)
        for step, each in enumerate(self.run(self.policy, episodes, self.steps_that_count)):
            returns.index_add_(0, each.episode, each.rewards.double(), alpha=self.gamma**step)
        spread, value = map(float, torch.std_mean(returns))
        return Truth(value, spread / math.sqrt(episodes), max(abs(value), spread))
