"""What intervals and verdicts promise where the log covers the policy."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.fitting.capacity import closer_fit
from deep_minmax.fitting.linear import solve_linear
from scripts.calibration.trials import Trial
from scripts.calibration.worlds import World
from tests.worlds import (
    LINEAR,
    by_chance,
    constant,
    evaluated,
    fair_coin,
    glide,
    half_width,
    holds,
    ladder,
    value_of,
)

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")


@pytest.mark.parametrize(
    "world",
    [ladder(), ladder(gamma=1.0, horizon=8), ladder(0.3, gamma=1.0)],
    ids=["endless", "a horizon", "no discount"],
)
def test_the_standard_error_is_the_spread_over_fresh_logs(world):
    estimates, truth = (
        [evaluated(world, rows=2000, seed=seed).estimate() for seed in range(30)],
        value_of(world),
    )
    stated = np.mean([each.margins["sampling"] for each in estimates]) / 1.96
    assert stated == pytest.approx(np.std([each.value for each in estimates]), rel=0.3)
    assert sum(each.low < truth < each.high for each in estimates) >= 26
    assert sum(each.verdict == "supported" for each in estimates) >= 25


def test_an_interval_narrows_as_one_over_root_n():
    small, large = (evaluated(ladder(), rows=rows).estimate() for rows in (2000, 32_000))
    assert half_width(small) / half_width(large) == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize(
    ("make", "settings"), [(ladder, dm.Minimax()), (lambda **x: glide(0.3, **x), LINEAR)]
)
def test_a_constant_in_the_rewards_moves_the_interval_and_zero_is_supported(make, settings):
    level = 1 - value_of(make()) / 10
    zero, raised = (evaluated(make(level=each), settings).estimate() for each in (level, level + 100))
    assert holds(zero, 0)
    assert zero.verdict == raised.verdict == "supported"
    assert [raised.low - zero.low, raised.high - zero.high] == pytest.approx([1000, 1000], abs=0.01)


def test_a_rare_outcome_that_the_policys_rows_lack_is_allowed_for():
    def step(state, action):
        return state, by_chance(state, 0.01).float(), by_chance(state, 1)

    def logger(state):
        return (torch.arange(len(state)) % 20 == 0).long()

    world = World(lambda n: torch.zeros(n, 1), step, logger, constant(1), 1.0, 1)
    estimates = [evaluated(world, rows=1000, seed=seed).estimate() for seed in range(8)]
    assert any(each.value < 1e-4 for each in estimates)
    assert all(each.high > 0.01 for each in estimates)


def test_a_policy_that_may_never_end_has_no_value_without_a_discount():
    def step(state, action):
        return 1 - state, torch.ones(len(state)), (action == 0) & by_chance(state, 0.5)

    world = World(lambda n: torch.zeros(n, 1), step, fair_coin, constant(1), 1.0, 200)
    endless, ending = (evaluated(replace(world, policy=constant(a))).estimate() for a in (1, 0))
    assert endless.verdict == "unsupported"
    assert "never end" in " ".join(endless.reasons)
    assert ending.verdict == "supported"
    assert holds(ending, 2)
    assert evaluated(world, horizon=7).estimate().value == pytest.approx(7, rel=0.01)


@dataclass(frozen=True)
class Guess(dm.Settings):
    value: float = 0.0

    def fit(self, problem):
        return [dm.Fit(self.value) for _ in problem.policies]


@dataclass(frozen=True)
class Inflated(dm.Settings):
    """A critic that is too high everywhere, with honest residuals: each is high by (1 − γ) times as much."""

    excess: float = 0.0

    def fit(self, problem):
        fit, excess = solve_linear(problem), self.excess / problem.log.reward_unit
        own = fit.evidence
        evidence = replace(own, residual=own.residual + (1 - problem.log.gamma) * excess, timed_errors=None)
        return [
            dm.Fit(
                fit.value + self.excess, evidence=replace(evidence, start_values=own.start_values + excess)
            )
        ]


def test_an_estimator_without_evidence_borrows_an_interval_that_holds_the_defaults():
    default, truth = evaluated(ladder()).estimate(), value_of(ladder())
    near, far = (evaluated(ladder(), Guess(value)).estimate() for value in (default.value + 0.1, 12.0))
    assert (near.verdict, far.value) == ("supported", 12)
    assert far.verdict != "supported"
    for each in (near, far):
        assert each.low <= default.low + 1e-6
        assert each.high >= default.high - 1e-6
        assert holds(each, truth)


def test_an_estimator_with_evidence_is_audited_on_its_own_residuals():
    sound, inflated = (evaluated(glide(0.3), Inflated(excess)).estimate() for excess in (0.0, 5.0))
    assert sound.verdict == "supported"
    assert inflated.diagnostics["game_value"] == pytest.approx(5, rel=0.05)
    assert inflated.verdict != "supported"
    assert holds(inflated, value_of(glide(0.3)))


def test_residuals_that_are_not_numbers_support_nothing():
    @dataclass(frozen=True)
    class Overflowing(dm.Settings):
        def fit(self, problem):
            fit = solve_linear(problem)
            fit.evidence.timed_errors[0] = torch.nan
            return [fit]

    found = evaluated(glide(0.3), Overflowing(), rows=1000).estimate()
    assert found.verdict == "unsupported"
    assert found.low < value_of(glide(0.3)) < found.high


@dataclass(frozen=True)
class Beaten(dm.Settings):
    """A linear critic that lost to its adversary, where the network then diverged."""

    def fit(self, problem):
        critics, density = SimpleNamespace(problem=problem), problem.log.gamma**problem.log.step + 0.01
        return [closer_fit(solve_linear(problem), dm.Fit(np.nan, "It diverged."), critics, 0, density)]


def test_a_beaten_linear_critic_is_doubted_most_when_the_network_diverges():
    kept, plain = (evaluated(glide(0.3), each, rows=1000).estimate() for each in (Beaten(), LINEAR))
    assert kept.value == plain.value
    assert kept.margins["fitting"] > kept.margins["sampling"] > plain.margins["fitting"]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_column_that_only_stands_for_a_hidden_trait_shows_in_earlier_luck(is_hidden):
    """The trait pays, and raises the second column. So does the action, which pays nothing."""

    def step(state, action):
        trait, sign = state.T
        sign = 0.5 * (sign + trait) + action - 0.5 + 0.5 * torch.randn(len(state))
        return torch.stack([trait, sign], 1), 1 + trait + 0.3 * torch.randn(len(state)), by_chance(state, 0)

    world = World(lambda n: torch.randn(n, 2), step, fair_coin, constant(1), 0.8, 20, hidden=int(is_hidden))
    found = evaluated(world, LINEAR, rows=8000).estimate()
    assert (found.value > 6) == is_hidden
    assert found.diagnostics["luck_bias"] > 0.5 if is_hidden else abs(found.diagnostics["luck_bias"]) < 0.05
    assert holds(found, 5)


def test_a_linear_critic_that_fits_the_wrong_rows_is_found_out():
    """The policy gains only before the machine wears out, and most of the log comes after that."""
    world, surprise = Trial("linear", 25_000, 10, has_gap=False).world()
    found, truth = evaluated(world, Beaten(), rows=25_000).estimate(), value_of(world)
    assert surprise == "drift"
    assert truth - found.value > 3 * found.margins["sampling"]
    assert found.diagnostics["other_error"] > 0.4 * (truth - found.value)
    assert holds(found, truth)


def test_the_actions_effect_in_rare_states_is_shrunk_where_backups_magnify_its_noise(monkeypatch):
    """The log steers away from a ledge on either side, and the policy walks toward the nearer one."""

    def step(state, action):
        after = state + 0.2 * action + 0.03 * torch.randn_like(state)
        return after, torch.ones(len(state)), after[:, 0].abs() > 1

    def logger(state):
        return (torch.randn_like(state) - state.sign() / 2).clamp(-1, 1)

    world = World(lambda n: torch.rand(n, 1) - 0.5, step, logger, lambda obs: obs.sign() / 2, 0.95, 50)
    calmed = evaluated(world, LINEAR, 20_000, seed=7).estimate()
    monkeypatch.setattr("deep_minmax.fitting.linear._CALMED", 0)
    assert half_width(calmed) < 0.8 * half_width(evaluated(world, LINEAR, 20_000, seed=7).estimate())
    assert holds(calmed, value_of(world))
