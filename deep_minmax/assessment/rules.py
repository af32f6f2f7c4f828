"""A greedy search for a short rule that holds on some marked steps, and on few logged ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from deep_minmax.assessment.variables import Steps, Variable, roundest
from deep_minmax.data.spaces import Array

MOST_CONDITIONS = 4
LEAST_GAIN = 1.1  # The factor by which a condition must raise the score.
# To be a rounder number, a threshold may move by this share of its column's spread, if it keeps that share
# of the marked steps.
_ROUNDING, _KEPT = 0.05, 0.95
_SIGNS = {">": 1, "<": -1}
_TESTS: dict[str, Callable[[Array, float], Array]] = {
    ">": np.greater,
    "<": np.less,
    "=": np.equal,
    "is not": np.not_equal,
    "is missing": lambda values, _: np.isnan(values),
    "is recorded": lambda values, _: ~np.isnan(values),
}


class Condition(NamedTuple):
    variable: Variable
    test: str
    value: float = np.nan

    def __str__(self) -> str:
        value = "" if np.isnan(self.value) else f" {self.variable.show(self.value)}"
        return f"{self.variable.name} {self.test}{value}" if self.variable.name else value[1:]


Rule = tuple[Condition, ...]


class Sample:
    """Steps with masses. Each variable is read once, when it is first needed."""

    def __init__(self, steps: Steps, mass: Array) -> None:
        self.mass, self.values = mass, cache(lambda variable: variable.read(steps))

    def within(self, rule: Rule) -> Array:
        inside = np.ones(len(self.mass), bool)
        for variable, test, value in rule:
            inside &= _TESTS[test](self.values(variable), value)
        return inside

    def share(self, rule: Rule) -> float:
        return float(self.mass @ self.within(rule))


@dataclass(frozen=True)
class Search:
    marked: Sample
    logged: Sample  # Its masses are equal.
    cost: float  # A logged step within a rule weighs as much as this many marked ones.

    def score(self, rule: Rule) -> float:
        return float(self.marked.share(rule) / (self.marked.mass.sum() + self.cost * self.logged.share(rule)))

    def grown(self, rule: Rule, variables: Sequence[Variable]) -> Rule:
        while len(rule) < MOST_CONDITIONS:
            longer = self._extended(rule, variables)
            if not self.score(longer) > LEAST_GAIN * self.score(rule):
                break
            rule = self.tuned(longer)
        return rule

    def tuned(self, rule: Rule) -> Rule:
        """With each condition chosen again, given the others, or left out if they make it needless."""
        for condition in rule:
            rest = without(rule, condition)
            best = max(rule, self._extended(rest, [condition.variable]), key=self.score)
            rule = best if self.score(best) > LEAST_GAIN * self.score(rest) else rest
        return rule

    def _extended(self, rule: Rule, variables: Sequence[Variable]) -> Rule:
        marked, logged = self.marked.within(rule) & (self.marked.mass > 0), self.logged.within(rule)
        total, best, highest = self.marked.mass.sum(), rule, 0.0
        for variable in variables:
            own, others = self.marked.values(variable)[marked], np.sort(self.logged.values(variable)[logged])
            for test, values, mass, count in _splits(variable, own, self.marked.mass[marked], others):
                scores = mass / (total + self.cost * self.logged.mass[0] * count)
                if scores.max(initial=0) > highest:
                    highest, value = scores.max(), float(values[scores.argmax()])
                    if test in _SIGNS:
                        sign, keeping = _SIGNS[test], values[mass >= _KEPT * mass[scores.argmax()]]
                        value = sign * _threshold(sign * value, (sign * keeping).max(), sign * others)
                    best = (*rule, Condition(variable, test, value))
        return best


def without(rule: Rule, condition: Condition) -> Rule:
    return tuple(each for each in rule if each is not condition)


def _splits(
    variable: Variable, marked: Array, mass: Array, logged: Array
) -> Iterator[tuple[str, Array, Array, Array]]:
    """Each test's possible values, with the marked mass and the number of sorted `logged` that pass."""
    is_known, known = ~np.isnan(marked), logged[: np.searchsorted(logged, np.nan)]
    values, index = np.unique(marked[is_known], return_inverse=True)
    at = np.bincount(index, mass[is_known], len(values))
    below, up_to = np.searchsorted(known, values), np.searchsorted(known, values, "right")
    if not is_known.all() or len(known) < len(logged):
        yield (
            "is missing",
            np.full(1, np.nan),
            mass[~is_known].sum(keepdims=True),
            np.array(len(logged) - len(known)),
        )
        yield "is recorded", np.full(1, np.nan), at.sum(keepdims=True), np.array(len(known))
    is_flag = np.isin(values, (0, 1)).all() and np.isin(known, (0, 1)).all()
    if variable.is_category or is_flag:
        yield "=", values, at, up_to - below
    if variable.is_category and not variable.is_action:
        labels, counts = np.unique(known, return_counts=True)
        spared = ~np.isin(labels, values)
        yield (
            "is not",
            labels[spared],
            np.full(spared.sum(), mass.sum() * 0.999),
            len(logged) - counts[spared],
        )
    if not (variable.is_category or is_flag):
        yield ">", values, at[::-1].cumsum()[::-1], len(known) - below
        yield "<", values, at.cumsum(), up_to


def _threshold(lowest: float, limit: float, logged: Array) -> float:
    """A round number below `limit`, and at or just above the logged values that lie below `lowest`."""
    known = logged[~np.isnan(logged)]
    spread = float(np.subtract(*np.percentile(known, [90, 10]))) if len(known) else 0.0
    edge = float(known[known < lowest].max(initial=-np.inf))
    edge = edge if np.isfinite(edge) else lowest - max(spread, abs(lowest), 1)
    return roundest(edge, min(limit, edge + _ROUNDING * spread if spread else np.inf))
