"""Whether to leave current practice, keep it, or collect more episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal

from deep_minmax.assessment.scores import Z95
from deep_minmax.results.comparisons import Difference, difference, margins_between, margins_of
from deep_minmax.results.records import Estimate, Measured
from deep_minmax.results.wording import finest_margin, point, some, span, to_margin

KEEP = "Keep current practice"
POWER = 0.8  # The chance that the episodes asked for settle it, if the lift is as estimated.
MOST_GROWTH = 20  # A lift that needs a log more times larger than this is not worth chasing.


@dataclass(frozen=True)
class Decision:
    """What the log says to do about current practice: the policy that made the log."""

    action: Literal["switch", "collect", "keep"]
    headline: str
    reasons: list[str] = field(default_factory=list)
    policy: str | None = None  # The policy to switch to, or that more episodes could prove better.
    within_support: bool = False  # Whether that means `within_support(policy, data)`.
    lift: Difference | None = None  # Of that policy over current practice.
    more_episodes: int | None = None  # How many to collect.


@dataclass(frozen=True)
class _Candidate:
    """A policy or its cautious version, against current practice."""

    policy: str
    cautious: bool
    estimate: Estimate
    current: Measured
    widening: float  # Of its errors, because the best of several looks better than it is.

    @property
    def name(self) -> str:
        return f"{'A cautious version of ' if self.cautious else ''}“{self.policy}”"

    @property
    def lift(self) -> Difference:
        return difference(self.estimate, self.current)

    @property
    def room(self) -> float:
        """The largest error that would leave the lift above zero."""
        return (self.lift.value - margins_between(self.estimate, self.current).below) / self.widening

    @property
    def is_better(self) -> bool:
        return self.room > margins_between(self.estimate, self.current).error

    @property
    def growth(self) -> float:
        """How many times the log's episodes would show the lift. Only the sampling error shrinks."""
        margins = margins_between(self.estimate, self.current)
        if not self.room > margins.fitting:
            return math.inf
        for_power = 1 + NormalDist().inv_cdf(POWER) / (Z95 * self.widening)
        return (for_power * margins.sampling) ** 2 / (self.room**2 - margins.fitting**2)

    def reasons(self, *more: str) -> list[str]:
        current = to_margin(self.current.value, finest_margin(self.lift))
        worth = to_margin(self.estimate.value, finest_margin(self.lift))
        lift = (
            f"{self.name} is worth {worth}, against {current} for current practice. That is a lift of "
            f"{point(self.lift, '+')}, with a 95% interval of {span(self.lift, '+')}."
        )
        lines = [lift]
        if self.cautious:
            lines.append(
                "The cautious version follows current practice wherever the log can't vouch for the policy. "
                "dm.within_support builds it."
            )
        if self.estimate.verdict == "weak":
            lines.append(" ".join(["The evidence for its value is weak.", *self.estimate.reasons]))
        return [*lines, *more]


def is_eligible(estimate: Estimate) -> bool:
    """Whether the log supports the estimate, at least weakly."""
    return not estimate.failed and estimate.verdict in ("supported", "weak")


def assured_value(estimate: Estimate) -> float:
    """What choices go by: a weak estimate counts as if the worst followed each escape from the log."""
    return estimate.value - (estimate.unknown_below if estimate.verdict == "weak" else 0.0)


def decide(estimates: Sequence[Estimate], current: Measured | None) -> Decision | None:
    """None where there is nothing to go by: no value for current practice, or no intervals."""
    if current is None or math.isnan(current.value) or all(each.verdict is None for each in estimates):
        return None
    versions = [
        (each.policy, version is not each, version)
        for each in estimates
        for version in (each, each.within_support)
        if version and is_eligible(version)
    ]
    if not versions:
        why = (
            "The log can't say what these policies are worth, so it can't show that any is better. Where a "
            "policy does what the log never does, more of the same data can't help."
        )
        return Decision("keep", f"{KEEP}: this log can't judge the alternatives", [why])
    if math.isnan(current.standard_error):
        return Decision("keep", KEEP, ["One episode can't show what current practice is worth."])
    count = len({policy for policy, _, _ in versions})
    widening = NormalDist().inv_cdf(1 - 0.025 / count) / Z95  # Bonferroni's correction.
    candidates = [_Candidate(*version, current, widening) for version in versions]
    candidates.sort(key=lambda each: -assured_value(each.estimate))
    if better := next((each for each in candidates if each.is_better), None):
        headline = f"{better.name} beats current practice by about {point(better.lift)}"
        return Decision("switch", headline, better.reasons(), better.policy, better.cautious, better.lift)
    nearest = min(candidates, key=lambda each: each.growth)
    if nearest.growth <= MOST_GROWTH:
        more = _rounded_up(current.episodes * (nearest.growth - 1))
        reasons = nearest.reasons(
            _why_unproven(nearest, count),
            f"If the lift is as estimated, {more:,} more episodes like the log's {current.episodes:,} would "
            f"show it with a chance of about {POWER:.0%}.",
        )
        headline = f"{KEEP} for now, and collect about {more:,} more episodes"
        return Decision("collect", headline, reasons, nearest.policy, nearest.cautious, nearest.lift, more)
    best = max(candidates, key=lambda each: each.lift.value)
    if all(each.lift.high < 0 for each in candidates):
        unjudged = [each.policy for each in estimates if not is_eligible(each)]
        reasons = best.reasons(*([f"The log can't judge {some(unjudged)}."] if unjudged else []))
        return Decision("keep", f"{KEEP}: it beats every policy that this log can judge", reasons)
    reasons = best.reasons(
        *([_why_unproven(best, count)] if best.lift.low > 0 else []), _why_not_collect(best)
    )
    return Decision("keep", f"{KEEP}: no policy is shown to be better", reasons)


def _why_unproven(candidate: _Candidate, count: int) -> str:
    if candidate.lift.low > 0:
        return f"That is too close to zero: among {count} policies, one can look this good by chance."
    return "That may be a gain, but the log can't rule out a loss."


def _why_not_collect(candidate: _Candidate) -> str:
    lift, own = candidate.lift, margins_of(candidate.estimate)
    if lift.value <= 0:
        return "No policy that the log can judge is estimated above current practice."
    if own.below >= lift.value:
        return (
            "More of the same data can't help: the lift rests on what follows where the policy leaves the "
            "log. Only a trial of those choices can show that."
        )
    if candidate.room <= 0:
        return (
            "More of the same data can't help: time limits cut the logged episodes, and what current "
            "practice earns after them could erase the lift. Log longer episodes, or set a horizon."
        )
    if math.isinf(candidate.growth):
        return (
            "More episodes alone are unlikely to settle it: the estimator's own error could erase the lift."
        )
    return f"Showing so small a lift would take over {MOST_GROWTH} times as many episodes."


def _rounded_up(count: float) -> int:
    """To two digits."""
    unit = int(10 ** max(0, math.floor(math.log10(max(count, 1))) - 1))
    return unit * max(1, math.ceil(count / unit))
