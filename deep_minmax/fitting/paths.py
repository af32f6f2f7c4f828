"""Model rollouts: a policy's own paths in the learned dynamics."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.fitting.choices import mean_and_draws
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.policies.bound import BoundPolicy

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
    doubt: Tensor
    excess: Tensor  # How far the state is past the logged range, as a share of it.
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
        parts = self.state, self.action, self.policy_mean, self.reward, self.discount, self.doubt, self.excess
        return type(self)(self.dynamics, *(each[:, which].contiguous() for each in parts))

    def weights(self) -> list[Tensor]:
        """See `Log.with_early`."""
        return self.dynamics.log.with_early(self.weight, torch.arange(len(self.reward))[:, None])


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
    sizes = [state.shape[1] * keep, *[dynamics.log.action.shape[1] * keep] * 2, 1, 1, 1, 1]
    taken, weight = state.new_zeros(steps, count, sum(sizes)), torch.ones_like(state[:, 0])
    for t in range(steps):
        action, mean = act(dynamics, policy, state, None if t else rows)
        onward, reward, discount, doubt = dynamics.step(state, action, blend)
        kept = (state, action, mean) if keep else ()
        taken[t, live] = torch.column_stack([*kept, reward, discount, doubt, dynamics.excess(state)])
        state, weight = onward, weight * discount
        if (t + 1) % _SWEEP == 0:
            if weight.sum() < _NEGLIGIBLE * count:
                break
            going_on = (weight > _NEGLIGIBLE * weight.sum() / count).nonzero()[:, 0]
            state, blend, live, weight = state[going_on], blend[:, going_on], live[going_on], weight[going_on]
    parts = taken[: t + 1].cpu().split(sizes, -1)
    return Paths(dynamics, *parts[:3], *(each[..., 0] for each in parts[3:]))
