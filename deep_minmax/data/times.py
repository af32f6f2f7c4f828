"""Dates and times in a table: written as text, or as numbers under a name that says so."""

import re

import pandas as pd

from deep_minmax.data.names import plain
from deep_minmax.data.spaces import Array

_DATES = {
    "month_first": ("%m %d %Y", "%m %d %y"),
    "day_first": ("%d %m %Y", "%d %m %y"),
    "plain": ("%Y %m %d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
}
_CLOCKS = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", "")


def is_named_time(name: str) -> bool:
    """Not `wait_time`, which is a measurement."""
    moment = r"(\w+_)?(time_?stamp|date_?time|date)|((chart|event|start|wall|unix|sim)_?)?time|ts|\w+ed_at"
    return bool(re.fullmatch(rf"({moment})(_(m?s|sec|utc))?", plain(name)))


def is_named_period(name: str) -> bool:
    """Such a number may count up for ever, or go round as the hour of the day does."""
    unit = "second|minute|hour|day|week|month|quarter|year|period|visit|round|bloc|block|seq|sequence"
    return bool(re.fullmatch(rf"({unit})s?(_(id|index|no|num|number))?", plain(name)))


def readings(texts: pd.Index, date_order: str = "auto") -> list[pd.DatetimeIndex]:
    """Each way to read all these texts as times: none, one, or two where days and months could be swapped."""
    if not len(texts) or not re.match(r"\w{1,9}[-./ ]\w", texts[0]):
        return []
    if re.match(r"\d{4}-\d\d", texts[0]):
        try:
            found = [pd.to_datetime(texts, format="ISO8601")]
        except ValueError:  # Such as offsets that change with summer time.
            found = [pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")]
    else:
        kinds = _DATES if date_order == "auto" else (date_order, "plain")
        dates = [date for kind in kinds for date in _DATES[kind] if _parsed(texts[:1], date).notna().all()]
        found = [_parsed(texts, date) for date in dates]
    found = [times for times in found if times.notna().all()]
    return found[:1] if all(times.equals(found[0]) for times in found) else found


def _parsed(texts: pd.Index, date: str) -> pd.DatetimeIndex:
    spaced = pd.Series(texts.str.replace(r"[-./,\s]+", " ", regex=True))
    times = pd.Series(pd.NaT, spaced.index, "datetime64[us]")
    for clock in _CLOCKS:
        times = times.fillna(pd.to_datetime(spaced[times.isna()], format=date + clock, errors="coerce"))
    return pd.DatetimeIndex(times)


def naive(times: pd.Series | pd.DatetimeIndex) -> Array:
    """datetime64, in UTC if the times have a zone."""
    values: Array = pd.DatetimeIndex(pd.to_datetime(times, utc=True)).tz_localize(None).to_numpy()
    return values
