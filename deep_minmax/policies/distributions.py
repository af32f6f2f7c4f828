"""Gaussians kept within bounds. Each has one entry per action dimension, like `Normal`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints
from torch.special import log_ndtr


class BoundedNormal(Distribution):
    """A Gaussian draw, then `confine`."""

    support = constraints.real

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        self.normal = Normal(loc, scale, validate_args=False)
        self.low, self.high = low, high
        super().__init__(self.normal.batch_shape, validate_args=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.normal})"

    @staticmethod
    def confine(draws: Tensor, low: Tensor, high: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def mode(self) -> Tensor:
        """The action without noise."""
        return self.confine(self.normal.loc, self.low, self.high)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.confine(self.normal.rsample(torch.Size(sample_shape)), self.low, self.high)


class ClippedNormal(BoundedNormal):
    """It has a density between the bounds, and each tail's whole mass on its bound."""

    @staticmethod
    def confine(draws: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return draws.clamp(low, high)

    def log_prob(self, value: Tensor) -> Tensor:
        score = (value - self.normal.loc) / self.normal.scale
        at_low, at_high = value <= self.low, value >= self.high
        tail = log_ndtr(torch.where(at_low, score, -score))
        return torch.where(at_low | at_high, tail, self.normal.log_prob(value))


class TanhNormal(BoundedNormal):
    """tanh of the draw, stretched from [-1, 1] to the bounds."""

    @staticmethod
    def confine(draws: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return torch.lerp(low, high, (2 * draws).sigmoid())  # sigmoid(2x) = (tanh(x) + 1) / 2.

    def log_prob(self, value: Tensor) -> Tensor:
        half = (self.high - self.low) / 2
        # In float32 tanh reaches ±1, where its inverse is infinite.
        edge = 1 - torch.finfo(torch.float32).eps
        unit = ((value - self.low) / half - 1).clamp(-edge, edge)
        density: Tensor = self.normal.log_prob(unit.atanh()) - (half * (1 - unit) * (1 + unit)).log()
        return density
