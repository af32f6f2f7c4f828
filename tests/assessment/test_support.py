"""Each kind of gap beside its twin: the same world, with a log that shows what happens there."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from scripts.calibration.worlds import World
from tests.worlds import (
    LINEAR,
    MODELLED,
    NETWORK,
    by_chance,
    cliff_in_a_model,
    cliff_in_the_actions,
    coin,
    constant,
    corner_among_idle_columns,
    critic_of,
    drift_past_the_time_limit,
    evaluated,
    glide,
    half_width,
    holds,
    ladder,
    log_of,
    one_pair_of_a_table,
    value_of,
)


@pytest.fixture(autouse=True)
def _without_cautious_versions(monkeypatch):
    """They would take half of the time, and have tests of their own."""
    monkeypatch.setattr("deep_minmax.estimation.Estimation._within_support", lambda *_: {})


GAPS = [
    (one_pair_of_a_table, dm.Minimax(), "solved"),
    (corner_among_idle_columns, LINEAR, "solved"),
    (cliff_in_the_actions, LINEAR, "solved"),
    (cliff_in_the_actions, NETWORK, "network"),
    (cliff_in_a_model, MODELLED, "model"),
    (drift_past_the_time_limit, LINEAR, "solved"),
]


@pytest.mark.parametrize(("make", "settings", "critic"), GAPS)
def test_a_gap_is_bounded_and_its_twin_is_supported(make, settings, critic):
    gap, twin = (evaluated(make(is_logged), settings, 6000).estimate() for is_logged in (False, True))
    truth = value_of(make(True))
    assert critic_of(gap) == critic_of(twin) == critic
    assert gap.verdict == "unsupported"
    assert gap.escape_chance > 0.2
    assert holds(gap, truth)
    assert abs(gap.value - truth) > 3 * gap.margins["sampling"]  # What is filled in there is wrong.
    assert twin.verdict == "supported"
    assert twin.escape_chance < 0.02
    assert holds(twin, truth)
    assert half_width(twin) < 0.2 * half_width(gap)


def one_decision():
    """Action 1 is never logged for the quarter of the cases that are of kind 0. It pays 9 times in 10."""

    def step(state, action):
        return state, by_chance(state, 0.5 + 0.4 * action).float(), by_chance(state, 1)

    def logger(state):
        return coin(0.5 * (state[:, 0] > 0))

    return World(lambda n: (torch.arange(n) % 4)[:, None].float(), step, logger, constant(1), 1.0, 1)


@pytest.mark.parametrize("given", [None, (-1, 1), np.array([0, 5])], ids=str)
def test_the_unknown_part_is_the_escape_chance_times_the_range(given):
    result = evaluated(one_decision(), rows=8000, return_range=given)
    estimate, (low, high) = result.estimate(), (0, 1) if given is None else given
    assert result.return_range == (low, high)
    assert estimate.escape_chance == pytest.approx(0.25, abs=1e-3)
    assert estimate.value - estimate.unknown_below == pytest.approx(0.75 * 0.9 + 0.25 * low, abs=0.015)
    assert estimate.value + estimate.unknown_above == pytest.approx(0.75 * 0.9 + 0.25 * high, abs=0.015)
    assert estimate.low == pytest.approx(0.75 * 0.9 + 0.25 * low - 0.01, abs=0.015)
    assert estimate.high == pytest.approx(0.75 * 0.9 + 0.25 * high + 0.01, abs=0.015)


@pytest.mark.parametrize("horizon", [None, 3])
def test_the_escape_chance_is_discounted_and_stops_at_the_horizon(horizon):
    def step(state, action):
        return torch.randint(4, state.shape).float(), 1.0 + action, by_chance(state, 0)

    world = replace(one_decision(), step=step, gamma=0.8, horizon=horizon, time_limit=20)
    chance = sum(0.25 * (0.8 * 0.75) ** t for t in range(horizon or 100))
    assert evaluated(world, rows=20_000).estimate().escape_chance == pytest.approx(chance, abs=0.02)


def test_pairs_that_are_merely_rare_are_no_gap():
    """Most of 300 states are met a few times, so a fresh logged episode would find unlogged pairs too."""
    mdp = dm.FiniteMDP.random(300, 3, rewards=(1, 2), seed=0)
    log, policy = mdp.sample(mdp.uniform_policy(), 150, 20), mdp.random_policy(0)
    assert len(np.unique(3 * log.obs[:, 0] + log.action)) < 0.95 * 900
    estimate = dm.evaluate(log, policy, gamma=0.9).estimate()
    assert (estimate.verdict, estimate.escape_chance) == ("supported", 0)
    assert holds(estimate, mdp.value(policy, 0.9))


@pytest.mark.parametrize(("world", "settings"), [(ladder(), dm.Minimax()), (glide(0.3), LINEAR)])
def test_starts_beyond_the_log_count_by_their_share(world, settings):
    near, half = (evaluated(world, settings, starts=[[0.0], [far]]).estimate() for far in (1.0, 30.0))
    assert (near.verdict, half.verdict) == ("supported", "unsupported")
    assert half.escape_chance == pytest.approx(0.5, abs=0.03)


def test_a_policy_that_leaves_the_log_is_not_recommended_over_a_sound_one():
    policies = {"bold": constant(0.6), "sound": constant(-0.1)}
    result = dm.evaluate(log_of(cliff_in_the_actions(False)), policies, gamma=0.8, estimators=[LINEAR])
    assert result.estimate("bold").value > result.estimate("sound").value
    assert result.recommendation().policy == "sound"


@pytest.mark.parametrize(("horizon", "escapes"), [(6, False), (12, True)])
def test_an_age_column_drifts_only_if_the_horizon_outlasts_the_log(horizon, escapes):
    rng, age = np.random.default_rng(0), np.arange(3000) % 6
    use, action = rng.normal(size=len(age) + 1), rng.integers(2, size=len(age))
    log = {
        "observations": np.c_[age, use[:-1]],
        "next_observations": np.c_[age + 1, use[1:]],
        "actions": action,
        "rewards": action + 0.1 * use[:-1],
        "terminals": age < 0,
        "timeouts": age == 5,
    }
    settings = dm.Minimax(critic="linear")
    found = dm.evaluate(
        log, lambda obs: (obs[:, 0] > -1).long(), gamma=1, horizon=horizon, estimators=[settings]
    ).estimate()
    assert found.escape_chance > 0.5 if escapes else found.escape_chance == 0
    assert escapes or (found.verdict == "supported" and found.value == pytest.approx(6, abs=0.1))
