"""The second stage: rows and cells that only fill a place in the table are told from steps.

Many logs give an episode of T steps T + 1 rows, so that its final observation has one. That row is the last.
The spare action and reward are on it too (RLDS), or on the first row (Dreamer, TD-MPC2).
"""

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data import continuity
from deep_minmax.data.options import LogOptions
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, counted

_UNLIKELY = 1e-6
_LARGE_STEP = 1.5  # In the units of `continuity.step_sizes`.
_NO_ACTION_WORDS = ("none", "no action", "-", "-1", "na", "n/a", "null", "nan")
_WHICH = (
    "Say what the rows are: log.rows=steps if each is a step, log.rows=final if an episode's last row is "
    "only its final observation, or log.rows=arrival if a row holds the action and reward that led to it."
)


def remove_fillers(steps: Steps, options: LogOptions) -> None:
    """Leave one row a step, with the final observations in `steps.final_obs`."""
    if steps.episodes_are_stored or steps.final_obs is not None:
        return
    idle = steps.without_action() | _marked_idle(steps, options)
    flagged = steps.flagged()
    if steps.last is None and idle[0] and np.isnan(steps.reward[0]):
        steps.last = np.roll(idle & np.isnan(steps.reward), -1)
    elif steps.last is None and idle.any():
        final = idle & (np.isnan(steps.reward) | flagged | np.roll(flagged, 1))
        steps.last = np.append(final[:-1], True) if final.any() else None
    last = np.append((flagged if steps.last is None else steps.last)[:-1], True)
    first = np.roll(last, 1) if steps.first is None else steps.first == 1
    layout = options.rows if options.rows != "auto" else _layout(steps, first, last, idle)

    if layout == "arrival":
        _move_up(steps, "action", "reward", "probability")
        steps.notes.append("Each row is read as holding the action and reward that led to its observation.")
        _take_out(steps, last)
    elif layout == "final":
        _take_out(steps, last)
    elif layout == "idle" or idle.any():
        final = last if layout == "idle" else idle
        if (stray := final & ~last).any():
            row = int(stray.argmax())
            shown = f"{steps.action[row].flat[0]:g}".replace("nan", "NaN")
            raise InputError(
                f"The log's actions hold {shown} at {steps.place(row)}, which is no action. Fill it in, or "
                "delete the row if it isn't a step. Only an episode's final observation may stand alone."
            )
        _credit_final_rewards(steps, first, final)
        _take_out(steps, final)
    elif options.rows != "steps" and (resets := _autoreset_rows(steps, flagged, layout == "autoreset")).any():
        _take_out(steps, resets, are_resets=True)


def fill_rewards(steps: Steps, last: Array, terminated: Array, options: LogOptions) -> None:
    """Read blank rewards as 0 where the log records only an outcome, on each episode's last row."""
    blank = np.isnan(steps.reward)
    outcome_only = (
        blank[~last].all() and not (blank & terminated).any() and not blank.all() and not last.all()
    )
    if blank.any() and (outcome_only or options.blank_rewards == "zero"):
        steps.reward = np.where(blank, 0, steps.reward)
        steps.notes.append(f"{counted(blank.sum(), 'blank reward')} read as 0.")


def _marked_idle(steps: Steps, options: LogOptions) -> Array:
    """[N] bool: the rows whose action is a mark for "none", such as -1."""
    none = np.zeros(len(steps), bool)
    if options.no_action is not None:
        try:
            marked: Array = (steps.action == float(options.no_action)).reshape(len(steps), -1).all(axis=1)
        except (TypeError, ValueError):  # A word, which the table's reader has taken out.
            return none
        return none if steps.action_labels else marked
    last = steps.flagged() if steps.last is None else steps.last
    if options.rows != "auto" or steps.action.size != len(steps) or last.all() or last.sum() < 2:
        return none
    action = steps.action.reshape(-1)
    values, counts = np.unique(action[last], return_counts=True)
    mark, others = values[counts.argmax()], action[~last].astype(np.float64)
    if mark % 1 or (others == mark).any() or counts.max() < max(2, last.sum() / 10):
        return none
    label = steps.action_labels.get(int(mark), f"{mark:g}")
    is_apart = mark < 0 <= others.min() or mark > 2 * abs(others).max() + 8
    if not (str(label).lower() in _NO_ACTION_WORDS if steps.action_labels else is_apart):
        return none
    if counts.max() == last.sum() and not steps.action_labels and _is_blank(steps.reward[last]).all():
        steps.notes.append(f"The action {label}, on every episode's last row and no other, is read as none.")
        return last
    raise InputError(
        f"The action {label} occurs only on episodes' last rows. If it stands for no action, set "
        f"log.no_action={label}. If it is a real one, set log.rows=steps."
    )


def _is_blank(values: Array) -> Array:
    blank: Array = ((values == 0) | np.isnan(values)).reshape(len(values), -1).all(axis=1)
    return blank


def _layout(steps: Steps, first: Array, last: Array, idle: Array) -> str:
    """One of `log.rows`, or "idle" where the last rows have no action but may have a reward."""
    has_ends = steps.last is not None or steps.flagged().any()
    if has_ends and not (first <= last).all() and (idle & _is_blank(steps.reward))[first].all():
        return "arrival"
    if idle.any() or steps.next_obs is not None or (first <= last).all():
        return "steps"
    no_action, no_reward = _is_blank(steps.action), _is_blank(steps.reward)
    spare = no_action & no_reward
    if steps.first is not None:  # These formats always have the spare row.
        ended = last & steps.flagged() if steps.flagged().any() else last
        arrives, departs = spare[first].all(), no_action[ended].all()
        if arrives != departs and (arrives or no_reward[ended].all() or no_reward[first].all()):
            return "arrival" if arrives else "idle"
        raise InputError(f"The log has `is_first`, as RLDS's and Dreamer's have, which differ. {_WHICH}")
    # Zeros may be fillers, or what the logging policy really did.
    middle = ~first & ~last
    for rows, which in ((first, "first"), (last, "last")):
        always = middle.any() and rows.sum() > 2 and spare[rows].all() and not steps.action_labels
        if always and spare[middle].mean() ** rows.sum() < _UNLIKELY:
            raise InputError(f"Every episode's {which} row has an action and a reward of 0. {_WHICH}")
    return "steps"


def _move_up(steps: Steps, *names: str) -> None:
    for name in names:
        if (values := getattr(steps, name)) is not None:
            setattr(steps, name, np.roll(values, -1, axis=0))


def _credit_final_rewards(steps: Steps, first: Array, final: Array) -> None:
    """A reward beside a final observation was earned by the step before."""
    given = final & ~np.isnan(steps.reward) & ~first
    if not given.any():
        return
    earned = steps.reward[given].any()
    if earned and _is_blank(steps.reward[first]).all() and given.sum() == (final & ~first).sum():
        _move_up(steps, "reward")
        steps.notes.append("Each reward is read as earned by the action on the row before.")
        return
    rows, reward = np.flatnonzero(given), steps.reward.copy()
    # A 0 there fills no blank in a log that otherwise has every reward.
    if earned or np.isnan(reward[~final]).all():
        reward[rows - 1] = np.nan_to_num(reward[rows - 1]) + reward[rows]
        steps.reward = reward
        steps.notes.append(
            f"{counted(len(rows), 'reward')} beside a final observation added to the step before."
        )


def _take_out(steps: Steps, final: Array, are_resets: bool = False) -> None:
    """Take these rows out. Each holds the observation that follows the row before, and may hold its flags."""
    if final.all():
        raise InputError("No row of the log has an action and a row to follow it. Check the actions and ids.")
    rows = np.flatnonzero(final)
    follows = (rows > 0) & ~final[rows - 1]
    if steps.last is not None and not are_resets:
        follows &= ~steps.last[rows - 1]  # Otherwise the row is an episode of no steps.
    rows = rows[follows]
    for name in (*FLAGS, "last"):
        if (flag := getattr(steps, name)) is not None:
            flag = np.where(np.isnan(flag) & (final | np.roll(final, 1)), False, flag)
            flag[rows - 1] = np.maximum(flag[rows - 1], flag[rows])
            setattr(steps, name, flag)
    steps.final_obs = ((np.cumsum(~final) - 1)[rows], steps.obs[rows])
    steps.final_row = steps.log_rows()[rows]
    what = (
        "dropped that only reset the environment" if are_resets else "read as an episode's final observation"
    )
    steps.notes.append(f"{counted(final.sum(), 'row')} {what}.")
    if not follows.all():
        steps.episode_names = None
        steps.notes.append(f"{counted((~follows).sum(), 'episode')} with no steps dropped.")
    steps.take(np.flatnonzero(~final))


def _autoreset_rows(steps: Steps, flagged: Array, declared: bool) -> Array:
    """[N] bool. After an end, a vector environment takes one step that ignores its action and only resets."""
    none, found = np.zeros((2, len(steps)), bool)
    obs, after = steps.obs, np.flatnonzero(flagged[:-1]) + 1
    fits = (steps.reward[after] == 0) & ~flagged[after]
    if steps.next_obs is not None:
        fits &= (obs[after] == steps.next_obs[after - 1]).all(axis=1)
    rows = after[fits]
    found[rows] = True
    if declared:
        return found
    # A true start would be like the log's first row. Several environments' rows may be joined end to end.
    if len(rows) < max(3, 0.95 * len(after)) or (obs[rows] == obs[0]).all(axis=1).any():
        return none
    usual = np.mean(steps.reward[~found] == 0)
    earns_less = steps.reward[0] != 0 and usual < 0.5 and usual ** len(rows) < _UNLIKELY
    following = np.roll(obs, -1, axis=0) if steps.next_obs is None else steps.next_obs
    sizes = continuity.step_sizes(obs, following, ~(flagged | found))
    jumps_at_end, jumps_after = (np.median(sizes[at]) > _LARGE_STEP for at in (rows - 1, rows))
    if not jumps_at_end and (earns_less or (jumps_after and steps.next_obs is not None)):
        return found
    only_cuts = steps.truncated is not None and steps.truncated[rows - 1].all()
    if steps.next_obs is None:  # Timeouts alone are moved to the resets later, which comes to the same.
        in_doubt = earns_less or (jumps_after and not jumps_at_end and not only_cuts)
    else:  # One trajectory that is cut into pieces also goes on from each end.
        in_doubt = earns_less or not (jumps_at_end or (only_cuts and sizes.any()))
    if not in_doubt:
        return none
    raise InputError(
        "After each end, the log has a row that earns 0 and seems to hold the final observation. If those "
        "only reset a vector environment, set log.rows=autoreset. If they are steps, set log.rows=steps."
    )
