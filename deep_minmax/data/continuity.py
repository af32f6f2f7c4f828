"""Telling an ordinary step from a reset, by the observations alone."""

import numpy as np

from deep_minmax.data.rows import blocks
from deep_minmax.data.spaces import Array

# Sizes of a step, in units of each feature's 95th percentile of change.
UNUSUAL = 3.0
JUMP = 10.0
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
    telling = (middle > 0.005 * large) & (values > 8)
    if telling.any():
        scale = np.divide(1, large, where=telling, out=np.zeros_like(large)).astype(obs.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for block in blocks(obs):
                sizes[block] = (np.abs(next_obs[block] - obs[block]) * scale).max(axis=1)
    return sizes


def follows_on(obs: Array, rows: Array, others: Array) -> bool:
    """Whether the row after each of `rows` lies far nearer to it than `others` do, in most features."""
    rows = _sample(rows, obs)
    here = obs[rows].astype(np.float64)
    near = np.median(np.abs(obs[rows + 1] - here), axis=0)
    far = np.median(np.abs(obs[np.random.default_rng(0).choice(others, len(rows))] - here), axis=0)
    varying = far > 0
    return bool(varying.any() and np.mean(near[varying] < 0.25 * far[varying]) >= 0.5)


def starts_follow_on(obs: Array, last: Array) -> bool:
    """Whether episodes begin where the one before ended: one long trajectory, cut into pieces."""
    ends = np.flatnonzero(last[:-1])
    return len(ends) >= 8 and follows_on(obs, ends, ends + 1)


def breaks(obs: Array, next_obs: Array) -> Array:
    """[N] bool: rows whose next observation isn't the following row's observation."""
    broken = np.zeros(len(obs), bool)
    ahead = obs[1:]
    for block in blocks(ahead):
        rows = block.start + np.flatnonzero((ahead[block] != next_obs[block]).any(axis=1))
        # The two copies may have been rounded differently.
        broken[rows] = ~np.isclose(ahead[rows], next_obs[rows], rtol=2e-7, atol=1e-12).all(axis=1)
    return broken
