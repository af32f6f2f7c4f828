"""Fixed features for linear critics, in blocks that are shrunk separately."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from deep_minmax.learning.log import Log
from deep_minmax.learning.networks import closeness

MOST_COLUMNS = 256  # A wider state is read through its leading principal components.
MOST_INTERACTIONS = 320
FEWEST_COLUMNS, FEW_COLUMNS = 3, 12  # Up to these, each gets more bends, and its products with the others.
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
    main: Tensor  # [F, D]: the directions of the state that get every kind of feature.
    minor: Tensor  # [F, R]: those that only enter linearly.
    mixed: Tensor  # [D, M]: the main directions that interact with the action.
    smooth: Tensor  # Indices of the main directions that have more than two values.
    knots: Tensor  # [knots, len(smooth)]: where those may bend.

    @classmethod
    def of(cls, log: Log, focus: Sequence[int] | None = None) -> "Basis":
        """With `focus`, only those are main directions. The fewer they are, the finer their features."""

        def build() -> "Basis":
            sample = log.states[:: max(1, len(log.states) * max(log.states.shape[1], 64) // 2**22)].cpu()
            directions = _leading(sample, MOST_COLUMNS)
            every = torch.arange(directions.shape[1])
            is_main = torch.isin(every, torch.tensor(focus) if focus else every)
            z = sample @ directions[:, is_main]
            smooth = ((z > z.amin(0)) & (z < z.amax(0))).any(0).nonzero()[:, 0]
            mixed = _leading(z, max(MOST_INTERACTIONS // log.action.shape[1] - CLOCK_COLUMNS, 0))
            parts = directions[:, is_main], directions[:, ~is_main], mixed, smooth, _knots(z[:, smooth])
            return cls(*(each.to(log.storage) for each in parts))

        return log.once((cls, tuple(focus or ())), build)

    @cached_property
    def _pairs(self) -> Tensor:
        count = self.main.shape[1] if self.main.shape[1] <= FEW_COLUMNS else 0
        return torch.triu_indices(count, count, device=self.main.device)

    def of_states(self, state: Tensor) -> Tensor:
        """A constant, the state and its bends. [B, F] -> [B, P]."""
        z = state @ self.main
        return torch.cat([z.new_ones(len(z), 1), z, self._bends(z)], -1)

    def blocks(self, state: Tensor, step: Tensor, code: Tensor, policy_mean: Tensor) -> list[Tensor]:
        """The constant, main effects, the action, bends, products, the action times both, the rest."""
        z, time, size = state @ self.main, clock(step), policy_mean.shape[1]
        bends, near, action = self._bends(z), z.clamp(-FARTHEST, FARTHEST), code[:, :size]
        # Of a continuous action, its nearness to the policy's too.
        curved = torch.cat([action, code[:, 2 * size :]], -1) if code.shape[1] > size + 1 else action

        def times(first: Tensor, second: Tensor) -> Tensor:
            fits = first.shape[1] * second.shape[1] <= MOST_INTERACTIONS
            return (first[:, :, None] * second[:, None, : second.shape[1] * fits]).flatten(1)

        return [
            z.new_ones(len(z), 1),
            torch.cat([z, time], -1),
            torch.cat([code, policy_mean], -1),
            bends,
            near[:, self._pairs[0]] * near[:, self._pairs[1]],
            times(action, torch.cat([z @ self.mixed, time - 2], -1)),
            times(curved if len(self.smooth) <= FEWEST_COLUMNS else action, bends),
            state @ self.minor,
        ]

    def uses(self, step: Tensor, code: Tensor, policy_mean: Tensor) -> Tensor:
        """[D, features] bool: those that depend on each main direction. The arguments are one row's."""
        size = self.main.shape[1]
        moves = torch.cat([torch.zeros(1, size), 20 * torch.eye(size), -20 * torch.eye(size)]).to(code.device)
        own = replace(self, main=torch.eye(size, device=code.device), minor=self.minor[:size, :0])
        others = (each.expand(len(moves), *each.shape[1:]) for each in (step, code * 0 + 1, policy_mean))
        features = torch.cat(own.blocks(moves + 0.1, *others), -1)
        return torch.unflatten(features[1:] != features[0], 0, (2, size)).any(0)

    def _bends(self, z: Tensor) -> Tensor:
        """Each is 0 on the side of its knot that has the mean."""
        return ((z[:, None, self.smooth] - self.knots) * (1 - 2 * (self.knots < 0))).relu_().flatten(1)


def _knots(sample: Tensor) -> Tensor:
    """Halfway between even shares of the rows and of the range, which a policy may visit in either way."""
    count = 13 if sample.shape[1] <= FEWEST_COLUMNS else 5 if sample.shape[1] <= FEW_COLUMNS else 2
    shares = torch.arange(1, count + 1) / (count + 1)
    ordered = sample.sort(0).values
    by_rows = ordered[(shares * len(sample)).long()]
    if count == 2:
        return by_rows
    low, high = ordered[len(sample) // 2000], ordered[-1 - len(sample) // 2000]
    return (by_rows + low.lerp(high, shares[:, None])) / 2


def _leading(sample: Tensor, count: int) -> Tensor:
    """The columns themselves if there is room, or else `count` principal components of unit spread."""
    if sample.shape[1] <= count or not count:
        return torch.eye(sample.shape[1])[:, :count]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        _, sizes, directions = torch.pca_lowrank(sample, q=min(count, len(sample)))
    leading: Tensor = directions * (len(sample) ** 0.5 / sizes.clamp(min=1e-2 * sizes[0]))
    return leading
