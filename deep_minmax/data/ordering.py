"""Rows that carry an episode id, a step number or both: into episodes, in order of time."""

from collections.abc import Callable, Sequence

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, counted

_PER_ROW = ("obs", "action", "reward", "next_obs", "probability", *FLAGS)


def put_in_order(
    steps: Steps,
    episode: Array | None,
    step: Array | None,
    closing: Array | None = None,
    labels: Sequence[str] | None = None,
) -> None:
    """Sort the rows, and mark episodes' last ones.

    `closing` rows hold only an episode's final observation. With `labels`, `episode` indexes them.
    """
    count = len(steps.reward)
    if not count or any(
        len(values) != count for name in _PER_ROW if (values := getattr(steps, name)) is not None
    ):
        return  # The shared checks refuse these.
    closing = np.zeros(count, bool) if closing is None else closing
    if step is not None and closing.any():
        step = np.where(closing, np.inf, step)
    for name, values in (("episode id", episode), ("step number", step)):
        if values is not None and len(values) != count:
            raise InputError(f"The log has {count:,} rewards but {len(values):,} {name}s. Give one a step.")
        if values is not None and (missing := values != values).any():
            raise InputError(f"Row {missing.argmax() + 1:,} of the data has no {name}. Fill it in.")
    if episode is None:
        episode = np.cumsum(closing) - closing if step is None else _episodes_from_steps(step)

    rows = _order(steps, episode, step, closing)
    episode, closing = episode[rows], closing[rows]
    if closing.any():
        _take_final_observations(steps, rows, episode, closing)
        rows, episode = rows[~closing], episode[~closing]
    if len(rows) < count or (rows[1:] < rows[:-1]).any():
        if steps.closing is not None and not closing.any():
            raise InputError("The rows are out of order, and there is one observation too many. Remove it.")
        for name in _PER_ROW:
            if (values := getattr(steps, name)) is not None:
                setattr(steps, name, values[rows])

    def name_at(row: int) -> str:
        return str(episode[row]).removesuffix(".0") if labels is None else labels[episode[row]]

    last = np.append(episode[1:] != episode[:-1], True)
    if step is not None:
        step = step[rows]
        _check_consecutive(step, last, name_at)
        _check_first_steps(steps, step, last, name_at)
    # One id for the whole log, or a running count of steps, says nothing of episodes that flags don't.
    if last.sum() > 1 or all(getattr(steps, flag) is None for flag in FLAGS):
        steps.last, steps.episode_names = last, [name_at(row) for row in np.flatnonzero(last).tolist()]


def _order(steps: Steps, episode: Array, step: Array | None, closing: Array) -> Array:
    changes = episode[1:] != episode[:-1]
    runs = episode[np.append(changes, True)]
    if len(np.unique(runs)) == len(runs) and (step is None or not (~changes & (step[1:] < step[:-1])).any()):
        return np.arange(len(episode))
    steps.notes.append(f"The rows were sorted by episode{'' if step is None else ' and step'}.")
    return np.lexsort((closing if step is None else step, episode))


def _take_final_observations(steps: Steps, rows: Array, episode: Array, closing: Array) -> None:
    same = episode[1:] == episode[:-1]
    ends_an_episode = np.append(False, same & ~closing[:-1]) & np.append(~same, True)
    if (stray := closing & ~ends_an_episode).any():
        raise InputError(
            f"Row {rows[stray.argmax()] + 1:,} of the data has no action and no reward. Fill them in, or "
            "delete the row if it isn't a step. Only an episode's final observation may stand alone."
        )
    at = np.flatnonzero(closing)
    steps.closing = (at - 1 - np.arange(len(at)), steps.obs[rows[at]])
    for name in FLAGS:
        if (flag := getattr(steps, name)) is not None:  # Some logs flag the final observation, not the step.
            flag[rows[at - 1]] = np.maximum(flag[rows[at - 1]], flag[rows[at]])
    steps.notes.append(f"{counted(len(at), 'row')} with no action read as an episode's final observation.")


def _episodes_from_steps(step: Array) -> Array:
    """With no ids, an episode starts wherever the count starts again."""
    restarts = np.append(False, step[1:] <= step[:-1])
    if (step[restarts] == step.min()).all():
        return np.cumsum(restarts)
    if len(np.unique(step)) == len(step):
        return np.zeros(len(step), np.int64)
    raise InputError(
        "The step numbers are out of order, and no episode ids say which rows belong together. "
        "Add an episode column, or name it with log.columns.episode=<name>."
    )


def _check_consecutive(step: Array, last: Array, name_at: Callable[[int], str]) -> None:
    gaps, inside = np.diff(step), ~last[:-1]
    if (twice := inside & (gaps == 0)).any():
        row = int(twice.argmax())
        raise InputError(
            f"Episode {name_at(row)!r} has step {step[row]:.10g} twice. Remove the copy. If ids repeat "
            "between runs, give every column that names an episode: log.columns.episode=[run,episode]."
        )
    # Steps that count up in ones can show a missing row. Clock times can't.
    if (missing := inside & (gaps > 1)).any() and 2 * np.count_nonzero(inside & (gaps == 1)) >= inside.sum():
        row = int(missing.argmax())
        raise InputError(
            f"Episode {name_at(row)!r} goes from step {step[row]:.10g} to {step[row + 1]:.10g}, so rows are "
            "missing. Restore them, or remove the episode. If that column isn't a count, set "
            "log.columns.step=''."
        )


def _check_first_steps(steps: Steps, step: Array, last: Array, name_at: Callable[[int], str]) -> None:
    """Where most episodes count from one number, the others have lost their beginnings."""
    firsts = np.flatnonzero(np.roll(last, 1))
    late = firsts[step[firsts] > step.min()]
    if not len(late) or 2 * len(late) >= len(firsts):
        return
    if (split := late[(late > 0) & (step[late] == step[late - 1] + 1)]).size:
        row = int(split[0])
        raise InputError(
            f"Episode {name_at(row)!r} begins at step {step[row]:.10g}, where {name_at(row - 1)!r} stops. "
            "If they are one episode, give them one id. If not, set log.columns.step=''."
        )
    steps.notes.append(
        f"{counted(len(late), 'episode')} with no step {step.min():.10g}, such as {name_at(int(late[0]))!r}: "
        "the first logged row counts as the start."
    )
