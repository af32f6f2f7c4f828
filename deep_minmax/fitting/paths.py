"""Model rollouts: a policy's own paths in the learned dynamics."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.fitting.choices import mean_and_draws
from deep_minmax.learning.log import discounted_steps, longest_episode
from deep_minmax.learning.sampling import generator
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.policies.bound import BoundPolicy

LENGTH, LONGEST = 3.5, 4096  # In effective horizons, and in steps. Then a path goes on at its late rates.
FIRST_PATHS = 128  # For each member. They are kept, and show how many more are needed.
KEPT_ROWS, MOST_ROWS = 2**18, 2**19
PRECISION = 0.003  # The standard error to aim for, in typical rewards a step.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Paths:
    """[T, paths, ...], on the host, in scaled units."""

    dynamics: Dynamics
    state: Tensor
    action: Tensor
    policy_mean: Tensor
    reward: Tensor
    discount: Tensor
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


class ModelValue(NamedTuple):
    start_values: Tensor  # [n_starts]. A start that had no path has the mean.
    member_values: list[float]
    noise: float  # The standard error from the number of paths.
    paths: Paths


def act(
    dynamics: Dynamics, policy: BoundPolicy, state: Tensor, rows: Array | None = None
) -> tuple[Tensor, Tensor]:
    """The policy's scaled action in states [..., F], and its mean. `rows` are the raw states, if known."""
    rows = dynamics.observations(state.flatten(0, -2)) if rows is None else rows
    mean, draws = mean_and_draws(policy, dynamics.log.scales, rows, 1)
    action, mean = (each.view(*state.shape[:-1], -1).to(state.device) for each in (draws[:, 0], mean))
    return action, mean


def roll_out(
    dynamics: Dynamics,
    policy: BoundPolicy,
    state: Tensor,
    steps: int,
    keep: bool = True,
    rows: Array | None = None,
) -> Paths:
    """From states [members, B, F]. Without `keep`, only the rewards and discounts are filled in.

    Starts often lie exactly on a policy's threshold, such as a speed of 0, so it is shown their raw `rows`.
    """
    taken, state = [], state.to(dynamics.run.device)
    weight = torch.ones_like(state[..., 0])
    for t in range(steps):
        action, mean = act(dynamics, policy, state, None if t else rows)
        seen = (state, action, mean) if keep else (state[:0],) * 3
        state, reward, discount = dynamics.step(state, action)
        taken.append((*seen, reward, discount))
        weight *= discount
        if t % 16 == 15 and weight.mean() < _NEGLIGIBLE:
            break
    return Paths(dynamics, *(torch.stack(part).flatten(1, 2).cpu() for part in zip(*taken, strict=True)))


def model_value(dynamics: Dynamics, policy: BoundPolicy, episodes: int | None = None) -> ModelValue:
    """Members run from the same starts. Without `episodes`, there are as many as the noise calls for."""
    log, members = dynamics.log, dynamics.members
    span = LENGTH * (longest_episode(log.data) if log.gamma == 1 else 1 / (1 - log.gamma))
    steps = min(log.horizon or LONGEST, LONGEST, max(math.ceil(span), 12))
    order = torch.randperm(log.n_starts, generator=generator("path starts", dynamics.run.seed))

    def from_starts(first: int, last: int) -> Paths:
        chosen = order[torch.arange(first, last) % log.n_starts].repeat(members, 1)
        state, rows = log.states[log.starts[chosen.to(log.storage)]], log.start_rows[chosen.flatten().numpy()]
        return _with_tails(roll_out(dynamics, policy, state, steps, not first, rows))

    def variance(returns: Tensor, count: int) -> float:
        """Of the mean of `count` starts' paths: from the paths' own noise, and from the starts left out."""
        within = float(returns.var(0).mean()) / members if members > 1 else float(returns.var())
        between = max(float(returns.mean(0).var()) - within, 0)
        return (within + between * max(1 - count / log.n_starts, 0)) / count

    count = min(FIRST_PATHS, max(KEPT_ROWS // (members * steps), 32))
    paths = from_starts(0, count)
    returns = paths.returns()[0].view(members, -1)
    wanted, most = count, max(MOST_ROWS // (members * len(paths.reward)), count)
    while wanted < most and variance(returns, wanted) > (PRECISION * paths.life) ** 2:
        wanted = min(wanted + count // 2, most)
    wanted = wanted if episodes is None else math.ceil(episodes / members)
    if wanted > count:
        returns = torch.cat([returns, from_starts(count, wanted).returns()[0].view(members, -1)], 1)
    start = order[torch.arange(returns.shape[1]) % log.n_starts]
    sums = torch.zeros(members, log.n_starts).index_add_(1, start, returns)
    visits = start.bincount(minlength=log.n_starts)
    values = (sums / visits).nanmean(1)
    start_values = (sums.mean(0) / visits).where(visits > 0, values.mean())
    return ModelValue(start_values, values.tolist(), variance(returns, returns.shape[1]) ** 0.5, paths)


def _with_tails(paths: Paths) -> Paths:
    """Each path's last reward also holds what would follow, at the rates of all paths' last quarter."""
    log, late = paths.dynamics.log, slice(3 * len(paths.reward) // 4, None)
    weight = paths.weight[late].double() + 1e-30
    reward, discount = (
        float((weight * each[late]).sum() / weight.sum()) for each in (paths.reward, paths.discount)
    )
    steps = discounted_steps(min(discount, 1 - 1e-7), (log.horizon or math.inf) - len(paths.reward))
    paths.reward[-1] += paths.discount[-1] * steps * reward
    return replace(paths, tail_steps=paths.discount[-1] * steps)
