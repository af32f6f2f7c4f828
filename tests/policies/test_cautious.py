import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.policies.bound import bind_to
from tests.wards import QUICK, everyone, logged, patients

FRAME, NEW = patients(), patients(2000, seed=5).set_index("Patient")
WEAK = FRAME.Kidneys == "weak"


@pytest.fixture(scope="module")
def data():
    return logged(FRAME, 0.5 * ~WEAK, np.where(WEAK, -3.0, 1.0))


def test_it_is_deployed_on_new_rows_without_the_log(data):
    stored = pickle.dumps(dm.within_support(everyone, data))
    assert b"patient-" not in stored
    assert not any(row.tobytes() in stored for row in data.obs[::30])
    cautious, weak = pickle.loads(stored), NEW.Kidneys == "weak"
    assert (cautious(NEW)["drug"] == ~weak).mean() > 0.995
    assert not cautious(NEW)["drug"][weak].any()
    assert set(cautious.act(NEW)[weak]) == {"wait"}
    assert cautious.defers(NEW)[weak].all()
    assert cautious.defers(NEW.assign(Age=150)).all()


def test_the_reported_version_is_the_deployed_one_whatever_the_seed(data):
    twin = replace(data)
    reported = dm.evaluate(twin, everyone, seed=3, **QUICK).estimate().within_support
    deployed = dm.within_support(everyone, data)
    own = dm.evaluate(data, deployed, seed=3, **QUICK).estimate()
    for name in ("value", "low", "high", "disagreement", "confounding", "sampling_draws"):
        assert getattr(reported, name) == getattr(own, name)
    assert own.verdict == "supported"
    # A model of current practice that was fitted during a run is the same one.
    weights = (dm.within_support(everyone, each).precedent.model.network.weights[0] for each in (twin, data))
    assert torch.equal(*weights)
    assert own.low < 1 - WEAK.mean() < own.high


def test_it_leaves_no_sliver_of_a_gap_whose_edge_the_model_blurs():
    data = logged(FRAME, 0.5 * (FRAME.Noise < 1))
    drug = dm.within_support(everyone, data)(NEW)["drug"]
    assert not drug[NEW.Noise > 1.01].any()
    assert drug[NEW.Noise < 0.6].mean() > 0.98


def test_a_covered_policy_is_left_alone():
    assert not dm.within_support(everyone, logged(FRAME, 0.3)).defers(FRAME).any()


def test_a_table_defers_to_its_own_counts_and_rolls_out():
    mdp = dm.FiniteMDP.random(4, 3, seed=0)

    data = mdp.sample(np.tile([0.7, 0.3, 0], (4, 1)), 100, 20)
    half = dm.load_policy(
        lambda obs: torch.distributions.Categorical(torch.tensor([0, 0.5, 0.5]).expand(len(obs), -1)),
        data=data,
        within_support=True,
    )
    first = (data.obs == data.obs[0]).all(1)
    expected = np.bincount(data.action[first], minlength=3) / first.sum() / 2 + [0, 0.5, 0]
    table = half(torch.arange(4)).probs.double().numpy()
    assert table[int(data.obs[0, 0])] == pytest.approx(expected)
    measured = dm.rollout(mdp.env(), half, gamma=0.5, episodes=200)
    assert measured.value == pytest.approx(mdp.value(table, 0.5), abs=4 * measured.standard_error)


def test_another_table_is_read_by_its_labels(data):
    other = logged(NEW[NEW.Kidneys != "donated"].reset_index(), 0.5)
    chances = bind_to(dm.within_support(everyone, data), other).probabilities(other.obs).numpy()
    is_weak = other.frame(other.obs).Kidneys == "weak"
    drug = chances[:, other.table.action_labels.index("drug")]
    assert not drug[is_weak].any()
    assert drug[~is_weak].mean() > 0.99


def test_the_option_needs_the_log():
    with pytest.raises(dm.InputError, match="needs its log for within_support"):
        dm.load_policy(everyone, within_support=True)
