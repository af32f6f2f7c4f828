"""When the default estimator rolls a policy out in a learned model, and when it stays on the log."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.fitting import model_rollouts
from deep_minmax.models.dynamics import Dynamics
from scripts.calibration.worlds import World
from tests.worlds import LINEAR, MODELLED, constant, critic_of, evaluated, glide, log_of, uniform, value_of

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")
WORLD = glide(gamma=0.8, time_limit=15)


def estimates(log, policies, **options):
    return dm.evaluate(log, policies, gamma=0.8, estimators=[MODELLED], intervals=False, **options).estimates


def test_a_model_that_misses_unseen_steps_is_given_up_early_and_changes_nothing(interrupter):
    noisy, watcher = glide(0.5, gamma=0.8), interrupter(None, None)
    found = evaluated(noisy, replace(MODELLED, steps=1000), intervals=False, observers=[watcher]).estimate()
    without = evaluated(noisy, replace(MODELLED, imagined_share=0.0), intervals=False).estimate()
    assert critic_of(found) == "solved"
    assert found.value == without.value == pytest.approx(value_of(noisy), rel=0.08)
    assert 0 < sum(stage == "dynamics" for stage, _ in watcher.seen) < 20  # Of 40 readings.


def test_a_systems_own_noise_is_forgiven_only_on_a_large_log(monkeypatch):
    noisy = glide(0.11, gamma=0.8)
    assert critic_of(evaluated(noisy, MODELLED, intervals=False).estimate()) != "model"
    monkeypatch.setattr(model_rollouts, "LARGE_LOG", 3000)
    found = evaluated(noisy, MODELLED, intervals=False).estimate()
    assert 0.1 < found.diagnostics["model_error"] < 0.2
    assert found.value == pytest.approx(value_of(noisy), rel=0.03)


def test_counts_are_never_modelled():
    log = log_of(WORLD)
    for name, count in (("observations", log["step"]), ("next_observations", log["step"] + 1)):
        log[name] = np.column_stack([log[name], count])
    [found] = estimates(log, constant(0.5))
    assert critic_of(found) != "model"


def test_a_policy_that_knows_only_logged_states_stays_on_the_log():
    log = log_of(WORLD)
    known = torch.tensor(np.vstack([log["observations"], log["next_observations"]]))

    def lookup(obs):
        if not torch.isin(obs, known).all():
            raise KeyError("not a logged state")
        return constant(0.5)(obs)

    first, second = estimates(log, {"lookup": lookup, "anywhere": constant(0.5)})
    assert (first.policy, critic_of(first) == "model", critic_of(second)) == ("lookup", False, "model")
    assert [first.value, second.value] == pytest.approx([value_of(WORLD)] * 2, rel=0.03)


def test_the_games_value_takes_a_models_bias_off_the_estimate(monkeypatch):
    step = Dynamics.step

    def pushed(self, *inputs):
        outcome = step(self, *inputs)
        return outcome._replace(state=outcome.state - 0.15)

    monkeypatch.setattr(Dynamics, "step", pushed)
    monkeypatch.setattr(model_rollouts, "MOSTLY", 2)
    corrected, plain = (
        evaluated(WORLD, replace(MODELLED, adversary=each), intervals=False).estimate()
        for each in (True, False)
    )
    truth = value_of(WORLD)
    assert plain.value < truth - 0.2
    assert abs(corrected.value - truth) < abs(plain.value - truth) / 3
    assert corrected.diagnostics["model_correction"] == pytest.approx(corrected.value - plain.value, abs=0.01)


@pytest.mark.parametrize(("settings", "critic"), [(MODELLED, "model"), (LINEAR, "solved")])
def test_a_gap_in_the_first_step_is_not_lost_in_a_long_return(settings, critic):
    def start(n):
        return torch.column_stack([torch.rand(n) - 0.5, 1 + 0.1 * torch.rand(n)])

    def step(state, action):
        after = torch.column_stack([state[:, 0] / 2 + action[:, 0], state[:, 1] / 10])
        return after, 1 + after[:, 0], (state[:, 1] > 0.5) & (action[:, 0] > 0.3)

    def logger(state):
        return uniform()(state) * torch.where(state[:, 1:] > 0.5, 0.2, 1.0)

    world = World(start, step, logger, constant(0.8), 1.0, 20, horizon=1000)
    found = evaluated(world, settings).estimate()
    assert (critic_of(found), found.verdict) == (critic, "unsupported")
    assert found.low <= 2
