"""Against files and actions from the real d3rlpy: see d3rlpy_agents/make.py."""

import json
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies, load_policy

CONTINUOUS = ["cql", "cal_ql", "ddpg", "td3", "sac", "awac", "iql", "td3_plus_bc", "rebrac", "prdc", "bc"]
DISCRETE = [f"discrete_{name}" for name in ("bc", "sac", "bcq", "cql", "qr", "iqn", "pixels")]


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    with tarfile.open(Path(__file__).with_name("d3rlpy_agents") / "agents.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(agents):
    return dict(np.load(agents / "expected.npz"))


def bound_with_rows(path, expected, **options):
    obs = expected["images" if "pixels" in path.name else "obs"]
    actions = spaces.Discrete(3) if "discrete" in path.name else spaces.Box(-5, 5, (2,))
    policy, rows = pickle.loads(pickle.dumps(load_policy(path, **options))), obs.reshape(len(obs), -1)
    return bind(policy, spaces.Box(-np.inf, np.inf, obs.shape[1:]), actions, rows), rows


@pytest.mark.parametrize("name", CONTINUOUS + DISCRETE)
def test_a_saved_agent_acts_as_d3rlpy_predicts(name, agents, expected):
    bound, rows = bound_with_rows(agents / f"{name}.d3", expected)
    assert not bound.is_random
    np.testing.assert_allclose(bound.act(rows), expected[name], atol=2e-5)


@pytest.mark.parametrize("name", ["sac", "iql", "awac", "discrete_sac"])
def test_sampled_agents_have_the_moments_of_sample_action(name, agents, expected):
    bound, rows = bound_with_rows(agents / f"{name}.d3", expected, deterministic=False)
    with seeded(0):
        draws = bound.sample(rows[:4], 50_000).double().reshape(50_000, 4, -1)
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], expected[f"{name} moments"], atol=0.04)


def test_a_runs_folder_gives_its_checkpoints_in_order(agents, expected, tmp_path):
    run = agents / "d3rlpy_logs/run"
    assert list(load_policies(run)) == ["model_5", "model_10", "weights"]
    bound, rows = bound_with_rows(run / "weights.pt", expected)
    np.testing.assert_allclose(bound.act(rows), expected["sac"], atol=2e-5)
    with pytest.raises(InputError, match=r"params\.json beside it"):
        load_policy(shutil.copy(run / "weights.pt", tmp_path))


@pytest.mark.parametrize("device", [b"cpu", b"cuda:0"])
def test_an_iqn_trace_takes_any_batch_on_the_cpu(device, agents, expected, tmp_path):
    path = tmp_path / "discrete.pt"
    with zipfile.ZipFile(agents / "discrete_iqn_traced.pt") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'device("cpu")', b'device("%s")' % device))
    bound, rows = bound_with_rows(path, expected)
    for count in (64, 32, 1):  # 32 rows would each get one of its 32 quantiles.
        assert bound.act(rows[:count]).tolist() == expected["discrete_iqn"][:count].tolist()
    assert bound.source.policy.can_vmap


def test_an_algorithm_that_is_not_rebuilt_works_through_its_export(agents, expected):
    with pytest.raises(InputError, match=r"bcq\.d3.*algorithm bcq.*save_policy"):
        load_policy(agents / "bcq.d3")
    bound, rows = bound_with_rows(agents / "bcq_traced.pt", expected)
    assert bound.is_random
    assert bound.act(rows).shape == (64, 2)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("observation_scaler", "scaler mine"),
        ("action_scaler", "scaler mine"),
        ("actor_encoder_factory", "encoder mine"),
    ],
)
def test_a_users_own_parts_are_refused(key, message, agents, tmp_path):
    saved = pickle.loads((agents / "sac.d3").read_bytes())
    config = json.loads(saved["config"])
    config["config"]["params"][key]["type"] = "mine"
    (tmp_path / "own.d3").write_bytes(pickle.dumps(saved | {"config": json.dumps(config)}))
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "own.d3")


def test_a_d3_file_runs_no_code(agents, tmp_path, touching):
    saved = pickle.loads((agents / "sac.d3").read_bytes())
    for content in (touching, saved | {"torch": pickle.dumps(touching, 2)}):
        (tmp_path / "odd.d3").write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=r"odd\.d3"):
            load_policy(tmp_path / "odd.d3")
    assert not (tmp_path / "ran").exists()
