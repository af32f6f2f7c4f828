"""Every class of critic is saved, and answers queries in the log's own units."""

from dataclasses import replace

import numpy as np
import pytest

import deep_minmax as dm
from tests.worlds import LINEAR, MODELLED, NETWORK, constant, evaluated, glide, log_of

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")
STATES, ACTIONS = np.array([[-0.5], [0.0], [0.8]]), np.array([[0.6], [-0.7], [0.1]])


def q_of_glide(steps):
    """The first step leads to s′, and each one after it halves the distance to 1."""
    t, after = np.arange(steps), STATES / 2 + ACTIONS
    return (0.8**t * (2 + (after - 1) / 2.0**t)).sum(1)


@pytest.mark.parametrize("horizon", [None, 4])
def test_a_table(finite, tmp_path, horizon):
    mdp, policy, (state, action) = finite.mdp, finite.policies["first"], np.indices((5, 2)).reshape(2, -1)
    dm.evaluate(finite.log, {"a/<b>": policy}, gamma=0.8, horizon=horizon, checkpoints=tmp_path)
    saved = dm.load_networks(tmp_path)["a/<b>"]
    for left in [horizon, 1] if horizon else [None]:
        expected = mdp.q_values(policy, 0.8, left)[state, action]
        assert saved.q(policy, state, action, left).numpy() == pytest.approx(expected, abs=0.08)
    if horizon is None:
        ratio = mdp.ratio(policy, 0.8, mdp.log_distribution(mdp.uniform_policy(), 30))
        expected = ratio[state, action] / mdp.occupancy(policy, 0.8).sum()
        assert saved.ratio(policy, state, action).numpy() == pytest.approx(expected, rel=0.15)
    with pytest.raises(dm.InputError, match="has no state"):
        saved.q(policy, [5], [0])


@pytest.mark.parametrize(
    ("settings", "horizon"),
    [(LINEAR, None), (LINEAR, 4), (NETWORK, None), (NETWORK, 4), (replace(MODELLED, steps=400), None)],
    ids=["linear", "timed linear", "network", "timed network", "model"],
)
def test_linear_and_neural_critics(settings, horizon, tmp_path):
    world, policy = glide(gamma=0.8, horizon=horizon, time_limit=12), constant(0.5)
    evaluated(world, settings, checkpoints=tmp_path, intervals=False)
    saved = dm.load_networks(tmp_path)["policy"]
    assert saved.details["critic"] == ("linear" if settings is LINEAR else "network")
    assert saved.q(policy, STATES, ACTIONS).numpy() == pytest.approx(q_of_glide(horizon or 100), abs=0.5)
    if horizon:
        assert saved.q(policy, STATES, ACTIONS, steps_left=1).numpy() == pytest.approx(q_of_glide(1), abs=0.3)
    log = log_of(world)
    ratio = saved.ratio(policy, log["observations"], log["actions"]).numpy()
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    assert np.mean(ratio * log["actions"][:, 0]) == pytest.approx(0.5, abs=0.15)  # The log's own mean is 0.
    assert 0 < saved.weight(policy, STATES, ACTIONS).abs().max() <= 100


@pytest.mark.parametrize(
    ("horizon", "action", "left", "message"),
    [
        (None, 2, None, "action"),
        (None, "drug", None, "action"),
        (None, 0, 3, "no horizon"),
        (4, 0, 5, "from 0 to 4"),
        (100, 0, 1, "horizon=1"),
    ],
)
def test_a_query_that_the_critic_cannot_answer_is_refused(finite, tmp_path, horizon, action, left, message):
    policy = finite.policies["first"]
    dm.evaluate(finite.log, {"a": policy}, gamma=0.8, horizon=horizon, checkpoints=tmp_path, intervals=False)
    with pytest.raises(dm.InputError, match=message):
        dm.load_networks(tmp_path)["a"].q(policy, [0], [action], left)


def test_a_critic_without_a_discount(finite, tmp_path):
    policy = finite.policies["first"]
    dm.evaluate(finite.log, {"a": policy}, gamma=1, checkpoints=tmp_path, intervals=False)
    expected = finite.mdp.q_values(policy, 1.0)[0, 1]
    assert dm.load_networks(tmp_path)["a"].q(policy, [0], [1]).item() == pytest.approx(expected, rel=0.1)
