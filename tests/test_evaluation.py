import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax import evaluation

SMALL = {"gamma": 0.8, "estimators": [dm.Minimax(steps=100, width=16)]}
STORED_RUN = Path(__file__).parent / "stored_run_v1"


def constant(action):
    return lambda obs: torch.full((len(obs), 1), action)


def test_rollouts_measure_the_same_quantity_and_change_no_estimate(finite):
    options = SMALL | {"starts": [1], "intervals": False}
    result = dm.evaluate(finite.log, finite.policies, env=finite.mdp.env(3), rollouts=150, **options)
    truth, measured = finite.mdp.state_values(finite.policies["first"], 0.8)[1], result.rollouts["first"]
    assert measured.value == pytest.approx(truth, abs=3 * measured.standard_error)
    assert result.estimate("first").value == pytest.approx(truth, rel=0.05)
    without = dm.evaluate(finite.log, finite.policies, rollouts=500, **options)
    assert without.estimate("first").value == result.estimate("first").value
    assert not without.rollouts
    assert "no rollouts" in without.notes[0]


def test_the_self_check_matches_the_logs_returns(finite):
    result = dm.evaluate(finite.log, finite.policies["first"], self_check=True, **SMALL)
    assert result.policies == ["policy"]
    assert result.self_check.value == pytest.approx(result.logging_policy.value, rel=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.0}, "gamma"),
        ({"gamma": 1 - 1e-9}, "gamma=0.999999999 without a horizon needs episodes that end"),
        ({"gamma": -0.1}, "gamma"),
        ({"gamma": math.nan}, "gamma"),
        ({"horizon": 0}, "horizon"),
        ({"rollouts": -1}, "rollouts"),
        ({"device": "cuda:99"}, "CUDA GPUs"),
        ({"device": "abacus"}, "device"),
        ({"estimators": ["minmax"]}, "not an estimator"),
        ({"estimators": []}, "No estimator"),
        ({"starts": [[1.0, 2.0]]}, "starts"),
        ({"starts": "env"}, "names no environment"),
        ({"policies": lambda obs: torch.zeros(len(obs), 3)}, "shape"),
    ],
)
def test_bad_input_gets_one_message(drift, options, message):
    with pytest.raises(dm.InputError, match=message):
        dm.evaluate(**{"data": drift, "policies": constant(0.0)} | options)


def test_bad_settings_are_refused():
    with pytest.raises(dm.InputError, match=r"estimator\.steps must be a positive whole number"):
        dm.Minimax(steps=0)


def test_one_failing_policy_costs_the_others_nothing_and_groups_change_nothing(drift, monkeypatch):
    rare = float(np.float32(drift["observations"][7, 0]))
    policies = {"fails": lambda obs: torch.where(obs == rare, torch.nan, 0.0), "fine": constant(0.5)}
    together = dm.evaluate(drift, policies, **SMALL)
    assert "fails" in together.estimate("fails").failure
    assert not together.estimate("fine").failed
    brief = {"gamma": 0.8, "estimators": [dm.FQE(steps=20, width=16)], "intervals": False}
    stacked = dm.evaluate(drift, policies, **brief)
    monkeypatch.setattr(evaluation, "group_size", lambda *_: 1)
    apart = dm.evaluate(drift, policies, **brief)
    assert apart.estimate("fails").failed
    assert apart.estimate("fine").value == pytest.approx(stacked.estimate("fine").value, rel=0.01)


def test_a_folder_refuses_another_run(drift, tmp_path):
    options = SMALL | {"data": drift, "policies": constant(0.5), "estimators": [dm.Minimax(critic="linear")]}
    dm.evaluate(checkpoints=tmp_path, **options)
    for change, message in [
        ({"gamma": 0.7}, "gamma was 0.8 and is now 0.7"),
        ({"policies": constant(0.1)}, "the policy policy has changed"),
        ({"data": drift | {"rewards": -drift["rewards"]}}, "the log has changed"),
    ]:
        with pytest.raises(dm.InputError, match=message):
            dm.evaluate(checkpoints=tmp_path, **options | change)


def test_a_run_stored_in_format_1_still_opens():
    """The `drift` log, with the action fixed at 0.5 and γ = 0.8."""
    result = dm.Result.load(STORED_RUN)
    assert (
        result.estimate().value
        == json.loads((STORED_RUN / "result.json").read_text())["estimates"][0]["value"]
    )
    assert result.estimate().low < result.estimate().value < result.estimate().high
    q = dm.load_networks(STORED_RUN)["policy"].q(constant(0.5), [[0.0]], [[0.5]])
    assert q.item() == pytest.approx(result.estimate().value, rel=1e-4)
    assert dm.load_policy(STORED_RUN / "greedy.safetensors")(torch.zeros(1, 1)).item() == pytest.approx(
        0.8551, abs=1e-4
    )


def test_a_public_minari_log_evaluates(shared):
    data = dm.load_dataset(shared / "datasets/minari/D4RL/door/human-v2")
    result = dm.evaluate(data, lambda obs: torch.zeros(len(obs), 28), rollouts=5, **SMALL)
    assert math.isfinite(result.estimate().value)
    assert result.estimate().verdict == "unsupported"


def test_reference_scores_are_kept_only_for_whole_episodes(finite):
    spec = {"id": "Unregistered-v0", "max_episode_steps": 30}
    log = replace(finite.log, origin=replace(finite.log.origin, env_spec=spec, reference_scores=(0, 9)))
    for horizon, expected in ((30, (0, 9)), (10, None)):
        result = dm.evaluate(log, finite.policies, gamma=1, horizon=horizon, intervals=False)
        assert result.reference_scores == expected


def test_a_cautious_version_is_judged_on_the_episodes_that_its_policy_never_saw(finite, tmp_path):
    file = dm.fitted_q_iteration(finite.log, tmp_path / "q.safetensors", gamma=0.8, settings=dm.FQI(steps=20))
    result = dm.evaluate(finite.log, dm.within_support(file, finite.log), gamma=0.8, intervals=False)
    assert "was fitted to this log" in result.notes[0]
