import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.core.fingerprints import same_input
from deep_minmax.core.migrations import migrated
from deep_minmax.policies.bound import bind
from deep_minmax.runs import inputs
from deep_minmax.runs.folders import checkpoint_folder
from deep_minmax.runs.identity import Identity


@pytest.fixture(scope="module")
def data(drift):
    return dm.load_dataset(drift)


def known_by(data, policy, *starts):
    bound = bind(policy, data.observation_space, data.action_space, data.obs, "p")
    return list(inputs.of_policies(data, [bound], *starts).values())


def usual(obs):
    return torch.tanh(obs) / 2


@pytest.mark.parametrize("where", ["a row", "the end of an episode", "a given start"])
def test_a_policy_that_differs_in_one_state_is_another(data, where):
    starts = np.array([[0.123], [0.456]], np.float32)
    state = {"a row": data.obs[1234], "the end of an episode": data.next_obs[59], "a given start": starts[1]}
    first, second = (
        known_by(data, lambda obs, by=by: usual(obs) + by * (obs == state[where].item()), "given", starts)
        for by in (0, 1e-3)
    )
    assert not all(map(same_input, first, second))


def test_another_machines_rounding_is_the_same_policy_and_a_small_shift_is_not(data):
    (first,), (rounded,) = known_by(data, usual), known_by(data, lambda obs: usual(obs) * 3.3 / 3.3)
    assert first != rounded
    assert same_input(first, rounded)
    assert not same_input(first, *known_by(data, lambda obs: usual(obs) + 1e-5))


@pytest.mark.parametrize("generator", [np.random, np.random.default_rng(0)])
def test_a_random_policy_is_known_again_whichever_generator_it_uses(data, generator):
    def known(mean=0.0, sigma=0.2):
        return known_by(
            data, lambda obs: usual(obs) + torch.tensor(generator.normal(mean, sigma, obs.shape))
        )[0]

    assert same_input(known(), known())
    assert not same_input(known(), known(mean=0.03))
    assert not same_input(known(), known(sigma=0.25))


def test_chances_are_compared_even_where_draws_would_agree(finite):
    data = dm.load_dataset(finite.log)
    first, second = (
        known_by(
            data, lambda obs, p=p: torch.distributions.Categorical(torch.tensor([[p, 1 - p]] * len(obs)))
        )
        for p in (0.5, 0.5001)
    )
    assert not same_input(*first, *second)


def test_a_policy_that_fails_beyond_the_logs_rows_is_still_known_by_them(data):
    last = data.next_obs[59].item()
    first, second = (
        known_by(data, lambda obs, a=a: torch.where(obs == last, torch.nan, a)) for a in (0, 0.5)
    )
    assert not same_input(*first, *second)


def test_the_logs_key_follows_the_log_alone(data):
    def key(log, **settings):
        return Identity(settings, inputs.of_log(log), {"the policy p": str(settings)}).log_key

    assert key(data, seed=0) == key(data, seed=1)
    others = [replace(data, reward=-data.reward), *(replace(data, encoder=f) for f in (torch.sin, torch.cos))]
    assert len({key(log) for log in [data, *others]}) == 4


@pytest.mark.parametrize(
    ("then", "now", "differs"),
    [({"width": 128}, {"width": 64}, 0), ({"width": 8}, {"width": 64}, 1), ({}, {"by": "age"}, 1)],
)
def test_against_an_old_record_only_settings_that_the_user_changed_count(then, now, differs):
    stored = migrated("identity", {"settings": then | {"dropped": None}, "inputs": {}})
    identity = Identity(now | {"added": 3}, defaults={"width": 64, "added": 3, "by": None})
    assert len(list(identity.differences(stored))) == differs


def test_a_list_of_files_cannot_reach_outside_its_folder(tmp_path):
    (mine := tmp_path / "mine.txt").touch()
    (tmp_path / "run").mkdir()
    record = {"format_version": 3, "settings": {"a": 1}, "inputs": {}, "files": ["../mine.txt", str(mine)]}
    (tmp_path / "run/identity.json").write_text(json.dumps(record))
    with checkpoint_folder(tmp_path / "run", Identity({"a": 2})) as folder:
        assert not folder.holds("../mine.txt")
    assert mine.exists()


def test_fqi_refuses_the_checkpoints_of_another_log(drift, tmp_path):
    options = {"gamma": 0.5, "settings": dm.FQI(steps=25, width=8), "checkpoints": tmp_path}
    first, again = (dm.fitted_q_iteration(drift, tmp_path / f"{i}.safetensors", **options) for i in "ab")
    assert first.read_bytes() == again.read_bytes()
    with pytest.raises(dm.InputError, match="the log has changed"):
        dm.fitted_q_iteration(drift | {"rewards": -drift["rewards"]}, tmp_path / "c.safetensors", **options)


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, OSError])
@pytest.mark.parametrize("failing", ["disagreement", "rollout"])
def test_a_failing_simulator_costs_no_estimate(finite, monkeypatch, failing, failure):
    def fail(*_, **__):
        raise failure("no licence")

    monkeypatch.setattr(f"deep_minmax.simulation.comparison.{failing}", fail)
    options = {"gamma": 0.5, "estimators": "linear", "intervals": False, "rollouts": 2}
    result = dm.evaluate(finite.log, finite.policies["first"], env=finite.mdp.env(3), **options)
    assert result.estimate().value == pytest.approx(finite.truths(0.5)[0], abs=0.2)
    assert any("no licence" in note for note in result.notes)
