"""Rows that carry an episode id, a step number or both: into episodes, in order of time."""

import numpy as np

from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, counted
from deep_minmax.errors import InputError

_PER_ROW = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "done", "probability")


def put_in_order(
    steps: Steps, episode: Array | None, step: Array | None, closing: Array | None = None
) -> None:
    """Sort the rows and mark episodes' last ones. `closing` rows hold only an episode's final observation."""
    count = len(steps.reward)
    for name in _PER_ROW:
        if (values := getattr(steps, name)) is not None and len(values) != count:
            return  # The shared checks say which.
    if count == 0:
        return
    for name, values in (("episode id", episode), ("step number", step)):
        if values is not None and len(values) != count:
            raise InputError(f"The log has {count:,} rewards but {len(values):,} {name}s. Give one a step.")
        if values is not None and values.dtype.kind == "f":
            missing = np.isnan(values) & ~(closing if values is step and closing is not None else np.False_)
            if missing.any():
                raise InputError(f"Row {missing.argmax() + 1:,} of the data has no {name}. Fill it in.")
    closing = np.zeros(count, bool) if closing is None else closing
    if step is not None:
        step = np.where(closing, np.inf, step)
        if episode is None:
            episode = _episodes_from_steps(step)
    rows = np.arange(count)
    if episode is not None:
        changes = episode[1:] != episode[:-1]
        names = episode[np.append(changes, True)]
        if len(np.unique(names)) < len(names) or (
            step is not None and (~changes & (step[1:] < step[:-1])).any()
        ):
            rows = np.lexsort((closing if step is None else step, episode))
            steps.notes.append(f"The rows were sorted by episode{'' if step is None else ' and step'}.")
    closing = closing[rows]
    before_closing = np.flatnonzero(closing[1:] & ~closing[:-1])
    if episode is not None:
        before_closing = before_closing[episode[rows[before_closing]] == episode[rows[before_closing + 1]]]
    if len(before_closing) < closing.sum():
        stray = np.setdiff1d(np.flatnonzero(closing), before_closing + 1)[0]
        raise InputError(f"Row {rows[stray] + 1:,} of the data has no action and no reward. Fill them in.")
    kept = rows[~closing]
    if len(before_closing):
        steps.closing = (before_closing - np.arange(len(before_closing)), steps.obs[rows[before_closing + 1]])
        steps.notes.append(
            f"{counted(len(before_closing), 'row')} with no action read as a final observation."
        )
    if len(kept) < count or (kept[1:] < kept[:-1]).any():
        if steps.closing is not None and not len(before_closing):
            raise InputError("The rows are out of order and there is one observation too many. Remove it.")
        for name in _PER_ROW:
            if (values := getattr(steps, name)) is not None:
                setattr(steps, name, values[kept])
    if episode is not None:
        episode = episode[kept]
        last = np.append(episode[1:] != episode[:-1], True)
        if step is not None:
            _check_consecutive(step[kept], last, episode)
        if steps.episode_names is None:
            steps.episode_names = [_shown(name) for name in episode[last].tolist()]
        # One id for the whole log, or a running step count, says nothing of episodes that flags don't.
        if last.sum() > 1 or all(flag is None for flag in (steps.terminated, steps.truncated, steps.done)):
            steps.last = last
        else:
            steps.episode_names = None
    elif steps.closing is not None:
        steps.last = np.zeros(len(kept), bool)
        steps.last[steps.closing[0]] = steps.last[-1] = True


def _shown(name: object) -> object:
    return int(name) if isinstance(name, float) and name.is_integer() else name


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


def _check_consecutive(step: Array, last: Array, episode: Array) -> None:
    gaps = np.diff(step)
    inside = ~last[:-1]
    if (twice := inside & (gaps == 0)).any():
        row = twice.argmax()
        raise InputError(
            f"Episode {_shown(episode[row : row + 1].tolist()[0])!r} has step {step[row]:.10g} twice. Remove the "
            "copy, or if ids repeat between runs, give all that name an episode: log.columns.episode=[run,episode]."
        )
    # Steps that count up in ones can show a missing row. Clock times can't.
    if (missing := inside & (gaps > 1)).any() and 2 * np.count_nonzero(inside & (gaps == 1)) >= inside.sum():
        row = missing.argmax()
        raise InputError(
            f"Episode {_shown(episode[row : row + 1].tolist()[0])!r} goes from step {step[row]:.10g} to "
            f"{step[row + 1]:.10g}, so rows are missing. Restore them or remove the episode. "
            "If that column doesn't count steps, set log.columns.step=''."
        )
