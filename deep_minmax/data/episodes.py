"""The third stage: where episodes end, and whether each end is a terminal or a cut."""

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data import continuity
from deep_minmax.data.options import LogOptions
from deep_minmax.data.rows import thinned
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, counted, lengths_of, step_numbers

_SEARCHED_ROWS = 200_000
_UNFLAGGED = "The last episode has no end flag, and is kept as truncated."


def settle_episodes(steps: Steps, options: LogOptions) -> tuple[Array, Array, Array]:
    """[N] masks: the last row of each episode, the terminal rows, and the rows that follow a terminal."""
    none = np.zeros(len(steps), bool)
    if is_one_step(steps, options):
        steps.notes.append(
            "The log has no episode ids, end flags or next observations, so each row is one decision. "
            "If the rows are one trajectory, set log.done=time_limit."
        )
        return ~none, ~none, none
    if not _marks_ends(steps) and options.done == "auto" and options.time_limit is None:
        raise InputError(
            "The log doesn't say where episodes end. Add `terminals` and `timeouts`, `done` or episode ids, "
            "or name the one it has, as in log.columns.done=<name> or log.columns.episode=<name>. "
            "If no episode terminates, set log.done=time_limit."
        )
    terminated, truncated, done, numbered = (
        none if flag is None else flag for flag in (steps.terminated, steps.truncated, steps.done, steps.last)
    )
    last = numbered.copy() if steps.episodes_are_stored else numbered | truncated | done
    last[-1] = True
    if not steps.episodes_are_stored:
        last |= _terminals_that_reset(steps, terminated, last)
    _mend_ends(steps, last, terminated | done, options)

    if steps.terminated is None:
        terminated = (numbered if steps.done is None else done) & ~truncated
        if not _marks_ends(steps) and options.done == "terminal":
            terminated = last.copy()
        if steps.done is None and steps.truncated is not None and options.done == "auto":
            terminated[-1] = False  # Logging may simply have stopped here.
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
    is_flagged = terminated[-1] or truncated[-1] or done[-1] or numbered[-1]
    if not (is_flagged or steps.episodes_are_stored):
        steps.notes.append(_UNFLAGGED)
    return last, terminated, beyond


def _marks_ends(steps: Steps) -> bool:
    return any(getattr(steps, name) is not None for name in (*FLAGS, "last"))


def is_one_step(steps: Steps, options: LogOptions) -> bool:
    """Whether neither the log nor the options speak of what follows a row."""
    goes_on = steps.next_obs is not None or steps.final_obs is not None
    return not (_marks_ends(steps) or goes_on or options.done == "time_limit" or options.time_limit)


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
    every_length = lengths_of(last)
    if steps.done is None and (len(every_length) == 1 or every_length[-1] < every_length.max()):
        ended[-1] = False  # Logging may simply have stopped here.
        steps.notes.append(_UNFLAGGED)
    if not ended.any():
        return ended
    lengths = every_length[ended[last]]
    longest = int(lengths.max())
    at_longest = np.count_nonzero(lengths == longest)
    lack = "has no end flags" if steps.done is None else "has one flag for every kind of end"
    if longest == every_length.max() and shared_limit(lengths):
        raise InputError(
            f"The log {lack}, and {at_longest:,} of its {len(every_length):,} episodes end at step "
            f"{longest:,}, which none outlasts. If the task ends there, as a course of fixed length does, "
            f"set log.done=terminal. If a time limit cut them, set log.time_limit={longest}."
        )
    if steps.done is None or len(lengths) == 1 or at_longest > 1:
        raise InputError(
            f"The log {lack}, and episodes' lengths ({every_length.min():,} to {every_length.max():,} "
            "steps) don't show whether the task ended or a time limit cut it. Say which: log.done=terminal, "
            "log.done=time_limit, or log.time_limit=<steps> if only episodes of that length were cut."
        )
    steps.notes.append(
        f"{counted(len(lengths), 'episode end')} read as terminal, coming at varying steps. "
        "If these episodes were cut short instead, set log.done=time_limit."
    )
    return ended


def _terminals_that_reset(steps: Steps, terminated: Array, last: Array) -> Array:
    """Antmaze sets `terminals` on every step at the goal, and carries on: those start no episode."""
    rows = np.flatnonzero(terminated & ~last)
    repeated = terminated[rows + 1]
    if repeated.sum() < max(2, len(rows) / 4):
        return terminated
    starts = np.flatnonzero(np.roll(last, 1))
    stays = continuity.stays_away(steps.obs, rows, starts, ~(terminated | last))
    if stays[repeated].mean() < 0.75:  # Then these are real episodes of one step.
        return terminated
    resets = np.zeros_like(last)
    if not stays[~repeated].any() or len(starts) == 1:  # Otherwise only the timeouts reset.
        resets[rows] = ~stays & ~repeated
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
        clocks = continuity.clocks(steps.obs, ~last)
        obs = steps.obs[:, ~clocks] if clocks.any() and not clocks.all() else steps.obs
        sizes = np.append(continuity.step_sizes(obs[:-1], obs[1:], ~last[:-1]), np.float32(0))
        if steps.last is None:
            _realign(steps, obs, last, flagged, sizes)
        if options.jumps == "cut":
            added = sizes > continuity.JUMP
        elif unmarked and not clocks.all() and (limit := _hidden_limit(obs, last, sizes)):
            due = np.flatnonzero(((step_numbers(last) + 1) % limit == 0) & ~last)
            if clocks.any() or continuity.share_following_on(obs, due, np.arange(len(last)), ~last) > 0.25:
                raise InputError(
                    f"Some of the observations jump every {limit:,} steps, where the log marks no end. If "
                    f"those are resets, set log.time_limit={limit}. If not, set log.jumps=keep."
                )
            added = (step_numbers(last) + 1) % limit == 0
            reason = f"because the observations jump every {limit:,} steps (log.jumps=keep prevents this)"
    if count := np.count_nonzero(added & ~last):
        steps.notes.append(f"{counted(count, 'unmarked episode end')} added, {reason}.")
        last |= added


def _realign(steps: Steps, obs: Array, last: Array, flagged: Array, sizes: Array) -> None:
    """Move time limits' marks to where the resets are, when nothing jumps at the marks themselves."""
    marks = np.flatnonzero(last[:-1] & ~flagged[:-1])
    calm = marks[sizes[marks] < continuity.UNUSUAL]
    if not len(calm):
        return
    before, every_row = last.copy(), np.arange(len(last))
    jumps = np.flatnonzero((sizes > continuity.JUMP) & ~last)
    all_wrong = len(calm) == len(marks) > 2 and continuity.follows_on(obs, marks, every_row, ~last)
    for offset in (1, -1, 2, -2):
        beside = np.clip(calm + offset, 0, len(last) - 2)
        wrong = (sizes[beside] > continuity.JUMP) & ~last[beside] & last[calm]
        last[calm[wrong]], last[beside[wrong]] = False, True
        beside = np.clip(marks + offset, 0, len(last) - 2)
        if continuity.returns_to_start(obs, beside) or (
            all_wrong and _are_resets(obs, beside, before, sizes)
        ):
            last[marks], last[beside] = False, True
    if all_wrong and abs(len(jumps) - len(marks)) <= 1 + len(marks) / 10 and not last[jumps].all():
        last[:] = before  # The marks drift further from the resets with each episode.
        last[marks], last[jumps] = False, True
    if moved := np.count_nonzero(before & ~last):
        steps.notes.append(f"{counted(moved, 'timeout')} moved to where the observations show the reset.")


def _hidden_limit(obs: Array, last: Array, sizes: Array) -> int | None:
    """The period at which observations jump, in a log that doesn't mark its time limits."""
    last, sizes = np.append(last[:_SEARCHED_ROWS][:-1], True), sizes[:_SEARCHED_ROWS]
    ends = last | (sizes > continuity.UNUSUAL)
    gaps, counts = np.unique(lengths_of(ends)[~last[ends]], return_counts=True)
    # A reset that happens to be small goes unseen, so a gap may be several periods.
    spans = [*gaps[np.argsort(-gaps * counts)[:5]].tolist(), int(lengths_of(last).max())]
    length = step_numbers(last) + 1
    for period in sorted({period for span in spans for period in range(5, span + 1) if span % period == 0}):
        due = np.flatnonzero((length % period == 0) & ~last)
        if continuity.returns_to_start(obs, due) or _are_resets(obs, due, last, sizes):
            return period
    return None


def _are_resets(obs: Array, rows: Array, last: Array, sizes: Array) -> bool:
    """Whether most of these rows make an unusually large step. Many rows need show it less clearly."""
    large = continuity.UNUSUAL
    if len(rows) >= 5:
        large = min(large, float(np.quantile(thinned(sizes, 10_007), 0.95)))
    if len(rows) < 2 or np.mean(sizes[rows] > large) < 0.7:
        return False
    # An impact can come at the same step of every episode too, but it leaves positions where they were.
    ordinary = ~last
    ordinary[rows] = False
    smooth = continuity.smooth_scale(obs, ordinary).any()
    return bool(smooth) and not continuity.follows_on(obs, rows, np.arange(len(last)), ordinary)
