"""A policy's paths in its step model, cut into stretches that a critic can learn from."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deep_minmax.core.hardware import CPU
from deep_minmax.fitting.choices import mean_and_draws
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.step_model import StepModel, StepNetwork
from deep_minmax.learning.networks import pair_inputs
from deep_minmax.learning.sampling import generator, resample, shuffled_grid, thin, uniforms

STRETCH = 32  # Steps between bootstraps.
MOST_STRETCHES = 14
ROWS_FROM_STARTS, PATHS_FROM_LOG = 2**16, 1024
FEWEST_PATHS, MOST_PATHS = 192, 2048  # From the starts.
START_SHARE = 0.75  # Of the rows. The others branch off the log, and reach what the paths from starts miss.
MOST_ROWS = 2 * ROWS_FROM_STARTS + STRETCH * PATHS_FROM_LOG
LEAST_START_SHARE = 0.1
DONORS = 2**14  # Logged rows whose errors become the noise.
MOST_NOISE_GAIN = 0.7  # In logs. Far from the log the predicted scale means little.


class Paths(NamedTuple):
    """Row i goes from `inputs[i]` to `inputs[target[i]]`, with the discounted reward in between."""

    inputs: Tensor
    target: Tensor
    reward: Tensor
    discount: Tensor
    density: Tensor  # 0 at the end of a stretch, which is only bootstrapped from.


class World:
    """One policy in its own tuned model. The noise is the model's errors on logged rows, rescaled."""

    def __init__(
        self, problem: Problem, k: int, model: StepModel, network: StepNetwork, envelope: Tensor
    ) -> None:
        self.problem, self.log, self.policy = problem, problem.log, problem.policies[k]
        self.network, self.envelope = network, envelope
        self.mean, self.spread = model.mean.cpu(), model.spread.cpu()
        donors = model.steps(self._logged(DONORS, "donors")[None], CPU)
        prediction = network.predict(donors.pair)
        self.noise, self.noise_scale = donors.errors(prediction)[0], prediction.log_scale[0]
        self.state_range, self.reward_range = model.state_range, model.reward_range
        self.can_end = bool(self.log.data.terminated.any())

    def _logged(self, count: int, *key: object) -> Tensor:
        return resample(
            self.envelope, shuffled_grid(count, self.envelope.device, *key, self.problem.run.seed)
        )

    def rows(self, replica: int) -> Paths:
        """Paths from the starts are thinned after each stretch, so that rows fall as d^π does."""
        log, seed = self.log, self.problem.run.seed
        count = min(max(round(ROWS_FROM_STARTS / (log.reach + STRETCH / 2)), FEWEST_PATHS), MOST_PATHS)
        order = torch.randperm(log.n_starts, generator=generator("imagined starts", seed, replica))
        first = log.starts[order.repeat(-(-count // log.n_starts))[:count].to(log.starts.device)]
        state, stretches, chance = log.states[first].cpu(), [], 1.0
        for index in range(MOST_STRETCHES):
            left = None if log.horizon is None else torch.full((len(state),), log.horizon - index * STRETCH)
            rows, state = self._stretch(state, left)
            stretches.append(rows._replace(density=rows.density * chance))
            going_on = rows.discount[: len(state)]
            if not (expected := float(going_on.sum())) >= 1:
                break
            kept, _ = thin(going_on, math.ceil(expected), "imagined paths", seed, replica, index)
            state, chance = state[kept], chance * expected / len(kept)
        # Over a long reach the paths stop early, and the branches must stand for the rest of it.
        later = 1 if log.horizon is None else max(1 - MOST_STRETCHES * STRETCH / log.horizon, 0)
        share = min(START_SHARE, 1 - later * chance * len(state) / count * (expected >= 1))
        roots = self._logged(PATHS_FROM_LOG, "branches", replica)
        left = self.problem.time_left(roots, uniforms(roots.shape, roots.device, "branches", seed, replica))
        branches, _ = self._stretch(log.states[roots].cpu(), None if left is None else left.cpu())
        return _joined([_joined(stretches), branches], [max(share, LEAST_START_SHARE), 1 - share])

    def _stretch(self, state: Tensor, left: Tensor | None) -> tuple[Paths, Tensor]:
        """Rows in the order of time, and the last states. `left` is the steps to go, with a horizon."""
        inputs, rewards, discounts = [], [], []
        for _ in range(STRETCH):
            action, seen = self._act(state, left)
            state, reward, discount = self._step(state, action)
            if left is not None:
                left = (left - 1).clamp_(min=0)
                discount = discount * (left > 0)
            inputs.append(seen)
            rewards.append(reward)
            discounts.append(discount)
        inputs.append(self._act(state, left)[1])
        ones = torch.ones(1, len(state))
        density = torch.cat([ones, torch.stack(discounts[:-1]).cumprod(0), 0 * ones])
        returns, onward = [0 * ones[0]], [ones[0]]
        for reward, discount in zip(reversed(rewards), reversed(discounts), strict=True):
            returns.insert(0, reward + discount * returns[0])
            onward.insert(0, discount * onward[0])
        target = (STRETCH * len(state) + torch.arange(len(state))).repeat(STRETCH + 1)
        return Paths(
            torch.cat(inputs), target, torch.cat(returns), torch.cat(onward), density.flatten()
        ), state

    def _act(self, state: Tensor, left: Tensor | None) -> tuple[Tensor, Tensor]:
        """A scaled action, and the critic's inputs for it."""
        scales, obs = self.log.scales, self.log.data.obs
        rows = np.repeat(obs[:1], len(state), 0)  # Columns that never change keep their value.
        rows[:, scales.columns.numpy()] = (state * scales.state_spread + scales.state_mean).numpy()
        mean, draws = mean_and_draws(self.policy, scales, rows, 1)
        inputs = pair_inputs(state, draws[:, 0], mean if self.problem.policy_inputs else None)
        return draws[:, 0], self.log.with_time(inputs, left)

    def _step(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_scale, end = (x[0] for x in self.network.predict(pair_inputs(state, action, None)[None]))
        donor = torch.randint(DONORS, (len(state),))
        gain = (log_scale - self.noise_scale[donor]).clamp_(max=MOST_NOISE_GAIN).exp_()
        outcome = torch.addcmul(self.mean, mean.addcmul_(self.noise[donor], gain), self.spread)
        going_on = (-end).sigmoid_() if self.can_end else torch.ones_like(end)
        return (
            (state + outcome[:, :-1]).clamp_(*self.state_range),
            outcome[:, -1].clamp(*self.reward_range),
            self.log.gamma * going_on,
        )


def _joined(parts: list[Paths], shares: list[float] | None = None) -> Paths:
    """With `shares`, each part gets that much of the density."""
    moved, done = [], 0
    for i, part in enumerate(parts):
        density = part.density if shares is None else part.density * (shares[i] / part.density.sum())
        moved.append(part._replace(target=part.target + done, density=density))
        done += len(part.target)
    return Paths(*map(torch.cat, zip(*moved, strict=True)))
