"""The two models that are fitted once for each log."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Normal

import deep_minmax as dm
from deep_minmax.core.randomness import seeded
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.models.logging_policy import LoggingPolicy
from tests.worlds import coin, evaluated, glide, log_of, value_of


def built(world, rows=3000):
    data = dm.load_dataset(log_of(world, rows))
    return Log.build(data, data.starts, world.gamma, None)


def scaled(log, states, actions):
    return log.scales.states(torch.tensor(states)[:, None].double()), log.scales.actions(actions)


def test_the_dynamics_have_the_worlds_mean_noise_and_chance_of_ending_and_doubt_what_is_new():
    log = built(glide(0.1, end_chance=0.1), 8000)
    dynamics = Dynamics(log, Run(), width=32).fitted(200, 256, 1.5e-2)
    state, action = scaled(log, [0.4, 0.4], torch.tensor([[0.5], [4.0]]))
    with seeded(0):
        after, reward, discount, _ = dynamics.step(
            state[0].expand(4000, 1), action[0].expand(4000, 1), torch.full((2, 4000), 0.5)
        )
    after = dynamics.observations(after)
    assert (after.mean(), after.std()) == pytest.approx((0.7, 0.1), abs=0.02)
    assert float(reward.mean()) * log.reward_unit == pytest.approx(1.7, abs=0.03)
    assert float(discount.mean()) == pytest.approx(0.9 * 0.9, abs=0.03)
    logged, new = dynamics.disagreement(state, action)
    assert new > 5 * logged


@pytest.mark.parametrize("members", [1, 5])
def test_an_ensemble_of_any_size_gives_the_value(members):
    world, settings = (
        glide(gamma=0.8),
        dm.Model(members=members, steps=150, width=16, batch=128, episodes=200),
    )
    assert evaluated(world, settings, intervals=False).estimate().value == pytest.approx(
        value_of(world), rel=0.04
    )


def test_the_logging_policys_chances_ignore_idle_columns(monkeypatch):
    def step(state, action):
        return torch.randn_like(state), action.float(), action < 0

    world = replace(glide(), start=lambda n: torch.randn(n, 12), step=step)
    log = built(replace(world, logger=lambda state: coin((2 * state[:, 0]).sigmoid())))

    def error():
        found = LoggingPolicy(log, Run(), log.base_density).act(log.states[log.state], log.fold)[:, 1]
        return (found - (2 * torch.tensor(log.data.obs[:, 0])).sigmoid()).abs().mean()

    with_lasso = error()
    monkeypatch.setattr("deep_minmax.models.logging_policy.SPARSITY", 0)
    assert with_lasso < 0.05 < error()


def test_the_logging_policy_keeps_two_habits_apart():
    def logger(state):
        return Normal(2 * torch.randint(2, state.shape) - 1.0, 0.15)

    log = built(glide(0.3, logger=logger))
    state, actions = scaled(log, [0.0], torch.tensor([[[-1.0], [0.0], [1.0]]]))
    left, between, right = (
        LoggingPolicy.of(log, Run()).log_likelihood(state, log.fold[:1], actions)[0].tolist()
    )
    assert left == pytest.approx(right, abs=0.7)
    assert between < left - 4  # One Gaussian would make it the likeliest.
