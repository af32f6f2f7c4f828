"""What an evaluation returns."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deep_minmax.assessment.scores import regret, relative_error, spearman
from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.migrations import current_version, migrated
from deep_minmax.results.comparisons import (
    Difference,
    chance_of_beating,
    difference,
    erasing_strength,
    interval_held,
)
from deep_minmax.results.ranking import Recommendation, Standing, by_value, choose, recommend
from deep_minmax.results.records import Estimate, Gap, Measured, Subgroup, Verdict
from deep_minmax.results.storage import from_json, to_json

if TYPE_CHECKING:
    import pandas as pd

RESULT_FILE = "result.json"
__all__ = ["RESULT_FILE", "Estimate", "Gap", "Measured", "Result", "Subgroup", "Verdict", "to_json"]


@dataclass(frozen=True)
class Result:
    """Every estimate of one evaluation, with what is needed to judge and to reproduce it."""

    estimates: list[Estimate]
    gamma: float
    horizon: int | None = None
    rollouts: dict[str, Measured] = field(default_factory=dict)
    logging_policy: Measured | None = None
    self_check: Estimate | None = None  # The logging policy, estimated like any other.
    reference_scores: tuple[float, float] | None = None
    log: dict[str, Any] = field(default_factory=dict)  # The log's summary, with its "fingerprint".
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    return_range: tuple[float, float] | None = None  # What the intervals assume of the return from any state.

    @property
    def policies(self) -> list[str]:
        """The policies' names, in the order given."""
        return list(dict.fromkeys(estimate.policy for estimate in self.estimates))

    @property
    def estimators(self) -> list[str]:
        """The estimators' names. The first is the default."""
        return list(dict.fromkeys(estimate.estimator for estimate in self.estimates))

    def estimate(
        self, policy: str | None = None, estimator: str | None = None, *, within_support: bool = False
    ) -> Estimate:
        """One policy's estimate: by default the only policy's, from the first estimator that has one.

        With `within_support`, it is that of `within_support(policy, data)`.
        """
        if policy is None and len(self.policies) == 1:
            policy = self.policies[0]
        for name in self.estimators if estimator is None else [estimator]:
            for estimate in self._estimates_from(name):
                if estimate.policy == policy:
                    return _cautious(estimate) if within_support else estimate
        problem = "Name a policy" if policy is None else f"There is no estimate for the policy {policy!r}"
        names = self.policies if estimator is None else [e.policy for e in self._estimates_from(estimator)]
        raise InputError(f"{problem}. Choose from: {', '.join(names)}.")

    def difference(self, first: str, second: str, estimator: str | None = None) -> Difference:
        """The first policy's value minus the second's, with its 95% interval."""
        return difference(self.estimate(first, estimator), self.estimate(second, estimator))

    def lift(
        self, policy: str | None = None, estimator: str | None = None, *, within_support: bool = False
    ) -> Difference:
        """A policy's value minus that of current practice, with a 95% interval that is paired on the log.

        Current practice is the policy that made the log. The arguments are those of `estimate`.
        """
        if self.logging_policy is None:
            raise InputError(
                "This result has no value for current practice: the log's returns are from its own starts. "
                'Evaluate with starts="log".'
            )
        return difference(
            self.estimate(policy, estimator, within_support=within_support), self.logging_policy
        )

    def sensitivity(
        self, policy: str | None = None, estimator: str | None = None, *, within_support: bool = False
    ) -> float:
        """The hidden confounding that would erase a policy's lift, as a factor on each logged action's odds.

        It is 1 if there is no lift, and infinite if no strength that was tried erases it. It is NaN for
        continuous actions, without intervals, and without a value for current practice.
        """
        estimate, current = (
            self.estimate(policy, estimator, within_support=within_support),
            self.logging_policy,
        )
        return erasing_strength(estimate, difference(estimate, current).value) if current else math.nan

    def recommendation(self, estimator: str | None = None) -> Recommendation:
        """The best of the policies, and the `decision` against current practice. Rollouts play no part."""
        return recommend(self._estimates_from(estimator), self.logging_policy)

    def ranking(self, estimator: str | None = None) -> list[Standing]:
        """One estimator's policies, highest estimate first."""
        estimates = by_value(self._estimates_from(estimator))
        best, standings = choose(estimates), []
        for rank, estimate in enumerate(estimates, start=1):
            rollout = self.rollouts.get(estimate.policy)
            is_rival = estimate is not best and not estimate.failed
            standing = Standing(
                rank=None if estimate.failed else rank,
                estimate=estimate,
                lead=difference(estimate, best) if best and is_rival else None,
                chance_of_beating_logging=chance_of_beating(estimate, self.logging_policy),
                normalized_score=self.normalized_score(estimate.value),
                rollout=rollout,
                error=estimate.value - rollout.value if rollout else math.nan,
                interval_held=interval_held(estimate, rollout),
                lift=difference(estimate, self.logging_policy) if self.logging_policy else None,
            )
            standings.append(standing)
        return standings

    def normalized_score(self, value: float) -> float:
        """D4RL's score: 0 for a random policy, 100 for an expert. NaN unless values are episode returns."""
        if self.gamma != 1 or self.horizon is None or self.reference_scores is None:
            return math.nan
        random, expert = self.reference_scores
        return 100 * (value - random) / (expert - random) if expert != random else math.nan

    def scores(self, estimator: str | None = None) -> dict[str, float]:
        """How one estimator did on the policies that have an estimate and rollouts. Empty if none has."""
        pairs = [(row, row.rollout) for row in self.ranking(estimator) if row.rollout and row.rank]
        if not pairs:
            return {}
        values, truths = [row.estimate.value for row, _ in pairs], [truth.value for _, truth in pairs]
        found = {"policies": len(pairs), "relative_error": relative_error(values, truths)}
        if len(pairs) > 1:
            found["spearman"] = spearman(values, truths, [truth.standard_error for _, truth in pairs])
        found |= {f"regret@{k}": regret(values, truths, k) for k in (1, 3, 5) if k < len(pairs)}
        if held := [row.interval_held for row, _ in pairs if row.interval_held is not None]:
            found["intervals_held"] = sum(held) / len(held)
        return found

    def to_dataframe(self) -> "pd.DataFrame":
        """One row per estimator and policy, in the order of each estimator's ranking."""
        import pandas as pd

        return pd.DataFrame([_flat(row) for estimator in self.estimators for row in self.ranking(estimator)])

    def save(self, path: str | Path) -> Path:
        """Write a .json file, or result.json in a folder. A failed write leaves the old file whole."""
        file = _result_file(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        stored = {"format_version": current_version("result"), **to_json(self)}
        write_atomically(file, json.dumps(stored, indent=1, allow_nan=False).encode())
        return file

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        """Read what `save` wrote."""
        file = _result_file(path)
        try:
            result: Result = from_json(cls, migrated("result", json.loads(file.read_bytes())))
        except InputError as error:
            raise InputError(f"Can't read {file}. {error}") from error
        except OSError as error:
            raise InputError(f"Can't read {file}: {error.strerror}. Name a finished run's folder.") from error
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{file} is damaged, or is not a result of deep-minmax ({type(error).__name__}: {error}). "
                "Run the evaluation again."
            ) from error
        return result

    def _estimates_from(self, estimator: str | None) -> list[Estimate]:
        name = self.estimators[0] if estimator is None and self.estimates else estimator
        if name not in self.estimators:
            raise InputError(
                f"There are no estimates from {name!r}. Choose from: {', '.join(self.estimators)}."
            )
        return [estimate for estimate in self.estimates if estimate.estimator == name]


def _cautious(estimate: Estimate) -> Estimate:
    # Only continuous actions have gaps without bounds under confounding.
    if estimate.within_support is None and estimate.gaps and not estimate.confounding:
        raise InputError(
            f"The cautious version of {estimate.policy!r} wasn't estimated, as that would double a run. "
            "Evaluate dm.within_support(policy, data), or give policy_options.within_support=true."
        )
    return estimate.within_support or estimate


def _result_file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path if path.is_file() or (path.suffix == ".json" and not path.is_dir()) else path / RESULT_FILE


def _flat(row: Standing) -> dict[str, Any]:
    estimate, rollout = row.estimate, row.rollout or Measured(math.nan, math.nan, 0)
    own = ("policy", "estimator", "value", "low", "high", "verdict", "failure", "seconds")
    columns = {
        **{name: getattr(estimate, name) for name in own},
        "rank": row.rank,
        **_interval_columns("lead", row.lead),
        "chance_of_beating_logging": row.chance_of_beating_logging,
        "normalized_score": row.normalized_score,
        "rollout": rollout.value,
        "rollout_standard_error": rollout.standard_error,
        "error": row.error,
        "relative_error": abs(row.error / rollout.value) if rollout.value else math.nan,
        "interval_held": row.interval_held,
        "reasons": " ".join(estimate.reasons),
        **_interval_columns("lift", row.lift),
        "sensitivity": erasing_strength(estimate, row.lift.value) if row.lift else math.nan,
        "disagreement": estimate.disagreement,
        "escape_chance": estimate.escape_chance,
        "gaps": " ".join(map(str, estimate.gaps)),
        **_interval_columns("within_support", estimate.within_support),
        **{f"{source}_margin": margin for source, margin in estimate.margins.items()},
    }
    return columns | {key: value for key, value in estimate.diagnostics.items() if key not in columns}


def _interval_columns(name: str, interval: Difference | Estimate | None) -> dict[str, float]:
    shown = interval or Difference(math.nan, math.nan, math.nan)
    return {name: shown.value, f"{name}_low": shown.low, f"{name}_high": shown.high}
