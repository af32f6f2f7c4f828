"""Policies compared with each other, with the logging policy and with their rollouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
class Standing:
    """One row of a ranking. A number that doesn't apply is NaN."""

    rank: int | None  # None for an estimate that failed.
    estimate: Estimate
    lead: Difference | None  # Over the recommended policy. None for that policy, or when there is none.
    chance_of_beating_logging: float
    normalized_score: float
    rollout: Measured | None
    error: float  # The estimate minus the rollouts' mean.
    interval_held: bool | None


@dataclass(frozen=True)
class Recommendation:
    """The policy to choose, or None, and why."""

    policy: str | None
    headline: str
    reasons: list[str]
    tied_with: list[str]  # Policies that can't be told apart from it.


def number(value: float, sign: str = "") -> str:
    """A value as tables and sentences show it: about four digits, and a dash for NaN."""
    if math.isnan(value):
        return "–"
    return f"{value:{sign},.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:{sign}.4g}"


def span(interval: Estimate | Difference) -> str:
    """An interval's two ends."""
    return "–" if math.isnan(interval.low) else f"{number(interval.low)} to {number(interval.high)}"


def percent(chance: float) -> str:
    """A probability, never rounded to a certainty."""
    if math.isnan(chance):
        return "–"
    return ">99%" if chance > 0.99 else "<1%" if chance < 0.01 else f"{chance:.0%}"


def half_width(estimate: Estimate) -> float:
    """Of the 95% interval, before it was clipped to the range of returns. NaN without an interval."""
    shown = (estimate.high - estimate.low) / 2
    return math.hypot(*estimate.margins.values()) if estimate.margins and not math.isnan(shown) else shown


def difference(first: Estimate, second: Estimate) -> Difference:
    """first − second. They share a log, so their sampling errors are paired; the rest are independent."""
    variance = half_width(first) ** 2 + half_width(second) ** 2
    if len(first.sampling_draws) == len(second.sampling_draws):
        sizes = first.margins.get("sampling", 0.0) * second.margins.get("sampling", 0.0)
        covariance = pearson(first.sampling_draws, second.sampling_draws) * sizes
        variance -= 2 * covariance if math.isfinite(covariance) else 0
    margin = math.sqrt(abs(variance))  # Rounding may leave it just below zero.
    gap = first.value - second.value
    return Difference(gap, gap - margin, gap + margin)


def chance_of_beating(estimate: Estimate, baseline: Measured | None) -> float:
    """P(the policy's value exceeds the baseline's), with both errors taken as normal and independent."""
    if baseline is None or estimate.failed:
        return math.nan
    gap = estimate.value - baseline.value
    spread = math.hypot(half_width(estimate) / Z95, baseline.standard_error)
    return NormalDist().cdf(gap / spread) if spread else 0.5 if gap == 0 else float(gap > 0)


def interval_held(estimate: Estimate, truth: Measured | None) -> bool | None:
    """Whether the interval reaches the measured value, allowing for that value's own standard error."""
    if truth is None or math.isnan(estimate.low) or math.isnan(truth.value) or estimate.failed:
        return None
    reach = estimate.high - estimate.value if truth.value > estimate.value else estimate.value - estimate.low
    noise = 0.0 if math.isnan(truth.standard_error) else Z95 * truth.standard_error
    # Values are float32, so an exact answer at the edge of the range of returns may miss by rounding.
    return abs(truth.value - estimate.value) <= math.hypot(reach, noise) + 1e-6 * abs(truth.value)


def by_value(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Highest first, and failures last."""
    return sorted(estimates, key=lambda estimate: math.inf if estimate.failed else -estimate.value)


def recommend(estimates: Sequence[Estimate], logging_policy: Measured | None) -> Recommendation:
    """The highest estimate that the log supports, at least weakly."""
    finished = [estimate for estimate in by_value(estimates) if not estimate.failed]
    eligible = [estimate for estimate in finished if estimate.verdict in ("supported", "weak")]
    if not eligible:
        return Recommendation(None, "No policy can be recommended", [_why_none(finished)], [])
    best, *others = eligible
    tied = [other.policy for other in others if not difference(best, other).is_clear]
    support = "supports" if best.verdict == "supported" else "only weakly supports"
    reasons = [
        f"{best.policy} is worth {number(best.value)}, with a 95% interval of {span(best)}. "
        f"The log {support} this estimate.",
        *(best.reasons if best.verdict == "weak" else []),
    ]
    if tied:
        reasons.append(f"It has the highest estimate, but can't be told apart from {_some(tied)}.")
    elif others:
        lead = difference(best, others[0])
        reasons.append(f"It leads {others[0].policy} by {number(lead.value)} ({span(lead)}).")
    chance = chance_of_beating(best, logging_policy)
    if logging_policy is not None and not math.isnan(chance):
        reasons.append(
            f"Its chance of beating the logging policy, which is worth {number(logging_policy.value)}, is "
            f"{percent(chance)}." + (" The logging policy is the better choice." if chance < 0.05 else "")
        )
    if unjudged := [estimate.policy for estimate in estimates if estimate not in eligible]:
        reasons.append(
            f"Left out as unsupported, unchecked or failed, and possibly better: {_some(unjudged)}."
        )
    if len(estimates) == 1:
        headline = f"{best.policy} is worth about {number(best.value)}"
    elif tied:
        headline = f"{best.policy} ranks first, but the top {len(tied) + 1} can't be told apart"
    else:
        headline = f"{best.policy} is the best of the policies that this log can judge"
    return Recommendation(best.policy, headline, reasons, tied)


def _why_none(finished: Sequence[Estimate]) -> str:
    if not finished:
        return "Every estimate failed."
    if all(estimate.verdict is None for estimate in finished):
        return "Intervals and verdicts were off, so nothing checked that the log covers these policies."
    return "The log supports none of the estimates. Collect data closer to what these policies do."


def _some(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
