"""A policy's mean return in the model, and how much that hangs on the model's errors."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_minmax.fitting.paths import Paths, roll_out
from deep_minmax.fitting.straying import Straying
from deep_minmax.learning.log import discounted_steps, longest_episode
from deep_minmax.learning.sampling import generator
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.policies.bound import BoundPolicy

LENGTH, LONGEST = 3.5, 4096  # In effective horizons, and in steps. Then a path goes on at its late rates.
FIRST_PATHS = 256  # They are kept, and show how many more are needed.
KEPT_ROWS, MOST_ROWS = 2**18, 2**18
PRECISION = 0.003  # The standard error to aim for, in typical rewards a step.
STRETCH = 2.0  # Each member is moved away from their mean, to this many times the mean's standard error.


class ModelValue(NamedTuple):
    start_values: Tensor  # [n_starts]. A start that had no path has the mean.
    noise: float  # The standard error from the number of paths.
    member_values: list[float]
    sensitivity: float  # How far the stretched members' values lie from it, beyond that noise.
    paths: Paths
    marks: Tensor  # [T, paths]: where they stray.


def model_value(dynamics: Dynamics, policy: BoundPolicy, episodes: int | None = None) -> ModelValue:
    """In the members' mean. Without `episodes`, there are as many paths as the noise calls for."""
    log, members = dynamics.log, dynamics.members
    span = LENGTH * (longest_episode(log.data) if log.gamma == 1 else 1 / (1 - log.gamma))
    steps = min(log.horizon or LONGEST, LONGEST, max(math.ceil(span), 12))
    order = torch.randperm(log.n_starts, generator=generator("path starts", dynamics.run.seed))

    def from_starts(places: Tensor, blend: Tensor | None = None) -> Paths:
        chosen = order[places % log.n_starts]
        state, rows = log.states[log.starts[chosen.to(log.storage)]], log.start_rows[chosen.numpy()]
        return roll_out(dynamics, policy, state, steps, blend, blend is not None, rows)

    count = min(FIRST_PATHS, max(KEPT_ROWS // steps, 64))
    each = max(count // (members + 1), 2)  # Paths in each stretched member, from the first of the starts.
    stretch = STRETCH / max(members - 1, 1) ** 0.5
    stretched = stretch * (torch.eye(members) - 1 / members).repeat_interleave(each, 1)
    blend = 1 / members + torch.cat([torch.zeros(members, count), stretched], 1)
    first = from_starts(torch.cat([torch.arange(count), torch.arange(each).repeat(members)]), blend)
    paths = first.only(slice(count))
    straying = Straying.of(paths)
    marks = straying.marks(paths)

    def finished(paths: Paths) -> Paths:
        return _with_tails(straying.with_failures(paths))

    paths, own = finished(paths), torch.arange(members) * each + count
    returns = paths.returns()[0]
    others = torch.stack([finished(first.only(slice(i, i + each))).returns()[0] for i in own.tolist()])
    variance = _PathVariance.of(returns, others, log.n_starts)
    wanted, most = count, max(MOST_ROWS // math.ceil(float((paths.discount > 0).sum()) / count + 1), count)
    while wanted < most and variance(wanted) > (PRECISION * paths.life) ** 2:
        wanted = min(wanted + count // 2, most)
    wanted = wanted if episodes is None else episodes
    gaps = (others - returns[:each]).mean(1)
    # What the paths' own noise could explain isn't the model's doing.
    real = max(1 - 2 * (2 * variance.within / each) / max(float(gaps.square().mean()), 1e-30), 0)
    if wanted > count:
        returns = torch.cat([returns, finished(from_starts(torch.arange(count, wanted))).returns()[0]])
    start = order[torch.arange(len(returns)) % log.n_starts]
    visits = start.bincount(minlength=log.n_starts)
    start_values = start.bincount(returns, log.n_starts) / visits
    # The jackknife: errors shift a value with their square, and the mean's own are a known part of these.
    # That part is the same in every member, so one that breaks down alone doesn't count.
    jackknife, shift = real / STRETCH**2, pad(gaps, (0, 1)).quantile(0.5)
    start_values = start_values.where(visits > 0, start_values.nanmean()) - jackknife * shift
    noise = variance(len(returns)) + jackknife**2 * variance.within / each * (1 + 1 / members)
    gaps *= real**0.5
    member_values, sensitivity = (start_values.mean() + gaps / stretch).tolist(), gaps.square().mean().sqrt()
    return ModelValue(start_values, noise**0.5, member_values, float(sensitivity), paths, marks)


class _PathVariance(NamedTuple):
    """Of one path's return."""

    within: float  # From one start.
    between: float
    starts: int

    @classmethod
    def of(cls, returns: Tensor, again: Tensor, starts: int) -> Self:
        """`again` [members, n] is from the first n of the same starts."""
        total = float(returns.var())
        within = min(float((again - returns[: again.shape[1]]).var(1).mean()) / 2, total)
        return cls(within, total - within, starts)

    def __call__(self, count: int) -> float:
        """Of the mean of `count` paths: from their own noise, and from the starts left out."""
        return (self.within + self.between * max(1 - count / self.starts, 0)) / count


def _with_tails(paths: Paths) -> Paths:
    """Each path's last reward also holds what would follow, at the rates of all paths' last quarter."""
    log, late = paths.dynamics.log, slice(3 * len(paths.reward) // 4, None)
    weight = paths.weight[late].double() + 1e-30
    reward, discount = (
        float((weight * each[late]).sum() / weight.sum()) for each in (paths.reward, paths.discount)
    )
    steps = discounted_steps(min(discount, 1 - 1e-7), (log.horizon or math.inf) - len(paths.reward))
    rewards = paths.reward.clone()
    rewards[-1] += paths.discount[-1] * steps * reward
    return replace(paths, reward=rewards, tail_steps=paths.discount[-1] * steps)
