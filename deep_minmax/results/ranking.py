"""The policies in order, and the best of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deep_minmax.results.comparisons import Difference, chance_of_beating, difference, interval_held
from deep_minmax.results.decision import Decision, assured_value, decide, is_eligible
from deep_minmax.results.records import Estimate, Measured
from deep_minmax.results.wording import number, percent, point, some, span, with_span

__all__ = ["Recommendation", "Standing", "by_value", "choose", "interval_held", "number", "recommend"]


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
    lift: Difference | None  # Over current practice. None where that has no value.


@dataclass(frozen=True)
class Recommendation:
    """The best of the given policies, or None, and why."""

    policy: str | None
    headline: str
    reasons: list[str]
    tied_with: list[str]  # Policies that can't be told apart from it.
    decision: Decision | None  # Against current practice. None without intervals, or a value for it.


def by_value(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Highest first, and failures last."""
    return sorted(estimates, key=lambda estimate: math.inf if estimate.failed else -estimate.value)


def choose(estimates: Sequence[Estimate]) -> Estimate | None:
    """The best that the log supports, at least weakly."""
    return max(filter(is_eligible, estimates), key=assured_value, default=None)


def recommend(estimates: Sequence[Estimate], logging_policy: Measured | None) -> Recommendation:
    ranked = by_value(estimates)
    best, decision = choose(ranked), decide(ranked, logging_policy)
    if best is None:
        return Recommendation(None, "No policy can be recommended", [_why_none(ranked)], [], decision)
    others = [each for each in ranked if is_eligible(each) and each is not best]
    tied = [other.policy for other in others if not difference(best, other).is_clear]
    support = "supports" if best.verdict == "supported" else "only weakly supports"
    reasons = [
        f"{best.policy} is worth {point(best)}, with a 95% interval of {span(best)}. "
        f"The log {support} this estimate.",
        *(best.reasons if best.verdict == "weak" else []),
    ]
    if riskier := [other.policy for other in others if other.value > best.value]:
        reasons.append(f"Estimated higher, but may leave what the log covers and do worse: {some(riskier)}.")
    if tied:
        reasons.append(f"It can't be told apart from {some(tied)}.")
    elif others:
        reasons.append(f"It leads {others[0].policy} by {with_span(difference(best, others[0]))}.")
    if not math.isnan(chance := chance_of_beating(best, logging_policy)):
        reasons.append(
            f"Its chance of beating the logging policy (current practice) is {percent(chance)}."
            + (" The logging policy is the better choice." if chance < 0.05 else "")
        )
    if unjudged := [estimate.policy for estimate in ranked if not is_eligible(estimate)]:
        reasons.append(
            f"Left out as unsupported, unchecked or failed, and possibly better: {some(unjudged)}."
        )
    if len(estimates) == 1:
        headline = f"{best.policy} is worth about {point(best)}"
    elif riskier:
        headline = f"{best.policy} is the best of the policies that this log can vouch for"
    elif tied:
        headline = f"{best.policy} ranks first, but the top {len(tied) + 1} can't be told apart"
    else:
        headline = f"{best.policy} is the best of the policies that this log can judge"
    return Recommendation(best.policy, headline, reasons, tied, decision)


def _why_none(estimates: Sequence[Estimate]) -> str:
    finished = [estimate for estimate in estimates if not estimate.failed]
    if not finished:
        return "Every estimate failed."
    if all(estimate.verdict is None for estimate in finished):
        return "Intervals and verdicts were off, so nothing checked that the log covers these policies."
    return "The log supports none of the estimates. Collect data closer to what these policies do."
