"""A result as plain text cells and sentences, which the terminal and the report both lay out."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from deep_minmax.results.ranking import Standing, interval_held, number, percent, span
from deep_minmax.results.result import Estimate, Measured, Result

BLANK = "–"
TEXT_COLUMNS = ("Policy", "Verdict")
DIAGNOSTICS = {
    "neighbour_ratio": "Neighbour ratio",
    "coverage_constant": "Estimated C",
    "effective_sample_size": "Effective rows",
    "effective_episodes": "Effective episodes",
    "share_at_bound": "Share at bound",
    "drift": "Drift",
    "audit": "Audit",
    "audit_floor": "Audit floor",
    "model_error": "Model error",
}


@dataclass(frozen=True)
class Row:
    status: str
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        """The columns that have something in them."""
        return [name for name in self.rows[0].cells if any(row.cells[name] != BLANK for row in self.rows)]


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it can't steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def status(estimate: Estimate) -> str:
    return "failed" if estimate.failed else estimate.verdict or "unchecked"


def explanations(estimate: Estimate) -> list[str]:
    return list(dict.fromkeys([*filter(None, [estimate.failure]), *estimate.reasons]))


def measured(value: Measured | None) -> str:
    return f"{number(value.value)} ± {value.standard_error:.2g}".removesuffix(" ± nan") if value else BLANK


def quantity(result: Result) -> str:
    """What the values are."""
    if result.gamma == 1:
        return f"Return over {result.horizon:,} steps"
    return f"Discounted return, γ = {result.gamma:g}" + (
        f", {result.horizon:,} steps" if result.horizon else ""
    )


def ranking_table(result: Result, estimator: str) -> Table:
    return Table([Row(status(row.estimate), _ranking_cells(row)) for row in result.ranking(estimator)])


def diagnostics_table(result: Result, estimator: str) -> Table:
    rows = []
    for estimate in (row.estimate for row in result.ranking(estimator)):
        cells = {"Policy": estimate.policy, "Verdict": status(estimate)}
        for source in ("sampling", "fitting", "coverage"):
            cells[f"{source.capitalize()} ±"] = number(estimate.margins.get(source, math.nan))
        cells |= {
            title: number(estimate.diagnostics.get(key, math.nan)) for key, title in DIAGNOSTICS.items()
        }
        rows.append(Row(status(estimate), cells))
    return Table(rows)


def scores_sentence(result: Result, estimator: str) -> str:
    """How the estimates did against the rollouts. Empty without rollouts."""
    scores = result.scores(estimator)
    parts = [f"{key} {value:.2f}" for key, value in scores.items() if key.startswith("regret")]
    if math.isfinite(scores.get("spearman", math.nan)):
        parts.insert(0, f"Spearman {scores['spearman']:.2f}")
    if math.isfinite(scores.get("relative_error", math.nan)):
        parts.insert(0, f"relative error {scores['relative_error']:.1%}")
    held = [row.interval_held for row in result.ranking(estimator) if row.interval_held is not None]
    if held:
        parts.append(f"{sum(held)} of {len(held)} intervals held")
    return f"Against rollouts: {', '.join(parts)}." if parts else ""


def logging_sentences(result: Result) -> list[str]:
    """The logging policy's value and the self-check, where the result has them."""
    logged, check = result.logging_policy, result.self_check
    lines = []
    if logged:
        lines.append(
            f"The logging policy is worth {measured(logged)}, by {logged.episodes:,} logged episodes."
        )
    if check and check.failed:
        lines.append(f"Self-check: the estimate for the cloned logging policy failed. {check.failure or ''}")
    elif check:
        outcome = {
            True: " Its interval holds the logged value.",
            False: " Its interval misses the logged value.",
            None: "",
        }[interval_held(check, logged)]
        interval = "" if math.isnan(check.low) else f"{span(check)}, "
        lines.append(
            f"Self-check: the cloned logging policy is estimated at {number(check.value)} "
            f"({interval}{status(check)}).{outcome}"
        )
    return lines


def facts(summary: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A log's summary as labelled lines, without its notes and warnings."""
    for key, value in summary.items():
        label = f"{prefix}{key.replace('_', ' ')}"
        if key in ("notes", "warnings") or value is None:
            continue
        if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
            yield from facts(value, f"{label}: ")
        else:
            yield label.capitalize(), _fact(value)


def _fact(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key.replace('_', ' ')} {_fact(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_fact, value))
    return number(value) if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def _ranking_cells(row: Standing) -> dict[str, str]:
    estimate = row.estimate
    seeds = [value for value in estimate.seed_values if math.isfinite(value)]
    return {
        "#": str(row.rank or BLANK),
        "Policy": estimate.policy,
        "Estimate": "failed" if estimate.failed else number(estimate.value),
        "95% interval": BLANK if estimate.failed else span(estimate),
        "Verdict": status(estimate),
        "Rollouts": measured(row.rollout),
        "Error": BLANK if estimate.failed else number(round(row.error, 6), "+"),
        "Held": {True: "yes", False: "no", None: BLANK}[row.interval_held],
        "Beats log": percent(row.chance_of_beating_logging),
        "D4RL score": BLANK if estimate.failed else number(row.normalized_score),
        "Range over seeds": f"{number(min(seeds))} to {number(max(seeds))}" if seeds else BLANK,
        "Minus the choice": f"{number(row.lead.value, '+')} ({span(row.lead)})" if row.lead else BLANK,
    }
