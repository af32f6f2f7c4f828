"""A description of a log, and of what looks wrong in it."""

import hashlib
from typing import Any

import numpy as np
from gymnasium import spaces

from deep_minmax.data import continuity
from deep_minmax.data.episodes import shared_limit
from deep_minmax.data.rows import blocks
from deep_minmax.data.spaces import Array, Space, width
from deep_minmax.data.steps import counted, lengths_of
from deep_minmax.data.transitions import Transitions

FEW_EPISODES = 10
_OTHER_STARTS = "Take start states from the environment (starts=env), or give your own."


def summarize(data: Transitions) -> dict[str, Any]:
    """Sizes, spaces, returns, how episodes end, what the reader inferred, and warnings. Fit for JSON."""
    last = data.is_last
    lengths = lengths_of(last)
    terminated = int(data.terminated[last].sum())
    broken = continuity.breaks(data.obs, data.next_obs) & ~last
    start_warning = _start_warning(data, last, broken)
    warnings = [
        _jump_warning(data, last, broken),
        _time_limit_warning(data, last, lengths),
        start_warning,
        *_action_warnings(data),
    ]
    if data.n_episodes < FEW_EPISODES:
        warnings.append(f"The log has only {counted(data.n_episodes, 'episode')}, so intervals will be wide.")
    if not data.reward.any():
        warnings.append("Every reward is 0, so every policy's value is 0. Check the reward column.")
    return {
        "source": data.origin.source,
        "format": data.origin.format,
        "environment": (data.origin.env_spec or {}).get("id"),
        "transitions": len(data),
        "episodes": data.n_episodes,
        "observation_space": describe(data.observation_space),
        "observation_size": width(data.observation_space),
        "action_space": describe(data.action_space),
        "episode_length": _spread(lengths),
        "return": _spread(np.bincount(data.episode, data.reward)),
        "reward": _spread(data.reward),
        "terminated": terminated,
        "truncated": data.n_episodes - terminated,
        "starts_are_resets": start_warning is None,
        "has_probabilities": data.action_probability is not None,
        "notes": list(data.notes),
        "warnings": [warning for warning in warnings if warning],
        "fingerprint": fingerprint(data),
    }


def fingerprint(data: Transitions) -> str:
    """A hash of the transitions, the same whichever format they came from."""
    digest = hashlib.sha256(repr((data.obs.shape, data.action.shape)).encode())
    arrays = (data.obs, data.action, data.reward, data.terminated, data.step, data.action_probability)
    for values in arrays:
        if values is not None:
            digest.update(np.ascontiguousarray(values).data)
    for block in blocks(data.next_obs):
        # After a terminal, formats differ in what they keep.
        digest.update(data.next_obs[block][~data.terminated[block]].tobytes())
    return digest.hexdigest()[:16]


def describe(space: Space) -> str:
    """A space in one line. Gymnasium's own text lists every bound."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {describe(child)}' for key, child in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(describe(child) for child in space)})"
    if isinstance(space, spaces.Box):
        bounds = f" in [{space.low.min():g}, {space.high.max():g}]" if space.is_bounded() else ""
        return f"Box({' × '.join(map(str, space.shape)) or 1}){bounds}"
    return str(space)


def _spread(values: Array) -> dict[str, float]:
    return {
        "mean": float(values.mean(dtype=np.float64)),
        "min": values.min().item(),
        "max": values.max().item(),
    }


def _first(data: Transitions, rows: Array) -> str:
    return f"first in episode {data.episode[rows.argmax()]}, step {data.step[rows.argmax()]}"


def _jump_warning(data: Transitions, last: Array, broken: Array) -> str | None:
    sizes = continuity.step_sizes(data.obs, data.next_obs, ~last)
    jumps = broken | ((sizes > continuity.JUMP) & ~data.terminated)
    if not jumps.any():
        return None
    return (
        f"The observations jump inside an episode at {counted(jumps.sum(), 'step')} ({_first(data, jumps)}). "
        "If these are unmarked resets, set log.jumps=cut, or give log.time_limit."
    )


def _time_limit_warning(data: Transitions, last: Array, lengths: Array) -> str | None:
    ended = lengths[data.terminated[last]]
    limit = shared_limit(ended) if len(ended) else None
    if limit is None or limit < lengths.max():
        return None
    return (
        f"The terminals of {counted((ended == limit).sum(), 'episode')} come at step {limit:,}, which none "
        f"outlasts. If that is a time limit, the values will be wrong: set log.time_limit={limit}."
    )


def _start_warning(data: Transitions, last: Array, broken: Array) -> str | None:
    ends = np.flatnonzero(last[:-1])
    cuts = ends[~data.terminated[ends]]
    # With few episodes only an exact match tells, and only where states don't recur by chance.
    exact = (
        0 < len(cuts) == len(ends) < FEW_EPISODES
        and np.array_equal(data.next_obs[cuts], data.obs[cuts + 1])
        and not (data.obs[cuts + 1] == data.obs[0]).all(axis=1).any()
        and bool((data.obs[cuts + 1] % 1).any())
    )
    if exact or continuity.starts_follow_on(data.obs, last):
        return f"Episodes start where the one before ended, so their starts are not resets. {_OTHER_STARTS}"
    if 2 * (broken.sum() + len(cuts)) > len(data) > FEW_EPISODES:
        return f"The rows don't form trajectories, so episodes' starts may not be resets. {_OTHER_STARTS}"
    return None


def _action_warnings(data: Transitions) -> list[str]:
    space = data.action_space
    if isinstance(space, spaces.Discrete):
        unused = np.flatnonzero(np.bincount(data.action - space.start, minlength=int(space.n)) == 0)
        if not len(unused):
            return []
        return [
            f"The log never takes {len(unused):,} of the {space.n:,} actions "
            f"(such as {unused[0] + space.start}), so it can't show what a policy that takes them is worth."
        ]
    low, high = space.low.reshape(-1), space.high.reshape(-1)
    slack = 1e-5 * np.where(np.isfinite(high - low), high - low, 1)
    outside = np.zeros(len(data), bool)
    for block in blocks(data.action):
        actions = data.action[block]
        outside[block] = ((actions < low - slack) | (actions > high + slack)).any(axis=1)
    if not outside.any():
        return []
    return [
        f"Actions are out of the bounds of {describe(space)} at {counted(outside.sum(), 'step')} "
        f"({_first(data, outside)}). They are kept as logged; the environment may have clipped them."
    ]
