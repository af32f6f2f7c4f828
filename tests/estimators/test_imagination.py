from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

import deep_minmax as dm
from deep_minmax.learning import checkpoints

GAMMA = 0.9
SMALL = dm.Minimax(steps=300, width=32)


def glide(noise=0.0, end_chance=0.0, episodes=120, length=30):
    """s′ = s/2 + a + noise, and r = −(s′ − 1)², under uniform actions."""
    rng = np.random.default_rng(0)
    actions, states = rng.uniform(-1, 1, (episodes, length)), np.zeros((episodes, length + 1))
    for t in range(length):
        states[:, t + 1] = states[:, t] / 2 + actions[:, t] + noise * rng.normal(size=episodes)
    terminals = rng.random((episodes, length)) < end_chance
    kept = (terminals.cumsum(1) - terminals == 0).ravel()
    log = {
        "observations": states[:, :-1].reshape(-1, 1),
        "actions": actions.reshape(-1, 1),
        "rewards": -np.square(states[:, 1:].ravel() - 1),
        "next_observations": states[:, 1:].reshape(-1, 1),
        "terminals": terminals.ravel(),
        "timeouts": (np.arange(actions.size) % length == length - 1) & ~terminals.ravel(),
    }
    return {name: column[kept] for name, column in log.items()}


def value_of_pushing(push, noise=0.0, end_chance=0.0):
    t = np.arange(1, 300)
    mean, variance = 2 * push * (1 - 0.5**t), noise**2 * (1 - 0.25**t) / 0.75
    return -np.sum((GAMMA * (1 - end_chance)) ** (t - 1) * ((mean - 1) ** 2 + variance))


def push(obs):
    return torch.full((len(obs), 1), 0.2)


def estimates(log, policies, settings=SMALL, **options):
    options = {"gamma": GAMMA, "intervals": False} | options
    return dm.evaluate(log, policies, estimators=[settings], **options).estimates


@pytest.mark.parametrize("end_chance", [0.0, 0.05])
def test_imagined_rows_alone_give_the_value(end_chance):
    alone = replace(SMALL, imagined_share=1.0, exact_solve=False)
    [found] = estimates(glide(end_chance=end_chance, episodes=600), push, alone)
    assert found.diagnostics["model_error"] < 0.05
    assert found.value == pytest.approx(value_of_pushing(0.2, end_chance=end_chance), rel=0.1)


def test_imagined_paths_stop_at_the_horizon():
    alone = replace(SMALL, steps=600, imagined_share=1.0, exact_solve=False)
    [found] = estimates(glide(), push, alone, gamma=1.0, horizon=40)
    assert found.value == pytest.approx(-np.sum((0.4 * (1 - 0.5 ** np.arange(1, 41)) - 1) ** 2), rel=0.05)


def test_imagined_paths_keep_the_noise_of_random_transitions():
    # Once at s = 1, this policy loses nothing but the noise's variance, which the mean path would miss.
    def hold(obs):
        return 1 - obs / 2

    log = glide(noise=0.04, episodes=600)
    log["rewards"] = -np.abs(log["observations"][:, 0] - 1)
    [found] = estimates(
        log, hold, replace(SMALL, steps=900, imagined_share=1.0, exact_solve=False), starts=[1.0]
    )
    assert found.value == pytest.approx(-0.04 * np.sqrt(2 / np.pi) * GAMMA / (1 - GAMMA), rel=0.35)


def test_a_model_that_misses_unseen_steps_leaves_the_game_to_the_log():
    noisy = glide(noise=0.5)
    [found], [plain] = (estimates(noisy, push, replace(SMALL, imagined_share=each)) for each in (0.8, 0.0))
    assert "model_error" not in found.diagnostics
    assert found.value == plain.value == pytest.approx(value_of_pushing(0.2, noise=0.5), rel=0.1)


def test_a_model_that_stalls_is_given_up_early(interrupter):
    watcher = interrupter(None, None)
    estimates(glide(noise=0.5), push, observers=[watcher])
    assert 0 < max(step for stage, step in watcher.seen if stage == "model") < 1.5 * SMALL.steps / 2


def test_counts_are_never_imagined():
    log = glide()
    count = (np.arange(len(log["rewards"])) % 30)[:, None]
    log["observations"] = np.hstack([log["observations"], count])
    log["next_observations"] = np.hstack([log["next_observations"], count + 1])
    data = dm.load_dataset(log, observation_space=spaces.Box(-np.inf, np.inf, (2,)))
    [found] = estimates(data, push)
    assert "model_error" not in found.diagnostics


def test_a_policy_that_knows_only_logged_states_trains_apart():
    log = glide()
    known = torch.tensor(np.vstack([log["observations"], log["next_observations"]])).float()

    def lookup(obs):
        if not torch.isin(obs.float(), known).all():
            raise KeyError("not a logged state")
        return push(obs)

    first, second = estimates(log, {"lookup": lookup, "push": push})
    assert (first.policy, second.policy) == ("lookup", "push")
    assert "model_error" not in first.diagnostics
    assert first.value == pytest.approx(value_of_pushing(0.2), rel=0.1)
    assert second.value == estimates(log, push)[0].value


def test_an_imagining_run_resumes_to_the_same_interval(tmp_path, monkeypatch, interrupter):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    log, options = glide(), {"intervals": True, "device": "cpu"}
    for stage, step in [("model", 50), ("model", 113), ("critic", 75)]:
        with pytest.raises(KeyboardInterrupt):
            estimates(log, push, checkpoints=tmp_path, observers=[interrupter(stage, step)], **options)
    [resumed], [unbroken] = (
        estimates(log, push, checkpoints=tmp_path, **options),
        estimates(log, push, **options),
    )
    assert (resumed.value, resumed.low, resumed.high) == (unbroken.value, unbroken.low, unbroken.high)
    assert resumed.low < value_of_pushing(0.2) < resumed.high
    assert resumed.diagnostics["model_error"] < 0.05
    # The critic also knows the actions that the policy doesn't take.
    q = dm.load_networks(tmp_path)["push"].q(push, [[0.0], [0.0]], [[0.9], [-0.9]])
    assert (q[0] - q[1]).item() > 4
