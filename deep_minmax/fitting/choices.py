"""What each policy does in every state of a log. It is asked once, so that training never calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.errors import InputError
from deep_minmax.core.progress import Observer
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.spaces import Array
from deep_minmax.learning.log import Log, Scales
from deep_minmax.policies.bound import BoundPolicy

_DRAWS_FOR_MEAN = 8
_LISTED_ACTIONS = 8  # Expectations over this many discrete actions are exact.
_FARTHEST = 100.0  # In the log's spreads. Keeps a wild action finite in half precision.


def mean_action(policy: BoundPolicy, scales: Scales, rows: Array) -> Tensor:
    """The scaled mean action, which for Discrete actions is their probabilities. [B, A]."""
    if (exact := policy.probabilities(rows)) is not None:
        return exact
    return scales.actions(policy.sample(rows, _DRAWS_FOR_MEAN if policy.is_random else 1)).mean(0)


def mean_and_draws(policy: BoundPolicy, scales: Scales, rows: Array, count: int) -> tuple[Tensor, Tensor]:
    """The scaled mean action [B, A], and draws [B, count, A], or one draw where all would be the same."""
    if policy.is_random and count:
        # The mean has its own draws: sharing them would put the others too close to it.
        drawn = scales.actions(policy.sample(rows, count + _DRAWS_FOR_MEAN))
        mean, kept = drawn[count:].mean(0), drawn[:count].transpose(0, 1)
    else:
        mean = mean_action(policy, scales, rows)
        kept = mean[:, None]
    return mean.clamp(-_FARTHEST, _FARTHEST), kept.clamp(-_FARTHEST, _FARTHEST)


def draws_kept(log: Log) -> int:
    """Per state. A small log is read many times over, so it needs more."""
    return 0 if log.is_discrete else max(1, min(16, 2**21 // len(log.states)))


@dataclass(frozen=True, eq=False)
class Choices:
    """K policies' scaled actions in S states. Indices are policy·S + state."""

    means: Tensor  # [K·S, A]
    draws: Tensor  # [K·S, draws, A]. Empty for Discrete actions, which are drawn afresh from `means`.

    @classmethod
    def ask(
        cls, log: Log, policies: Sequence[BoundPolicy], seed: int, observers: Sequence[Observer] = ()
    ) -> tuple[Self, dict[str, str]]:
        """Also gives the error of each policy that failed."""
        shape, count = (len(policies), len(log.states)), draws_kept(log)
        dtype = torch.float32 if log.is_discrete else torch.float16
        means = log.action.new_zeros(*shape, log.action.shape[1], dtype=dtype)
        draws = means.new_zeros(*shape, count, means.shape[-1])
        failures = {}
        for k, policy in enumerate(policies):
            try:
                with seeded(derive_seed("choices", seed)):
                    for where, rows in log.rows.chunks():
                        found = mean_and_draws(policy, log.scales, rows, count)
                        means[k, where], draws[k, where] = (each.to(means.device) for each in found)
            except InputError as error:
                failures[policy.name] = str(error)
            for observer in observers:
                observer.progress("Asking the policies", k + 1, len(policies))
        return cls(means.flatten(0, 1), draws.flatten(0, 1)), failures

    def mean(self, index: Tensor) -> Tensor:
        return embedding(index, self.means).float()

    def draw(self, index: Tensor, uniform: Tensor) -> Tensor:
        """One action for each index, chosen by a number in [0, 1). [..., A]."""
        count, size = self.draws.shape[1:]
        if count:
            return embedding(index * count + (uniform * count).long(), self.draws.flatten(0, 1)).float()
        chosen = (self.mean(index).cumsum(-1)[..., :-1] <= uniform[..., None]).sum(-1, keepdim=True)
        return (chosen == torch.arange(size, device=index.device)).float()

    def listing(self, index: Tensor, uniform: Tensor, draws: int) -> list[tuple[Tensor, Tensor]]:
        """Actions [..., A] and their chances [...], for an expectation: all actions, where they are few."""
        count, size = self.draws.shape[1:]
        if not count and size <= _LISTED_ACTIONS:
            chances, actions = self.mean(index), torch.eye(size, device=index.device)
            return [(actions[i].expand_as(chances), chances[..., i]) for i in range(size)]
        chance = torch.full(index.shape, 1 / draws, device=index.device)
        return [(self.draw(index, (uniform + i / draws) % 1), chance) for i in range(draws)]
