"""Telling an ordinary step from a reset, by the observations alone."""

import numpy as np

from deep_minmax.data.rows import blocks, thinned
from deep_minmax.data.spaces import Array

# Sizes of a step, in units of each feature's 95th percentile of change.
UNUSUAL = 3.0
JUMP = 10.0
_NEAR = 0.3  # As a share of the distance between unrelated rows.
_SAMPLE_VALUES = 2**20


def _sample(indices: Array, obs: Array) -> Array:
    """Random rather than evenly spaced, which could fall in step with the episodes."""
    count = max(64, min(8192, _SAMPLE_VALUES // obs.shape[1]))
    return indices if len(indices) <= count else np.random.default_rng(0).choice(indices, count)


def step_sizes(obs: Array, next_obs: Array, ordinary: Array) -> Array:
    """Each row's largest change in any feature, against the changes on the `ordinary` rows. [N] float32.

    Features that seldom move, or move among a few values, say nothing: any change of theirs looks large.
    """
    sizes = np.zeros(len(obs), np.float32)
    rows = _sample(np.flatnonzero(ordinary), obs)
    if len(rows) < 20 or obs.dtype == np.uint8:
        return sizes
    sample = obs[rows]
    middle, large = np.quantile(np.abs(next_obs[rows] - sample), [0.25, 0.95], axis=0)
    values = 1 + np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0), axis=0)
    # Contact forces rest near zero and then spike, so their large changes dwarf their usual ones.
    telling = (middle > 0.005 * large) & (values > 8) & ~_tick(sample, next_obs[rows])
    if telling.any():
        scale = np.divide(1, large, where=telling, out=np.zeros_like(large)).astype(obs.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for block in blocks(obs):
                sizes[block] = (np.abs(next_obs[block] - obs[block]) * scale).max(axis=1)
    return sizes


def smooth_scale(obs: Array, ordinary: Array) -> Array:
    """[D]: one over the spread of each feature that moves smoothly, as a position does. Otherwise 0."""
    rows = _sample(np.flatnonzero(ordinary[:-1]), obs)
    if len(rows) < 20:
        return np.zeros(obs.shape[1])
    here = obs[rows].astype(np.float64)
    step = np.abs(obs[rows + 1] - here).mean(axis=0)
    spread = np.abs(np.random.default_rng(0).permutation(here) - here).mean(axis=0)
    scale: Array = np.divide(1, spread, where=step < _NEAR * spread, out=np.zeros_like(spread))
    return scale


def clocks(obs: Array, ordinary: Array) -> Array:
    """[D] bool: features that go up by a fixed amount and wrap round, as the hour of the day does."""
    rows = _sample(np.flatnonzero(ordinary[:-1]), obs)
    if len(rows) < 20:
        return np.zeros(obs.shape[1], bool)
    return _tick(obs[rows], obs[rows + 1])


def _tick(here: Array, ahead: Array) -> Array:
    change = ahead.astype(np.float64) - here
    tick = change.max(axis=0)
    ticks = np.isclose(change, tick, rtol=1e-2, atol=0)
    # Between its ticks a slow clock stands still. Its wrap is a fall of several ticks.
    wraps = change < -2 * tick
    found: Array = (tick > 0) & (ticks | wraps | (change == 0)).all(axis=0) & wraps.any(axis=0)
    return found


def follows_on(obs: Array, rows: Array, others: Array, ordinary: Array) -> bool:
    return share_following_on(obs, rows, others, ordinary) >= 0.5


def share_following_on(obs: Array, rows: Array, others: Array, ordinary: Array) -> float:
    """The share of smooth features in which each of `rows` is far nearer to its next row than to `others`."""
    rows = _sample(rows, obs)
    here = obs[rows].astype(np.float64)
    near = np.median(np.abs(obs[rows + 1] - here), axis=0)
    far = np.median(np.abs(obs[np.random.default_rng(0).choice(others, len(rows))] - here), axis=0)
    telling = (smooth_scale(obs, ordinary) > 0) & (far > 0)
    return float(np.mean(near[telling] < _NEAR * far[telling])) if telling.any() else 0.0


def starts_follow_on(obs: Array, last: Array) -> bool:
    """Whether episodes begin where the one before ended: one long trajectory, cut into pieces."""
    ends = np.flatnonzero(last[:-1])
    if len(ends) < 8 or not len(rows := _sample(np.flatnonzero(~last[:-1]), obs)):
        return False
    # A patient's age never moves, and is near the next patient's if the table is sorted by it.
    moves = (obs[rows] != obs[rows + 1]).any(axis=0)
    return bool(moves.any()) and follows_on(obs if moves.all() else obs[:, moves], ends, ends + 1, ~last)


def stays_away(obs: Array, rows: Array, starts: Array, ordinary: Array) -> Array:
    """For each of `rows`, whether the row after it is close by, and not back at the `starts`."""
    scale = smooth_scale(obs, ordinary)
    smooth = np.flatnonzero(scale)
    if not len(smooth):
        return np.zeros(len(rows), bool)
    here, ahead, start = (obs[np.ix_(at, smooth)] * scale[smooth] for at in (rows, rows + 1, starts))
    to_start = np.abs(ahead - np.median(start, axis=0)).mean(axis=1)
    stays: Array = (to_start > _NEAR) & (np.abs(ahead - here).mean(axis=1) < _NEAR * to_start)
    return stays


def returns_to_start(obs: Array, rows: Array) -> bool:
    """Whether nearly all of `rows` step from far away to beside the log's first observation.

    Landing on it exactly doesn't count: a finite task does that without a reset.
    """
    if len(rows) < 3:
        return False
    rows = _sample(rows, obs)
    spread = thinned(obs, 2003).std(axis=0, dtype=np.float64)
    scale = np.divide(1, spread, where=spread > 0, out=np.zeros_like(spread))
    before, after = (np.abs(obs[at] - obs[0].astype(np.float64)) * scale for at in (rows, rows + 1))
    lands = (after.sum(axis=1) < _NEAR * before.sum(axis=1)) & (before.mean(axis=1) > _NEAR)
    return bool(np.mean(lands & ((after > 0).mean(axis=1) > 0.5)) > 0.75)


def breaks(obs: Array, next_obs: Array) -> Array:
    """[N] bool: rows whose next observation isn't the following row's observation."""
    broken = np.zeros(len(obs), bool)
    ahead = obs[1:]
    for block in blocks(ahead):
        rows = block.start + np.flatnonzero((ahead[block] != next_obs[block]).any(axis=1))
        # The two copies may have been rounded differently.
        broken[rows] = ~np.isclose(ahead[rows], next_obs[rows], rtol=2e-7, atol=1e-12).all(axis=1)
    return broken
