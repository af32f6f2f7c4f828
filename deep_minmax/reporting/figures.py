"""Where the report's marks go, in percent of their box. The page draws them, so they fit any width."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from deep_minmax.results.wording import Interval, number, to_margin

PADDING = 0.06  # Of a scale's length, on each side.


@dataclass(frozen=True)
class Scale:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> Self:
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        padding = PADDING * (high - low or abs(high) or 1.0)
        return cls(low - padding, high + padding)

    def at(self, value: float) -> float | None:
        """A value's place. One beyond the scale is at its edge, and NaN has none."""
        place = 100 * (value - self.low) / (self.high - self.low)
        return None if math.isnan(place) else round(min(max(place, 0), 100), 1)

    def ticks(self) -> dict[str, float | None]:
        """A few round values' places, by their labels."""
        least = (self.high - self.low) / 4
        if not 1e-300 < least < 1e300:
            return {}
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        values = (i * step for i in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        return {to_margin(value, 10 * step): self.at(value) for value in values}


@dataclass(frozen=True)
class Bar:
    """An interval, on a scale that it shares with the other rows of its table."""

    scale: Scale
    interval: Interval
    zero: float  # Where current practice is.
    truth: float = math.nan  # Where the rollouts are.


@dataclass(frozen=True)
class Curve:
    points: str  # As an SVG polyline takes them.
    caption: str
    truth: float | None = None  # The height of the rollouts' line.


def curve(steps: Sequence[float], values: Sequence[float], truth: float = math.nan) -> Curve | None:
    """A metric over training. None without two points to join."""
    pairs = [(step, value) for step, value in zip(steps, values, strict=False) if math.isfinite(value)]
    if len(pairs) < 2:
        return None
    points, heights = _polyline(pairs, truth)
    return Curve(points, f"{number(pairs[0][1])} → {number(pairs[-1][1])}", heights.at(truth))


def histogram(weights: Mapping[str, Sequence[float]]) -> Curve | None:
    """The weights' distribution, with both axes squeezed so that the rare large weights show."""
    edges, shares = weights.get("edges", []), weights.get("shares", [])
    filled = [(ends, share) for ends, share in zip(pairwise(edges), shares, strict=False) if share > 0]
    if not filled:
        return None
    floor = min(share for _, share in filled) / 10
    corners = [
        (math.asinh(edge), math.log(height))
        for (left, right), share in filled
        for edge, height in ((left, floor), (left, share), (right, share), (right, floor))
    ]
    return Curve(_polyline(corners)[0], f"{number(filled[0][0][0])} to {number(filled[-1][0][1])}")


def _polyline(pairs: Sequence[tuple[float, float]], also: float = math.nan) -> tuple[str, Scale]:
    across, up = Scale.around(x for x, _ in pairs), Scale.around([also, *(y for _, y in pairs)])
    return " ".join(f"{across.at(x) or 0},{up.at(y) or 0}" for x, y in pairs), up
