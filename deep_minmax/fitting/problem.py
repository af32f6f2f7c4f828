"""What an estimator is given: a log, and a group of policies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.fitting.choices import Choices
from deep_minmax.learning.log import Log
from deep_minmax.learning.networks import pair_inputs
from deep_minmax.learning.run import Run
from deep_minmax.policies.bound import BoundPolicy


class Batch(NamedTuple):
    """Network inputs [K, B, D] for (s, a) and (s′, π(s′)), and values [K, B]."""

    pair: Tensor
    next_pair: Tensor
    reward: Tensor
    discount: Tensor


@dataclass(frozen=True, eq=False)
class Problem:
    """`log.data` has the transitions, and each of `policies` has `act(rows)`. The rest serves the networks.

    Indices live with the log, which may be on the host. Network inputs come back on the run's device.
    """

    log: Log
    policies: Sequence[BoundPolicy]
    choices: Choices
    run: Run
    policy_inputs: bool = True
    payoff: float = 0.0  # The scaled value of whatever follows, where `choices` ends an episode.
    shared: dict[object, Any] = field(default_factory=dict)  # Work that estimators share, such as the ratio.

    @property
    def storage(self) -> torch.device:
        return self.log.storage

    @property
    def input_size(self) -> int:
        first = torch.zeros(1, dtype=torch.int64, device=self.storage)
        return self.logged_inputs(first, first, self.time_at_start(first)).shape[-1]

    def only(self, places: Sequence[int]) -> Self:
        """The problem of some of the policies."""
        if list(places) == list(range(len(self.run.policies))):
            return self
        index = self.offsets()[list(places)] + torch.arange(len(self.log.states), device=self.storage)
        return replace(
            self,
            policies=[self.policies[k] for k in places],
            choices=self.choices.select(index.flatten()),
            run=replace(self.run, policies=[self.run.policies[k] for k in places]),
        )

    def offsets(self, replicas: int = 1) -> Tensor:
        """Where each member's policy begins in `choices`. [K·replicas, 1]."""
        members = torch.arange(len(self.run.policies) * replicas, device=self.storage)
        return (members // replicas * len(self.log.states))[:, None]

    def inputs(
        self, state: Tensor, action: Tensor, offset: Tensor, remaining: Tensor | None = None
    ) -> Tensor:
        """What a network sees of states [K, B] and scaled actions [K, B, A]."""
        mean = self.choices.mean(offset + state) if self.policy_inputs else None
        x = pair_inputs(embedding(state, self.log.states), action, mean)
        return self.log.with_time(x, remaining).to(self.run.device)

    def logged_inputs(self, rows: Tensor, offset: Tensor, remaining: Tensor | None = None) -> Tensor:
        return self.inputs(self.log.state[rows], embedding(rows, self.log.action), offset, remaining)

    def chosen_inputs(
        self, state: Tensor, offset: Tensor, uniform: Tensor, remaining: Tensor | None = None
    ) -> Tensor:
        """(s, π(s)), with the action chosen by `uniform`."""
        return self.inputs(state, self.choices.draw(offset + state, uniform), offset, remaining)

    def time_at_start(self, like: Tensor) -> Tensor | None:
        return None if self.log.horizon is None else torch.full_like(like, self.log.horizon)

    def time_left(self, rows: Tensor, uniform: Tensor) -> Tensor | None:
        """Steps to go. Dynamics don't depend on time, so half the rows are replayed at a random one."""
        horizon = self.log.horizon
        if horizon is None:
            return None
        step = torch.where(uniform < 0.5, self.log.step[rows], (2 * horizon * uniform).long())
        return horizon - step % horizon

    def staying(self, index: Tensor) -> Tensor:
        """The chance that the episode goes on with the policy's action in these states."""
        if self.choices.staying is None:
            return torch.ones(index.shape, device=self.storage)
        return self.choices.staying[index]

    def outcome(self, rows: Tensor, offset: Tensor, then: Tensor | None) -> tuple[Tensor, Tensor]:
        """The reward and the discount of transitions, with `then` steps left after them."""
        reward, discount = self.log.reward[rows], self.log.discount[rows]
        if self.choices.staying is not None:
            going_on = discount * self.staying(offset + self.log.next_state[rows])
            reward = reward + (discount - going_on) * self.payoff * (then is None or then > 0)
            discount = going_on
        return reward.to(self.run.device), discount.to(self.run.device)

    def from_starts(self, q: Tensor, offset: Tensor | int = 0) -> Tensor:
        """Each start's value, from Q(s₀, π(s₀)) at `log.starts`. [..., len(starts)] -> [..., n_starts]."""
        values = self.payoff + self.staying(offset + self.log.starts).to(q.device) * (q - self.payoff)
        return torch.unflatten(values, -1, (-1, self.log.n_starts)).mean(-2)

    def batch(self, rows: Tensor, offset: Tensor, uniform: Tensor) -> Batch:
        """Transitions [K, B], with `uniform` [2, K, B] choosing the next action and the time."""
        remaining = self.time_left(rows, uniform[1])
        then = None if remaining is None else remaining - 1
        return Batch(
            self.logged_inputs(rows, offset, remaining),
            self.chosen_inputs(self.log.next_state[rows], offset, uniform[0], then),
            *self.outcome(rows, offset, then),
        )
