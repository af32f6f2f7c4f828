"""Estimates scored against true values, one number for all of a task's policies."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z95 = NormalDist().inv_cdf(0.975)


def relative_error(estimates: ArrayLike, truths: ArrayLike) -> float:
    """Mean |V̂ − V| over mean |V|. NaN if every true value is 0."""
    size = float(np.abs(truths).mean())
    return float(np.abs(np.subtract(estimates, truths)).mean()) / size if size else math.nan


def spearman(estimates: ArrayLike, truths: ArrayLike, standard_errors: ArrayLike = 0.0) -> float:
    """Rank correlation, with true values that their standard errors can't tell apart treated as tied.

    NaN if a value is missing, or if either side is one tie.
    """
    if np.isnan(estimates).any() or np.isnan(truths).any():
        return math.nan
    ours, theirs = _ranks(estimates, 0.0), _ranks(truths, standard_errors)
    if len(ours) < 2 or not np.ptp(ours) or not np.ptp(theirs):
        return math.nan
    return float(np.corrcoef(ours, theirs)[0, 1])


def regret(estimates: ArrayLike, truths: ArrayLike, k: int = 1) -> float:
    """What is lost by choosing among the k highest estimates only, over the range of true values."""
    values = np.asarray(truths, dtype=float)
    chosen = np.argsort(-np.asarray(estimates, dtype=float), kind="stable")[:k]  # NaN sorts last.
    return float((values.max() - values[chosen].max()) / np.ptp(values)) if np.ptp(values) else 0.0


def _ranks(values: ArrayLike, standard_errors: ArrayLike) -> NDArray[np.float64]:
    """Ranks from 0. A tie shares its mean rank."""
    levels = np.asarray(values, dtype=float)
    errors = np.nan_to_num(np.broadcast_to(np.asarray(standard_errors, dtype=float), levels.shape))
    order, ranks, first = np.argsort(levels), np.empty(len(levels)), 0
    for position, index in enumerate(order):
        # Measured from the tie's lowest member, so that a chain of small gaps is not one tie.
        lowest = order[first]
        if levels[index] - levels[lowest] > Z95 * math.hypot(errors[index], errors[lowest]):
            first = position
        ranks[order[first : position + 1]] = (first + position) / 2
    return ranks
