import numpy as np
import pytest
import torch

from deep_minmax import InputError
from deep_minmax.simulation.finite import FiniteMDP, TabularPolicy
from deep_minmax.simulation.rollouts import rollout

ONLY_ACTION = np.ones((2, 1))


def chain(terminal=False):
    """A -> B -> B ..., where A pays -2 and B pays 1."""
    return FiniteMDP([[[0, 1]], [[0, 1]]], [[-2], [1]], [1, 0], [False, terminal])


def test_values_and_occupancy_of_a_chain():
    assert chain().q_values(ONLY_ACTION, 0.9)[:, 0] == pytest.approx([7, 10])
    assert chain().occupancy(ONLY_ACTION, 0.9)[:, 0] == pytest.approx([0.1, 0.9])
    assert chain().value(ONLY_ACTION, 1, horizon=5) == pytest.approx(2)
    assert chain().value(ONLY_ACTION, 0) == pytest.approx(-2)
    assert chain(terminal=True).value(ONLY_ACTION, 0.9) == pytest.approx(-2)


@pytest.mark.parametrize("gamma", [0, 0.9, 0.99])
@pytest.mark.parametrize("terminals", [0, 2])
def test_true_weights_turn_any_critics_residual_into_its_error(gamma, terminals):
    mdp = FiniteMDP.random(terminals=terminals, seed=1)
    policy, rho = mdp.random_policy(2), mdp.log_distribution(mdp.random_policy(3), time_limit=20)
    q = np.random.default_rng(0).normal(size=rho.shape) * 10
    v = (policy.table * q).sum(1)
    residual = q - mdp.mean_reward - gamma * mdp.continuation @ v
    game = (rho * mdp.ratio(policy, gamma, rho) * residual).sum()
    assert game == pytest.approx((1 - gamma) * (mdp.start @ v - mdp.value(policy, gamma)))


def test_a_sampled_log_follows_rho_and_its_weighted_rewards_give_the_value():
    mdp = FiniteMDP.random(terminals=1)
    logger, policy = mdp.random_policy(0, concentration=5), mdp.random_policy(1)
    log, rho = mdp.sample(logger, episodes=30_000, time_limit=10), mdp.log_distribution(logger, 10)
    pair = log.obs[:, 0], log.action
    counts = np.zeros_like(rho)
    np.add.at(counts, pair, 1)
    assert counts / len(log) == pytest.approx(rho, abs=0.002)
    weighted = (mdp.ratio(policy, 0.9, rho)[pair] * log.reward).mean() / 0.1
    assert weighted == pytest.approx(mdp.value(policy, 0.9), abs=0.05)
    assert np.array_equal(log.action_probability, logger.table[pair])

    last = np.append(np.diff(log.episode) == 1, True)
    assert log.n_episodes == last.sum() == 30_000
    assert np.array_equal(log.next_obs[~last], log.obs[log.step > 0])
    assert np.array_equal(last, log.terminated | (log.step == 9))


def test_ratio_is_infinite_where_the_log_never_goes():
    rho = chain().log_distribution(ONLY_ACTION, time_limit=1)
    assert chain().ratio(ONLY_ACTION, 0.9, rho)[:, 0] == pytest.approx([0.1, np.inf])


def test_frozen_lakes_optimal_value_is_the_known_one():
    lake = FiniteMDP.from_env("FrozenLake-v1")
    assert lake.value(lake.optimal_policy(0.99), 0.99) == pytest.approx(0.542026, abs=1e-6)
    assert np.flatnonzero(lake.terminal).tolist() == [5, 7, 11, 12, 15]


@pytest.mark.parametrize("horizon", [None, 3])
def test_rollouts_agree_with_the_exact_value(horizon):
    mdp = FiniteMDP.random(terminals=1, rewards=(-2, 0))
    policy = mdp.random_policy()
    measured = rollout(mdp.env(time_limit=2), policy, gamma=0.8, episodes=1000, horizon=horizon)
    assert measured.standard_error < 0.06
    assert measured.value == pytest.approx(mdp.value(policy, 0.8, horizon), abs=3 * measured.standard_error)


def test_a_table_is_a_policy():
    assert TabularPolicy([[0.25, 0.75], [1, 0]])(torch.tensor([1, 0])).probs.tolist() == [
        [1, 0],
        [0.25, 0.75],
    ]


def test_bad_tables_are_refused():
    with pytest.raises(InputError, match="sum to 1"):
        FiniteMDP([[[0.5]]], [[0]], [1], [False])
    with pytest.raises(InputError, match=r"Give \(2, 1\)"):
        chain().value(np.ones((3, 1)), 0.9)
    with pytest.raises(InputError, match="no table"):
        FiniteMDP.from_env("CartPole-v1")


def test_an_undiscounted_value_needs_episodes_that_end():
    # From state 0, action 0 ends with chance 1/4 and action 1 enters state 1, which never ends.
    transition = [[[0.75, 0, 0.25], [0, 1, 0]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2]
    mdp = FiniteMDP(transition, np.ones((3, 2)), [1, 0, 0], [False, False, True])
    staying = np.array([[1, 0]] * 3)
    assert mdp.value(staying, 1) == pytest.approx(4)
    assert np.isnan(mdp.q_values(staying, 1)).tolist() == [[False, True], [True, True], [False, False]]
    with pytest.raises(InputError, match="may never end"):
        mdp.value(mdp.uniform_policy(), 1)
    with pytest.raises(InputError, match="below 1"):
        mdp.occupancy(staying, 1)


def test_the_best_chance_of_crossing_the_frozen_lake():
    lake = FiniteMDP.from_env("FrozenLake-v1")
    assert lake.value(lake.optimal_policy(1), 1) == pytest.approx(14 / 17)
