"""The logging policy's own value, and the checks that the observations are the whole state."""

import pytest
import torch

from scripts.calibration.worlds import World
from tests.worlds import LINEAR, by_chance, constant, evaluated, fair_coin, holds, log_of, value_of


@pytest.mark.parametrize("is_table", [True, False], ids=["table", "linear"])
@pytest.mark.parametrize("gamma", [0.9, 1.0])
def test_the_logged_value_continues_past_time_limits(is_table, gamma):
    """The only reward comes at the end, and the time limit cuts most episodes before it."""

    def spread(n):
        return torch.randint(8, (n, 1)).float() if is_table else 8 * torch.rand(n, 1)

    def step(state, action):
        after = state + action[:, None] * (1 if is_table else 2 * torch.rand_like(state))
        return after, (after[:, 0] >= 8).float(), after[:, 0] >= 8

    world = World(spread, step, fair_coin, fair_coin, gamma, 4)
    found, truth, log = evaluated(world, LINEAR, 6000).logging_policy, value_of(world), log_of(world, 6000)
    assert found.value == pytest.approx(truth, abs=max(3 * found.standard_error, 0.02))
    assert found.standard_error < 0.03
    assert log["rewards"].sum() / found.episodes < 0.6 * truth


def test_what_a_time_limit_always_cuts_off_is_unknown():
    def step(state, action):
        return state + 1, torch.ones(len(state)), by_chance(state, 0)

    found = evaluated(World(lambda n: torch.zeros(n, 1), step, fair_coin, fair_coin, 0.9, 5)).logging_policy
    assert found.value - found.unknown_below == pytest.approx(sum(0.9**t for t in range(5)), abs=0.01)
    assert found.value + found.unknown_above == pytest.approx(10, abs=0.01)


def two_kinds_of_customer(hidden):
    """Those who pay leave soon, and the others stay. Unseen, they pass for one kind that does both."""

    def step(state, action):
        pays = state[:, 0]
        return state, pays + 0.1 * torch.randn(len(state)), by_chance(state, 0.02 + 0.4 * pays)

    return World(
        lambda n: torch.randint(2, (n, 2)).float(), step, fair_coin, fair_coin, 0.8, 60, hidden=hidden
    )


def test_the_self_check_fails_on_hidden_state_and_widens_the_interval():
    seen, unseen = (evaluated(two_kinds_of_customer(hidden), rows=30_000) for hidden in (0, 1))
    truth = 0.5 / (1 - 0.8 * 0.58)
    assert seen.self_check.verdict == seen.estimate().verdict == "supported"
    assert holds(seen.estimate(), truth)
    estimate = unseen.estimate()
    assert abs(estimate.value - truth) > 3 * estimate.margins["sampling"]
    assert "supported" not in (unseen.self_check.verdict, estimate.verdict)
    assert "self-check failed" in " ".join(estimate.reasons)
    assert holds(estimate, truth)


def fatigue(hidden):
    """An offer pays 1 and tires the customer, who then pays less. Only the policy makes one every time."""

    def step(state, action):
        tired = state[:, 0]
        after = torch.stack([0.5 * tired + 0.5 * action, torch.randn(len(state))], 1)
        return after, 2 + action - 2 * tired + 0.1 * torch.randn(len(state)), by_chance(state, 0)

    def start(n):
        return torch.stack([torch.rand(n), torch.randn(n)], 1)

    return World(start, step, fair_coin, constant(1), 0.9, 30, hidden=hidden)


def test_the_history_check_finds_hidden_state_that_the_self_check_cannot():
    seen, unseen = (evaluated(fatigue(hidden), LINEAR, 6000) for hidden in (0, 1))
    truth, estimate = value_of(fatigue(0)), unseen.estimate()
    assert seen.estimate().verdict == unseen.self_check.verdict == "supported"
    assert holds(seen.estimate(), truth)
    assert estimate.value - truth > 5 * estimate.margins["sampling"]
    assert estimate.diagnostics["history_bias"] == pytest.approx(estimate.value - truth, rel=0.6)
    assert estimate.verdict != "supported"
    assert holds(estimate, truth)
