"""A search for regions of a few columns that hold many rows, and none in which some event happened.

The rows in which it did happen are its takers. Coarse boxes that lack takers are the seeds, and each is
refined as a box, and as a quadric: a half-space, a slab or an ellipsoid.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, xlogy

from deep_minmax.data.spaces import Array

MOST_COLUMNS = 24  # Of a wider state, those in which the events' rates vary most.
# Over all events: the boxes that are extended, those that are refined, and the guesses of each other kind.
BEAM, SEEDS, OTHERS = 192, 16, 4
SEED_COLUMNS, BOX_COLUMNS, JOINING = 3, 4, 4
_FINE, _COARSE = 1024, 8  # Bins of a column, of equal counts.
_SPANS = np.array([(0, 1), (7, 8), *((i, i + 2) for i in range(7)), (0, 4), (2, 6), (4, 8)])
_IN_SPAN = ((_SPANS[:, :1] <= np.arange(_COARSE)) & (np.arange(_COARSE) < _SPANS[:, 1:])).astype(np.float32)
_TAKER_COSTS = (1.5, 2.5, 4.0)  # In expected takers. They rise, so that a rough box moves before it shrinks.
_FACE_COST = 1.5  # The same, for each face of a box.
_LEAST_PART = 0.2  # Of a score's largest weight, for a column to stay in its short form.
_NEWTON_STEPS, _FARTHEST = 24, 6.0


class Region(NamedTuple):
    """Where each of some linear or quadratic functions of the columns is positive."""

    columns: Array
    faces: Array  # [terms, faces]
    freedom: int  # How many numbers were fitted.

    def depth(self, values: Array) -> Array:
        """How far inside these values of its columns lie. [B, columns] -> [B]."""
        terms = _terms(values.T, len(self.faces) > 1 + len(self.columns))
        return np.asarray((self.faces.T @ terms).min(0))


_Span = tuple[int, int, int]  # A column, its first fine bin, and the one past its last.


class _Box(NamedTuple):
    event: int
    spans: tuple[_Span, ...]


class Search:
    """Among states [N, F], for events [E, N] bool."""

    def __init__(self, states: Array, takers: Array) -> None:
        self.states, self.takers = states, takers.astype(np.float32)
        self.columns = _telling_columns(states, self.takers)
        self.x = np.ascontiguousarray(states[:, self.columns].T)
        self.bins = _bins(self.x)
        self.linear = _terms(self.x.clip(-_FARTHEST, _FARTHEST), False)
        self.trends = _logistic(self.linear, self.takers)
        # What a smooth trend expects. A hole drags that down, hence the floor.
        rate = self.takers.mean(1, keepdims=True)
        self.expected = expit(self.trends @ self.linear).clip(rate / 3, 0.9)

    def regions(self) -> Iterator[tuple[int, list[Region]]]:
        """Events, each with a few guesses at one region."""
        for seed in self._seeds():
            box = self._refined(seed)
            columns = list(dict.fromkeys(column for column, *_ in box.spans + seed.spans))[:SEED_COLUMNS]
            x, inside = self.x[columns].clip(-_FARTHEST, _FARTHEST), self._inside(box.spans)
            # It starts as the ellipsoid that the box's rows fill.
            z = (x - x[:, inside].mean(1, keepdims=True)) / (x[:, inside].std(1, keepdims=True) + 0.1)
            start = 4 - np.square(z[: len(box.spans)]).mean(0) * 3
            yield box.event, [self._as_region(box), self._gate(box.event, self.columns[columns], start, True)]
        # A thin band of one column is lost in coarse bins.
        bands = [self._best_span(event, [], _TAKER_COSTS[-1]) for event in range(len(self.takers))]
        for event in np.argsort([-gain for gain, _ in bands])[:OTHERS]:
            if bands[event][1]:
                yield event, [self._as_region(_Box(event, tuple(bands[event][1])))]
        # A score over any number of columns starts from the trend, as far down as takers are scarce.
        trends = -(self.trends @ self.linear)
        order = np.argsort(-trends, 1)
        gains = np.take_along_axis(self.expected - _TAKER_COSTS[0] * self.takers, order, 1).cumsum(1)
        for event in np.argsort(-gains.max(1))[:OTHERS]:
            start = trends[event] - trends[event, order[event, gains[event].argmax()]]
            start = 3 * start / (start.std() + 1e-6)
            full = self._gate(event, self.columns, start, False)
            yield event, [full, self._shortened(event, self._shortened(event, full, JOINING), 0)]

    def _shortened(self, event: int, score: Region, joining: int) -> Region:
        """Fitted again without its slight columns, and with the few others that its border leans on most."""
        f, sizes = score.depth(self.states[:, score.columns]), abs(score.faces[1:, 0])
        leaning = abs(self._slopes(event, expit(f), slice(None)) @ self.states)
        main = score.columns[sizes >= _LEAST_PART * sizes.max()]
        return self._gate(event, np.union1d(main, np.argsort(-leaning)[:joining]), f, False)

    def _inside(self, spans: Iterable[_Span]) -> Array:
        inside = np.ones(self.x.shape[1], bool)
        for column, first, last in spans:
            inside &= (self.bins[column] >= first) & (self.bins[column] < last)
        return inside

    def _seeds(self) -> list[_Box]:
        """A beam search over coarse boxes, one column at a time."""
        step, events = _FINE // _COARSE, len(self.takers)
        cells = (self.bins.T[:, :, None] // step == np.arange(_COARSE)).reshape(self.x.shape[1], -1)
        cells = cells.astype(np.float32)
        beam, best = [_Box(event, ()) for event in range(events)], {}
        for _ in range(min(SEED_COLUMNS, len(self.x))):
            inside, own = np.stack([self._inside(box.spans) for box in beam]), [box.event for box in beam]
            expected, found = (
                ((each[own] * inside) @ cells).reshape(len(beam), -1, _COARSE) @ _IN_SPAN.T
                for each in (self.expected, self.takers)
            )
            lack = _lack(expected, found)
            for scores, box in zip(lack, beam, strict=True):
                scores[[column for column, *_ in box.spans]] = 0
            longer: dict[_Box, None] = {}
            for event in range(events):
                parents = np.flatnonzero(np.equal(own, event))
                ranked = np.argsort(-lack[parents], None)[: max(BEAM // events, 2)]
                for i, column, span in zip(*np.unravel_index(ranked, lack[parents].shape), strict=True):
                    if lack[at := (parents[i], column, span)] > 0.1:
                        spans = (*beam[at[0]].spans, (column, *step * _SPANS[span]))
                        longer[box := _Box(event, tuple(sorted(spans)))] = None
                        # A hole is empty, where a smooth dip is only wide.
                        best[box] = lack[at] * (1 - found[at] / expected[at]) ** 2
            if not (beam := list(longer)):
                break
        seeds: list[_Box] = []
        taken = np.zeros(self.takers.shape, bool)
        for box in sorted(best, key=best.__getitem__, reverse=True)[: 16 * SEEDS]:
            inside = self._inside(box.spans)
            if len(seeds) < SEEDS and 2 * (inside & taken[box.event]).sum() < inside.sum():
                seeds.append(box)
                taken[box.event] |= inside
        return seeds

    def _refined(self, box: _Box) -> _Box:
        """Each span in turn is chosen again among all columns, given the others. Then one may be added."""
        spans = list(box.spans)
        for cost in _TAKER_COSTS:
            for span in [*spans, None]:
                if len(others := [each for each in spans if each != span]) < BOX_COLUMNS:
                    gain, chosen = self._best_span(box.event, others, cost)
                    spans = chosen if gain > 0 and chosen else spans
        return _Box(box.event, tuple(spans))

    def _best_span(self, event: int, others: list[_Span], cost: float) -> tuple[float, list[_Span]]:
        """The most expected takers, less `cost` for each real one, and the spans, with up to one more."""
        rows, size = np.flatnonzero(self._inside(others)), len(self.x)
        gain = self.expected[event, rows] - cost * self.takers[event, rows]
        totals = np.zeros((size, _FINE + 1))
        totals[:, 1:] = [np.bincount(own, gain, _FINE) for own in self.bins.take(rows, 1)]
        totals = totals.cumsum(1)
        ends, starts = totals - _FACE_COST, totals + _FACE_COST
        ends[:, -1], starts[:, 0] = totals[:, -1], 0  # An open side is no face.
        gains = ends - np.minimum.accumulate(starts, 1)
        gains[[column for column, *_ in others]] = -np.inf
        if gains.max() <= max(totals[0, -1], 0) + 1e-6:
            return totals[0, -1], others
        column, last = map(int, np.unravel_index(gains.argmax(), gains.shape))
        return gains.max(), [*others, (column, int(starts[column, :last].argmin()), last)]

    def _as_region(self, box: _Box) -> Region:
        """Each face lies halfway between the rows on its two sides."""
        faces, unit = [], np.eye(len(box.spans))
        for axis, (column, first, last) in zip(unit, box.spans, strict=True):
            for sign, edge in ((1, first), (-1, last)):
                below = self.bins[column] < edge
                if below.any() and not below.all():
                    middle = (self.x[column, below].max() + self.x[column, ~below].min()) / 2
                    faces.append(sign * np.r_[-middle, axis])
        faces = faces or [np.zeros(1 + len(unit))]
        return Region(
            self.columns[[span[0] for span in box.spans]], np.array(faces, np.float32).T, len(faces)
        )

    def _gate(self, event: int, columns: Array, start: Array, is_curved: bool) -> Region:
        """The most likely f, if takers come at the expected rate times σ(−f). By damped Newton steps."""
        terms = _terms(np.ascontiguousarray(self.states[:, columns].T).clip(-_FARTHEST, _FARTHEST), is_curved)
        taker, expected, unit = self.takers[event], self.expected[event], np.eye(len(terms))
        weights = np.linalg.solve((terms @ terms.T) + 1e-2 * unit, terms @ start).astype(np.float32)
        for _ in range(_NEWTON_STEPS):
            f = weights @ terms
            near = np.flatnonzero(f > -6)
            shut, y, p, own = expit(f[near]), taker[near], expected[near], terms[:, near]
            slope = own @ self._slopes(event, shut, near)
            curvature = (own * (shut * (1.02 - shut) * (y + p) / 2)) @ own.T
            move = np.linalg.solve(curvature + 1e-2 * unit, slope - 1e-3 * weights).astype(np.float32)
            weights += move / max(1, (abs(move @ slope) / max(1, shut @ p)) ** 0.5)
        return Region(columns, weights[:, None], len(terms) - 1)

    def _slopes(self, event: int, shut: Array, rows: Array | slice) -> Array:
        """Of these rows' log likelihoods in f, where σ(f) is `shut`."""
        rate = self.expected[event, rows] * (1 - shut)
        return np.asarray(shut * (rate - self.takers[event, rows]) / (1 - rate))


def _terms(x: Array, is_curved: bool) -> Array:
    """[columns, B] -> [terms, B]: a constant, the columns, and perhaps their products."""
    first, second = np.triu_indices(len(x) * is_curved)
    return np.concatenate([np.ones_like(x[:1]), x, x[first] * x[second]])


def _bins(x: Array) -> Array:
    """By the middle of their ranks, so equal values share a bin and a rare category has its own."""
    bins = np.empty(x.shape, np.int16)
    for values, own in zip(x, bins, strict=True):
        _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
        own[:] = ((counts.cumsum() - counts / 2) * _FINE / len(values)).astype(np.int16)[index]
    return bins


def _lack(expected: Array, found: Array) -> Array:
    """The log likelihood ratio of a Poisson count that falls short."""
    expected = expected + 1e-6
    return np.where(found < expected, expected - found + xlogy(found, found / expected), 0)


def _logistic(terms: Array, takers: Array) -> Array:
    """Roughly, by a few steps that share one curvature. [E, terms]."""
    rate = takers.mean(1, keepdims=True).clip(1e-6, 1 - 1e-6)
    inverse = np.linalg.inv(terms @ terms.T + 10 * np.eye(len(terms))).astype(np.float32)
    slopes = np.pad(np.log(rate / (1 - rate)), ((0, 0), (0, len(terms) - 1)))
    for _ in range(4):
        slopes += (takers - expit(slopes @ terms)) @ terms.T @ inverse / np.minimum(2 * rate, 0.25)
    return np.asarray(slopes)


def _telling_columns(states: Array, takers: Array) -> Array:
    if states.shape[1] <= MOST_COLUMNS:
        return np.arange(states.shape[1])
    rate, lack = takers.mean(1, keepdims=True), []
    for values in states.T:
        cells = np.eye(_COARSE, dtype=np.float32)[_bins(values[None])[0] // (_FINE // _COARSE)]
        lack.append(_lack(rate * cells.sum(0) @ _IN_SPAN.T, takers @ cells @ _IN_SPAN.T).max())
    return np.sort(np.argsort(lack)[-MOST_COLUMNS:])
