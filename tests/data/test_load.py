import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.summary import fingerprint


@pytest.mark.parametrize("discrete", [False, True])
def test_every_format_gives_the_same_transitions(make_log, kind, discrete, tmp_path):
    log = make_log(discrete=discrete)
    data = load_dataset(log.write(kind, tmp_path))
    knows_next = "d3rlpy" not in kind
    log.check(data, knows_next)
    assert isinstance(data.action_space, spaces.Discrete) == discrete
    same = load_dataset(log.flat() if knows_next else log.flat("next_observations"))
    assert fingerprint(data) == fingerprint(same)


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=5), st.integers(0, 99))
def test_any_episode_boundaries_survive_every_format(make_log, kind, tmp_path_factory, episodes, seed):
    log = make_log(*zip(*episodes, (2, seed % 2 == 0), strict=True), seed=seed)
    log.check(load_dataset(log.write(kind, tmp_path_factory.mktemp("log"))), "d3rlpy" not in kind)


def spoiled(path, spoil):
    """What loading gives after each of 25 changes to a log's files: transitions, or None if refused."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(25):
        file = files[rng.integers(len(files))]
        content = file.read_bytes()
        at = rng.integers(len(content))
        file.write_bytes(content[:at] + spoil(content[at:], rng))
        try:
            outcomes.append(load_dataset(path))
        except InputError:
            outcomes.append(None)
        file.write_bytes(content)
    return outcomes


def test_a_truncated_file_is_read_right_or_refused(log, kind, tmp_path):
    for data in filter(None, spoiled(log.write(kind, tmp_path), lambda rest, rng: b"")):
        # Only a CSV can't tell that it has lost rows. Those that are left must be right.
        assert kind == "csv"
        assert np.array_equal(data.obs, log.arrays()["observations"][: len(data)])


def test_a_damaged_file_gives_checked_transitions_or_an_input_error(log, kind, tmp_path):
    outcomes = spoiled(log.write(kind, tmp_path), lambda rest, rng: rng.bytes(64) + rest[64:])
    assert None in outcomes
    for data in filter(None, outcomes):
        assert all(np.isfinite(x).all() for x in (data.obs, data.action, data.reward, data.next_obs))
        # The one format with checksums. Its list of contents has none, and may lose the end flags.
        if kind == "npz" and not data.one_step:
            log.check(data)


@pytest.mark.parametrize(
    ("name", "transitions", "episodes", "terminated"),
    [
        ("minari/D4RL/door/human-v2", 6729, 25, 0),
        ("pendulum_random_v1.1.0.h5", 99_000, 500, 0),
        ("cartpole_v1.1.0.h5", 99_732, 1582, 1448),
        ("acrobot_dataset.csv", 9834 - 30, 30, 17),
    ],
)
def test_public_logs(shared, name, transitions, episodes, terminated):
    data = load_dataset(shared / "datasets" / name, time_limit=500 if name.endswith(".csv") else None)
    assert (len(data), data.n_episodes, data.terminated.sum()) == (transitions, episodes, terminated)
    if "door" in name:
        assert data.reward.sum() / 25 == pytest.approx(802.8, abs=0.05)
    elif "pendulum" in name:
        angle = np.arctan2(data.obs[:, 1], data.obs[:, 0])
        cost = angle**2 + 0.1 * data.obs[:, 2] ** 2 + 0.001 * data.action[:, 0] ** 2
        assert np.allclose(data.reward, -cost, atol=1e-3)
    elif "cartpole" in name:
        x, speed, angle, spin = data.obs.T
        assert np.array_equal(
            data.terminated, (abs(x + 0.02 * speed) > 2.4) | (abs(angle + 0.02 * spin) > np.pi / 15)
        )
    else:
        cos1, sin1, cos2, sin2 = data.next_obs.T[:4]
        assert np.array_equal(data.terminated, -cos1 - (cos1 * cos2 - sin1 * sin2) > 1)
        assert data.action_probability[0] == pytest.approx(0.4159157)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.csv", {}, "no file or folder 'missing.csv'"),
        ("some/task", {}, "ends in its version"),
        ("some/task-v0", {}, "log.download=true"),
        (".", {}, "no Minari dataset"),
        ("log.pkl", {}, "Save it as .csv"),
        (3, {}, "Give a path"),
        ({}, {}, "no observations"),
        ({}, {"seperator": ";"}, "no option 'seperator'"),
        ({}, {"done": "yes"}, "log.done must be .*'terminal'.*, not 'yes'"),
        ({}, {"time_limit": 0}, "log.time_limit"),
        ({}, {"columns": {"profit": "x"}}, "log.columns"),
        ({}, {"action_range": [1, -1]}, "log.action_range"),
        ({}, {"action_space": 3}, "Gymnasium space"),
    ],
)
def test_bad_requests_name_their_cause(source, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    (tmp_path / "log.pkl").touch()
    with pytest.raises(InputError, match=message):
        load_dataset(source, **options)


def test_images_need_an_encoder_and_stay_raw(log):
    images = np.random.default_rng(0).integers(256, size=(21, 40, 40, 3), dtype=np.uint8)
    arrays = log.flat("next_observations") | {"observations": images}
    with pytest.raises(InputError, match=r"\(40, 40, 3\).*encoder"):
        load_dataset(arrays)
    encoder = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Flatten(), torch.nn.AvgPool1d(4800))
    data = load_dataset(arrays, encoder=encoder)
    assert data.obs.dtype == np.uint8
    assert data.features(data.obs[:1]).item() == pytest.approx(images[0].mean(), rel=1e-4)
    assert encoder.training
    assert load_dataset(data) is data
    with pytest.raises(InputError, match="already loaded"):
        load_dataset(data, done="terminal")
    with pytest.raises(InputError, match="encoder failed"):
        load_dataset(arrays, encoder=torch.nn.Linear(7, 2))
    with pytest.raises(InputError, match="one row an observation"):
        load_dataset(arrays, encoder=lambda batch: batch[:1])


def test_a_file_that_declares_more_than_memory_is_refused_unread(log, tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.update(log.flat("observations", "next_observations"))
        file.create_dataset("observations", (10**13, 2), np.float32, chunks=(8, 2))
    with pytest.raises(InputError, match="memory is free"):
        load_dataset(tmp_path / "huge.h5")
    with pytest.raises(InputError, match="memory is free"):
        load_dataset(log.minari(tmp_path / "steps", total_steps=10**13))
    with pytest.raises(InputError, match="The limit is"):
        load_dataset(log.minari(tmp_path / "episodes", total_episodes=10**12))


def test_endless_nesting_is_refused(log, tmp_path):
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        file["observations/again"] = file.create_group("observations")
    with pytest.raises(InputError, match="nested more than"):
        load_dataset(tmp_path / "loop.h5")


def test_pickles_in_an_npz_are_not_opened(log, tmp_path):
    np.savez(tmp_path / "log.npz", **log.flat("rewards"), rewards=np.array([{}] * 21))
    with pytest.raises(InputError, match="object"):
        load_dataset(tmp_path / "log.npz")
    np.savez(tmp_path / "log.npz", **log.flat(), infos=np.array([{}] * 21))
    log.check(load_dataset(tmp_path / "log.npz"))


@pytest.mark.parametrize("knows_next", [True, False])
def test_loading_takes_under_twice_the_arrays(make_log, knows_next, tmp_path):
    arrays = make_log([1000] * 200, [False] * 200).flat()
    for name in ("observations", "next_observations"):
        arrays[name] = np.tile(arrays[name].astype(np.float64), 8)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({name: values for name, values in arrays.items() if knows_next or "next" not in name})
    load_dataset(tmp_path / "log.h5")  # Imports allocate too.
    tracemalloc.start()
    data = load_dataset(tmp_path / "log.h5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * sum(x.nbytes for x in vars(data).values() if isinstance(x, np.ndarray))
