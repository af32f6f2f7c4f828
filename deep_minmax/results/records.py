"""The numbers of an evaluation, as plain records."""

import math
from dataclasses import dataclass, field
from typing import Literal

from deep_minmax.results import wording

Verdict = Literal["supported", "weak", "unsupported"]


@dataclass(frozen=True)
class Gap:
    """Something that a policy does and the log almost never does, in the log's own column names."""

    action: str = ""  # A label, or a phrase such as "Dose > 3.1". Empty where the state itself is new.
    where: str = ""  # Such as "Kidneys = weak and Age > 71". Empty for anywhere.
    share: float = math.nan  # Of the policy's steps.
    logged_share: float = 0.0  # How often the log does it there.

    def __str__(self) -> str:
        if not (self.action or self.where):
            return "No short rule describes where it leaves the log."
        if self.action:
            deed = f"chooses “{self.action}”" + (f" when {self.where}" if self.where else "")
        else:
            deed = f"reaches states where {self.where}"
        often = "" if math.isnan(self.share) else f", on {wording.share(self.share)} of its steps"
        if not self.logged_share > 0:
            return f"It {deed}{often}. The log {'never' if self.logged_share == 0 else 'almost never'} does."
        there = " there" if self.action and self.where else ""
        return f"It {deed}{often}. The log does on {wording.share(self.logged_share)} of its steps{there}."


@dataclass(frozen=True)
class Subgroup:
    """The lift over current practice among the episodes that start in one group, with its 95% interval."""

    label: str = ""
    episodes: int = 0
    lift: float = math.nan
    low: float = math.nan
    high: float = math.nan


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
    # Half-widths by source: "sampling", "fitting", and "coverage", the larger of the two unknown parts.
    margins: dict[str, float] = field(default_factory=dict)
    # Draws of the sampling error, from multipliers on episodes that every estimate on one log shares.
    sampling_draws: list[float] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)  # "step", and each metric at those steps.
    weight_histogram: dict[str, list[float]] = field(default_factory=dict)  # "edges" and "shares".
    # In a merged sweep, each seed's value. Their spread is not a confidence interval.
    seed_values: list[float] = field(default_factory=list)
    escape_chance: float = math.nan  # The discounted chance of leaving what the log covers.
    unknown_below: float = 0.0  # How far what may follow an escape lowers the interval's end.
    unknown_above: float = 0.0  # And up.
    gaps: list[Gap] = field(default_factory=list)  # Where the log can't vouch for the policy.
    disagreement: float = math.nan  # The share of logged decisions on which the policy would act otherwise.
    subgroups: list[Subgroup] = field(default_factory=list)  # By the column that `by` names.
    # At each "strength", an odds ratio from 1 up, how far "below" and "above" the estimate the value may
    # lie if something that the log leaves out shifted the odds of each logged action by that factor.
    confounding: dict[str, list[float]] = field(default_factory=dict)
    # The same policy, deferring to current practice in its gaps. None if it has none.
    within_support: "Estimate | None" = None

    @property
    def failed(self) -> bool:
        """Whether the run gave no value."""
        return self.failure is not None or not math.isfinite(self.value)


@dataclass(frozen=True)
class Measured:
    """A value averaged from whole episodes: rollouts, or the log's own returns."""

    value: float
    standard_error: float
    episodes: int
    # For the log's own returns, on the same multipliers as the estimates' draws.
    sampling_draws: list[float] = field(default_factory=list)
    unknown_below: float = 0.0  # How far the value may lie below, where time limits cut the episodes.
    unknown_above: float = 0.0  # And above.
