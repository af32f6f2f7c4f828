"""The last stage: each step is paired with its successor."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data import continuity
from deep_minmax.data.actions import logged_probabilities, scale_actions, settle_action_space
from deep_minmax.data.checks import fix_for, refuse, unusable
from deep_minmax.data.extra import Extra
from deep_minmax.data.limits import check_memory
from deep_minmax.data.options import LogOptions
from deep_minmax.data.rows import cast
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, counted, lengths_of, step_numbers
from deep_minmax.data.transitions import Transitions


def to_transitions(
    steps: Steps, last: Array, terminated: Array, beyond: Array, options: LogOptions
) -> Transitions:
    """Given the [N] masks of `settle_episodes`."""
    steps.reward = cast(steps.reward, np.float32)
    blanks = " If a blank means 0, set log.blank_rewards=zero." * bool(np.isnan(steps.reward).any())
    refuse(steps, "rewards", steps.reward, unusable(steps.reward), fix_for() + blanks)
    action_space = settle_action_space(steps, options)
    unknown = _find_successors(steps, last, terminated, options) & ~beyond
    if unknown.any():
        steps.notes.append(
            f"{counted(unknown.sum(), 'last step')} dropped: cut off with no next observation or terminal."
        )
    keep = ~(unknown | beyond)
    if not keep.any():
        raise InputError(
            "The log has no transitions: each episode is one step, with no next observation and no terminal. "
            "Add the next observations, or check the episode ids and end flags."
        )
    episode = np.cumsum(last) - last
    steps.probability = logged_probabilities(steps, action_space)
    scale_actions(steps, action_space, options)
    extra = _extra(steps, last, keep)
    if not keep.all():
        steps.take(keep)
        episode, terminated = episode[keep], terminated[keep]
    kept_last = np.append(episode[1:] != episode[:-1], True)
    if (seeds := steps.origin.episode_seeds) is not None:
        seeds = tuple(seeds[i] for i in episode[kept_last]) if len(seeds) == last.sum() else None
    if (table := steps.table) is not None and isinstance(action_space, spaces.Discrete):
        actions = range(action_space.start, action_space.start + action_space.n)
        table = replace(table, action_labels=tuple(steps.action_labels.get(a, a) for a in actions))
    lengths = lengths_of(kept_last)
    assert steps.next_obs is not None
    return Transitions(
        obs=steps.obs,
        action=steps.action,
        reward=steps.reward,
        next_obs=steps.next_obs,
        terminated=terminated,
        episode=np.repeat(np.arange(len(lengths)), lengths),
        step=step_numbers(kept_last),
        observation_space=steps.observation_space,
        action_space=action_space,
        action_probability=steps.probability,
        origin=replace(steps.origin, episode_seeds=seeds),
        notes=steps.notes,
        table=table,
        extra=extra,
    )


def _extra(steps: Steps, last: Array, keep: Array) -> Extra:
    if not steps.extra:
        return Extra()
    row = steps.log_rows()
    next_row = np.where(last, -1, np.roll(row, -1))
    if steps.final_obs is not None and steps.final_row is not None:
        next_row[steps.final_obs[0]] = steps.final_row
    return Extra(steps.extra, row[keep], next_row[keep])


def _find_successors(steps: Steps, last: Array, terminated: Array, options: LogOptions) -> Array:
    """Fill in `steps.next_obs`. Returns the rows that need a next observation and have none."""
    space, unknown = steps.observation_space, last & ~terminated
    if steps.next_obs is None:
        check_memory(steps.obs.nbytes, "The next observations")
        steps.next_obs = np.concatenate([steps.obs[1:], steps.obs[-1:]])
        steps.next_obs[last] = steps.obs[last]
        if steps.final_obs is not None:
            rows, final = steps.final_obs
            bad = unusable(final, space)
            refuse(steps, "final observations", final, bad & ~terminated[rows], fix_for(space), rows)
            steps.next_obs[rows[~bad]] = final[~bad]
            unknown[rows] = False
        return unknown

    bad = unusable(steps.next_obs, space)
    refuse(steps, "next observations", steps.next_obs, bad & ~terminated, fix_for(space))
    if bad.any():
        steps.next_obs = np.where(bad[:, None], steps.obs, steps.next_obs)
        steps.notes.append(
            f"{counted(bad.sum(), 'terminal step')} with no usable next observation: none is needed."
        )
    # A vector environment that resets itself reports the next episode's start as the next observation.
    cuts = np.flatnonzero(unknown[:-1])
    unknown = np.zeros_like(last)
    if options.jumps != "keep" and len(cuts) and np.array_equal(steps.next_obs[cuts], steps.obs[cuts + 1]):
        sizes = continuity.step_sizes(steps.obs, steps.next_obs, ~last)
        if np.median(sizes[cuts]) > continuity.UNUSUAL and not continuity.starts_follow_on(steps.obs, last):
            unknown[cuts] = True
            unknown[-1] = not terminated[-1] and sizes[-1] > 1
            steps.notes.append("At time limits, the logged next observation is the next episode's start.")
    return unknown
