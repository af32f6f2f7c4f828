"""The parts of each logged episode's discounted return."""

import math

import numpy as np

from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions


def rewards_with_tails(data: Transitions, gamma: float, horizon: int | None) -> tuple[Array, Array]:
    """Each row's discounted reward, and on the last row of an episode that a time limit cut, what would
    have followed: the episode is continued at the mean reward of its second half. [N] each."""
    lengths = np.bincount(data.episode)
    earned = data.reward * gamma ** data.step.astype(float) * (data.step < (horizon or math.inf))
    last, tails = lengths.cumsum() - 1, np.zeros(len(data))
    cut = ~data.terminated[last]
    if cut.any():
        late = data.step >= lengths[data.episode] // 2
        late_reward = np.bincount(data.episode, data.reward * late) / np.bincount(data.episode, late)
        going_on = gamma * (1 - data.terminated[data.step >= np.median(lengths[cut]) // 2].mean())
        left = np.maximum((horizon or math.inf) - lengths, 0)
        steps = left if going_on == 1 else (1 - going_on**left) / (1 - going_on)
        tails[last] = cut * gamma ** lengths.astype(float) * late_reward * steps
    return earned, tails
