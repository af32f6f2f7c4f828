"""A result as tables, which the terminal and the report both lay out."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from deep_minmax.reporting.figures import Bar, Curve, Scale, curve, histogram
from deep_minmax.reporting.sentences import measured, status
from deep_minmax.results.comparisons import Difference, difference, interval_of, margins_of
from deep_minmax.results.ranking import Standing
from deep_minmax.results.records import Estimate
from deep_minmax.results.result import Result
from deep_minmax.results.wording import BLANK, Interval, number, percent, point, share, span, with_span

TEXT_COLUMNS = ("Policy", "Evidence", "Group")
CAUTIOUS = "↳ cautious version"
VALUE, LIFT = "Value (95% interval)", "Lift (95% interval)"
LEAD, CHANCE = "Against the best", "Beats current"
MOST_COLUMNS = 6  # Of numbers or curves in one table, so that it fits a printed page.
_JOINERS = "\n\u200c\u200d"  # Persian, Indic scripts and emoji need the two of zero width.
TITLES = {
    "value": "Estimate",
    "residual_rms": "Residual (RMS)",
    "effective_sample_share": "Effective share of rows",
    "effective_sample_size": "Effective rows",
    "coverage_constant": "Coverage constant C",
}


@dataclass(frozen=True)
class Row:
    status: str
    cells: dict[str, str | Curve]
    bar: Bar | None = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    ticks: dict[str, float | None] = field(default_factory=dict)  # Of the bars' scale.

    @property
    def columns(self) -> list[str]:
        """The columns that have something in them."""
        names = dict.fromkeys(name for row in self.rows for name in row.cells)
        return [name for name in names if any(row.cells.get(name, BLANK) != BLANK for row in self.rows)]

    def only(self, *names: str) -> "Table":
        rows = [Row(r.status, {name: r.cells.get(name, BLANK) for name in names}, r.bar) for r in self.rows]
        return Table(rows, self.ticks)

    def in_parts(self) -> list["Table"]:
        """Narrow tables, each of which starts with the first column. None if there is no other."""
        first, *others = self.columns
        count = math.ceil(len(others) / MOST_COLUMNS)
        size = math.ceil(len(others) / max(count, 1))
        return [self.only(first, *others[i * size : (i + 1) * size]) for i in range(count)]


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that it can't steer a terminal."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in _JOINERS or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in text
    )


def ranking(result: Result, estimator: str) -> Table:
    """Each policy and its cautious version, with a bar for its lift, or else for its value."""
    current = result.logging_policy
    zero = current.value if current else 0.0
    entries: list[tuple[Estimate, dict[str, str], float]] = []
    for row in result.ranking(estimator):
        truth = row.rollout.value - zero if row.rollout else math.nan
        entries.append((row.estimate, _standing_cells(row), truth))
        if cautious := row.estimate.within_support:
            entries.append((cautious, {"Policy": CAUTIOUS}, math.nan))
    shown: list[Interval] = [difference(each, current) if current else each for each, _, _ in entries]
    marks = [0.0] if current else []
    for (estimate, _, truth), interval in zip(entries, shown, strict=True):
        # An unsupported interval may be the whole range of returns, and would crush the others.
        ends = [interval.low, interval.high] if status(estimate) in ("supported", "weak") else []
        marks += [truth, *ends, *([] if estimate.failed else [interval.value])]
    scale, rows = Scale.around(marks), []
    for (estimate, own, truth), interval in zip(entries, shown, strict=True):
        cells: dict[str, str | Curve] = {**own, "Evidence": status(estimate)}
        if not estimate.failed:
            cells |= {"Value": point(estimate), "95% interval": span(estimate), VALUE: with_span(estimate)}
            cells[LIFT] = with_span(interval, "+") if current else BLANK
            cells["Acts differently"] = share(estimate.disagreement)
        bar = None if estimate.failed else Bar(scale, interval, 0.0 if current else math.nan, truth)
        rows.append(Row(status(estimate), cells, bar))
    return Table(rows, scale.ticks())


def overview(result: Result, estimator: str) -> Table:
    """The ranking's columns that a decision needs, above a row for current practice."""
    table = ranking(result, estimator)
    if result.logging_policy:
        value = with_span(interval_of(result.logging_policy))
        table.rows.append(Row("current", {"Policy": "Current practice", VALUE: value}))
    return table.only("#", "Policy", "Evidence", LIFT, VALUE, "Acts differently")


def comparison(result: Result, estimator: str) -> Table:
    """The policies against the recommended one, and against their rollouts."""
    return Table([Row(status(row.estimate), {**_standing_cells(row)}) for row in result.ranking(estimator)])


def subgroups(estimate: Estimate) -> Table:
    lifts = [Difference(group.lift, group.low, group.high) for group in estimate.subgroups]
    scale = Scale.around([0.0, *(mark for lift in lifts for mark in (lift.value, lift.low, lift.high))])
    rows = [
        Row(
            status(estimate),
            {"Group": group.label, LIFT: with_span(lift, "+"), "Episodes": f"{group.episodes:,}"},
            Bar(scale, lift, 0.0),
        )
        for group, lift in zip(estimate.subgroups, lifts, strict=True)
    ]
    return Table(rows, scale.ticks())


def margins(estimates: Iterable[Estimate]) -> Table:
    rows = []
    for estimate in estimates:
        parts = margins_of(estimate)
        cells: dict[str, str | Curve] = {
            "Policy": estimate.policy,
            "Sampling ±": number(parts.sampling),
            "Fitting ±": number(parts.fitting),
            "Chance of leaving the log": share(estimate.escape_chance),
            "Unknown below": number(estimate.unknown_below or math.nan),
            "Unknown above": number(estimate.unknown_above or math.nan),
        }
        rows.append(Row(status(estimate), cells))
    return Table(rows)


def diagnostics(estimates: Iterable[Estimate]) -> Table:
    return Table(
        [
            Row(status(e), {"Policy": e.policy, **{_title(k): number(v) for k, v in e.diagnostics.items()}})
            for e in estimates
        ]
    )


def training(result: Result, estimates: Sequence[Estimate]) -> Table:
    rows = []
    for estimate in estimates:
        curves, rollout = dict(estimate.curves), result.rollouts.get(estimate.policy)
        steps, truth = curves.pop("step", []), {"value": rollout.value} if rollout else {}
        drawn = {_title(key): curve(steps, ys, truth.get(key, math.nan)) for key, ys in curves.items()}
        drawn["Weights"] = histogram(estimate.weight_histogram)
        cells = {title: each or BLANK for title, each in drawn.items()}
        rows.append(Row(status(estimate), {"Policy": estimate.policy, **cells}))
    return Table(rows)


def _title(key: str) -> str:
    return TITLES.get(key, key.replace("_", " ").capitalize())


def _standing_cells(row: Standing) -> dict[str, str]:
    estimate = row.estimate
    seeds = [value for value in estimate.seed_values if math.isfinite(value)]
    return {
        "#": str(row.rank or BLANK),
        "Policy": estimate.policy,
        "Value": BLANK if estimate.failed else point(estimate),
        LEAD: with_span(row.lead, "+") if row.lead else BLANK,
        CHANCE: BLANK if status(estimate) == "unsupported" else percent(row.chance_of_beating_logging),
        "Rollouts ± s.e.": measured(row.rollout) if row.rollout else BLANK,
        "Error": BLANK if estimate.failed else number(float(f"{round(row.error, 6):.3g}"), "+"),
        "Held": {True: "yes", False: "no", None: BLANK}[row.interval_held],
        "D4RL score": BLANK if estimate.failed else number(row.normalized_score),
        "Range over seeds": f"{number(min(seeds))} to {number(max(seeds))}" if seeds else BLANK,
    }
