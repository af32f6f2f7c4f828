"""Where a policy's paths go past what the model knows, and what is then taken to follow."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from deep_minmax.fitting.paths import Paths
from deep_minmax.learning.log import EARLY_STEPS, FOLDS, Log, discounted_steps
from deep_minmax.models.tails import PAST_THE_RANGE, Tail

LEAST_LEAVING = 0.1  # Of its episodes, in which a policy may leave the range. Or twice the log's own share.
FAILING = 1e-3  # The quantile of the logged rewards that a policy earns once it has failed.


@dataclass(frozen=True)
class Straying:
    """One policy's excess over held-out logged episodes, in two ways."""

    doubts: Tail  # Step by step.
    # Episode by episode, since one stumble is enough: leaving the range where the members start to differ.
    leaving: float

    @classmethod
    def of(cls, paths: Paths) -> Self:
        dynamics, (steps, count) = paths.dynamics, paths.doubt.shape
        scores, path = _scores(paths).flatten(), torch.arange(count).repeat(steps)
        seen = [dynamics.doubts.seen_by(scores, (w / w.sum()).flatten(), path) for w in paths.weights()]
        doubts, log = max(seen, key=lambda each: each.shares), dynamics.log
        if log.mostly_ends:
            return cls(doubts, 0.0)
        chance = float((paths.weights()[-1] * _leaves(paths)).amax(0).mean())
        allowed = max(2 * log.once(_logged_leaving, lambda: _logged_leaving(log)), LEAST_LEAVING)
        return cls(doubts, min(max(chance / allowed - 1, 0), 1))

    def marks(self, paths: Paths) -> Tensor:
        """[T, paths]: the chance that each step counts as an escape."""
        is_near = (paths.excess > 0) | (paths.doubt > self.doubts.thresholds[1])
        return self.doubts.marks(_scores(paths)).maximum(self.leaving * is_near)

    def with_failures(self, paths: Paths) -> Paths:
        """A model that has seen no failures carries a policy back from wherever it goes. Here it fails."""
        if not self.leaving:
            return paths
        log, fails = paths.dynamics.log, paths.discount * self.leaving * _leaves(paths)
        left = [discounted_steps(log.gamma, (log.horizon or math.inf) - t - 1) for t in range(len(fails))]
        lowest = float(log.reward.kthvalue(math.ceil(FAILING * len(log))).values)
        lowest = min(lowest, 0) if paths.dynamics.can_end else lowest
        reward = paths.reward + fails * lowest * torch.tensor(left)[:, None]
        return replace(paths, reward=reward, discount=paths.discount - fails)


def _leaves(paths: Paths) -> Tensor:
    return (paths.excess > 0) & (paths.doubt > paths.dynamics.usual_doubt)


def _scores(paths: Paths) -> Tensor:
    return paths.doubt.masked_fill(paths.excess > PAST_THE_RANGE, torch.inf)


def _logged_leaving(log: Log) -> float:
    """The discounted chance that a logged episode leaves the range of the other folds."""
    states = log.states[: len(log)]
    folds = [states[log.fold == fold].aminmax(dim=0) for fold in range(FOLDS) if (log.fold == fold).any()]
    # Only the fold that holds an extreme can pass the next one's.
    low = torch.stack([each.min for each in folds]).sort(0).values[min(1, len(folds) - 1)]
    high = torch.stack([each.max for each in folds]).sort(0).values[-min(2, len(folds))]
    weight = min(log.gamma, 1 - 1 / EARLY_STEPS) ** log.step * ((states < low) | (states > high)).any(-1)
    by_block = weight.new_zeros(log.n_blocks).scatter_reduce_(0, log.block, weight, "amax")
    return float(by_block.sum()) / log.data.n_episodes
