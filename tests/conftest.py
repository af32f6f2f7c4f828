from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from deep_minmax.simulation.finite import FiniteMDP


@pytest.fixture(scope="session")
def shared():
    """A folder of public agents and logs beside the checkout. They are too large to commit."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "agents").is_dir():
        pytest.skip("the public agents and logs are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def finite():
    """A log of a finite MDP with random transitions, a terminal and negative rewards, and two policies."""
    mdp = FiniteMDP.random(6, 2, terminals=1, rewards=(-1, 2), seed=2)
    policies = {"first": mdp.random_policy(1), "second": mdp.random_policy(2)}
    return SimpleNamespace(
        mdp=mdp,
        policies=policies,
        log=mdp.sample(mdp.uniform_policy(), 1500, 30),
        truths=lambda gamma, horizon=None: [mdp.value(each, gamma, horizon) for each in policies.values()],
    )


@pytest.fixture(scope="session")
def drift():
    """s′ = s/2 + a + noise, and r = s′. Always taking the action c from s = 0 is worth c/((1−γ)(1−γ/2))."""
    rng, episodes, length = np.random.default_rng(0), 150, 30
    actions, states = rng.uniform(-1, 1, (episodes, length)), np.zeros((episodes, length + 1))
    for t in range(length):
        states[:, t + 1] = states[:, t] / 2 + actions[:, t] + 0.05 * rng.normal(size=episodes)
    return {
        "observations": states[:, :-1].reshape(-1, 1),
        "actions": actions.reshape(-1, 1),
        "rewards": states[:, 1:].ravel(),
        "next_observations": states[:, 1:].reshape(-1, 1),
        "terminals": np.zeros(actions.size, bool),
        "timeouts": np.arange(actions.size) % length == length - 1,
    }


class Interrupter:
    """An observer that presses Ctrl-C at one step of one stage."""

    def __init__(self, stage, step):
        self.at, self.seen = (stage, step), []

    def progress(self, task, done, total):
        self.seen.append((task.split()[-1], done))
        if self.seen[-1] == self.at:
            raise KeyboardInterrupt

    def metrics(self, *_):
        pass


@pytest.fixture
def interrupter():
    return Interrupter


@pytest.fixture
def _rough_logging_policy(monkeypatch):
    """Where the log's actions are uniform, their model has little to learn."""
    monkeypatch.setattr("deep_minmax.models.logging_policy.default_steps", lambda _: 50)
