"""Each class of critic finds known values, and misses them once a part of the game is made wrong."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import deep_minmax as dm
from deep_minmax.estimators import minimax, plain_game
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.fitting import capacity, critics
from deep_minmax.learning.log import Log
from deep_minmax.learning.objectives import bellman_residual, minimax_loss
from scripts.calibration.worlds import World
from tests.worlds import (
    LINEAR,
    MODELLED,
    NETWORK,
    constant,
    critic_of,
    evaluated,
    fair_coin,
    glide,
    holds,
    ladder,
    log_of,
    value_of,
)

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")
TOLERANCE = 0.05


def climb(noise, **changes):
    """Episodes end on passing 1, which the policy does in about four steps, and the log in about eight."""

    def step(state, action):
        after = state + 0.15 + 0.2 * action + noise * torch.randn_like(state)
        return after, 1 + 2 * action[:, 0] - 0.5 * state[:, 0], after[:, 0] > 1

    return replace(glide(), start=lambda n: 0.6 * torch.rand(n, 1) - 0.3, step=step, **changes)


def to_the_top(**changes):
    """The ladder, where the top rung ends an episode."""

    def step(state, action):
        after, reward, _ = ladder().step(state, action)
        return after, reward, after[:, 0] == 4

    return ladder(step=step, **changes)


# The settings, the critic that they lead to, and a world that goes on and one that ends.
CLASSES = {
    "table": (dm.Minimax(), "solved", ladder(), to_the_top()),
    "linear": (LINEAR, "solved", glide(0.2), climb(0.05)),
    "network": (NETWORK, "network", glide(0.2), climb(0.05)),
    "model": (MODELLED, "model", glide(), climb(0.0)),
}


def world_of(critic, task):
    endless, ending = CLASSES[critic][2:]
    return {
        "time limits": replace(endless, gamma=0.8, time_limit=8),
        "terminals": replace(ending, gamma=0.8),
        "a horizon": replace(endless, gamma=1.0, horizon=5, time_limit=8),
        "no discount": replace(ending, gamma=1.0),
    }[task]


@cache
def truth_of(critic, task):
    return value_of(world_of(critic, task))


def values(data, policies, settings, **options):
    result = dm.evaluate(data, policies, estimators=[settings], intervals=False, **options)
    return [estimate.value for estimate in result.estimates]


@pytest.mark.parametrize("task", ["time limits", "terminals", "a horizon", "no discount"])
@pytest.mark.parametrize("critic", CLASSES)
def test_the_value_and_its_interval(critic, task):
    result, truth = evaluated(world_of(critic, task), CLASSES[critic][0], 8000), truth_of(critic, task)
    estimate = result.estimate()
    assert critic_of(estimate) == CLASSES[critic][1]
    assert estimate.value == pytest.approx(truth, rel=TOLERANCE)
    assert holds(estimate, truth)
    assert estimate.verdict == "supported"
    assert result.logging_policy.value != pytest.approx(truth, rel=2 * TOLERANCE)


def discounted_twice(log):
    return replace(log, gamma=log.gamma**2, discount=log.discount**2)


def never_ending(log):
    data = replace(log.data, terminated=np.zeros(len(log), bool))
    return replace(log, data=data, discount=torch.full_like(log.discount, log.gamma))


@pytest.mark.parametrize("mutation", [discounted_twice, never_ending])
@pytest.mark.parametrize("critic", CLASSES)
def test_a_wrong_discount_or_terminal_mask_misses(critic, mutation, monkeypatch):
    build = Log.build
    monkeypatch.setattr(Log, "build", lambda *given, **named: mutation(build(*given, **named)))
    estimate = evaluated(world_of(critic, "terminals"), CLASSES[critic][0], intervals=False).estimate()
    assert abs(estimate.value / truth_of(critic, "terminals") - 1) > 3 * TOLERANCE


@pytest.mark.parametrize(
    ("discount_used", "is_right"),
    [(lambda d: d, True), (lambda d: d**2, False), (lambda d: 0 * d + 0.8, False)],
    ids=["as it is", "discounted twice", "never ending"],
)
def test_training_finds_the_value_without_the_exact_solve(discount_used, is_right, monkeypatch):
    def residual(q, reward, discount, next_q):
        return bellman_residual(q, reward, discount_used(discount), next_q)

    monkeypatch.setattr(critics, "bellman_residual", residual)
    unsolved = replace(NETWORK, exact_solve=False, envelope_share=0.0, replicas=1)
    found = evaluated(world_of("table", "terminals"), unsolved, intervals=False).estimate()
    error = abs(found.value / truth_of("table", "terminals") - 1)
    assert error < TOLERANCE if is_right else error > 3 * TOLERANCE


def adversary_descending(weight, residual):
    return minimax_loss(weight, residual) * (-1 if weight.requires_grad else 1)


@pytest.mark.parametrize("has_right_sign", [True, False])
def test_the_adversary_alone_teaches_the_critic_only_if_it_ascends(has_right_sign, monkeypatch):
    if not has_right_sign:
        respond = plain_game.respond
        monkeypatch.setattr(plain_game, "respond", lambda sign, pair, delta: respond(sign, pair, -delta))
        monkeypatch.setattr(plain_game, "minimax_loss", adversary_descending)
    # Neither a squared residual nor the exact solve is there to make up for it.
    plain = replace(PRESETS["minimax_plain"], steps=300, width=32, adversary_width=16, batch=128)
    found = evaluated(world_of("table", "terminals"), plain, intervals=False).estimate()
    if has_right_sign:
        assert found.value == pytest.approx(truth_of("table", "terminals"), rel=TOLERANCE)
    else:
        assert found.value != pytest.approx(truth_of("table", "terminals"), rel=3 * TOLERANCE)


@pytest.mark.parametrize("has_right_sign", [True, False])
def test_in_the_damped_game_the_adversary_wins_against_an_idle_critic(has_right_sign, monkeypatch):
    if not has_right_sign:
        monkeypatch.setattr(minimax, "minimax_loss", adversary_descending)
    idle = replace(NETWORK, learning_rate=1e-9, envelope_share=0.0, weight_bound=1.0)
    gain = np.mean(evaluated(ladder(), idle, intervals=False).estimate().curves["game_value"][-3:])
    assert gain > 0.05 if has_right_sign else gain < -0.05


def rings():
    """One decision, whose worth alternates in rings, which no linear critic follows."""

    def worth(state):
        return (2 * state.norm(dim=1)).sin()

    def step(state, action):
        return state, worth(state) * action + 0.1 * torch.randn(len(state)), action > -1

    def policy(state):
        return (worth(state) > 0).long()

    return World(lambda n: 4 * torch.rand(n, 2) - 2, step, fair_coin, policy, 1.0, 1)


def test_a_network_is_chosen_only_where_an_adversary_beats_the_linear_critic(monkeypatch):
    auto = replace(NETWORK, critic="auto", steps=600)
    assert critic_of(evaluated(glide(0.3), auto, intervals=False).estimate()) == "solved"
    chosen = evaluated(rings(), auto, intervals=False).estimate()
    assert critic_of(chosen) == "network"
    assert chosen.value == pytest.approx(value_of(rings()), abs=0.02)
    monkeypatch.setattr(capacity, "minimax_loss", adversary_descending)
    assert critic_of(evaluated(rings(), auto, intervals=False).estimate()) == "solved"


def test_a_small_noisy_log_with_many_idle_columns_gets_a_shrunk_critic():
    def step(state, action):
        reward = 1 + 0.5 * action + 0.3 * state[:, 0] + torch.randn(len(state))
        return torch.randn_like(state), reward, action < 0

    world = World(lambda n: torch.randn(n, 12), step, fair_coin, constant(1), 0.8, 10)
    errors = [
        evaluated(world, LINEAR, 500, seed, intervals=False).estimate().value - 7.5 for seed in range(4)
    ]
    # Knowing which columns matter, least squares would be 5/√250 off.
    assert np.sqrt(np.mean(np.square(errors))) < 2 * 5 / 250**0.5


@pytest.mark.parametrize("settings", [LINEAR, NETWORK], ids=["linear", "network"])
def test_continuous_actions_deterministic_and_random(drift, settings):
    policies = {"fixed": constant(0.5), "random": lambda obs: Normal(constant(-0.4)(obs), 0.2)}
    expected = np.array([0.5, -0.4]) / (0.2 * 0.6)
    assert values(drift, policies, settings, gamma=0.8) == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize(("gamma", "horizon"), [(0.0, None), (0.99, None), (1.0, None), (0.9, 6)])
def test_random_policies_on_a_table_against_exact_values(finite, gamma, horizon):
    truths = finite.truths(gamma, horizon)
    found = values(finite.log, finite.policies, "minimax", gamma=gamma, horizon=horizon)
    assert found == pytest.approx(truths, rel=TOLERANCE)
    assert found[0] - found[1] == pytest.approx(truths[0] - truths[1], rel=0.2)


def test_starts_from_the_user(drift):
    # Starting at 1 adds Σ γ^t/2^(t+1).
    assert values(drift, constant(0.0), LINEAR, gamma=0.9, starts=[1.0]) == pytest.approx(
        [0.5 / 0.55], abs=0.15
    )


def test_logged_probabilities_correct_a_critic_that_cannot_see_why_actions_were_taken():
    rng = np.random.default_rng(0)
    is_keen = rng.random(4000) < 0.5
    chance = np.where(is_keen, 0.8, 0.2)
    offered = rng.random(4000) < chance
    log = {
        "observations": rng.normal(size=(4000, 2)),
        "actions": offered.astype(int),
        "rewards": 2.0 * is_keen + 0.5 * offered,
        "terminals": np.ones(4000, bool),
    }
    data = replace(dm.load_dataset(log), action_probability=np.where(offered, chance, 1 - chance))
    estimate = dm.evaluate(data, constant(1), gamma=1.0, estimators=[LINEAR]).estimate()
    assert holds(estimate, 1.5)
    assert estimate.high - estimate.low < 0.4
    assert values(log, constant(1), LINEAR, gamma=1.0) == pytest.approx([2.1], abs=0.1)


def test_stacked_equals_separate_and_one_seed_gives_one_result(drift):
    policies = {"fixed": constant(0.5), "random": lambda obs: torch.rand(len(obs), 1)}
    # Briefly, as training amplifies rounding, and without the solve, which would hide a difference.
    brief = {"gamma": 0.5, "settings": replace(NETWORK, steps=30, envelope_share=0.0, exact_solve=False)}
    stacked = values(drift, policies, **brief)
    assert values(drift, policies, **brief) == stacked
    assert values(drift, policies["random"], **brief) == pytest.approx(stacked[1:], rel=2e-3)
    assert values(drift, policies["random"], seed=1, **brief) != pytest.approx(stacked[1:], rel=2e-3)


def test_stacked_equals_separate_with_every_part_of_the_game(finite):
    brief = replace(NETWORK, steps=100)
    stacked = values(finite.log, finite.policies, brief, gamma=0.8)
    assert values(finite.log, finite.policies["second"], brief, gamma=0.8) == pytest.approx(
        stacked[1:], rel=5e-3
    )


@pytest.mark.parametrize(
    "settings", [LINEAR, replace(NETWORK, steps=100, envelope_share=0.0)], ids=["linear", "network"]
)
def test_units_offsets_and_constant_columns_change_nothing(drift, settings):
    def disguised(obs):
        return np.hstack([1e9 + 1e6 * obs, np.full_like(obs, 3)])

    other = drift | {name: disguised(drift[name]) for name in ("observations", "next_observations")}
    other |= {"rewards": 1000 * drift["rewards"][:, None], "actions": 50 * drift["actions"]}
    [clean] = values(drift, constant(0.5), settings, gamma=0.8)
    assert values(other, constant(25.0), settings, gamma=0.8) == pytest.approx([1000 * clean], rel=0.02)


def test_a_run_that_diverges_reports_no_number():
    wild = replace(NETWORK, steps=25, learning_rate=1e20)
    estimate = dm.evaluate(log_of(ladder()), constant(1), gamma=0.9, estimators=[wild]).estimate()
    assert np.isnan([estimate.value, estimate.low]).all()
    assert estimate.verdict == "unsupported"
    assert "diverged" in estimate.failure
