"""From evidence to a 95% interval and a verdict. Every threshold is here, and none depends on the task."""

import math
from dataclasses import asdict, replace

from scipy.special import stdtrit

from deep_minmax.assessment.evidence import Evidence
from deep_minmax.assessment.scores import Z95
from deep_minmax.results.ranking import number
from deep_minmax.results.result import Estimate, Verdict

# Each pair is where a signal makes the verdict weak, and where unsupported.
NEIGHBOUR_RATIO = (1.2, 1.35)
START_RATIO = (1.6, 2.5)
ESCAPE_CHANCE = (0.02, 0.15)
RELATIVE_HALF_WIDTH = (0.2, 0.6)
RELATIVE_DRIFT = (0.2, 0.5)
COVERAGE_CONSTANT = (1000, math.inf)
RELATIVE_DISAGREEMENT = (0.1, math.inf)
SHARE_AT_BOUND = (0.75, math.inf)
FEWEST_EPISODES = (20, 3)
FEWEST_ROWS = (100, 10)

# Each is a worst case, in which errors all push one way. These shares of them enter the fitting margin.
AUDIT_SHARE, RESIDUAL_SHARE, DRIFT_SHARE = 0.1, 0.25, 0.3
SHIFT_SHARE, MODEL_SHARE = 0.4, 0.6  # With imagined rows, in place of the residuals' share.
MODEL_REACH = 100  # Beyond it, the model's share grows with the reach, as its errors add up.
LEAST_DOUBT = 0.12  # Only on a table can a network's features express the true ratio exactly.
ROUNDING = 1e-5  # Of float32 values.
# The neighbour ratio's margin grows from nothing at the weak threshold to the whole range of returns.
NEIGHBOUR_RAMP, START_RAMP = 0.5, 2.0


def margins(evidence: Evidence, value_range: tuple[float, float]) -> dict[str, float]:
    """The half-width by source. Their root sum of squares is the interval's half-width."""
    e, width = evidence, max(value_range[1] - value_range[0], evidence.size)
    episodes = e.effective_episodes
    if episodes >= 2:
        sampling = (
            float(stdtrit(episodes - 1, 0.975)) * e.standard_error * math.sqrt(episodes / (episodes - 1))
        )
    else:
        sampling = width
    # Without an audit, nothing shows how the critic does on episodes that it hasn't seen.
    unaudited = math.isnan(e.audit)
    doubt = max(1 - e.solve_trust, 0 if e.is_table else LEAST_DOUBT)
    if math.isnan(e.model_error):
        # Residuals average out only as far as the game's weights are the true ratio.
        unsolved = doubt * math.hypot(
            e.solve_shift, RESIDUAL_SHARE * (e.size if unaudited else e.residual_size)
        )
    else:
        # The value rests on the model, and the solve's move is what the log has to say against it.
        compounded = MODEL_SHARE * e.model_error * max(e.reach / MODEL_REACH, 1)
        unsolved = math.hypot(doubt * SHIFT_SHARE * e.solve_shift, compounded * e.size)
    fitting = math.hypot(
        0 if math.isnan(e.replica_spread) else Z95 * e.replica_spread,
        AUDIT_SHARE * (e.size if unaudited else max(e.audit - e.audit_floor, 0)),
        unsolved,
        DRIFT_SHARE * e.drift,
        ROUNDING * e.size,
    )
    off_log = max(
        (e.neighbour_ratio - NEIGHBOUR_RATIO[0]) / NEIGHBOUR_RAMP,
        (e.start_ratio - START_RATIO[0]) / START_RAMP,
        e.escape_chance,
    )
    return {
        "sampling": min(sampling, width),
        "fitting": min(fitting, width),
        "coverage": min(off_log, 1) * width,
    }


def judge(
    estimate: Estimate, evidence: Evidence, reference: float, value_range: tuple[float, float]
) -> Estimate:
    """Give an estimate its interval and verdict. `reference` is the value of the game behind the evidence.

    Another estimator's interval is widened until it holds the whole of that game's.
    """
    if not math.isnan(evidence.model_error) and 0 in value_range:
        # Imagined rows can do without a good ratio, which may then overstate the size and hide a doubt.
        # Where rewards have one sign, the size is the value's.
        evidence = replace(evidence, size=abs(reference))
    parts = margins(evidence, value_range)
    half_width = math.hypot(*parts.values()) + abs(estimate.value - reference)
    if not math.isfinite(half_width):
        return unjudged(estimate, "The minimax game that measures its error diverged.", value_range)
    parts["fitting"] = math.sqrt(max(half_width**2 - parts["sampling"] ** 2 - parts["coverage"] ** 2, 0))
    verdict, reasons = _verdict(evidence, half_width, estimate.value - reference)
    low, high = estimate.value - half_width, estimate.value + half_width
    if verdict != "unsupported":  # Off the log, rewards may be outside the range that was seen.
        low, high = max(low, value_range[0]), min(high, value_range[1])
    diagnostics = estimate.diagnostics | asdict(evidence)
    return replace(
        estimate, low=low, high=high, margins=parts, verdict=verdict, reasons=reasons, diagnostics=diagnostics
    )


def unjudged(estimate: Estimate, reason: str, value_range: tuple[float, float]) -> Estimate:
    """An estimate that nothing vouches for: its interval is the whole range of returns."""
    return replace(estimate, low=value_range[0], high=value_range[1], verdict="unsupported", reasons=[reason])


def _verdict(e: Evidence, half_width: float, disagreement: float) -> tuple[Verdict, list[str]]:
    size = e.size or 1.0
    moved = abs(e.drift) + abs(e.solve_shift)
    signals = [
        (
            _level(e.neighbour_ratio, NEIGHBOUR_RATIO),
            "The policy leaves what the log covers: its next actions are "
            f"{e.neighbour_ratio:.2f} times as far from the logged ones as the log's own are.",
        ),
        (
            _level(e.start_ratio, START_RATIO),
            f"Its first steps are {e.start_ratio:.1f} times as far from the log as the log's own are.",
        ),
        (
            _level(e.escape_chance, ESCAPE_CHANCE),
            f"It has a {e.escape_chance:.0%} chance of taking an action in a state where the log never does.",
        ),
        (
            _level(-e.effective_episodes, (-FEWEST_EPISODES[0], -FEWEST_EPISODES[1])),
            f"In effect, only {e.effective_episodes:.0f} of the log's episodes bear on this policy.",
        ),
        (
            _level(-e.effective_sample_size, (-FEWEST_ROWS[0], -FEWEST_ROWS[1])),
            f"The effective sample size is only {e.effective_sample_size:.0f} transitions.",
        ),
        (
            _level(e.coverage_constant, COVERAGE_CONSTANT),
            f"The policy is in some places {e.coverage_constant:,.0f} times as often as the log is (C).",
        ),
        (
            _level(e.share_at_bound, SHARE_AT_BOUND),
            f"Weights are at their bound on {e.share_at_bound:.0%} of the policy's path. "
            "Try a larger estimator.weight_bound.",
        ),
        (
            _level(moved / size, RELATIVE_DRIFT),
            f"Training has not settled: the estimate moved by {number(moved)} at the end. "
            "Try more estimator.steps.",
        ),
        (
            _level(abs(disagreement) / size, RELATIVE_DISAGREEMENT),
            f"It differs from the minimax estimate by {number(disagreement, '+')}.",
        ),
        (
            _level(half_width / size, RELATIVE_HALF_WIDTH),
            f"The interval is wide: ±{number(half_width)}, for returns of about {number(e.size)} in size.",
        ),
    ]
    concerns = sorted((signal for signal in signals if signal[0]), key=lambda signal: -signal[0])
    if concerns:
        return ("weak" if concerns[0][0] == 1 else "unsupported"), [reason for _, reason in concerns]
    reasons = [
        f"The log covers this policy (C is about {e.coverage_constant:.0f}), and training settled. The "
        f"effective sample is {e.effective_sample_size:,.0f} transitions "
        f"in {e.effective_episodes:,.0f} episodes."
    ]
    if not math.isnan(e.model_error):
        reasons.append(f"The value also rests on a learned model, {e.model_error:.1%} off on unseen steps.")
    return "supported", reasons


def _level(signal: float, thresholds: tuple[float, float]) -> int:
    return sum(signal > threshold for threshold in thresholds)
