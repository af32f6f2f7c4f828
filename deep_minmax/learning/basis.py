"""Fixed features for linear critics, in blocks that are shrunk separately."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from deep_minmax.learning.log import Log
from deep_minmax.learning.networks import closeness

MOST_COLUMNS = 256  # A wider state is read through its leading principal components.
MOST_INTERACTIONS = 320
FEW_COLUMNS = 12  # Up to this many, each gets more bends, and its products with the others.
FARTHEST = 4.0  # In spreads. Products of outliers would decide the whole fit.
CLOCK_COLUMNS = 3


def clock(step: Tensor) -> Tensor:
    """The step of an episode, which stands in for what a log leaves out about who is still there.

    It is 0 at the start, and levels off, so it holds past the end of the log too. [...] -> [..., 3].
    """
    return 3 * torch.stack([(step > 0).float(), 1 - (-step / 3).exp(), 1 - (-step / 15).exp()], -1)


def action_code(action: Tensor, policy_mean: Tensor, is_discrete: bool) -> Tensor:
    """What a linear critic sees of an action. Features are linear in it, so it can be averaged over π."""
    if is_discrete:
        return torch.cat([action, (action * policy_mean).sum(-1, keepdim=True)], -1)
    gap = action - policy_mean
    return torch.cat([action, action.square(), gap.square().clamp(max=9), closeness(gap)], -1)


@dataclass(frozen=True)
class Basis:
    main: Tensor  # [F, D]: the directions of the state that are used.
    mixed: Tensor  # [D, M]: those of them that interact with the action.
    smooth: Tensor  # Indices of the directions with more than two values.

    @classmethod
    def of(cls, log: Log) -> Self:
        if cls not in log.shared:
            sample = log.states[:: max(1, len(log.states) * log.states.shape[1] // 2**22)].cpu()
            main = _leading(sample, MOST_COLUMNS)
            z = sample @ main
            is_smooth = ((z > z.amin(0)) & (z < z.amax(0))).any(0)
            mixed = _leading(z, max(MOST_INTERACTIONS // log.action.shape[1] - CLOCK_COLUMNS, 0))
            log.shared[cls] = cls(
                *(each.to(log.storage) for each in (main, mixed, is_smooth.nonzero()[:, 0]))
            )
        basis: Self = log.shared[cls]
        return basis

    @cached_property
    def _pairs(self) -> Tensor:
        count = self.main.shape[1] if self.main.shape[1] <= FEW_COLUMNS else 0
        return torch.triu_indices(count, count, device=self.main.device)

    def of_states(self, state: Tensor) -> Tensor:
        """A constant, the state and its bends. [B, F] -> [B, P]."""
        z = state @ self.main
        return torch.cat([z.new_ones(len(z), 1), z, self._bends(z)], -1)

    def blocks(self, state: Tensor, step: Tensor, code: Tensor, policy_mean: Tensor) -> list[Tensor]:
        """The constant, the main effects, the action, bends, products, and the action times both."""
        z, time, action = state @ self.main, clock(step), code[:, : policy_mean.shape[1]]
        bends, near = self._bends(z), z.clamp(-FARTHEST, FARTHEST)

        def by_action(columns: Tensor) -> Tensor:
            room = MOST_INTERACTIONS // action.shape[1]
            columns = columns if columns.shape[1] <= room else columns[:, :0]
            return (action[:, :, None] * columns[:, None]).flatten(1)

        return [
            z.new_ones(len(z), 1),
            torch.cat([z, time], -1),
            torch.cat([code, policy_mean], -1),
            bends,
            near[:, self._pairs[0]] * near[:, self._pairs[1]],
            by_action(torch.cat([z @ self.mixed, time - 2], -1)),
            by_action(bends),
        ]

    def _bends(self, z: Tensor) -> Tensor:
        z = z[:, self.smooth]
        knots = (0.6,) if len(self.smooth) > FEW_COLUMNS else (0.6, 1.3)
        bends = [(side * z - knot).relu() for knot in knots for side in (1, -1)]
        return torch.cat(bends + [z.abs()] * (len(knots) - 1), -1)


def _leading(sample: Tensor, count: int) -> Tensor:
    """The columns themselves if there is room, or else `count` principal components of unit spread."""
    if sample.shape[1] <= count or not count:
        return torch.eye(sample.shape[1])[:, :count]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, sizes, directions = torch.pca_lowrank(sample, q=min(count, len(sample)))
    leading: Tensor = directions * (len(sample) ** 0.5 / sizes.clamp(min=1e-2 * sizes[0]))
    return leading
