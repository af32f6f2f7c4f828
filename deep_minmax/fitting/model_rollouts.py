"""The game's use of a learned model: rollouts for the critic to train on, and the log's verdict on them.

A log holds a continuous action only nearly, and one-step backups smooth away what that costs. Model
rollouts take the policy's very action. They are used only where the model predicts held-out episodes
closely, since its errors, unlike the log's, don't average out.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.fitting.bias import NOISE, Bias
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.model_value import ModelValue, model_value
from deep_minmax.fitting.paths import Paths, act, roll_out
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.fitting.ratio import Ratio, path_ratios
from deep_minmax.learning.log import FOLDS, Log
from deep_minmax.learning.loop import ROUND, by_step
from deep_minmax.learning.networks import Critic, pair_inputs
from deep_minmax.learning.sampling import resample, sample_rows, shuffled_grid, uniforms
from deep_minmax.models.dynamics import MOST_ERROR, MOSTLY, WIDTH, Dynamics

LARGE_LOG = 200_000
N_STEPS = 32  # Of a rollout that branches off the log, before it bootstraps.
BRANCHES = 1024  # They show the critic the logged states near the policy's path.
BASE_SHARE = 0.25  # Beside the ratio, in the density of their roots.
NEARLY_ALL = 0.995
CHECKED_ROWS, _PART = 2**14, 2**12  # Held out, for each member, and checked at a time.
# The value's standard error has these parts.
COMPOUNDING = 1.6  # Its share of the value, over the members' mean disagreement on the paths.
FLOOR = 0.003  # The least share. Added noise and cut paths cost even a model that is in no doubt this much.
ENDING = 0.03  # How much that grows with each step of a path that ends.
SENSITIVITY = 0.3  # Of the stretched members' distance, if the members shared none of their error.
LEFT_OVER = 0.2  # Of a correction.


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
    # A large log tells the system's noise from the model's errors, and it is where networks cost most.
    is_noise = len(problem.log) >= LARGE_LOG and dynamics.noise_share >= MOSTLY
    return dynamics if dynamics.error <= MOST_ERROR * (2 if is_noise else 1) else None


@dataclass(frozen=True)
class Rollouts:
    """One policy in the model."""

    found: ModelValue
    ratio: Ratio
    rows: _Rows

    @classmethod
    def of(cls, problem: Problem, dynamics: Dynamics) -> dict[int, Self]:
        """Of the policies that can act in states that aren't in the log."""
        seed, values, rollouts = problem.run.seed, {}, {}
        for k, policy in enumerate(problem.policies):
            with suppress(InputError), seeded(derive_seed("model rollouts", seed)):
                values[k] = model_value(dynamics, policy)
            problem.run.progress("Rolling out in the model", k + 1, len(problem.policies))
        ratios = path_ratios(problem.only(list(values)), [v.paths for v in values.values()]) if values else []
        for (k, found), ratio in zip(values.items(), ratios, strict=True):
            with suppress(InputError), seeded(derive_seed("branches", seed)):
                left = problem.time_at_start(found.paths.reward[0].long())
                whole = _rows(problem, found.paths, left, bootstraps=False)
                short = _branches(problem, k, dynamics, ratio.values + BASE_SHARE * problem.log.base_density)
                short = short._replace(target=short.target + len(whole.target))
                rollouts[k] = cls(found, ratio, _Rows(*map(torch.cat, zip(whole, short, strict=True))))
        return rollouts

    def evidence(self, problem: Problem, k: int, critic: Critic, bound: float, corrects: bool) -> Evidence:
        """The model is checked near the policy's path, with weights up to `bound`.

        Where its errors are mostly the system's noise, it has pooled rows from everywhere, and its sampling
        error is theirs. Otherwise the game's value is a bias of its own, and `corrects` takes it off.
        """
        paths, log = self.found.paths, problem.log
        dynamics, rows = paths.dynamics, sample_rows(paths.weight.flatten(), CHECKED_ROWS, "doubt")
        doubt = paths.doubt.flatten()[rows].nan_to_num(1).clamp(max=1)
        # The learned ratio is rough. A row in more doubt than nearly all of the paths is not near them.
        density, most_doubt = self.ratio.values.clamp(max=bound), float(doubt.quantile(NEARLY_ALL))
        local = self._checked(problem, k, critic, density, most_doubt)
        own_error = dynamics.error * (1 - dynamics.noise_share) ** 0.5
        noise = math.hypot(local.noise, self._drift(max(COMPOUNDING * float(doubt.mean()), own_error, FLOOR)))
        if dynamics.noise_share >= MOSTLY:
            return replace(self._checked(problem, k, critic, log.base_density), noise=noise, local=local)
        bias = Bias.of(log, local.rows, local.weight, local.errors)
        correction = corrects * bias.beyond(NOISE) ** 2 / (bias.value or 1)
        sensitivity = SENSITIVITY * self.found.sensitivity / (1 - dynamics.noise_share) ** 0.5
        return replace(
            local,
            residual=local.residual - correction / paths.life,
            start_values=local.start_values - correction,
            replica_values=(),  # The sensitivity holds their spread.
            noise=math.hypot(noise, sensitivity, LEFT_OVER * correction),
            correction=-correction,
        )

    def _drift(self, doubt: float) -> float:
        """A model that is in doubt about each step by some share is in doubt about the value by a like share.

        When an episode ends hangs on all the steps before, so there the doubt adds up.
        """
        paths = self.found.paths
        size = max(abs(float(self.found.start_values.mean())), paths.life * float(paths.dynamics.spread[-1]))
        log = paths.dynamics.log
        ended = max(1 - paths.life / log.effective_horizon, 0) if log.gamma < 1 or log.horizon else 1
        return doubt * size * (1 + paths.dynamics.can_end * ended * paths.life * ENDING)

    @torch.no_grad()
    def _checked(
        self, problem: Problem, k: int, critic: Critic, density: Tensor, most_doubt: float = math.inf
    ) -> Evidence:
        """Q is the model's own backup, so δ is what the model expects of a step less what happened."""
        log, found, dynamics, seed = problem.log, self.found, self.found.paths.dynamics, problem.run.seed
        by_member = dynamics.held_out_rows(density, min(CHECKED_ROWS, len(log)))
        blend = torch.eye(len(by_member), device=problem.run.device).repeat_interleave(by_member.shape[1], 1)
        rows = by_member.flatten()
        left = problem.time_left(rows, uniforms(rows.shape, rows.device, "checked", seed))

        def residuals(part: slice) -> Tensor:
            logged = dynamics.logged(rows[part])
            then = None if left is None else (left[part] - 1).to(problem.run.device)

            def backup(state: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
                with seeded(
                    part.start
                ):  # The same draws on both sides, so a random policy adds little noise.
                    action, mean = act(dynamics, problem.policies[k], state)
                x = log.with_time(pair_inputs(state, action, mean if problem.policy_inputs else None), then)
                return reward + discount * critic.bounded(x.expand(len(critic.weights[0]), -1, -1)).mean(0)

            state, action = logged.pair.tensor_split([log.states.shape[1]], -1)
            step = dynamics.step(state, action, blend[:, part])
            outcome = (each[rows[part]].to(problem.run.device) for each in (log.reward, log.discount))
            return torch.stack([backup(*step[:3]) - backup(logged.next_state, *outcome), step.doubt])

        with seeded(derive_seed("checked", seed)):
            parts = [residuals(slice(first, first + _PART)) for first in range(0, len(rows), _PART)]
        residual, doubt = torch.cat(parts, 1).to(problem.storage)
        is_near = (doubt <= most_doubt) + 1e-9
        weight, starts = found.paths.life * is_near / is_near.sum(), found.start_values.to(problem.storage)
        return Evidence(rows, weight, residual, starts, found.member_values, found.noise, model=found)


def _branches(problem: Problem, k: int, dynamics: Dynamics, density: Tensor) -> _Rows:
    log, key = problem.log, ("branches", problem.run.seed)
    roots = sample_rows(density, BRANCHES, *key)
    branches = roll_out(dynamics, problem.policies[k], log.states[log.state[roots]], N_STEPS + 1)
    left = problem.time_left(roots, uniforms(roots.shape, roots.device, *key))
    return _rows(problem, branches, None if left is None else left.cpu(), True)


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
    paths = replace(paths, reward=reward, discount=discount)
    density, onward = paths.weight, torch.zeros_like(discount)
    if bootstraps:
        density[-1], onward[:-1] = 0, discount[:-1].flip(0).cumprod(0).flip(0)
    x = pair_inputs(paths.state, paths.action, paths.policy_mean if problem.policy_inputs else None)
    target = ((steps - 1) * count + torch.arange(count)).repeat(steps, 1)
    parts = problem.log.with_time(x, remaining), target, paths.returns(), onward, density / density.sum()
    return _Rows(*(part.flatten(0, 1) for part in parts))
