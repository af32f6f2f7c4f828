"""Where episodes end, and whether each end is a terminal or a cut. One set of rules for every format."""

import numpy as np

from deep_minmax.data import continuity
from deep_minmax.data.options import LogOptions
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, counted, lengths_of, step_numbers
from deep_minmax.errors import InputError


def settle_episodes(steps: Steps, options: LogOptions) -> tuple[Array, Array, Array]:
    """[N] masks: the last row of each episode, the terminal rows, and the rows that follow a terminal."""
    none = np.zeros(len(steps.reward), bool)
    terminated, truncated, done, numbered = (
        none if flag is None else flag for flag in (steps.terminated, steps.truncated, steps.done, steps.last)
    )
    last = numbered.copy() if steps.episodes_are_stored else numbered | truncated | done
    last[-1] = True
    if not steps.episodes_are_stored:
        last |= _terminals_that_reset(steps, terminated, last)
    _mend_ends(steps, last, terminated | done, options)

    if steps.terminated is None:
        ended = (numbered if steps.done is None else done) & ~truncated
        if steps.done is None and options.done != "terminal":
            ended[-1] = False  # Logging may simply have stopped here.
        terminated = ended
    if options.done == "time_limit":
        terminated = _as_cut(steps, terminated, terminated, "as log.done says")
    elif options.time_limit is not None:
        at_limit = step_numbers(last) + 1 >= options.time_limit
        terminated = _as_cut(steps, terminated, at_limit, "as log.time_limit says")
    elif options.done == "auto" and steps.terminated is None and steps.truncated is None:
        terminated = _read_done(steps, last, terminated)
    elif steps.terminated is not None and (both := np.count_nonzero(terminated & truncated)):
        steps.notes.append(f"{counted(both, 'step')} with both end flags read as terminated.")

    beyond = none
    if (terminated & ~last).any():
        before = np.cumsum(terminated) - terminated
        beyond = before > before[np.arange(len(last)) - step_numbers(last)]
        steps.notes.append(
            f"{counted(beyond.sum(), 'step')} dropped: the trajectory ran on after a terminal, with no reset."
        )
    if not steps.episodes_are_stored and not any(
        flag[-1] for flag in (terminated, truncated, done, numbered)
    ):
        steps.notes.append("The last episode has no end flag, and is kept as truncated.")
    return last, terminated, beyond


def shared_limit(lengths: Array) -> int | None:
    """The longest length, if episodes pile up there as they do at a time limit."""
    longest = int(lengths.max())
    at_longest = np.count_nonzero(lengths == longest)
    just_short = np.count_nonzero((lengths < longest) & (lengths >= longest - 3))
    piled_up = at_longest >= (2 if at_longest == len(lengths) else 3) and at_longest > just_short
    return longest if piled_up and longest > 1 else None


def _as_cut(steps: Steps, terminated: Array, cut: Array, reason: str) -> Array:
    if count := np.count_nonzero(terminated & cut):
        steps.notes.append(f"{counted(count, 'episode end')} read as a time limit, {reason}.")
    remaining: Array = terminated & ~cut
    return remaining


def _read_done(steps: Steps, last: Array, ended: Array) -> Array:
    """The terminals among ends that aren't labelled."""
    if not ended.any():
        return ended
    every_length = lengths_of(last)
    lengths = every_length if steps.done is None else every_length[ended[last]]
    longest = int(lengths.max())
    limit = shared_limit(lengths) if longest == every_length.max() else None
    if limit is None and steps.done is None and (every_length[:-1] == longest).all() and len(lengths) > 2:
        limit = shared_limit(every_length[:-1])
    if limit is not None:
        at_limit = np.zeros_like(last)
        at_limit[last] = every_length == limit
        ended = _as_cut(steps, ended, at_limit, f"because all come at step {limit:,} and none later")
    elif steps.done is None or len(lengths) == 1 or np.count_nonzero(lengths == longest) > 1:
        lack = "has no end flags" if steps.done is None else "has one flag for every kind of end"
        raise InputError(
            f"The log {lack}, and its episodes' lengths ({lengths.min():,} to {longest:,} steps) don't show "
            "whether the task ended or a time limit cut it. Say which: log.done=terminal, "
            "log.done=time_limit, or log.time_limit=<steps> if only episodes of that length were cut."
        )
    if ended.any():
        steps.notes.append(
            f"{counted(ended.sum(), 'episode end')} read as terminal, because they come at varying steps. "
            "If they were cut short instead, set log.done=time_limit."
        )
    return ended


def _terminals_that_reset(steps: Steps, terminated: Array, last: Array) -> Array:
    """Antmaze sets `terminals` on every step at the goal, and carries on: those start no episode."""
    inside = terminated & ~last
    repeated = np.flatnonzero(inside[:-1] & terminated[1:])
    starts = np.append(0, np.flatnonzero(last[:-1]) + 1)
    if len(repeated) < max(2, inside.sum() / 4) or not continuity.follows_on(steps.obs, repeated, starts):
        return terminated
    # Real episodes of one step begin like any other, so these must also be unlike the other starts.
    after_run = np.flatnonzero(inside[:-1] & ~terminated[1:])
    if len(starts) == 1 and not (
        len(after_run) and continuity.follows_on(steps.obs, repeated, after_run + 1)
    ):
        return terminated
    rows = np.flatnonzero(inside)
    ahead = steps.obs[rows + 1].astype(np.float64)
    to_start = np.abs(ahead - np.median(steps.obs[starts], axis=0)).sum(axis=1)
    resets = np.zeros_like(last)
    resets[rows] = to_start < np.abs(ahead - steps.obs[rows]).sum(axis=1)
    return resets


def _mend_ends(steps: Steps, last: Array, flagged: Array, options: LogOptions) -> None:
    """Add to `last` the resets that the log leaves out, and move those that it misplaces."""
    unmarked = steps.last is None and steps.truncated is None
    added = np.zeros_like(last)
    reason = "where the observations jump, as log.jumps says"
    if unmarked and options.time_limit is not None:
        added = (step_numbers(last) + 1) % options.time_limit == 0
        reason = "as log.time_limit says"
    elif options.jumps == "keep" or (options.jumps == "auto" and steps.last is not None):
        return
    elif steps.next_obs is not None:
        if unmarked or options.jumps == "cut":
            added = continuity.breaks(steps.obs, steps.next_obs)
            reason = "where a next observation isn't the following row's observation"
    else:
        sizes = np.append(continuity.step_sizes(steps.obs[:-1], steps.obs[1:], ~last[:-1]), np.float32(0))
        if steps.last is None:
            _realign(steps, last, flagged, sizes)
        if options.jumps == "cut":
            added = sizes > continuity.JUMP
        elif unmarked and (limit := _hidden_limit(last, sizes)):
            added = (step_numbers(last) + 1) % limit == 0
            reason = f"because the observations jump every {limit:,} steps, as at a time limit"
    if count := np.count_nonzero(added & ~last):
        steps.notes.append(f"{counted(count, 'unmarked episode end')} added, {reason}.")
        last |= added


def _realign(steps: Steps, last: Array, flagged: Array, sizes: Array) -> None:
    """Move a time limit's mark onto the jump beside it, when nothing jumps at the mark itself."""
    moved = 0
    for offset in (1, -1, 2, -2):
        marks = np.flatnonzero(last[:-1] & ~flagged[:-1] & (sizes[:-1] < continuity.UNUSUAL))
        beside = np.clip(marks + offset, 0, len(last) - 1)
        wrong = (sizes[beside] > continuity.JUMP) & ~last[beside]
        last[marks[wrong]], last[beside[wrong]] = False, True
        moved += np.count_nonzero(wrong)
    if moved:
        steps.notes.append(f"{counted(moved, 'timeout')} moved by a row or two, to where the reset is.")


def _hidden_limit(last: Array, sizes: Array) -> int | None:
    """The period at which observations jump, in a log that doesn't mark its time limits."""
    ends = last | (sizes > continuity.UNUSUAL)
    gaps, counts = np.unique(lengths_of(ends)[~last[ends]], return_counts=True)
    length = step_numbers(last) + 1
    # Weighted by the rows they span: short gaps between bursts of real motion are many, and cover little.
    for gap in np.sort(gaps[np.argsort(-gaps * counts)[:5]]):
        due = sizes[(length % gap == 0) & ~last]
        if gap >= 5 and len(due) >= 2 and np.mean(due > continuity.UNUSUAL) > 0.6:
            return int(gap)
    return None
