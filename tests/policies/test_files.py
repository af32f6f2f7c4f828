"""DOPE's weights and exported graphs."""

import pickle
import sys

import h5py
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from torch import nn

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies, load_policy

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning"
)  # The exporters'.

OBS, ACTIONS = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))
ROWS = np.random.default_rng(0).uniform(-1, 1, (30, 3)).astype(np.float32)


def dope_weights(nonlinearity="relu", output="tanh_gaussian"):
    rng = np.random.default_rng(0)
    entries = {"nonlinearity": nonlinearity, "output_distribution": output}
    for name, shape in {"fc0": (5, 3), "fc1": (4, 5), "last_fc": (2, 4), "last_fc_log_std": (2, 4)}.items():
        entries[f"{name}/weight"] = np.asfortranarray(rng.normal(0, 0.5, shape).astype(np.float32))
        entries[f"{name}/bias"] = rng.normal(0, 0.5, shape[0])
    return entries


def dope_actions(weights, noise):
    def layer(name, x):
        return x @ weights[f"{name}/weight"].T + weights[f"{name}/bias"]

    bend = np.tanh if weights["nonlinearity"] == "tanh" else lambda x: np.maximum(x, 0)
    hidden = bend(layer("fc1", bend(layer("fc0", ROWS))))
    raw = layer("last_fc", hidden) + np.exp(layer("last_fc_log_std", hidden)) * noise
    return np.tanh(raw) if weights["output_distribution"] == "tanh_gaussian" else raw.clip(-1, 1)


def reloaded(path, obs_space=OBS, action_space=ACTIONS, **options):
    return bind(pickle.loads(pickle.dumps(load_policy(path, **options))), obs_space, action_space, ROWS)


@pytest.mark.parametrize("kind", [("relu", "tanh_gaussian"), ("tanh", "gaussian")])
@pytest.mark.parametrize("protocol", [2, 4, 5, "hdf5"])
def test_dope_policies_follow_their_formula(kind, protocol, tmp_path):
    weights, path = dope_weights(*kind), tmp_path / ("log.hdf5" if protocol == "hdf5" else "policy.pkl")
    if protocol == "hdf5":
        with h5py.File(path, "w") as file:
            for key, value in weights.items():
                file[f"metadata/policy/{key}"] = np.bytes_(value) if isinstance(value, str) else value
    else:
        path.write_bytes(pickle.dumps(weights, protocol))
    np.testing.assert_allclose(
        reloaded(path, deterministic=True).act(ROWS), dope_actions(weights, 0), atol=1e-5
    )
    sampled = reloaded(path)
    with seeded(0):
        noise = torch.randn(30, 2).numpy()
    with seeded(0):
        np.testing.assert_allclose(sampled.act(ROWS), dope_actions(weights, noise), atol=1e-5)


def test_a_pickle_gives_arrays_only(tmp_path, touching):
    code = touching
    for content in (code, dope_weights() | {"x": code}, dope_weights() | {"fc0/bias": np.array([code] * 5)}):
        (tmp_path / "policy.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(InputError, match=r"policy\.pkl"):
            load_policy(tmp_path / "policy.pkl")
    assert not (tmp_path / "ran").exists()


def test_weights_too_large_for_memory_are_refused_unread(tmp_path):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.create_dataset("metadata/policy/fc0/weight", (10**6, 10**6), "f4", chunks=(8, 8))
    with pytest.raises(InputError, match="declares more than"):
        load_policy(tmp_path / "log.hdf5")


class Net(nn.Module):
    def __init__(self, finish=torch.tanh):
        super().__init__()
        self.training = False  # The ONNX exporter ends by setting every layer to this.
        with seeded(0):
            self.layers, self.finish = (
                nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2)).eval(),
                finish,
            )

    def forward(self, obs):
        return self.finish(self.layers(obs))


def save(net, path, example, dynamic=False, **names):
    if path.suffix == ".pt2":
        shapes = [{0: torch.export.Dim("batch", max=7)}] if dynamic else None
        torch.export.save(torch.export.export(net, example, dynamic_shapes=shapes), path)
    elif path.suffix == ".pt":
        torch.jit.trace(net, example).save(path)
    else:
        axes = {"input_names": ["obs"], "dynamic_axes": {"obs": {0: "batch"}}} if dynamic else {}
        torch.onnx.export(net, (*example, {}), path, dynamo=False, **axes, **names)
    return path


FINISHES = {
    "plain": torch.tanh,
    "squeezed": lambda x: x.tanh().squeeze(),
    "baked": lambda x: x.tanh().reshape(1, 2),
    "discrete": lambda x: (50 * x).sin().argmax(1),
}


@pytest.mark.parametrize(
    ("suffix", "batch", "finish"),
    [
        *[(suffix, batch, "plain") for suffix in (".pt2", ".onnx") for batch in (1, 4, "any")],
        *[
            (suffix, 1, finish)
            for suffix in (".pt2", ".onnx")
            for finish in ("squeezed", "baked", "discrete")
        ],
        (".pt", 1, "plain"),
        (".pt", 1, "discrete"),
    ],
)
def test_an_export_for_any_batch_size_acts_as_its_module(suffix, batch, finish, tmp_path):
    net, obs = Net(FINISHES[finish]), torch.tensor(ROWS)
    path = save(net, tmp_path / f"net{suffix}", (obs[: 4 if batch == "any" else batch],), batch == "any")
    bound = reloaded(path, action_space=spaces.Discrete(2) if finish == "discrete" else ACTIONS)
    expected = torch.stack([net(row[None]).squeeze() for row in obs])
    for count in (30, 5, 1):
        torch.testing.assert_close(bound.act(ROWS[:count]), expected[:count])


def test_a_batch_of_one_onnx_graph_is_run_on_whole_batches(tmp_path):
    policy = load_policy(save(Net(), tmp_path / "net.onnx", (torch.zeros(1, 3),)))
    bound = bind(policy, OBS, ACTIONS, ROWS)
    policy.session = None  # The one that takes a single row.
    assert bound.act(ROWS).shape == (30, 2)


class Parts(nn.Module):
    def forward(self, first, second):
        return first * second.cos()


class Keyed(nn.Module):
    def forward(self, obs):
        return obs["b"] * obs["a"].cos()


@pytest.mark.parametrize("suffix", [".pt", ".pt2", ".onnx"])
def test_exports_take_tuple_and_dict_observations(suffix, tmp_path):
    one, two, obs = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,)), torch.tensor(ROWS)
    path = save(Parts(), tmp_path / f"parts{suffix}", (obs[:1, :1], obs[:1, 1:]))
    torch.testing.assert_close(
        reloaded(path, spaces.Tuple([one, two])).act(ROWS), obs[:, :1] * obs[:, 1:].cos()
    )
    names = {"input_names": ["b", "a"]} if suffix == ".onnx" else {}
    path = save(Keyed(), tmp_path / f"keyed{suffix}", ({"b": obs[:1, 1:], "a": obs[:1, :1]},), **names)
    torch.testing.assert_close(
        reloaded(path, spaces.Dict(a=one, b=two)).act(ROWS), obs[:, 1:] * obs[:, :1].cos()
    )


def test_an_onnx_graph_with_several_outputs_needs_one_named(tmp_path):
    net, path = Net(lambda x: (x.sum(1), x.tanh())), tmp_path / "net.onnx"
    save(net, path, (torch.zeros(1, 3),), output_names=["value", "mean"])
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0, location="net.onnx.data")
    with pytest.raises(InputError, match="Say which holds the actions"):
        load_policy(path)
    torch.testing.assert_close(reloaded(f"{path}:mean").act(ROWS), net(torch.tensor(ROWS))[1])


def test_a_missing_runtime_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (tmp_path / "net.onnx").touch()
    with pytest.raises(InputError, match=r'pip install "\.\[onnx\]"'):
        load_policy(tmp_path / "net.onnx")


def test_a_pickled_module_is_refused_unopened(tmp_path, touching):
    torch.save(touching, tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"file\.py:name"):
        load_policy(tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


def test_a_folder_loads_formats_that_run_code_only_on_request(tmp_path):
    save(Net(), tmp_path / "traced.pt", (torch.zeros(1, 3),))
    (tmp_path / "dope.pkl").write_bytes(pickle.dumps(dope_weights()))
    (tmp_path / "script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.yaml").write_text(f"{{_target_: os.mkdir, _args_: [{tmp_path / 'ran'}]}}")
    for everything in (tmp_path, tmp_path / "*"):
        with pytest.raises(InputError, match=r"traced\.pt .* can run code"):
            load_policies(everything)
    assert list(load_policies(tmp_path / "*.pt")) == ["traced"]
    assert list(load_policies(tmp_path, trust_code=True)) == ["dope", "traced"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".pkl", ".pt", ".pt2", ".onnx", ".zip", ".hdf5"])
def test_a_file_cut_short_is_refused_by_name(suffix, tmp_path):
    path = tmp_path / f"cut{suffix}"
    if suffix == ".pkl":
        path.write_bytes(pickle.dumps(dope_weights()))
    elif suffix == ".hdf5":
        h5py.File(path, "w").close()
    else:
        save(Net(), tmp_path / f"whole{suffix.replace('zip', 'pt')}", (torch.zeros(1, 3),)).rename(path)
    content = path.read_bytes()
    for length in (0, 9, len(content) // 2, len(content) - 30):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=path.name):
            load_policy(path)


def test_checkpoints_get_short_distinct_names_in_natural_order(tmp_path):
    root = tmp_path / "runs [old]"
    for name in ("a/eval/best", "b/eval/best", "a/step_10", "a/step_9", ".trash/best"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.pkl").write_bytes(pickle.dumps(dope_weights()))
    (root / "a/metrics.pkl").write_bytes(pickle.dumps({"loss": 1.0}))
    assert list(load_policies(root / "a")) == ["best", "step_9", "step_10"]
    assert list(load_policies(root)) == ["a/eval/best", "a/step_9", "a/step_10", "b/eval/best"]
    assert list(load_policies(tmp_path / "*/*/eval/*.pkl")) == ["a", "b"]
    assert list(load_policies([root / "a/step_9.pkl"] * 2)) == ["step_9", "step_9 (2)"]
    assert list(load_policies({"x": root / "b", "y": root / "a"})) == ["x", "y/best", "y/step_9", "y/step_10"]
    with pytest.raises(InputError, match="No policy was found"):
        load_policies(root / "*.zip")
