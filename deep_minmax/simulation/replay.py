"""Whether a simulator is the one that made a log. Rollouts are a fair reference only if it is."""

from typing import Any

import numpy as np

from deep_minmax.data.transitions import Transitions
from deep_minmax.simulation.environments import EnvSource, as_rows, blaming_environment, episode_seed
from deep_minmax.simulation.episodes import simulating
from deep_minmax.simulation.rollouts import CannotStartThere, start_at
from deep_minmax.simulation.stepping import Start

EPISODES = 32
TOLERANCE = 0.02  # Of a step's size. Rounding in a stored log is far below it.


def disagreement(data: Transitions, env: EnvSource) -> str | None:
    """Replay some episodes' first steps, and say how the outcomes differ from the log's.

    None if they agree, or if there is no telling: the environment is random, or can't start there.
    """
    firsts, seeds = np.flatnonzero(data.step == 0)[:EPISODES], data.origin.episode_seeds
    replays = []
    with simulating(env, 0, workers=1) as simulator, blaming_environment("to replay the log"):
        instance, space = simulator.env, simulator.action_space
        for index, row in enumerate([*firsts, *firsts]):
            fresh, seed = Start(episode_seed(0, index)), None if seeds is None else seeds[data.episode[row]]
            try:
                start_at(simulator, data.obs[row], fresh, seed)  # Leaves the environment in that state.
            except CannotStartThere:
                return None
            action: Any = data.action[row].reshape(space.shape or ()).astype(space.dtype)
            observation, reward, *_ = instance.step(action if action.ndim else action.item())
            replays.append(np.append(as_rows(instance.observation_space, [observation]), np.array(reward)))
    once, again = np.split(np.array(replays), 2)
    # A few episodes could agree by chance in a random environment.
    if len(firsts) < EPISODES // 4 or not np.allclose(once, again, rtol=1e-4, atol=1e-6):
        return None
    going = firsts[~data.terminated[firsts]]
    for name, replayed, logged, before in [
        ("next observations", once[np.isin(firsts, going), :-1], data.next_obs[going], data.obs[going]),
        ("rewards", once[:, -1], data.reward[firsts], 0),
    ]:
        gap, size = np.abs(replayed - logged).sum(), np.abs(logged.astype(float) - before).sum()
        if gap > TOLERANCE * size + 1e-5 * np.abs(logged).sum():
            return (
                f"The simulator gives other {name} than the log for the same states and actions, "
                "so its rollouts measure a different task. Check its settings and version."
            )
    return None
