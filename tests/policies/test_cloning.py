import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from deep_minmax.core.randomness import seeded
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies import cloning
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies


def log(obs, action, obs_space, action_space):
    zeros = np.zeros(len(obs), np.int64)
    return Transitions(
        obs, action, zeros, obs, zeros > 0, zeros, np.arange(len(obs)), obs_space, action_space
    )


def test_a_discrete_clone_recovers_the_logging_probabilities():
    rng = np.random.default_rng(0)
    cell = rng.integers(2, size=(20_000, 1))
    action = 5 + (rng.random(len(cell)) < np.array([0.2, 0.9])[cell[:, 0]])
    data = log(cell, action, spaces.Discrete(2), spaces.Discrete(2, start=5))
    policy = load_policies("clone", data=data)["clone"]
    bound = bind(policy, data.observation_space, data.action_space, data.obs)
    np.testing.assert_allclose(bound.probabilities(np.array([[0], [1]])), [[0.8, 0.2], [0.1, 0.9]], atol=0.03)
    assert len(pickle.dumps(policy)) < data.obs.nbytes


def test_a_continuous_clone_keeps_both_modes_and_the_mass_on_the_bound():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (20_000, 1))
    action = np.where(rng.random(x.shape) < 0.3, 2, 0.5 * x - 1 + 0.05 * rng.normal(size=x.shape))
    obs = np.hstack([1e6 * x, np.full_like(x, 0.1)])  # One huge feature, one constant.
    data = log(obs, action.astype(np.float32), spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-2, 2, (1,)))
    bound = bind(cloning.clone_logging_policy(data), data.observation_space, data.action_space, data.obs)
    with seeded(0):
        draws = bound.sample(np.array([[0.6e6, 0.1]]), 5000)
    assert (draws == 2).float().mean() == pytest.approx(0.3, abs=0.05)
    assert ((draws + 0.7).abs() < 0.2).float().mean() == pytest.approx(0.7, abs=0.05)


def test_one_transition_without_bounds_can_be_cloned_and_one_seed_gives_one_clone():
    free = spaces.Box(-np.inf, np.inf, (1,))
    data = log(np.ones((1, 1)), np.float32([[7]]), free, free)
    first, again, other = (cloning.clone_logging_policy(data, seed) for seed in (0, 0, 1))
    assert bind(first, free, free, data.obs).act(data.obs) == 7
    assert torch.equal(first.network.weights[0], again.network.weights[0])
    assert not torch.equal(first.network.weights[0], other.network.weights[0])


def test_a_discount_weights_the_early_steps():
    # Each episode takes action 1, then action 0, in the same state.
    step, two = np.arange(20_000) % 2, spaces.Discrete(2)
    data = replace(log(np.zeros((len(step), 1), np.int64), 1 - step, two, two), step=step)
    clone = cloning.clone_logging_policy(data, gamma=0.25)
    assert clone(torch.zeros(1)).probs[0, 1] == pytest.approx(1 / 1.25, abs=0.02)
