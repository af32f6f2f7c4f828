"""The first stage: rows that carry an episode id, a step or a time are put into episodes, in order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed, natural
from deep_minmax.data.options import LogOptions
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, counted
from deep_minmax.data.times import is_named_period, is_named_time, naive, readings

_EVEN = 1.15  # The longest gap over the shortest. Months differ by a tenth.
_WRAPS = 0.3  # Of the steps. An hour goes back at midnight, and in shuffled rows half the time.


def put_in_order(steps: Steps, options: LogOptions) -> None:
    """Sort the rows, and mark episodes' last ones in `steps.last`."""
    if steps.first is not None and steps.episode is None and steps.last is None:
        steps.last, steps.step = np.append(steps.first[1:] == 1, True), None
    if steps.episode is not None or steps.step is not None:
        _sort(steps)
    if steps.step is None and options.columns.get("step") is None and not steps.episodes_are_stored:
        _check_file_order(steps)


def _sort(steps: Steps) -> None:
    idle = steps.without_action()
    step = None if steps.step is None else _sortable(steps, idle)
    if steps.episode is not None:
        episode, names = pd.factorize(steps.episode)
        if (episode < 0).any():
            raise InputError(f"Row {episode.argmin() + 1:,} of the data has no episode id. Fill it in.")
    else:
        assert step is not None
        episode = _episodes_from_steps(step, idle)
        names = np.arange(episode[-1] + 1)
    same = episode[1:] == episode[:-1]
    if (episode[1:] < episode[:-1]).any() or (step is not None and (same & (step[1:] < step[:-1])).any()):
        if steps.final_obs is not None:
            raise InputError("The rows are out of order, and there is one observation too many. Remove it.")
        keys = [natural(name) for name in names] if isinstance(names, pd.Categorical) else list(names)
        rank = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[episode]
        rows = np.lexsort((rank,) if step is None else (idle, step, rank))
        steps.take(rows)
        steps.origin = replace(steps.origin, reordered=True)
        episode, idle = episode[rows], idle[rows]
        steps.notes.append(f"The rows were sorted by episode{'' if step is None else ' and step'}.")
    last = np.append(episode[1:] != episode[:-1], True)
    names = np.asarray(names)
    names = names.astype(np.int64) if names.dtype.kind == "f" and not (names % 1).any() else names
    if steps.step is not None and not idle.all():
        _check_steps(steps, steps.step[~idle], episode[~idle], names)
    # One id for the whole log, or a running count of steps, says nothing of episodes that flags don't.
    if last.sum() > 1 or all(getattr(steps, flag) is None for flag in FLAGS):
        steps.last, steps.episode_names = last, names[episode[last]]
    steps.episode = None


def _sortable(steps: Steps, idle: Array) -> Array:
    """The steps as numbers. A final observation may have none, and then comes last."""
    step = steps.step
    assert step is not None
    if step.dtype.kind not in "biufMm":
        raise InputError(f"The steps hold {step.dtype} values. Give numbers or times.")
    missing = step != step
    if (missing & ~idle).any():
        raise InputError(f"Row {(missing & ~idle).argmax() + 1:,} of the data has no step. Fill it in.")
    if step.dtype.kind in "Mm":
        return np.where(missing, np.iinfo(np.int64).max, step.view(np.int64))
    return np.where(missing, np.inf, step) if missing.any() else step


def _episodes_from_steps(step: Array, idle: Array) -> Array:
    """With no ids, an episode starts wherever the count starts again."""
    restarts = np.append(False, (step[1:] < step[:-1]) | ((step[1:] == step[:-1]) & ~idle[1:]))
    if (step[restarts] == step.min()).all():
        return np.cumsum(restarts)
    if len(np.unique(step)) == len(step):
        return np.zeros(len(step), np.int64)
    raise InputError(
        "The steps are out of order, and no episode ids say which rows belong together. Add an episode "
        "column, or name it with log.columns.episode=<name>. To keep the order, set log.columns.step=''."
    )


def _check_steps(steps: Steps, step: Array, episode: Array, names: Array) -> None:
    """Refuse repeated and missing steps. Only a count can show a missing one: times may be uneven."""

    def name(row: int) -> str:
        return repr(str(names[episode[row]]))

    def at(row: int) -> str:
        return str(pd.Index(step[row : row + 1])[0]) if is_time else f"{step[row]:.10g}"

    is_time = step.dtype.kind in "Mm"
    gaps, inside = np.diff(step), episode[1:] == episode[:-1]
    if (twice := inside & (step[1:] == step[:-1])).any():
        row = int(twice.argmax())
        raise InputError(
            f"Episode {name(row)} has step {at(row)} twice. Remove the copy. If ids repeat between runs, "
            "give every column that names an episode: log.columns.episode=[run,episode]. If both are steps "
            "and the rows are in order, set log.columns.step=''."
        )
    is_clock = is_time or is_named_time(steps.step_name) or is_named_period(steps.step_name)
    is_count = not is_clock and 2 * np.count_nonzero(inside & (gaps == 1)) >= inside.sum()
    if is_count and (missing := inside & (gaps > 1)).any():
        row = int(missing.argmax())
        raise InputError(
            f"Episode {name(row)} goes from step {at(row)} to {at(row + 1)}, so rows are missing. Restore "
            "them, or remove the episode. If that column isn't a count, set log.columns.step=''."
        )
    if inside.any() and (spans := pd.Series(gaps[inside])).max() > _EVEN * spans.min():
        low, high = (str(span) if is_time else f"{span:g}" for span in (spans.min(), spans.max()))
        steps.notes.append(
            f"The rows are at uneven times, from {low} to {high} apart in {steps.step_name!r}. "
            "Each is one step, and gamma discounts by the step."
        )
    # Where most episodes count from one number, the others have lost their beginnings.
    firsts = np.flatnonzero(np.append(True, ~inside))
    late = firsts[step[firsts] > step.min()]
    if is_clock or not 0 < 2 * len(late) < len(firsts):
        return
    if (split := late[(late > 0) & (step[late] == step[late - 1] + 1)]).size:
        row = int(split[0])
        raise InputError(
            f"Episode {name(row)} begins at step {at(row)}, where {name(row - 1)} stops. "
            "If they are one episode, give them one id. If not, set log.columns.step=''."
        )
    steps.notes.append(
        f"{counted(len(late), 'episode')} with no step {step.min():.10g}, such as {name(int(late[0]))}: "
        "the first logged row counts as the start."
    )


def _check_file_order(steps: Steps) -> None:
    """No column was named as the step, so the rows' order stands for time. Ask if the log contradicts it."""
    flagged = steps.flagged()
    if steps.last is None and all(getattr(steps, flag) is None for flag in FLAGS):
        return
    inside = ~(flagged if steps.last is None else steps.last | flagged)[:-1]
    if steps.next_obs is not None:
        rows = np.flatnonzero(inside)[:: 1 + len(steps) // 10_000]
        if np.allclose(steps.next_obs[rows], steps.obs[rows + 1]):
            return  # The observations vouch for the order.
    keep = "To keep the rows as they are, set log.columns.step=''."
    for name, allowed, candidates in _clocks(steps):
        backwards = min(np.count_nonzero(inside & (each[1:] < each[:-1])) for each in candidates)
        if backwards > allowed * inside.sum():
            raise InputError(
                f"{name!r} goes backwards within an episode at {counted(backwards, 'row')}. If it is the "
                f"time of each step, set log.columns.step={name} to order the rows by it. {keep}"
            )
    if steps.last is not None and steps.first is None and not steps.without_action().any():
        ends = np.bincount(np.cumsum(steps.last) - steps.last, flagged)
        early = int(np.count_nonzero(flagged & ~steps.last))
        one_before = np.sum(flagged[:-1] & ~steps.last[:-1] & steps.last[1:])  # A final row follows.
        if ends.max() == 1 and early > max(2, int(one_before)) and 4 * early > ends.sum():
            raise InputError(
                f"In {counted(early, 'episode')} the end flag isn't on the last row, so the rows seem out of "
                f"order. Name the column that orders them with log.columns.step=<name>: the others are "
                f"{listed(list(steps.extra)) or 'none'}. {keep}"
            )


def _clocks(steps: Steps) -> Iterator[tuple[str, float, list[Array]]]:
    """Each column that may be the time, the share of steps at which it may go back, and its readings."""
    columns: dict[str, Any] = dict(steps.extra)
    for column, place in steps.table.places() if steps.table else ():
        if column.kind == "time" or is_named_time(column.name) or is_named_period(column.name):
            columns[column.name] = np.asarray(column.cells(steps.obs[:, place]))
    for name, values in columns.items():
        rows = steps.log_rows() if name in steps.extra else slice(None)
        if isinstance(values, pd.Categorical):
            codes = values.codes[rows]
            if found := readings(values.categories.astype(str)):
                yield name, 0, [naive(each.take(codes, fill_value=pd.NaT)) for each in found]
        elif values.ndim == 1 and (values.dtype.kind in "Mm" or is_named_time(name)):
            yield name, 0 if values.dtype.kind in "Mm" or name in steps.extra else _WRAPS, [values[rows]]
        elif values.ndim == 1 and values.dtype.kind in "iuf" and is_named_period(name):
            yield name, _WRAPS, [values[rows]]
