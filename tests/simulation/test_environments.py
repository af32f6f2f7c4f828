import json
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from deep_minmax import InputError, load_dataset
from deep_minmax.data.transitions import Origin
from deep_minmax.simulation.environments import NoSimulator, opened, simulator_for, step_limit


def log_of(name, **changes):
    """Two steps with the environment's spaces, whose metadata is its spec with `changes`."""
    env = gym.make(name)
    obs = np.array([env.reset(seed=seed)[0] for seed in range(3)])
    arrays = {
        "observations": obs[:2],
        "next_observations": obs[1:],
        "actions": np.array([env.action_space.sample() for _ in range(2)]),
        "rewards": np.zeros(2),
        "terminals": np.zeros(2, bool),
        "timeouts": np.array([False, True]),
    }
    data = load_dataset(arrays, observation_space=env.observation_space, action_space=env.action_space)
    return replace(data, origin=Origin(env_spec=json.loads(env.spec.to_json()) | changes))


def test_the_logs_plain_settings_are_kept():
    with opened(simulator_for(log_of("Pendulum-v1", kwargs={"g": 3.0, "render_mode": "human"}))) as env:
        assert (env.unwrapped.g, env.render_mode) == (3.0, None)
    with opened(simulator_for(log_of("FrozenLake-v1", kwargs={"desc": ["SFFF"] * 3 + ["FFFG"]}))) as env:
        assert b"H" not in env.unwrapped.desc


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": "unchosen:Pendulum-v1"}, "not registered"),
        ({"id": "Mine-v0", "entry_point": "unchosen:Env"}, "not registered"),
        ({"entry_point": "unchosen:Env"}, "made by"),
        (
            {"additional_wrappers": [{"name": "Mine", "entry_point": "unchosen:Mine", "kwargs": {}}]},
            "wrapper",
        ),
        ({"kwargs": {"g": ["model.xml"]}}, "could name a file"),
        ({"kwargs": {"id": "unchosen:Pendulum-v1"}}, "could name a file"),
        ({"kwargs": {"unknown": 1}}, "failed to start"),
        ({"kwargs": 3}, "damaged"),
        ({"id": None}, "names no environment"),
    ],
)
def test_metadata_imports_nothing_and_the_reason_is_given(changes, message, tmp_path, monkeypatch):
    (tmp_path / "unchosen.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NoSimulator, match=message):
        simulator_for(log_of("Pendulum-v1", **changes))
    assert "unchosen" not in sys.modules


def test_a_named_environment_must_match_the_logs_spaces():
    data = log_of("Pendulum-v1", id=None)
    assert simulator_for(data, "Pendulum-v1") == "Pendulum-v1"
    assert simulator_for(replace(data, action_space=gym.spaces.Box(-np.inf, np.inf, (1,))), "Pendulum-v1")
    with pytest.raises(InputError, match="observations are") as refusal:
        simulator_for(data, "CartPole-v1")
    assert not isinstance(refusal.value, NoSimulator)
    with pytest.raises(InputError, match="actions are"):
        simulator_for(replace(data, action_space=gym.spaces.Box(-1, 1, (1,))), "Pendulum-v1")


def test_gymnasium_robotics_is_imported_for_an_unknown_id(tmp_path, monkeypatch):
    (tmp_path / "gymnasium_robotics.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Door-v9', 'gymnasium.envs.classic_control:PendulumEnv', max_episode_steps=7)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gymnasium_robotics", raising=False)
    log = log_of("Pendulum-v1", id="Door-v9", max_episode_steps=None)
    try:
        assert simulator_for(log) == {"id": "Door-v9"}
        assert step_limit(log) == 7
    finally:
        del gym.registry["Door-v9"], sys.modules["gymnasium_robotics"]


def test_the_step_limit_is_the_users_environments_or_else_the_logs():
    log = log_of("Pendulum-v1", max_episode_steps=50)
    assert step_limit(log) == 50
    assert step_limit(log, "Pendulum-v1") == 200
    assert step_limit(replace(log, origin=Origin())) is None
