"""The game's value on held-out rows: a critic's or a model's bias, with its standard error."""

import math
from typing import NamedTuple, Self

from torch import Tensor

from deep_minmax.learning.log import Log

NOISE = 1.4  # A measured bias counts beyond this many of its standard errors.


class Bias(NamedTuple):
    """One adversary's game value, as a return: what it takes the estimate to be too high by."""

    value: float
    standard_error: float

    @classmethod
    def of(cls, log: Log, rows: Tensor, weight: Tensor, errors: Tensor) -> Self:
        return cls(float(errors.sum()), float(centred_by_block(log, rows, weight, errors).norm()))

    def beyond(self, standard_errors: float) -> float:
        return math.sqrt(max(self.value**2 - (standard_errors * self.standard_error) ** 2, 0))

    def expected(self, usual: float) -> float:
        """Given this noisy reading, if such biases are Gaussian with that spread."""
        return self.value * usual**2 / (usual**2 + self.standard_error**2 + 1e-30)


def by_block(log: Log, rows: Tensor, values: Tensor) -> Tensor:
    return log.block[rows].cpu().bincount(values.cpu().double(), log.n_blocks)


def centred_by_block(log: Log, rows: Tensor, weight: Tensor, errors: Tensor) -> Tensor:
    """Each block's errors, less its share of their total."""
    size = weight.abs()
    return by_block(log, rows, errors - errors.sum() * size / size.sum().clamp(min=1e-30))
