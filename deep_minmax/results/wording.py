"""Numbers and lists of names as sentences and tables show them."""

import math
from collections.abc import Sequence
from typing import Protocol

BLANK = "–"


class Interval(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


def number(value: float, sign: str = "") -> str:
    """A value to about four digits, and a dash for NaN."""
    if math.isnan(value):
        return BLANK
    return f"{value:{sign},.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:{sign}z.4g}"


def to_margin(value: float, margin: float, sign: str = "") -> str:
    """A value to the second digit of its margin: later digits are noise, and earlier ones matter."""
    if not (1e-8 < margin < 1e9 and abs(value) < 1e9):
        return number(value, sign)
    return f"{value:{sign}z,.{max(0, 1 - math.floor(math.log10(margin)))}f}"


def point(interval: Interval, sign: str = "") -> str:
    """An interval's estimate."""
    return to_margin(interval.value, finest_margin(interval), sign)


def span(interval: Interval, sign: str = "") -> str:
    """An interval's two ends."""
    if math.isnan(interval.low):
        return BLANK
    return " to ".join(to_margin(end, finest_margin(interval), sign) for end in (interval.low, interval.high))


def with_span(interval: Interval, sign: str = "") -> str:
    """An estimate, and its interval in brackets if it has one."""
    return point(interval, sign) + ("" if math.isnan(interval.low) else f" ({span(interval, sign)})")


def percent(chance: float) -> str:
    """A probability, never rounded to a certainty."""
    if math.isnan(chance):
        return BLANK
    return ">99%" if chance > 0.99 else "<1%" if chance < 0.01 else f"{chance:.0%}"


def share(part: float) -> str:
    """A share of steps. Only none and all are 0% and 100%."""
    if part in (0, 1):
        return f"{part:.0%}"
    return "<0.1%" if part < 0.001 else f"{part:.1%}" if part < 0.0995 else percent(part)


def some(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def finest_margin(interval: Interval) -> float:
    """What to round to. A lopsided interval's near end gets up to one more digit than its width gives."""
    half_width = (interval.high - interval.low) / 2
    nearest = min(interval.value - interval.low, interval.high - interval.value)
    return max(nearest, half_width / 10) if nearest > 0 else half_width
