import math

import numpy as np
import pytest
import torch

from deep_minmax.learning import objectives
from deep_minmax.simulation.finite import FiniteMDP


def exact_rows(mdp, policy, gamma):
    """Every transition once, with its chance under a uniform log."""
    state, action, after = np.indices(mdp.transition.shape).reshape(3, -1)
    rho = np.full(mdp.transition.shape[:2], 1 / mdp.transition[..., 0].size)
    share = (rho[..., None] * mdp.transition).ravel()
    return state, action, after, share, mdp.ratio(policy, gamma, rho)[state, action]


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.99])
def test_true_weights_turn_any_critics_loss_into_its_error(gamma):
    mdp = FiniteMDP.random(6, 2, terminals=1, seed=0)
    policy = mdp.random_policy(0).table
    state, action, after, share, ratio = exact_rows(mdp, policy, gamma)
    q = np.random.default_rng(0).normal(size=policy.shape)
    v = (q * policy).sum(1)
    parts = q[state, action], mdp.reward[state, action, after], gamma * ~mdp.terminal[after], v[after]
    residual = objectives.bellman_residual(*map(torch.tensor, parts))
    weight = torch.tensor(ratio * share * len(share))
    expected = (1 - gamma) * (mdp.start @ v - mdp.value(policy, gamma))
    assert objectives.minimax_loss(weight, residual) == pytest.approx(expected)
    total = objectives.flow_sum(7 * weight, torch.tensor(parts[1]), torch.tensor(parts[2]))
    assert total == pytest.approx(mdp.value(policy, gamma))


def test_kernel_loss_is_the_mean_over_all_pairs_of_rows():
    x, residual = torch.tensor([[[0.0], [1.0]]]), torch.tensor([[2.0, -3.0]])
    assert objectives.kernel_loss(x, residual) == pytest.approx((4 + 9 - 12 * math.exp(-0.5)) / 4)


def test_effective_share():
    assert objectives.effective_share(torch.tensor([[1.0, -1, 1, 1], [5, 0, 0, 0]])).tolist() == [1, 0.25]


def test_hoeffding_bound():
    bound = objectives.hoeffding_bound(
        200, critics=5, weights=4, weight_bound=3, gamma=0.5, failure_chance=0.1
    )
    assert bound == pytest.approx(24 * math.sqrt(math.log(400) / 100))
