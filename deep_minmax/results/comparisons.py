"""One value against another from the same log, and against a measured truth."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist

from deep_minmax.assessment.scores import Z95, pearson
from deep_minmax.results.records import Estimate, Measured


@dataclass(frozen=True)
class Difference:
    """One policy's value minus another's, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes zero."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Margins:
    """The parts of a 95% interval. The first two are errors, and the others bound what the log can't show."""

    sampling: float
    fitting: float
    below: float
    above: float

    @property
    def error(self) -> float:
        return math.hypot(self.sampling, self.fitting)


def margins_of(each: Estimate | Measured) -> Margins:
    """Before the interval was clipped to the range of returns. NaN without an interval."""
    below, above = each.unknown_below, each.unknown_above
    if isinstance(each, Measured):
        return Margins(Z95 * each.standard_error, 0.0, below, above)
    if math.isnan(each.low) or each.failed:
        return Margins(math.nan, math.nan, math.nan, math.nan)
    others = dict(each.margins)
    sampling, coverage = others.pop("sampling", 0.0), others.pop("coverage", 0.0)
    # Format 1 had no unknown parts. Its margin for coverage was one more independent error.
    fitting = math.hypot(*others.values(), 0.0 if below or above else coverage)
    if not each.margins or not math.isnan(each.escape_chance):
        # No comparison may look surer than the interval itself.
        error = math.hypot(sampling, fitting)
        below, above = max(below, each.value - each.low - error), max(above, each.high - each.value - error)
    return Margins(sampling, fitting, below, above)


def margins_between(first: Estimate, second: Estimate | Measured) -> Margins:
    """Of first − second. Sampling errors are paired, fitting errors independent, and unknown parts add."""
    a, b = margins_of(first), margins_of(second)
    variance = a.sampling**2 + b.sampling**2
    if len(first.sampling_draws) == len(second.sampling_draws):
        covariance = pearson(first.sampling_draws, second.sampling_draws) * a.sampling * b.sampling
        variance -= 2 * covariance if math.isfinite(covariance) else 0
    sampling = math.sqrt(abs(variance))  # Rounding may leave it just below zero.
    return Margins(sampling, math.hypot(a.fitting, b.fitting), a.below + b.above, a.above + b.below)


def difference(first: Estimate, second: Estimate | Measured) -> Difference:
    """first − second, with its 95% interval."""
    if first.failed or (isinstance(second, Estimate) and second.failed):
        return Difference(math.nan, math.nan, math.nan)
    margins, gap = margins_between(first, second), first.value - second.value
    low, high = gap - margins.below - margins.error, gap + margins.above + margins.error
    if margins.below or margins.above:
        # The range of returns clipped each interval, so it limits their difference too.
        other = interval_of(second)
        low, high = max(low, min(gap, first.low - other.high)), min(high, max(gap, first.high - other.low))
    return Difference(gap, low, high)


def interval_of(each: Estimate | Measured) -> Estimate | Difference:
    """Either record as a value with a 95% interval."""
    if isinstance(each, Estimate):
        return each
    margins = margins_of(each)
    low, high = each.value - margins.below - margins.error, each.value + margins.above + margins.error
    return Difference(each.value, low, high)


def chance_of_beating(estimate: Estimate, baseline: Measured | None) -> float:
    """P(the policy's value exceeds the baseline's), as near to even as the unknown parts allow."""
    if baseline is None or math.isnan((margins := margins_between(estimate, baseline)).error):
        return math.nan
    gap = estimate.value - baseline.value
    gap = max(gap - margins.below, 0) if gap > 0 else min(gap + margins.above, 0)
    if gap == 0:
        return 0.5
    return NormalDist().cdf(Z95 * gap / margins.error) if margins.error else float(gap > 0)


def erasing_strength(estimate: Estimate, lift: float) -> float:
    """The hidden confounding, as an odds ratio, that could lower the value by `lift`.

    1 if there is no lift, infinite if no strength that was tried erases it, and NaN if none was tried.
    """
    if not estimate.confounding.get("strength") or math.isnan(lift):
        return math.nan
    if lift <= 0:
        return 1.0
    curve = [(1.0, 0.0), *zip(estimate.confounding["strength"], estimate.confounding["below"], strict=True)]
    for (weaker, less), (stronger, more) in pairwise(curve):
        if not more < lift:
            # Odds ratios multiply, so the line is drawn in their logarithm.
            part = (lift - less) / (more - less) if math.isfinite(more) else 0.0
            return weaker * math.pow(stronger / weaker, part)
    return math.inf


def interval_held(estimate: Estimate, truth: Measured | None) -> bool | None:
    """Whether the interval reaches the measured value, allowing for that value's own uncertainty."""
    if truth is None or math.isnan(estimate.low) or math.isnan(truth.value) or estimate.failed:
        return None
    if truth.value > estimate.value:
        distance, reach = truth.value - truth.unknown_below - estimate.value, estimate.high - estimate.value
    else:
        distance, reach = estimate.value - truth.value - truth.unknown_above, estimate.value - estimate.low
    noise = 0.0 if math.isnan(truth.standard_error) else Z95 * truth.standard_error
    # Values are float32, so an exact answer at the edge of the range of returns may miss by rounding.
    return distance <= math.hypot(reach, noise) + 1e-6 * abs(truth.value)
