"""An ensemble of learned dynamics models: a Gaussian step for numbers, and a softmax for categories."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from deep_minmax.core.randomness import derive_seed
from deep_minmax.data.spaces import categories
from deep_minmax.fitting.problem import Run
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import ROUND, Learner, Player, by_step
from deep_minmax.learning.networks import Stack, pair_inputs
from deep_minmax.learning.sampling import generator

_ROWS_FOR_SCALES = 100_000
_MARGIN = 0.1  # Imagined states may leave the logged range by this share of it.


class _Rows(NamedTuple):
    pair: Tensor
    outcome: Tensor  # The scaled change of each number, then each category's next index.
    reward: Tensor
    ended: Tensor


class Dynamics:
    """Works on raw flat observations, which is what policies take."""

    def __init__(self, log: Log, run: Run, members: int, width: int) -> None:
        self.log, self.run, self.members, data = log, run, members, log.data
        self.kinds = list(categories(data.observation_space))
        self.numbers = np.setdiff1d(np.arange(data.obs.shape[1]), [column for column, _, _ in self.kinds])
        rows = np.flatnonzero(~data.terminated)[:: max(1, len(log) // _ROWS_FOR_SCALES)]
        change = self._change(rows) if len(rows) else torch.zeros(1, len(self.numbers))
        self.mean = change.mean(0)
        self.spread = (change - self.mean).square().mean(0).sqrt()
        low, high = (torch.tensor(each[self.numbers]).double() for each in (data.obs.min(0), data.obs.max(0)))
        self.range = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
        self.heads = [1, 1, len(self.numbers), len(self.numbers), *(count for _, _, count in self.kinds)]
        sizes = [log.states.shape[1] + log.action.shape[1], width, width, width, sum(self.heads)]
        self.network = Stack([derive_seed("model", run.seed, i) for i in range(members)], sizes).to(
            run.device
        )

    def _change(self, rows: np.ndarray) -> Tensor:
        data = self.log.data
        return torch.tensor(data.next_obs[rows].astype(np.float64) - data.obs[rows])[..., self.numbers]

    def train(self, steps: int, batch: int, learning_rate: float) -> None:
        log, data = self.log, self.log.data

        def draw(index: int) -> _Rows:
            picks = torch.randint(
                len(log), (self.members, ROUND * batch), generator=generator("model", self.run.seed, index)
            )
            rows, own = picks.numpy(), picks.to(log.states.device)
            outcomes = [(self._change(rows) - self.mean) / self.spread.clamp(min=1e-12)]
            outcomes += [
                torch.tensor(data.next_obs[rows, column] - start)[..., None]
                for column, start, _ in self.kinds
            ]
            ended = torch.tensor(data.terminated[rows]).float()
            outcome = torch.cat([each.float() for each in outcomes], -1).where(ended[..., None] == 0, 0)
            parts = (pair_inputs(log.states[own], log.action[own], None), outcome, log.reward[own], ended)
            return _Rows(*(by_step(part.to(self.run.device)) for part in parts))

        def loss(rows: _Rows, _: int) -> Tensor:
            reward, end, mean, log_variance, *logits = self.network(rows.pair).split(self.heads, -1)
            squared = (mean - rows.outcome[..., : len(self.numbers)]).square()
            log_variance = log_variance.clamp(min=-14)
            # The likelihood, reweighted so that the variance doesn't decide where the mean is fitted well.
            step = (
                (squared * (-log_variance).exp() + log_variance) * (0.5 * log_variance.detach()).exp()
            ).sum(-1)
            for i, each in enumerate(logits, start=len(self.numbers)):
                step = step + cross_entropy(each.mT, rows.outcome[..., i].long(), reduction="none")
            ending = binary_cross_entropy_with_logits(end[..., 0], rows.ended, reduction="none")
            total: Tensor = step * (1 - rows.ended) + ending + (reward[..., 0] - rows.reward).square()
            return total.mean(-1)

        learner = Learner({"model": Player(self.network, learning_rate)}, draw, loss)
        replace(self.run, group="0").train("dynamics", learner, steps)

    @torch.no_grad()
    def step(self, rows: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Next rows, rewards and the chances of going on. Row i goes to member i mod `members`."""
        log = self.log
        pair = pair_inputs(
            log.scales.states(log.data.features(rows.numpy())), log.scales.actions(action), None
        )
        outputs = self.network(pair.unflatten(0, (-1, self.members)).transpose(0, 1).to(self.run.device))
        reward, end, mean, log_variance, *logits = (
            outputs.transpose(0, 1).flatten(0, 1).cpu().nan_to_num().split(self.heads, -1)
        )
        change = self.mean + self.spread * (
            mean + (0.5 * log_variance.clamp(max=4)).exp() * torch.randn_like(mean)
        )
        onward = rows.clone()
        onward[:, self.numbers] = (rows[:, self.numbers] + change).clamp(*self.range)
        for (column, start, _), each in zip(self.kinds, logits, strict=True):
            onward[:, column] = start + torch.multinomial(each.softmax(-1), 1)[:, 0].double()
        return (
            onward,
            reward[:, 0].clamp(*(end / log.reach for end in log.value_range)),
            (-end[:, 0]).sigmoid(),
        )
