"""What each policy does in every state of a log. It is asked once, so that training never calls it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.spaces import Array
from deep_minmax.learning.log import Log, Scales
from deep_minmax.learning.run import Run
from deep_minmax.models.logging_policy import LoggingPolicy
from deep_minmax.policies.bound import BoundPolicy

_DRAWS_FOR_MEAN = 8
_LISTED_ACTIONS = 8  # Expectations over this many discrete actions are exact.
_FARTHEST = 100.0  # In the log's spreads. Keeps a wild action finite in half precision.


def mean_action(policy: BoundPolicy, scales: Scales, rows: Array, repeats: int = 1) -> Tensor:
    """The scaled mean action, which for Discrete actions is their probabilities. [B, A]."""
    if (exact := policy.probabilities(rows)) is not None:
        return exact
    if not policy.is_random:
        return scales.actions(policy.act(rows))
    drawn = policy.sample(rows.repeat(repeats, 0), _DRAWS_FOR_MEAN).unflatten(1, (len(rows), repeats))
    return torch.stack([scales.actions(each).mean(1) for each in drawn]).mean(0)


def mean_and_draws(policy: BoundPolicy, scales: Scales, rows: Array, count: int) -> tuple[Tensor, Tensor]:
    """The scaled mean action [B, A], and draws [B, count, A], or one draw where all would be the same."""
    if policy.is_random:
        # The mean has its own draws: sharing them would put the others too close to it.
        drawn = scales.actions(policy.sample(rows, count + _DRAWS_FOR_MEAN)).clamp_(-_FARTHEST, _FARTHEST)
        exact = policy.probabilities(rows)
        return drawn[count:].mean(0) if exact is None else exact, drawn[:count].transpose(0, 1)
    action = scales.actions(policy.act(rows)).clamp_(-_FARTHEST, _FARTHEST)
    return action, action[:, None]


def draws_kept(log: Log) -> int:
    """Per state. A small log is read many times over, so it needs more."""
    return 0 if log.is_discrete else max(1, min(16, 2**21 // len(log.states)))


@dataclass(frozen=True, eq=False)
class Choices:
    """K policies' scaled actions in S states. Indices are policy·S + state.

    A policy's options in a state are the discrete actions, or its draws of a continuous one.
    """

    means: Tensor  # [K·S, A]
    draws: Tensor  # [K·S, draws, A]. Empty for Discrete actions.
    # Where some options end the episode: the chances of the others, and their sum before it was made 1.
    remaining: Tensor | None = None
    staying: Tensor | None = None

    @classmethod
    def ask(cls, log: Log, policies: Sequence[BoundPolicy], run: Run) -> tuple[Self, dict[str, str]]:
        """Also gives the error of each policy that failed."""
        shape, count = (len(policies), len(log.states)), draws_kept(log)
        dtype = torch.float32 if log.is_discrete else torch.float16
        means = log.action.new_zeros(*shape, log.action.shape[1], dtype=dtype)
        draws = means.new_zeros(*shape, count, means.shape[-1])
        # A table's few states each stand for many rows, so a policy that only shows its draws gives more.
        failures, repeats = {}, max(1, 2**16 // len(log.states))
        for k, policy in enumerate(policies):
            try:
                with seeded(derive_seed("choices", run.seed)):
                    for where, rows in log.rows.chunks(means.shape[-1]):
                        if log.is_discrete:
                            means[k, where] = mean_action(policy, log.scales, rows, repeats).to(log.storage)
                        else:
                            found = mean_and_draws(policy, log.scales, rows, count)
                            means[k, where], draws[k, where] = (each.to(log.storage) for each in found)
            except InputError as error:
                failures[policy.name] = str(error)
            run.progress("Asking the policies", k + 1, len(policies))
        return cls(means.flatten(0, 1), draws.flatten(0, 1)), failures

    @classmethod
    def logged(cls, log: Log, run: Run) -> Self:
        """The log's own actions. Where it was cut, those of its model, or on a table the log's mean."""
        # Of a log that mixes policies, this weighting gives the one policy that has the log's return.
        early = (log.gamma**log.step * (log.step < (log.horizon or math.inf)))[:, None] + 1e-9
        visits = early.new_zeros(len(log.states), 1).index_add_(0, log.state, early)
        means = early.new_zeros(len(visits), log.action.shape[1]).index_add_(0, log.state, early * log.action)
        means = (means / visits).where(visits > 0, log.action.mean(0))
        if log.cut.any() and not log.is_table:
            last = log.next_state[log.cut]
            with seeded(derive_seed("logged choices", run.seed)):
                means[last] = LoggingPolicy.of(log, run).act(log.states[last], log.state_fold[last])
        return cls(means, means[:, None][:, : int(not log.is_discrete)])

    def select(self, index: Tensor) -> Self:
        return type(self)(*(None if part is None else part[index] for part in vars(self).values()))  # type: ignore[arg-type]

    def ending_at(self, off_log: Tensor) -> Self:
        """The same policies, whose episodes end with these chances [K·S, options] on taking each option."""
        chances = self.chances(torch.arange(len(self.means), device=self.means.device))
        kept = chances * (1 - off_log)
        staying = kept.sum(-1, keepdim=True)
        return replace(self, remaining=(kept / staying).where(staying > 0, chances), staying=staying[:, 0])

    def mean(self, index: Tensor) -> Tensor:
        return embedding(index, self.means).float()

    def chances(self, index: Tensor) -> Tensor:
        """[..., options]."""
        if self.remaining is not None:
            return embedding(index, self.remaining)
        if count := self.draws.shape[1]:
            return torch.full((*index.shape, count), 1 / count, device=index.device)
        return self.mean(index)

    def options(self, index: Tensor) -> Tensor:
        """[..., options, A]."""
        if self.draws.shape[1]:
            return self.draws[index].float()
        return torch.eye(self.means.shape[1], device=index.device).expand(*index.shape, -1, -1)

    def draw(self, index: Tensor, uniform: Tensor) -> Tensor:
        """One action for each index, chosen by a number in [0, 1). [..., A]."""
        count, size = self.draws.shape[1:]
        if count and self.remaining is None:
            chosen = (uniform * count).long()
        else:
            chosen = (self.chances(index).cumsum(-1)[..., :-1] <= uniform[..., None]).sum(-1)
        if count:
            return embedding(index * count + chosen, self.draws.flatten(0, 1)).float()
        return (chosen[..., None] == torch.arange(size, device=index.device)).float()

    def listing(self, index: Tensor, uniform: Tensor, draws: int) -> list[tuple[Tensor, Tensor]]:
        """Actions [..., A] and their chances [...], for an expectation: all actions, where they are few."""
        count, size = self.draws.shape[1:]
        if not count and size <= _LISTED_ACTIONS:
            return list(zip(self.options(index).unbind(-2), self.chances(index).unbind(-1), strict=True))
        chance = torch.full(index.shape, 1 / draws, device=index.device)
        return [(self.draw(index, (uniform + i / draws) % 1), chance) for i in range(draws)]
