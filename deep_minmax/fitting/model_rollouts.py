"""The game's use of a learned model: rollouts for the critic to train on, and the log's verdict on them.

A log holds a continuous action only nearly, and one-step backups smooth away what that costs. Model
rollouts take the policy's very action. They are used only where the model predicts held-out episodes
closely, since its errors, unlike the log's, don't average out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.paths import ModelValue, Paths, act, model_value, roll_out
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.learning.log import FOLDS, Log
from deep_minmax.learning.loop import ROUND, by_step
from deep_minmax.learning.networks import Critic, pair_inputs
from deep_minmax.learning.sampling import resample, sample_rows, shuffled_grid, uniforms
from deep_minmax.models.dynamics import MOST_ERROR, MOSTLY, WIDTH, Dynamics

N_STEPS = 32  # Of a rollout that branches off the log, before it bootstraps.
BRANCHES = 1024  # They show the critic the logged states near the policy's path.
NEARLY_ALL = 0.995
COMPOUNDING = 2.0  # The value's relative standard error, over the members' mean disagreement on the paths.
CHECKED_ROWS = 2**14  # Held out, for each member.


class _Rows(NamedTuple):
    """Row i goes from `inputs[i]` to `inputs[target[i]]`, with the discounted reward in between."""

    inputs: Tensor
    target: Tensor
    reward: Tensor
    discount: Tensor
    density: Tensor


def can_model(log: Log) -> bool:
    """Whether a state between two logged ones is a state too: not so for images, categories and counts.

    Nor can the model carry more columns than it has units.
    """
    data = log.data
    if data.encoder is not None or log.states.shape[1] > WIDTH or log.n_blocks < FOLDS or log.is_table:
        return False
    if spaces.flatdim(data.observation_space) != data.obs.shape[1] or not log.discount.any():
        return False
    sample = data.obs[:: max(1, len(data) // 2**16), log.scales.columns.numpy()]
    return not (sample == np.round(sample)).all(0).any()


def trusted_dynamics(problem: Problem, steps: int | None) -> Dynamics | None:
    if problem.choices.staying is not None or not can_model(problem.log):
        return None
    dynamics = Dynamics.of(problem.log, problem.run, steps)
    return dynamics if dynamics.error <= MOST_ERROR else None


@dataclass(frozen=True)
class Rollouts:
    """One policy in the model."""

    found: ModelValue
    rows: _Rows

    @classmethod
    def of(cls, problem: Problem, k: int, dynamics: Dynamics, envelope: Tensor) -> Self:
        """Raises InputError for a policy that fails on states that aren't in the log."""
        log, policy, seed = problem.log, problem.policies[k], problem.run.seed
        roots = sample_rows(envelope, BRANCHES, "branches", seed)
        with seeded(derive_seed("model rollouts", seed)):
            found = model_value(dynamics, policy)
            state = log.states[log.state[roots]].unflatten(0, (dynamics.members, -1))
            branches = roll_out(dynamics, policy, state, N_STEPS + 1)
        left = problem.time_left(roots, uniforms(roots.shape, roots.device, "branches", seed))
        whole = _rows(problem, found.paths, problem.time_at_start(found.paths.reward[0].long()), False)
        short = _rows(problem, branches, None if left is None else left.cpu(), True)
        short = short._replace(target=short.target + len(whole.target))
        return cls(found, _Rows(*(torch.cat(parts) for parts in zip(whole, short, strict=True))))

    def evidence(self, problem: Problem, k: int, critic: Critic, ratio: Tensor) -> Evidence:
        """The model is checked near the policy's path. Where its errors are mostly the system's noise, it
        has pooled rows from everywhere, and its sampling error is theirs."""
        paths = self.found.paths
        rows = sample_rows(paths.weight.flatten(), CHECKED_ROWS // 2, "doubt", problem.run.seed)
        doubt = paths.dynamics.disagreement(paths.state.flatten(0, 1)[rows], paths.action.flatten(0, 1)[rows])
        # The learned ratio is rough. A row in more doubt than nearly all of the paths is not near them.
        local = self._checked(problem, k, critic, ratio, float(doubt.nan_to_num().quantile(NEARLY_ALL)))
        # A model that is in doubt about each step by some share is in doubt about the value by a like share.
        size = max(abs(float(local.start_values.mean())), paths.life * float(paths.dynamics.spread[-1]))
        own_error = paths.dynamics.error * (1 - paths.dynamics.noise_share) ** 0.5
        noise = math.hypot(local.noise, COMPOUNDING * max(float(doubt.clamp(max=1).mean()), own_error) * size)
        if paths.dynamics.noise_share < MOSTLY:
            return replace(local, noise=noise)
        return replace(self._checked(problem, k, critic, problem.log.base_density), noise=noise, local=local)

    @torch.no_grad()
    def _checked(
        self, problem: Problem, k: int, critic: Critic, density: Tensor, most_doubt: float = math.inf
    ) -> Evidence:
        """Q is the model's own backup, so δ is what the model expects of a step less what happened."""
        log, found, dynamics, seed = problem.log, self.found, self.found.paths.dynamics, problem.run.seed
        rows = dynamics.held_out_rows(density, min(CHECKED_ROWS, len(log)))
        left = problem.time_left(rows, uniforms(rows.shape, rows.device, "checked", seed))
        then, logged = None if left is None else (left - 1).to(problem.run.device), dynamics.logged(rows)

        def backup(state: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
            with seeded(seed):  # The same draws on both sides, so that a random policy adds little noise.
                action, mean = act(dynamics, problem.policies[k], state)
            x = log.with_time(pair_inputs(state, action, mean if problem.policy_inputs else None), then)
            values = [
                critic.bounded(part.expand(len(critic.weights[0]), -1, -1))
                for part in x.flatten(0, 1).split(2**11)
            ]
            return reward + discount * torch.cat(values, 1).mean(0).view_as(reward)

        with seeded(derive_seed("checked", seed)):
            state, action = logged.pair.tensor_split([log.states.shape[1]], -1)
            expected = sum(backup(*dynamics.step(state, action)) for _ in range(2)) / 2
        outcome = (each[rows].to(state.device) for each in (log.reward, log.discount))
        residual = (expected - backup(logged.next_state, *outcome)).flatten().to(problem.storage)
        is_near = dynamics.disagreement(state.flatten(0, 1), action.flatten(0, 1)) <= most_doubt
        weight = (found.paths.life * (is_near + 1e-9) / (is_near + 1e-9).sum()).to(problem.storage)
        starts = found.start_values.to(problem.storage)
        return Evidence(
            rows.flatten(), weight, residual, starts, found.member_values, found.noise, paths=found.paths
        )


def with_rollouts(
    logged: Callable[[int], Batch], problem: Problem, rollouts: Sequence[Rollouts], size: int, replicas: int
) -> Callable[[int], Batch]:
    """Rounds of `logged` batches, with `size` rows of model rollouts more in each."""
    run = problem.run
    members = [_Rows(*(part.to(run.device) for part in each.rows)) for each in rollouts]

    def draw(index: int) -> Batch:
        grids = [
            shuffled_grid(ROUND * size, run.device, "rollouts", run.seed, r, index) for r in range(replicas)
        ]
        drawn = []
        for own, grid in ((own, grid) for own in members for grid in grids):
            rows = resample(own.density, grid)
            pairs = (embedding(each, own.inputs) for each in (rows, own.target[rows]))
            drawn.append((*pairs, own.reward[rows], own.discount[rows]))
        more = (by_step(torch.stack(parts)) for parts in zip(*drawn, strict=True))
        return Batch(*(torch.cat(parts, 2) for parts in zip(logged(index), more, strict=True)))

    return draw


def _rows(problem: Problem, paths: Paths, left: Tensor | None, bootstraps: bool) -> _Rows:
    """n-step rows that end at the paths' last step, or whole returns. `left` is the steps to go at first."""
    reward, discount, (steps, count) = paths.reward.clone(), paths.discount.clone(), paths.reward.shape
    remaining = None if left is None else (left - torch.arange(steps)[:, None]).clamp(min=0)
    if remaining is not None:
        discount *= remaining > 1
    if bootstraps:
        reward[-1] = 0
    paths = Paths(paths.dynamics, paths.state, paths.action, paths.policy_mean, reward, discount)
    density, onward = paths.weight, torch.zeros_like(discount)
    if bootstraps:
        density[-1], onward[:-1] = 0, discount[:-1].flip(0).cumprod(0).flip(0)
    x = pair_inputs(paths.state, paths.action, paths.policy_mean if problem.policy_inputs else None)
    target = ((steps - 1) * count + torch.arange(count)).repeat(steps, 1)
    parts = problem.log.with_time(x, remaining), target, paths.returns(), onward, density / density.sum()
    return _Rows(*(part.flatten(0, 1) for part in parts))
