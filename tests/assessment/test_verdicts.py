from dataclasses import fields

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.assessment.evidence import Evidence
from deep_minmax.assessment.logged import logged_value
from deep_minmax.assessment.verdicts import judge
from deep_minmax.simulation.finite import TabularPolicy

SMALL = [dm.Minimax(steps=300, width=32)]


def constant(action):
    return lambda obs: torch.full((len(obs), 1), action)


def test_the_standard_error_is_the_spread_over_fresh_logs(finite):
    mdp, policy = finite.mdp, finite.policies["first"]

    def plug_in(log):
        counts = np.zeros(mdp.transition.shape)
        np.add.at(counts, (log.obs[:, 0], log.action, log.next_obs[:, 0]), 1)
        counts[mdp.terminal] = 1
        start = np.bincount(log.starts[:, 0], minlength=mdp.n_states) / log.n_episodes
        return dm.FiniteMDP(counts / counts.sum(-1, keepdims=True), mdp.reward, start, mdp.terminal).value(
            policy, 0.9
        )

    logs = [mdp.sample(mdp.uniform_policy(), 400, 30, seed) for seed in range(200)]
    estimate = dm.evaluate(logs[0], policy, gamma=0.9, estimators=SMALL).estimate()
    spread = np.std([plug_in(log) for log in logs])
    assert estimate.value == pytest.approx(plug_in(logs[0]), abs=0.1 * spread)
    assert (estimate.high - estimate.low) / 2 == pytest.approx(1.96 * spread, rel=0.25)
    assert np.std(estimate.sampling_draws) == pytest.approx(spread, rel=0.3)
    assert estimate.verdict == "supported"


def test_actions_beyond_the_log_are_unsupported_and_never_recommended(drift):
    result = dm.evaluate(
        drift, {"within": constant(0.3), "beyond": constant(1.6)}, gamma=0.9, estimators=SMALL
    )
    within, beyond = result.estimates
    assert (within.verdict, beyond.verdict) == ("supported", "unsupported")
    assert within.low < 0.3 / 0.055 < within.high < 1.2 * 0.3 / 0.055
    assert beyond.low < 1.6 / 0.055 < beyond.high
    assert "leaves what the log covers" in " ".join(beyond.reasons)
    assert result.recommendation().policy == "within"


def test_starts_beyond_the_log_are_unsupported(drift):
    estimate = dm.evaluate(drift, constant(0.0), gamma=0.9, estimators=SMALL, starts=[30.0]).estimate()
    assert estimate.verdict == "unsupported"
    assert "first steps" in " ".join(estimate.reasons)


def test_one_action_that_was_never_logged_is_found(finite):
    table = finite.mdp.uniform_policy().table.copy()
    table[0] = [1, 0]
    log = finite.mdp.sample(TabularPolicy(table), 500, 30)
    estimate = dm.evaluate(log, finite.mdp.uniform_policy(), gamma=0.9, estimators=SMALL).estimate()
    assert estimate.verdict == "unsupported"
    assert "never does" in " ".join(estimate.reasons)
    assert estimate.low < finite.mdp.value(finite.mdp.uniform_policy(), 0.9) < estimate.high


@pytest.mark.parametrize("episodes", [1, 4])
def test_a_few_episodes_give_a_wide_interval(drift, episodes):
    log = {name: values[: 30 * episodes] for name, values in drift.items()}
    estimate = dm.evaluate(log, constant(0.3), gamma=0.9, estimators=SMALL).estimate()
    assert estimate.verdict != "supported"
    assert estimate.low < 0.3 / 0.055 < estimate.high


def test_another_estimators_interval_holds_the_minimax_one(finite):
    estimators = {"poor": dm.FQE(steps=1), "minimax": SMALL[0]}
    poor, sound = dm.evaluate(
        finite.log, finite.policies["first"], gamma=0.9, estimators=estimators
    ).estimates
    assert poor.low <= sound.low + 1e-6 < sound.high <= poor.high + 2e-6
    assert poor.verdict != "supported"


def test_the_logged_value_continues_past_time_limits():
    mdp = dm.FiniteMDP.random(5, 2, rewards=(1, 2))
    log = mdp.sample(mdp.uniform_policy(), 500, time_limit=20)
    assert logged_value(log, 0.99, None).value == pytest.approx(
        mdp.value(mdp.uniform_policy(), 0.99), rel=0.01
    )
    assert logged_value(log, 1, 5).value == pytest.approx(mdp.value(mdp.uniform_policy(), 1, 5), rel=0.01)


def test_a_poor_ratio_hides_no_doubt_about_an_imagined_value():
    calm = dict.fromkeys((field.name for field in fields(Evidence)), 0.0) | {"neighbour_ratio": 1.1}
    enough = {"effective_episodes": 100, "effective_sample_size": 1000, "reach": 100, "model_error": 0.01}
    estimate, costs = dm.Estimate("policy", "minimax", value=-100.0), (-1000.0, 0.0)
    verdicts = [
        judge(
            estimate, Evidence(**calm | enough | {"size": 500, "solve_shift": shift}), -100.0, costs
        ).verdict
        for shift in (-5, -30)
    ]
    assert verdicts == ["supported", "weak"]
