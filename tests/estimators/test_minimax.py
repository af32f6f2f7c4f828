from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import deep_minmax as dm

SMALL = dm.Minimax(steps=400, width=32)


def values(data, policies, settings=SMALL, **options):
    result = dm.evaluate(data, policies, estimators=[settings], intervals=False, **options)
    return [estimate.value for estimate in result.estimates]


def constant(action):
    return lambda obs: torch.full((len(obs), 1), action)


@pytest.mark.parametrize(("gamma", "horizon"), [(0.0, None), (0.9, None), (0.99, None), (1.0, 6)])
def test_the_right_value_on_a_finite_mdp(finite, gamma, horizon):
    truths = finite.truths(gamma, horizon)
    found = values(finite.log, finite.policies, gamma=gamma, horizon=horizon)
    assert found == pytest.approx(truths, rel=0.04)
    assert found[0] - found[1] == pytest.approx(truths[0] - truths[1], rel=0.2)


def test_continuous_actions_deterministic_and_random(drift):
    policies = {"fixed": constant(0.5), "random": lambda obs: Normal(constant(-0.4)(obs), 0.2)}
    expected = np.array([0.5, -0.4]) / (0.1 * 0.55)
    assert values(drift, policies, gamma=0.9) == pytest.approx(expected, rel=0.04)


def test_starts_from_the_user(drift):
    # Starting at 1 adds Σ γ^t/2^(t+1).
    assert values(drift, constant(0.0), gamma=0.9, starts=[1.0]) == pytest.approx([0.5 / 0.55], abs=0.15)


def test_time_limits_bootstrap_and_terminals_do_not():
    mdp = dm.FiniteMDP.random(4, 2, rewards=(1, 2))
    policy = mdp.uniform_policy()
    log, truth = mdp.sample(policy, 600, time_limit=5), mdp.value(policy, 0.9)
    assert values(log, policy, gamma=0.9) == pytest.approx([truth], rel=0.02)
    assert values(replace(log, terminated=log.step == 4), policy, gamma=0.9)[0] < 0.5 * truth


def test_stacked_equals_separate_and_one_seed_gives_one_result(drift):
    policies = {"fixed": constant(0.5), "random": lambda obs: torch.rand(len(obs), 1)}
    # Briefly, as training amplifies rounding, and without the solve, which would hide a difference.
    brief = {"gamma": 0.5, "settings": replace(SMALL, steps=30, envelope_share=0.0, exact_solve=False)}
    stacked = values(drift, policies, **brief)
    assert values(drift, policies, **brief) == stacked
    assert values(drift, policies["random"], **brief) == pytest.approx(stacked[1:], rel=2e-3)
    assert values(drift, policies["random"], seed=1, **brief) != pytest.approx(stacked[1:], rel=2e-3)


def test_stacked_equals_separate_with_every_part_of_the_game(finite):
    stacked = values(finite.log, finite.policies, gamma=0.9)
    assert values(finite.log, finite.policies["second"], gamma=0.9) == pytest.approx(stacked[1:], rel=2e-3)


def test_units_offsets_and_constant_columns_change_nothing(drift):
    def disguised(obs):
        return np.hstack([1e9 + 1e6 * obs, np.full_like(obs, 3)])

    other = drift | {name: disguised(drift[name]) for name in ("observations", "next_observations")}
    other |= {"rewards": 1000 * drift["rewards"][:, None], "actions": 50 * drift["actions"]}
    clean = values(drift, constant(0.5), gamma=0.9)[0]
    assert values(other, constant(25.0), gamma=0.9) == pytest.approx([1000 * clean], rel=0.02)


def test_a_run_that_diverges_reports_no_number(drift):
    wild = replace(SMALL, steps=25, learning_rate=1e20, critic="network")
    estimate = dm.evaluate(drift, constant(0.5), gamma=0.9, estimators=[wild]).estimate()
    assert np.isnan([estimate.value, estimate.low]).all()
    assert estimate.verdict == "unsupported"
    assert "diverged" in estimate.failure
