"""The Bellman equation of a linear or tabular critic, solved forwards for values and backwards for flows."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lgmres
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.learning.log import Log

MOST_PERIODS = 32  # A longer horizon's steps are grouped, for the residuals and for saving.
_SQUARINGS = 8
_LEAK = 1e-7  # At γ = 1 a policy may never end, and its equation would have no solution.


@dataclass(frozen=True)
class Recursion:
    """x_t = gain + share(t − 1)·payoff + matrix·x_{t−1} with t steps left, and the value is start·x.

    Without a horizon there is one x, the fixed point, and every t is 0.
    """

    values: Array  # [times, F]
    shares: Array  # [times]: 1 while any step is left.
    flows: Array  # [periods, F]: the value's derivative in `gain`, summed over each period's steps.
    periods: Array  # [periods]: a typical t of each.

    @classmethod
    def solve(cls, log: Log, matrix: Any, gain: Array, payoff: Array, start: Array) -> Self:
        if log.horizon is None or log.gamma**log.horizon < _LEAK:
            value, flow = _fixed_point(matrix, gain + payoff), _fixed_point(matrix.T, start)
            return cls(value[None], np.ones(1), flow[None], np.zeros(1, int))
        shares = np.arange(log.horizon + 1.0).clip(0, 1)
        values, backwards = np.zeros((log.horizon + 1, len(gain))), matrix.T
        periods = np.array_split(np.arange(log.horizon, 0, -1), min(MOST_PERIODS, log.horizon))
        flows, flow = np.zeros((len(periods), len(gain))), start
        with np.errstate(over="ignore", invalid="ignore"):  # The caller sees that it diverged.
            for t in range(1, log.horizon + 1):
                values[t] = gain + shares[t - 1] * payoff + matrix @ values[t - 1]
            for i, period in enumerate(periods):
                for _ in period:
                    flows[i], flow = flows[i] + flow, backwards @ flow
        return cls(values, shares, flows, np.array([period[len(period) // 2] for period in periods]))

    def times(self, log: Log, rows: Tensor) -> Array:
        """Each row's own t."""
        left = log.time_left(rows)
        return np.zeros(len(rows), int) if left is None or len(self.values) == 1 else left.cpu().numpy()

    def knots(self) -> Array:
        """The times at which a saved critic keeps its values."""
        return np.unique(np.linspace(0, len(self.values) - 1, MOST_PERIODS + 1).round().astype(int))


def spectral_radius(matrix: Tensor) -> float:
    """By repeated squaring, which takes a tenth of the time of finding the eigenvalues."""
    power, growth = matrix.float(), 0.0
    for _ in range(_SQUARINGS):
        size = power.norm().clamp(min=1e-30)
        power, growth = (power / size).matrix_power(2), 2 * (growth + float(size.log()))
        power = power.masked_fill(power.abs() < 1e-15, 0)  # Denormal numbers are very slow.
    twice = float((power / power.norm()).matrix_power(2).norm().log()) + float(power.norm().log()) + growth
    return math.exp(twice / 2**_SQUARINGS) if power.any() else 0.0


def _fixed_point(matrix: Any, gain: Array) -> Array:
    """x = gain + matrix·x."""
    if sparse.issparse(matrix):
        system = (1 + _LEAK) * sparse.eye_array(len(gain)) - matrix
        return np.asarray(lgmres(system.tocsr(), gain, rtol=1e-10)[0])
    return np.linalg.solve((1 + _LEAK) * np.eye(len(gain)) - matrix, gain)
