"""Model rollouts: a policy's own paths in the learned dynamics."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.fitting.choices import mean_and_draws
from deep_minmax.learning.log import EARLY_STEPS, discounted_steps, longest_episode
from deep_minmax.learning.sampling import generator
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.models.tails import Tail
from deep_minmax.policies.bound import BoundPolicy

LENGTH, LONGEST = 3.5, 4096  # In effective horizons, and in steps. Then a path goes on at its late rates.
FIRST_PATHS = 256  # They are kept, and show how many more are needed.
KEPT_ROWS, MOST_ROWS = 2**18, 2**18
PRECISION = 0.003  # The standard error to aim for, in typical rewards a step.
STRETCH = 2.0  # Members share much of their error, so each is moved this many times as far from their mean.
FAILING = 0.01  # The quantile of the logged rewards that a policy earns once it has failed.
_NEGLIGIBLE = 1e-3
_SWEEP = 16  # Steps between clearing out the paths that have ended.


@dataclass(frozen=True)
class Paths:
    """[T, paths, ...], on the host, in scaled units."""

    dynamics: Dynamics
    state: Tensor
    action: Tensor
    policy_mean: Tensor
    reward: Tensor
    discount: Tensor
    doubt: Tensor  # Infinite past the logged range.
    tail_steps: Tensor | float = 0.0  # [paths]: the discounted steps after the last, whose rewards it holds.

    @property
    def weight(self) -> Tensor:
        """The discounted chance of being there."""
        return torch.cat([torch.ones_like(self.discount[:1]), self.discount[:-1].cumprod(0)])

    @property
    def life(self) -> float:
        """The discounted number of steps."""
        weight = self.weight
        return float((weight.sum(0) + weight[-1] * self.tail_steps).mean())

    def returns(self) -> Tensor:
        """From each step to the last."""
        returns = self.reward.clone()
        for t in range(len(returns) - 2, -1, -1):
            returns[t].addcmul_(self.discount[t], returns[t + 1])
        return returns

    def only(self, which: slice) -> Self:
        parts = self.state, self.action, self.policy_mean, self.reward, self.discount, self.doubt
        return type(self)(self.dynamics, *(each[:, which].contiguous() for each in parts))

    def shares(self) -> list[Tensor]:
        """Of all steps, and of the early ones, so that a long return doesn't dilute a gap at its start."""
        masses, gamma = [self.weight], self.dynamics.log.gamma
        if gamma > (early := 1 - 1 / EARLY_STEPS):
            masses.append(self.weight * (early / gamma) ** torch.arange(len(self.reward))[:, None])
        return [mass / mass.sum() for mass in masses]


class ModelValue(NamedTuple):
    start_values: Tensor  # [n_starts]. A start that had no path has the mean.
    noise: float  # The standard error from the number of paths.
    member_values: list[float]
    sensitivity: float  # How far the stretched members' values lie from it, beyond that noise.
    paths: Paths
    doubts: Tail  # As these paths see them.


def act(
    dynamics: Dynamics, policy: BoundPolicy, state: Tensor, rows: Array | None = None
) -> tuple[Tensor, Tensor]:
    """The policy's scaled action in states [B, F], and its mean. `rows` are the raw states, if known."""
    rows = dynamics.observations(state) if rows is None else rows
    mean, draws = mean_and_draws(policy, dynamics.log.scales, rows, 1)
    return draws[:, 0].to(state.device), mean.to(state.device)


def roll_out(
    dynamics: Dynamics,
    policy: BoundPolicy,
    state: Tensor,
    steps: int,
    blend: Tensor | None = None,
    keep: bool = True,
    rows: Array | None = None,
) -> Paths:
    """From states [B, F], in the members' mean or their `blend`. Without `keep`, no states or actions stay.

    Starts often lie exactly on a policy's threshold, such as a speed of 0, so it is shown their raw `rows`.
    """
    device, count = dynamics.run.device, len(state)
    blend = torch.full((dynamics.members, count), 1 / dynamics.members) if blend is None else blend
    state, blend, live = state.to(device), blend.to(device), torch.arange(count, device=device)
    sizes = [state.shape[1] * keep, *[dynamics.log.action.shape[1] * keep] * 2, 1, 1, 1]
    taken, weight = state.new_zeros(steps, count, sum(sizes)), torch.ones_like(state[:, 0])
    for t in range(steps):
        action, mean = act(dynamics, policy, state, None if t else rows)
        onward, reward, discount, doubt = dynamics.step(state, action, blend)
        doubt = doubt.masked_fill(dynamics.is_past_the_range(state), torch.inf)
        taken[t, live] = torch.column_stack([*(state, action, mean) * keep, reward, discount, doubt])
        state, weight = onward, weight * discount
        if (t + 1) % _SWEEP == 0:
            if weight.sum() < _NEGLIGIBLE * count:
                break
            going_on = (weight > _NEGLIGIBLE * weight.sum() / count).nonzero()[:, 0]
            state, blend, live, weight = state[going_on], blend[:, going_on], live[going_on], weight[going_on]
    parts = taken[: t + 1].cpu().split(sizes, -1)
    return Paths(dynamics, *parts[:3], *(each[..., 0] for each in parts[3:]))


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
    each = count // (members + 1)  # Paths in each stretched member, from the first of the same starts.
    stretched = STRETCH * (torch.eye(members) - 1 / members).repeat_interleave(each, 1)
    blend = 1 / members + torch.cat([torch.zeros(members, count), stretched], 1)
    first = from_starts(torch.cat([torch.arange(count), torch.arange(each).repeat(members)]), blend)
    paths = first.only(slice(count))
    scores, path = paths.doubt.flatten(), torch.arange(count).repeat(len(paths.doubt))
    seen = (dynamics.doubts.seen_by(scores, mass.flatten(), path) for mass in paths.shares())
    doubts = max(seen, key=lambda each: each.shares)

    def finished(paths: Paths) -> Paths:
        return _with_tails(_with_failures(paths, doubts))

    paths, own = finished(paths), torch.arange(members) * each + count
    returns = paths.returns()[0]
    others = torch.stack([finished(first.only(slice(i, i + each))).returns()[0] for i in own.tolist()])
    variance = _PathVariance.of(returns, others, log.n_starts)
    wanted, most = count, max(MOST_ROWS // math.ceil(float((paths.discount > 0).sum()) / count + 1), count)
    while wanted < most and variance(wanted) > (PRECISION * paths.life) ** 2:
        wanted = min(wanted + count // 2, most)
    wanted = wanted if episodes is None else episodes
    gaps = (others - returns[:each]).mean(1)
    beyond = float(gaps.square().mean()) - 2 * variance.within / each
    if wanted > count:
        returns = torch.cat([returns, finished(from_starts(torch.arange(count, wanted))).returns()[0]])
    start = order[torch.arange(len(returns)) % log.n_starts]
    visits = start.bincount(minlength=log.n_starts)
    start_values = start.bincount(returns, log.n_starts) / visits
    # The jackknife: errors shift a value with their square, and the mean's own are a known part of these.
    shift = float(gaps.mean()) / (STRETCH**2 * max(members - 1, 1))
    start_values = start_values.where(visits > 0, start_values.nanmean()) - shift
    noise = variance(len(returns)) + variance.within / each * (1 + 1 / members) / STRETCH**4
    member_values = (start_values.mean() + gaps / STRETCH).tolist()
    return ModelValue(start_values, noise**0.5, member_values, max(beyond, 0) ** 0.5, paths, doubts)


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


def _with_failures(paths: Paths, doubts: Tail) -> Paths:
    """A log without endings shows no failure, so its model carries a policy back from wherever it strays.

    For a policy that leaves the log, a step fails with a chance that grows to 1 at twice the tail's doubt.
    """
    log = paths.dynamics.log
    if paths.dynamics.can_end or not doubts.shares[0]:
        return paths
    fails = paths.discount * doubts.shares[0] * (paths.doubt / doubts.thresholds[0] - 1).clamp(0, 1)
    left = [discounted_steps(log.gamma, (log.horizon or math.inf) - t - 1) for t in range(len(fails))]
    lowest = float(log.reward.kthvalue(math.ceil(FAILING * len(log))).values)
    reward = paths.reward + fails * lowest * torch.tensor(left)[:, None]
    return replace(paths, reward=reward, discount=paths.discount - fails)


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
