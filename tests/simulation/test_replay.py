from dataclasses import replace

import torch

from deep_minmax import collect, load_dataset
from deep_minmax.simulation.finite import FiniteMDP
from deep_minmax.simulation.replay import disagreement


def test_other_dynamics_or_rewards_are_noticed(tmp_path):
    env = {"id": "Pendulum-v1", "g": 9.0, "max_episode_steps": 2}
    data = load_dataset(collect(env, lambda obs: torch.zeros(len(obs), 1), steps=40, noise=1, out=tmp_path))
    assert disagreement(data, env) is None
    assert "next observations" in disagreement(data, "Pendulum-v1")
    assert "rewards" in disagreement(replace(data, reward=data.reward * 1.1), env)


def test_random_transitions_are_not_taken_for_a_difference():
    mdp = FiniteMDP.random()
    assert disagreement(mdp.sample(mdp.uniform_policy(), episodes=50, time_limit=3), mdp.env()) is None
