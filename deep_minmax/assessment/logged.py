"""The logging policy's value, from the log's own returns."""

import math

import numpy as np

from deep_minmax.data.returns import rewards_with_tails
from deep_minmax.data.transitions import Transitions
from deep_minmax.results.result import Measured

TAIL_DOUBT = 0.25  # The standard error of what was extrapolated past time limits, as a share of it.


def logged_value(data: Transitions, gamma: float, horizon: int | None) -> Measured:
    earned, tails = rewards_with_tails(data, gamma, horizon)
    returns = np.bincount(data.episode, earned + tails)
    noise = returns.std(ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else math.nan
    doubt = TAIL_DOUBT * tails.sum() / len(returns)
    if doubt and not data.terminated.any():  # Then only rewards can differ later, and a constant part won't.
        doubt *= min(1, data.reward.std() / np.abs(data.reward).mean())
    return Measured(float(returns.mean()), math.hypot(noise, doubt), len(returns))
