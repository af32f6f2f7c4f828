import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data import rows
from deep_minmax.data.load import load_dataset


@pytest.mark.parametrize("convert", [np.float64, torch.tensor, np.ndarray.tolist, np.asfortranarray])
def test_types_and_column_shapes_dont_matter(log, convert):
    log.check(load_dataset({name: convert(x.reshape(21, -1)) for name, x in log.flat().items()}))


def test_an_npz_in_column_order(log, tmp_path):
    np.savez(tmp_path / "log.npz", **{name: np.asfortranarray(x) for name, x in log.flat().items()})
    log.check(load_dataset(tmp_path / "log.npz"))


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "next_observations"])
@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_values_that_arent_finite_are_located(log, name, value, shown):
    arrays = log.flat()
    arrays[name][6] = value
    with pytest.raises(InputError, match=f"{name.replace('_', ' ')} hold {shown} at episode 2, step 2"):
        load_dataset(arrays)


def test_the_callers_arrays_are_not_written_to(log):
    arrays = log.flat()
    arrays["next_observations"][arrays["terminals"]] = np.nan
    for values in arrays.values():
        values.flags.writeable = False
    data = load_dataset(arrays)
    log.check(data)
    assert np.isfinite(data.next_obs).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.zeros((20, 2))}, "21 rewards but 20 rows of 'action'"),
        ({"rewards": np.zeros((21, 2))}, "one number a step"),
        ({"terminals": np.full(21, 0.5)}, "flags hold 0.5 at episode 0, step 0"),
        ({"observations": [[1.0]] * 20 + [[1.0, 2.0]]}, "differ in length"),
        ({"rewards": ["a"] * 21}, "Give numbers"),
        ({"next_observations": np.zeros((21, 3))}, "observation space has shape"),
    ],
)
def test_arrays_that_dont_fit_together(log, change, message):
    with pytest.raises(InputError, match=message):
        load_dataset(log.flat() | change)


def test_an_empty_log(log):
    with pytest.raises(InputError, match="is empty"):
        load_dataset({name: values[:0] for name, values in log.flat().items()})


@pytest.mark.parametrize("kind", ["minari_hdf5", "d4rl", "npz", "parquet", "csv"])
def test_a_small_variation_on_a_large_offset_is_kept(log, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_VALUES", 8)
    log.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    for episode in log.episodes:
        episode.obs = episode.obs + np.array([1e9, 0])
    data = load_dataset(log.write(kind, tmp_path))
    assert data.obs.dtype == data.next_obs.dtype == np.float64
    assert np.allclose(data.obs, log.arrays()["observations"], rtol=0, atol=1e-5)


def test_constant_and_large_features_stay_float32(log):
    obs = log.flat()["observations"] * np.array([0, 1e6]) + np.array([0.1, 0])
    assert load_dataset(log.flat("next_observations") | {"observations": obs}).obs.dtype == np.float32


def test_the_kind_of_action_follows_its_type(log):
    def space(actions, **options):
        return load_dataset(log.flat() | {"actions": np.resize(actions, 21)}, **options).action_space

    assert space([-2.0, 2.0]) == spaces.Box(-np.inf, np.inf, (1,))
    assert space([-2.0, 2.0], action_range=[-2, 2]) == spaces.Box(-2, 2, (1,))
    assert space([-1, 0, 1]) == spaces.Discrete(3, start=-1)
    assert space([0, 1], n_actions=4) == spaces.Discrete(4)
    assert space([0.0, 1.0], action_kind="discrete") == spaces.Discrete(2)
    assert space([0, 1], action_kind="continuous").shape == (1,)
    with pytest.raises(InputError, match=r"actions hold 0\.5"):
        space([0.0, 0.5], action_kind="discrete")
    with pytest.raises(InputError, match="actions hold 0 at episode 0"):
        space([0, 1], action_space=spaces.Discrete(2, start=1))
    with pytest.raises(InputError, match="MultiDiscrete"):
        space([0, 1], action_space=spaces.MultiDiscrete([2]))


def test_integer_states_are_categories_and_include_the_terminal_one():
    data = load_dataset(
        {"obs": [0, 1], "next_obs": [1, 2], "action": [0, 0], "reward": [0, 1], "terminal": [0, 1]}
    )
    assert data.observation_space == spaces.Discrete(3)
    assert data.features(data.next_obs).tolist() == [[0, 1, 0], [0, 0, 1]]
    amounts = load_dataset({"obs": [0, 10**6], "action": [0, 0], "reward": [0, 1], "terminal": [0, 1]})
    assert amounts.observation_space.shape == (1,)


def test_grouped_observations_are_flattened_in_one_order(log, tmp_path):
    arrays = log.flat("next_observations")
    x, y = arrays.pop("observations").T
    log.check(load_dataset(arrays | {"observations": {"b": y, "a": {"c": x}}}), knows_next=False)
    by_path = arrays | {"observations/b": y, "observations/a/c": x}
    np.savez(tmp_path / "log.npz", **by_path)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(by_path)
    for name in ("log.npz", "log.h5"):
        log.check(load_dataset(tmp_path / name), knows_next=False)


def test_d3rlpys_tuple_observations(log, tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name, values in log.d3rlpy().items():
            is_tuple = name.startswith("observations_")
            file.update(
                {f"{name}_0": values[:, :1], f"{name}_1": values[:, 1:]} if is_tuple else {name: values}
            )
    data = load_dataset(tmp_path / "log.h5")
    log.check(data, knows_next=False)
    assert isinstance(data.observation_space, spaces.Tuple)


def test_logging_probabilities(log, make_log, tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(log.flat() | {"infos/action_log_probs": np.full(21, np.log(2.5))})
    assert load_dataset(tmp_path / "log.h5").action_probability == pytest.approx([2.5] * 21)
    assert load_dataset(log.flat() | {"infos": {"action_log_probs": np.zeros(21)}}).action_probability is None

    arrays = make_log(discrete=True).flat()
    data = load_dataset(arrays | {"action_probabilities": np.tile([0.1, 0.2, 0.3, 0.4], (21, 1))})
    assert data.action_space.n == 4
    assert data.action_probability == pytest.approx(0.1 * (arrays["actions"] + 1))
    data = load_dataset(arrays | {"action_probabilities": np.r_[np.full(20, 0.5), 0]})
    assert data.action_probability is None
    assert "first 0.0 at episode 3, step 4" in data.notes[-1]
