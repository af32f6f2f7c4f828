"""What an evaluation returns, and its stored form."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["supported", "weak", "unsupported"]


@dataclass(frozen=True)
class Estimate:
    """One estimator's answer for one policy, as a discounted return in the log's reward units."""

    policy: str
    estimator: str
    value: float = math.nan  # NaN when the run failed or diverged.
    low: float = math.nan  # The 95% interval. NaN when intervals are off.
    high: float = math.nan
    verdict: Verdict | None = None  # None when intervals are off.
    reasons: list[str] = field(default_factory=list)
    failure: str | None = None
    seed: int = 0
    seconds: float = 0.0
    # Half-widths by source, in value units: "sampling", "fitting" and "coverage".
    margins: dict[str, float] = field(default_factory=dict)
    # Draws of the sampling error, from multipliers on episodes that every estimate on one log shares.
    sampling_draws: list[float] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)  # "step", and each metric at those steps.
    weight_histogram: dict[str, list[float]] = field(default_factory=dict)  # "edges" and "shares".


@dataclass(frozen=True)
class Measured:
    """A value averaged from whole episodes: rollouts, or the log's own returns."""

    value: float
    standard_error: float
    episodes: int


@dataclass(frozen=True)
class Result:
    """Every estimate of one evaluation, with what is needed to judge and to reproduce it."""

    estimates: list[Estimate]
    gamma: float
    horizon: int | None = None
    rollouts: dict[str, Measured] = field(default_factory=dict)
    logging_policy: Measured | None = None
    self_check: Estimate | None = None  # The cloned logging policy, to compare with `logging_policy`.
    reference_scores: tuple[float, float] | None = None
    log: dict[str, Any] = field(default_factory=dict)  # The log's summary, with its "fingerprint".
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
