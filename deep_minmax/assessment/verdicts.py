"""From any estimator's fit to a 95% interval and a verdict."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from scipy.special import stdtrit
from torch import Tensor

from deep_minmax.assessment.audit import audit
from deep_minmax.assessment.practice import Practice
from deep_minmax.assessment.scores import Z95
from deep_minmax.assessment.support import Refit, Support, support
from deep_minmax.fitting.fit import Evidence, Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log, longest_episode

# Each pair is where a signal makes the verdict weak, and where unsupported.
ESCAPE_CHANCE = (0.02, 0.2)
RELATIVE_HALF_WIDTH = (0.2, 0.6)
FEWEST_EPISODES = (20, 3)
ROUNDING = 1e-5  # Of float32 values.


@dataclass(frozen=True)
class Assessment:
    """In the log's reward units."""

    value: float
    sampling: float  # Half-widths.
    fitting: float
    worst: float  # The value if the lowest return follows each escape, and if the highest does.
    best: float
    return_range: tuple[float, float]
    size: float  # What a half-width is compared with. A constant in an endless task's rewards isn't in it.
    support: Support
    terms: Tensor  # Independent parts of the sampling error.
    diagnostics: dict[str, float]
    doubts: tuple[tuple[int, str], ...] = ()  # Each with its level: 1 for weak, and 2 for unsupported.

    @property
    def unknown(self) -> tuple[float, float]:
        """How far escapes widen the interval downwards, and upwards."""
        return max(self.value - self.worst, 0), max(self.best - self.value, 0)

    @property
    def interval(self) -> tuple[float, float]:
        margin, (below, above) = math.hypot(self.sampling, self.fitting), self.unknown
        low, high = self.return_range
        if not low - margin <= self.value <= high + margin:  # The log itself says that the range is wrong.
            low, high = -math.inf, math.inf
        low, high = min(low, self.value), max(high, self.value)
        return max(self.value - below - margin, low), min(self.value + above + margin, high)

    def around(self, value: float) -> Self:
        """For another estimator's value: an interval that holds the whole of this one."""
        gap = value - self.value
        margin = math.hypot(self.sampling, self.fitting) + abs(gap)
        doubt = (
            int(abs(gap) > RELATIVE_HALF_WIDTH[0] / 2 * self.size),
            f"It differs from the minimax estimate by {gap:+.3g}.",
        )
        fitting = math.sqrt(max(margin**2 - self.sampling**2, 0))
        worst, best, doubts = self.worst + gap, self.best + gap, (*self.doubts, doubt)
        return replace(self, value=value, fitting=fitting, worst=worst, best=best, doubts=doubts)

    def verdict(self) -> tuple[Literal["supported", "weak", "unsupported"], list[str]]:
        escape, margin = self.support.escape_chance, math.hypot(self.sampling, self.fitting)
        episodes, (low, high) = self.diagnostics["effective_episodes"], self.interval
        is_wide = (high - low) / 2 > RELATIVE_HALF_WIDTH[0] * self.size
        signals = [
            *self.doubts,
            (
                _level(escape, ESCAPE_CHANCE),
                f"It has a {escape:.0%} chance of going where the log doesn't. The interval allows for any "
                f"return from {self.return_range[0]:.3g} to {self.return_range[1]:.3g} after that.",
            ),
            (
                _level(-episodes, (-FEWEST_EPISODES[0], -FEWEST_EPISODES[1])),
                f"In effect, only {episodes:.0f} of the log's episodes bear on this policy.",
            ),
            (
                max(_level(margin / self.size, RELATIVE_HALF_WIDTH), is_wide),
                f"The interval is wide: {high - low:.3g} across, for returns of about {self.size:.3g}.",
            ),
        ]
        if concerns := sorted((signal for signal in signals if signal[0]), key=lambda signal: -signal[0]):
            return ("weak" if concerns[0][0] == 1 else "unsupported"), [reason for _, reason in concerns]
        reasons = [f"The log covers this policy. In effect, {episodes:,.0f} of its episodes bear on it."]
        if "model_error" in self.diagnostics:
            error = self.diagnostics["model_error"]
            reasons.append(f"The value rests on a learned model, {error:.1%} off on held-out steps.")
        return "supported", reasons


def assess(
    problem: Problem,
    fit: Fit,
    refit: Refit,
    practice: Practice,
    starts: str,
    return_range: tuple[float, float],
) -> Assessment:
    """For a problem of one policy, and a fit with evidence. `refit` is the estimator that made it."""
    log, evidence, unit = problem.log, fit.evidence, problem.log.reward_unit
    assert evidence is not None
    covered = support(problem, evidence, refit, log.scaled(return_range[0]))
    found = audit(problem, evidence, starts)
    if covered.escape_chance > ESCAPE_CHANCE[0] and covered.stopped and covered.evidence:
        on_the_log = audit(covered.stopped, covered.evidence, starts)
        found = replace(
            on_the_log, diagnostics=found.diagnostics, effective_episodes=found.effective_episodes
        )
    steps = float(evidence.weight.sum())
    size = unit * max(
        abs(log.scaled(fit.value)),
        float(log.reward.std(correction=0)) * min(abs(steps), log.steps_that_matter),
        ROUNDING,
    )
    width, episodes = return_range[1] - return_range[0], found.effective_episodes
    failed, sampling = unit * practice.self_check_bias, width
    if episodes >= 2:
        quantile = float(stdtrit(episodes - 1, 0.975)) * math.sqrt(episodes / (episodes - 1))
        sampling = unit * quantile * found.standard_error
    has_no_rewards = not log.data.reward.any()
    if has_no_rewards:  # An outcome that n episodes never show may still come in 3 of n.
        sampling = max(sampling, 3 * width / episodes)
    fitting = Z95 * math.hypot(unit * found.fitting_error, failed, ROUNDING * size)
    # An error that is NaN would pass every threshold, so it counts as the widest.
    sampling, fitting = (each if each < width else width for each in (sampling, fitting))
    doubts = [
        (
            int(failed > 0),
            f"The self-check failed: the log's own actions, evaluated like a policy's, are {failed:.3g} "
            "from the logged returns. The observations may hide part of the state.",
        )
    ]
    if has_no_rewards:
        doubts.append((1, "Every logged reward is 0, so the log can't show what a rare one would be worth."))
    if _may_never_end(log, evidence):
        covered = Support(1.0, log.scaled(return_range[0]))
        doubts.append((2, "Its episodes may never end, and then gamma=1 gives it no value. Give a horizon."))
    worst, best = bounds(log, fit.value, covered, return_range)
    return Assessment(
        value=min(max(fit.value, worst), best),
        sampling=sampling,
        fitting=fitting,
        worst=worst,
        best=best,
        return_range=return_range,
        size=min(size, width) or size,
        support=covered,
        terms=unit * found.terms,
        diagnostics=fit.diagnostics | found.diagnostics | {"escape_chance": covered.escape_chance},
        doubts=tuple(doubts),
    )


def bounds(
    log: Log, value: float, covered: Support, return_range: tuple[float, float]
) -> tuple[float, float]:
    """V_in + E·low and V_in + E·high."""
    if covered.worst_value is None:
        return value, value
    worst, (low, high) = log.returns(covered.worst_value), return_range
    return worst, min(worst + covered.escape_chance * (high - low), max(high, worst))


def _may_never_end(log: Log, evidence: Evidence) -> bool:
    endless = log.gamma == 1 and log.horizon is None
    return endless and not 0 <= float(evidence.weight.sum()) <= 2 * longest_episode(log.data)


def _level(signal: float, thresholds: tuple[float, float]) -> int:
    return sum(signal > threshold for threshold in thresholds)
