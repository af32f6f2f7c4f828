"""Estimates scored against true values, one number for all of a task's policies.

Plain Python: the lists are short, and the command imports this before it checks its arguments.
"""

import math
from collections.abc import Collection, Iterable
from statistics import NormalDist, correlation, fmean

Z95 = NormalDist().inv_cdf(0.975)


def relative_error(estimates: Collection[float], truths: Collection[float]) -> float:
    """Mean |V̂ − V| over mean |V|. NaN if every true value is 0."""
    size = fmean(abs(truth) for truth in truths)
    error = fmean(abs(estimate - truth) for estimate, truth in zip(estimates, truths, strict=True))
    return error / size if size else math.nan


def spearman(
    estimates: Collection[float], truths: Collection[float], standard_errors: Iterable[float] | float = 0.0
) -> float:
    """Rank correlation, with true values that their standard errors can't tell apart treated as tied.

    NaN if a value is missing, or if either side is one tie.
    """
    if any(map(math.isnan, [*estimates, *truths])):
        return math.nan
    return pearson(_ranks(list(estimates), 0.0), _ranks(list(truths), standard_errors))


def pearson(first: list[float], second: list[float]) -> float:
    """NaN where it is undefined."""
    varies = len(set(first)) > 1 and len(set(second)) > 1
    return correlation(first, second) if varies and all(map(math.isfinite, first + second)) else math.nan


def regret(estimates: Collection[float], truths: Collection[float], k: int = 1) -> float:
    """What is lost by choosing among the k highest estimates only, over the range of true values."""
    pairs = zip(estimates, truths, strict=True)
    chosen = sorted(pairs, key=lambda pair: math.inf if math.isnan(pair[0]) else -pair[0])[:k]
    best, worst = max(truths), min(truths)
    return float(best - max(truth for _, truth in chosen)) / float(best - worst) if best > worst else 0.0


def _ranks(values: list[float], standard_errors: Iterable[float] | float) -> list[float]:
    """Ranks from 0. A tie shares its mean rank."""
    given = standard_errors if isinstance(standard_errors, Iterable) else [standard_errors] * len(values)
    errors = [0.0 if math.isnan(error) else error for error in given]
    order, ranks, first = sorted(range(len(values)), key=values.__getitem__), [0.0] * len(values), 0
    for position, index in enumerate(order):
        # Measured from the tie's lowest member, so that a chain of small gaps is not one tie.
        lowest = order[first]
        if values[index] - values[lowest] > Z95 * math.hypot(errors[index], errors[lowest]):
            first = position
        for member in order[first : position + 1]:
            ranks[member] = (first + position) / 2
    return ranks
