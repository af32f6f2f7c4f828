"""Other libraries' logs. The libraries wrote those in formats/, through scripts/write_format_fixtures.py."""

import base64
import gzip
import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from deep_minmax import InputError, evaluate, fitted_q_iteration, load_dataset, load_policy

LIMIT = {"time_limit": 6}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for archive in (Path(__file__).parent / "formats").glob("*.zip"):
        with zipfile.ZipFile(archive) as files:
            files.extractall(folder / archive.stem)
    return folder


def played(path):
    return json.loads((path.parent / "played.json").read_text())[path.name]


def check(data, episodes, knows_next=True):
    """Each episode that was read is one that was played, from its start to where the log stops."""
    assert data.action_space == spaces.Discrete(3)
    by_start = {tuple(episode[0][0]): episode for episode in episodes}
    for number in range(data.n_episodes):
        rows = data.episode == number
        episode = by_start.pop(tuple(data.obs[rows][0].tolist()))
        steps = episode if knows_next or episode[-1][-1] else episode[:-1]
        obs, action, reward, following, terminated = map(np.array, zip(*steps, strict=True))
        assert np.array_equal(data.obs[rows], obs)
        assert np.array_equal(data.action[rows], action)
        assert np.array_equal(data.reward[rows], reward)
        assert np.array_equal(data.terminated[rows], terminated)
        assert np.array_equal(data.next_obs[rows][~terminated], following[~terminated])
    return list(by_start.values())


@pytest.mark.parametrize(
    "name",
    [
        "torchrl/rollout",
        "torchrl/rollout.h5",
        "torchrl/buffer",
        "torchrl/buffer_2d",
        "tianshou/buffer.hdf5",
        "tianshou/vector.hdf5",
        "rllib/json",
        "rllib/batches.parquet",
        "rllib/episodes",
        "rllib/packed_rows",
        "rllib/rows",
        "dreamer/replay",
        "imitation/with_infos",
    ],
)
def test_the_log_holds_what_was_played(written, name):
    data = load_dataset(written / name)
    assert check(data, played(written / name)) == []
    assert data.origin.format == name.split("/")[0]
    assert 0 < data.terminated.sum() < data.n_episodes
    assert (data.action_probability is not None) == name.startswith("rllib")


@pytest.mark.parametrize(
    ("name", "capacity"),
    [
        ("torchrl/full_buffer", 27),
        ("torchrl/full_buffer_2d", 28),
        ("torchrl/one_batch", 30),
        ("tianshou/full_buffer.hdf5", 27),
        ("tianshou/full_vector.hdf5", 28),
    ],
)
def test_a_full_buffer_is_unwound_and_its_beheaded_episodes_are_dropped(written, name, capacity):
    data = load_dataset(written / name)
    check(data, played(written / name))
    assert len(data) >= capacity / 3
    assert any(note.startswith(f"{capacity - len(data)} steps dropped: the start") for note in data.notes)


@pytest.mark.parametrize("name", ["buffer", "full_buffer", "buffer_2d"])
def test_torchrls_trajectories_are_traced_where_their_ids_were_not_kept(written, tmp_path, name):
    folder = shutil.copytree(written / "torchrl" / name, tmp_path / name)
    shutil.rmtree(folder / "storage/collector")
    data = load_dataset(folder)
    check(data, played(written / "torchrl" / name))
    assert len(data) == len(load_dataset(written / "torchrl" / name))


def test_the_unused_rows_of_a_torchrl_scratch_folder_are_no_steps(written, tmp_path):
    folder = shutil.copytree(written / "torchrl/buffer/storage", tmp_path / "scratch")
    (folder / "storage_metadata.json").unlink()
    for file in folder.rglob("*.memmap"):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 3].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="unused rows"):
        load_dataset(folder)


def test_tianshou_without_next_observations(written):
    path = written / "tianshou/no_next.hdf5"
    assert all(len(episode) == 1 for episode in check(load_dataset(path), played(path), knows_next=False))


def test_tianshou_filled_from_arrays_has_not_wrapped(written, tmp_path):
    path = shutil.copy(written / "tianshou/buffer.hdf5", tmp_path)
    with h5py.File(path, "r+") as file:  # As `ReplayBuffer.from_data` leaves them.
        file.attrs.update(maxsize=40, _insertion_idx=0)
        file["last_index"][0] = 0
    assert check(load_dataset(path), played(written / "tianshou/buffer.hdf5")) == []


def test_tianshous_pickled_observations_are_not_taken_for_numbers(written, tmp_path):
    path = shutil.copy(written / "tianshou/buffer.hdf5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["_meta/obs"].attrs["__data_type__"] = "pickled_ndarray"
    with pytest.raises(InputError, match="pickled objects"):
        load_dataset(path)


@pytest.mark.parametrize("name", ["lerobot/dataset", "imitation/final.npz"])
def test_one_flag_for_both_kinds_of_end_is_asked_about(written, name):
    with pytest.raises(InputError, match=r"log\.time_limit=6"):
        load_dataset(written / name)
    # A terminal on the very step of the limit can't be told from it.
    episodes = [[[*step[:4], step[4] and len(e) < 6] for step in e] for e in played(written / name)]
    assert check(load_dataset(written / name, **LIMIT), episodes, knows_next="imitation" in name) == []


@pytest.mark.parametrize("has_infos", [False, True])
def test_imitations_old_npz(log, tmp_path, has_infos):
    infos = [{"TimeLimit.truncated": True} if cut else {} for cut in log.flat()["timeouts"]]
    infos[0]["other"] = Hostile(tmp_path / "ran")
    np.savez(
        tmp_path / "final.npz",
        obs=np.concatenate([e.obs for e in log.episodes]),
        acts=log.flat()["actions"],
        rews=log.flat()["rewards"],
        infos=infos if has_infos else [None] * 21,
        terminal=[True] * 4 if has_infos else [True, False, True, False],
        indices=[1, 4, 16],
    )
    log.check(load_dataset(tmp_path / "final.npz", done="auto" if has_infos else "terminal"))
    assert not (tmp_path / "ran").exists()


def test_lerobots_copied_last_frame_is_the_final_observation(log, tmp_path):
    frames = [
        {
            "observation.state": e.obs[i],
            "action": e.action[(step := min(i, len(e.reward) - 1))],
            "next.reward": e.reward[step],
            "next.done": step == len(e.reward) - 1,
            "next.truncated": e.truncated[step],
            "episode_index": number,
            "frame_index": i,
        }
        for number, e in enumerate(log.episodes)
        for i in range(len(e.obs))
    ]
    for part in ("meta", "data/chunk-000"):
        (tmp_path / part).mkdir(parents=True)
    (tmp_path / "meta/info.json").write_text(
        json.dumps({"features": {"observation.image": {"dtype": "video"}}})
    )
    for number, episode in pd.DataFrame(frames).groupby("episode_index"):
        episode.to_parquet(tmp_path / f"data/chunk-000/episode_{number:06}.parquet", index=False)
    log.check(data := load_dataset(tmp_path))
    assert any("'observation.image' aren't read" in note for note in data.notes)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def packed(value):
    return base64.b64encode(pa.compress(pickle.dumps(value), "lz4", asbytes=True)).decode()


def rllib_batch(log, **more):
    names = {"observations": "obs", "next_observations": "new_obs", "episode": "eps_id", "step": "t"}
    names |= {"terminals": "terminateds", "timeouts": "truncateds"}
    return {names.get(name, name): values.tolist() for name, values in log.arrays().items()} | more


def test_no_policy_meets_actions_that_may_be_unscaled(log, tmp_path):
    (path := tmp_path / "log.json").write_text(json.dumps(rllib_batch(log)))
    load_dataset(path, action_range=[-2, 2]).save(tmp_path / "saved.npz")
    for source in (path, tmp_path / "saved.npz"):
        with pytest.raises(InputError, match=r"log\.scale_actions=true.*log\.scale_actions=false"):
            evaluate(source, lambda obs: 0.1 * obs)
    with pytest.raises(InputError, match="scale_actions"):
        fitted_q_iteration(path, tmp_path / "greedy.safetensors")
    with pytest.raises(InputError, match="scale_actions"):
        load_policy("clone", data=load_dataset(path))
    for settled in ({"scale_actions": False}, {"action_range": [-1, 1]}):
        log.check(data := load_dataset(path, **settled))
        data.check_action_units()


def test_actions_are_scaled_with_their_densities(log):
    arrays = log.flat() | {"actions": np.tile([-1.0, 0.5], (21, 1)), "action_prob": np.full(21, 0.8)}
    data = load_dataset(arrays, scale_actions=True, action_range=[0, 4])
    assert data.action[0].tolist() == [0, 3]
    assert data.action_probability[0] == pytest.approx(0.2)
    data = load_dataset(arrays | {"actions": 2 * arrays["actions"]}, scale_actions=True, action_range=[0, 4])
    assert (data.action[0].tolist(), data.action_probability) == ([0, 4], None)
    with pytest.raises(InputError, match=r"log\.action_range"):
        load_dataset(arrays, scale_actions=True)


@pytest.mark.parametrize("name", ["torchrl/buffer", "torchrl/buffer_2d", "tianshou/full_buffer.hdf5"])
def test_an_array_is_no_policy_where_the_reader_moved_rows(written, tmp_path, name):
    load_dataset(written / name).save(tmp_path / "saved.npz")
    data = load_dataset(tmp_path / "saved.npz")
    with pytest.raises(InputError, match="either order"):
        load_policy(data.action, data=data)


def test_rllibs_pickles_run_no_code(log, tmp_path):
    trace, path = tmp_path / "ran", tmp_path / "log.json"
    path.write_text(json.dumps(rllib_batch(log, obs=packed(log.flat()["observations"]))))
    log.check(data := load_dataset(path))
    assert any("log's units" in note for note in data.notes)
    path.write_text(json.dumps(rllib_batch(log, obs=packed(Hostile(trace)))))
    with pytest.raises(InputError, match="where an array belongs"):
        load_dataset(path)
    assert not trace.exists()


def test_rays_own_column_type_is_not_asked_to_unpickle(written):
    class Pickled(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.large_binary(), "ray.data.arrow_pickled_object")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, *_):
            return cls()

        def __arrow_ext_scalar_class__(self):
            return type("Scalar", (pa.ExtensionScalar,), {"as_py": lambda *_, **__: pytest.fail("unpickled")})

    path = written / "rllib/batches.parquet"
    pa.register_extension_type(Pickled())
    try:
        assert check(load_dataset(path), played(path)) == []
    finally:
        pa.unregister_extension_type("ray.data.arrow_pickled_object")


def test_rllib_runs_that_repeat_their_ids_stay_apart(log, tmp_path):
    (tmp_path / "log.json.gz").write_bytes(gzip.compress(2 * (json.dumps(rllib_batch(log)) + "\n").encode()))
    data = load_dataset(tmp_path / "log.json.gz")
    assert np.bincount(data.episode).tolist() == [1, 1, 3, 3, 12, 12, 5, 5]


def test_rllib_pieces_without_their_start_are_dropped(written):
    data = load_dataset(written / "rllib/episodes/walk/run-000001-00002")
    assert check(data, played(written / "rllib/episodes"))
    assert any("the start of their episode" in note for note in data.notes)


def test_what_rllib_logs_need(log, written, tmp_path, monkeypatch):
    batches = {"policy_batches": {"a": rllib_batch(log), "b": rllib_batch(log)}}
    (tmp_path / "log.json").write_text(json.dumps(batches))
    with pytest.raises(InputError, match="several agents"):
        load_dataset(tmp_path / "log.json")
    (tmp_path / "log.json").write_text(json.dumps(batches)[:-9])
    with pytest.raises(InputError, match="a record on each line"):
        load_dataset(tmp_path / "log.json")
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(InputError, match="pip install msgpack"):
        load_dataset(written / "rllib/episodes")


def test_a_missing_dreamer_chunk_joins_no_episodes(written, tmp_path):
    folder = shutil.copytree(written / "dreamer/replay", tmp_path / "replay")
    min(folder.iterdir()).unlink()
    assert check(load_dataset(folder), played(written / "dreamer/replay"))


def test_dreamer_episodes_hold_the_action_that_led_to_each_row(make_log, tmp_path):
    log = make_log(discrete=True)
    for number, e in enumerate(log.episodes):
        rows = len(e.obs)
        np.savez(
            tmp_path / f"20240101T00000{number}-abc-{rows}.npz",
            height=e.obs[:, :1],
            speed=e.obs[:, 1:],
            image=np.zeros((rows, 64, 64, 3), np.uint8),
            action=np.vstack([np.zeros(3), np.eye(3)[e.action]]),
            reward=np.append(np.float32(0), e.reward),
            is_first=np.arange(rows) == 0,
            is_terminal=np.append(False, e.terminated),
            log_score=np.ones(rows),
        )
    log.check(data := load_dataset(tmp_path))
    assert list(data.observation_space) == ["height", "speed"]
    assert any("'image' are left out" in note for note in data.notes)
    assert np.array_equal(load_dataset(tmp_path, columns={"observation": "speed"}).obs, data.obs[:, 1:])


def test_a_folder_of_plain_episodes_is_not_shifted(log, tmp_path):
    arrays = log.arrays("step")
    episode = arrays.pop("episode")
    for number in range(4):
        np.savez(
            tmp_path / f"{number}.npz", **{name: values[episode == number] for name, values in arrays.items()}
        )
    log.check(load_dataset(tmp_path))


def rlds_steps(e, **observation):
    row = np.arange(len(e.obs))
    return {
        "observation": {"position": e.obs, **observation} if observation else e.obs,
        "action": np.concatenate([e.action, e.action[:1]]),  # The standard lets the last be anything.
        "reward": np.append(e.reward, np.float32(0)),
        "is_first": row == 0,
        "is_last": row == row[-1],
        "is_terminal": np.append(False, e.terminated),
    }


def test_rlds_episodes(log):
    arrays = [rlds_steps(e) for e in log.episodes]
    log.check(load_dataset([{"steps": steps} for steps in arrays]))
    one_by_one = ([dict(zip(a, row, strict=True)) for row in zip(*a.values(), strict=True)] for a in arrays)
    log.check(load_dataset({"steps": iter(steps)} for steps in one_by_one))
    orders = [b"push", b"lift", b"push", b"drop"]
    told = [rlds_steps(e, task=[order] * len(e.obs)) for e, order in zip(log.episodes, orders, strict=True)]
    assert load_dataset([{"steps": steps} for steps in told]).starts[:, 2].tolist() == [2, 1, 2, 0]
    arrays[2]["reward"][-1] = 1
    with pytest.raises(InputError, match=r"log\.rows=final"):
        load_dataset([{"steps": steps} for steps in arrays])
    with pytest.raises(InputError, match="isn't an RLDS episode"):
        load_dataset([1, 2])


@pytest.mark.parametrize("kind", ["dataframe", "json", "parquet"])
@pytest.mark.parametrize("timeline", [False, True])
def test_reagents_tables(make_log, tmp_path, kind, timeline):
    log = make_log(terminal=[not timeline] * 4, discrete=not timeline)
    rows = [
        {
            "mdp_id": str(number),
            "sequence_number": 1000 + 7 * i,  # Such as times.
            "state_features": {10: float(e.obs[i, 1]), 9: float(e.obs[i, 0])},
            "action": dict(enumerate(e.action[i].tolist(), 3)) if timeline else "abc"[e.action[i]],
            "reward": float(e.reward[i]),
            "action_probability": 0.25,
            "time_diff": 7,
            "metrics": {1: 2.0},
        }
        | ({"next_state_features": dict(enumerate(e.obs[i + 1].tolist(), 9))} if timeline else {})
        for number, e in enumerate(log.episodes)
        for i in range(len(e.reward))
    ]
    source = frame = pd.DataFrame(rows).sample(frac=1, random_state=0)
    if kind == "json":
        frame.to_json(source := tmp_path / "log.json.bz2", orient="records", lines=True, double_precision=15)
    elif kind == "parquet":
        maps = {name: pa.map_(pa.int64(), pa.float64()) for name in frame if isinstance(frame[name][0], dict)}
        table = pa.table({name: pa.array(frame[name].tolist(), maps.get(name)) for name in frame})
        pq.write_table(table, source := tmp_path / "log.parquet")
    log.check(data := load_dataset(source, done="time_limit" if timeline else "terminal"))
    assert (data.action_probability == 0.25).all()
    assert data.table.names == ["state_features.9", "state_features.10"]
    with pytest.raises(InputError, match="'2' lacks the row after sequence number 1007"):
        load_dataset(frame.drop(index=6))


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("layout", ["old_d3rlpy", "d3rlpy"])
def test_d3rlpys_whole_actions_are_of_the_kind_that_the_file_declares(make_log, tmp_path, layout, discrete):
    log = make_log(discrete=True)
    log.action_space = log.action_space if discrete else spaces.Box(0, 2)
    # The old layout has a flag, which outranks the actions' type. The current one has only that type.
    for episode in log.episodes:
        episode.action = episode.action.astype(int if discrete == (layout == "d3rlpy") else np.float32)
    assert isinstance(load_dataset(log.write(layout, tmp_path)).action_space, type(log.action_space))
