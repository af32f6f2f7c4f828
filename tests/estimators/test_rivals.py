from dataclasses import replace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.estimators import lagrangian
from deep_minmax.estimators.doubly_robust import corrected
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.simulation.finite import TabularPolicy


def value(data, policy, name, gamma=0.8, horizon=None, steps=500):
    settings = PRESETS[name]
    settings = replace(settings, steps=steps, width=32) if hasattr(settings, "steps") else settings
    result = dm.evaluate(data, policy, gamma=gamma, horizon=horizon, estimators=[settings], intervals=False)
    assert result.estimators == [name]
    return result.estimate().value


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"minimax", "minimax_plain", "residual"}))
def test_the_right_value_on_a_finite_mdp(finite, name):
    truth, logged = finite.truths(0.8)[0], finite.mdp.value(finite.mdp.uniform_policy(), 0.8)
    found = value(finite.log, finite.policies["first"], name)
    assert abs(found - truth) < 0.3 * abs(logged - truth)


@pytest.mark.parametrize("name", ["fqe", "minimax_plain", "model", "self_normalized_is"])
def test_a_finite_horizon(finite, name):
    found = value(finite.log, finite.policies["first"], name, gamma=1, horizon=3)
    assert found == pytest.approx(finite.truths(1, 3)[0], rel=0.08)


def test_the_model_with_continuous_states(drift):
    assert value(drift, lambda obs: obs * 0 + 0.5, "model") == pytest.approx(0.5 / (0.2 * 0.6), rel=0.05)


def test_residual_is_right_only_without_random_transitions():
    # State 1 pays 1. The chain either alternates, or flips a coin.
    for transition, is_right in [([[0, 1], [1, 0]], True), ([[0.5, 0.5], [0.5, 0.5]], False)]:
        mdp = dm.FiniteMDP(np.repeat(np.array(transition)[:, None], 2, 1), [[0, 0], [1, 1]], [1, 0], [0, 0])
        policy = mdp.uniform_policy()
        error = value(mdp.sample(policy, 300, 20), policy, "residual") - mdp.value(policy, 0.8)
        assert abs(error) < 0.05 if is_right else error > 0.1


@pytest.fixture(scope="module")
def gamble():
    """Action 0 stays in the poor state 0. Action 1 reaches the rich state 1, or ends the episode."""
    stay, risk = [1, 0, 0], [0.1, 0.6, 0.3]
    mdp = dm.FiniteMDP(
        [[stay, risk], [[0.5, 0.5, 0], risk], [[0, 0, 1]] * 2], [[0, 0], [3, 3], [0, 0]], [1, 0, 0], [0, 0, 1]
    )
    return mdp, mdp.sample(mdp.uniform_policy(), 3000, 20), TabularPolicy([[0.1, 0.9], [0.8, 0.2], [1, 0]])


@pytest.mark.parametrize("settings", [PRESETS["minimax_plain"], dm.Minimax(damped=False, exact_solve=False)])
def test_the_plain_game_gives_the_value_where_transitions_are_random(gamble, settings, tmp_path):
    mdp, log, policy = gamble
    small = replace(settings, steps=500, width=32, adversary_width=16, weight_bound=3.0)
    options = {"gamma": 0.8, "estimators": [small], "intervals": False, "checkpoints": tmp_path}
    estimate = dm.evaluate(log, {"mine": policy}, **options).estimate()
    assert estimate.value == pytest.approx(mdp.value(policy, 0.8), rel=0.03)
    assert 0 < estimate.weight_histogram["edges"][-1] <= 3
    assert estimate.curves["game_value"][0] > 3 * abs(estimate.curves["game_value"][-1])
    saved = dm.load_networks(tmp_path)["mine"].q(policy, np.array([0, 0, 1, 1]), [0, 1, 0, 1])
    assert saved.tolist() == pytest.approx(mdp.q_values(policy, 0.8)[:2].ravel(), rel=0.05)


def test_residual_misses_that_value(gamble):
    mdp, log, policy = gamble
    assert value(log, policy, "residual") != pytest.approx(mdp.value(policy, 0.8), rel=0.1)


@pytest.mark.parametrize("name", ["minimax_plain", "kernel", "mwl", "dice", "doubly_robust"])
def test_a_deterministic_continuous_action(drift, name):
    assert value(drift, lambda obs: obs * 0 + 0.5, name) == pytest.approx(0.5 / (0.2 * 0.6), rel=0.05)


def chain(theta):
    """A -> B -> B ..., and only B pays 1. At γ = 0.9, V = 9 and the occupancy is (0.1, 0.9)."""
    features, reward = torch.eye(2), torch.tensor([0.0, 1.0])
    return lagrangian.Flow(
        mass=torch.full((2,), 0.5),
        features=features,
        differences=features - 0.9 * features[1],
        start=features[0],
        theta=torch.tensor(theta),
        reward=reward,
        discount=torch.full((2,), 0.9),
        effective_horizon=10,
    )


@pytest.mark.parametrize("name", ["mwl", "dice"])
def test_the_weights_are_the_occupancy(name):
    weights = lagrangian.best_weights(chain([0.0, 0.0]), PRESETS[name])
    assert weights.tolist() == pytest.approx([0.1, 0.9], abs=0.005)


def test_only_mwl_lets_a_weight_be_negative():
    beyond = replace(chain([0.0, 0.0]), start=torch.tensor([-1.0, 2.0]))
    assert lagrangian.best_weights(beyond, PRESETS["mwl"])[0] == pytest.approx(-0.1, abs=0.005)
    assert 0 <= lagrangian.best_weights(beyond, PRESETS["dice"])[0] < 0.005


def test_doubly_robust_is_right_if_either_part_is():
    assert corrected(chain([-3.0, 7.0])) == pytest.approx(9, rel=0.005)
    flat_weights = replace(chain([9.0, 10.0]), features=torch.zeros(2, 2))
    assert corrected(flat_weights) == pytest.approx(9)


@pytest.mark.parametrize("name", ["minimax_plain", "dice", "doubly_robust"])
def test_a_critic_that_diverges_gives_no_value(drift, name):
    wild = replace(PRESETS[name], steps=75, width=16, learning_rate=1e20)
    result = dm.evaluate(drift, lambda obs: obs * 0, gamma=0.8, estimators=[wild], intervals=False)
    assert "diverged" in result.estimate().failure


def test_importance_sampling_by_hand():
    log = {
        "observations": [[0.0], [1.0], [0.0]],
        "actions": [1, 1, 0],
        "rewards": [1.0, 2.0, 5.0],
        "terminals": [False, True, True],
        "action_probabilities": [0.5, 0.25, 0.5],
    }

    def policy(obs):
        return torch.distributions.Categorical(torch.tensor([0.25, 0.75]).expand(len(obs), 2))

    # The weights are 1.5 and then 4.5 in the first episode, and 0.5 in the second.
    assert value(log, policy, "per_decision_is", 0.5) == pytest.approx((1.5 + 0.5 * 4.5 * 2 + 0.5 * 5) / 2)
    assert value(log, policy, "self_normalized_is", 0.5) == pytest.approx(4 / 2 + 0.5 * 4.5 * 2 / 5)


def test_estimators_refuse_what_they_cannot_use(drift):
    with pytest.raises(dm.InputError, match="probabilities"):
        value(drift, lambda obs: obs * 0, "per_decision_is")
    with pytest.raises(dm.InputError, match="finite horizon"):
        value(drift, lambda obs: obs * 0, "dice", horizon=5)


def test_fqi_finds_the_optimal_discrete_policy(finite, tmp_path):
    out = tmp_path / "greedy.safetensors"
    dm.fitted_q_iteration(finite.log, out, gamma=0.8, settings=dm.FQI(steps=400, width=32))
    table = np.eye(2)[dm.load_policy(out)(torch.arange(6))]
    best = finite.mdp.value(finite.mdp.optimal_policy(0.8), 0.8)
    assert finite.mdp.value(table, 0.8) == pytest.approx(best, rel=0.02)
    with pytest.raises(dm.InputError, match="exist yet"):
        dm.fitted_q_iteration(finite.log, out)


def test_fqi_with_continuous_actions(drift, tmp_path):
    log = drift | {"rewards": -((drift["actions"] - drift["observations"] / 2) ** 2)[:, 0]}
    out = dm.fitted_q_iteration(
        log, tmp_path / "a.safetensors", gamma=0.5, settings=dm.FQI(steps=600, width=64)
    )
    obs = torch.tensor([[-1.0], [0.0], [1.0]])
    torch.testing.assert_close(dm.load_policy(out)(obs), obs / 2, atol=0.2, rtol=0)
