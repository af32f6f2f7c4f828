import json
import shutil
from collections import OrderedDict

import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.storage import remotes

from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import unflatten

every_storage = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])


def test_by_id_by_any_of_its_paths_and_as_an_object(log, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    path = log.minari(tmp_path / "team" / "small-v0", ref_min_score=-1, ref_max_score=9)
    for source in ("team/small-v0", path, path / "data", path / "data" / "main_data.hdf5"):
        data = load_dataset(source)
        log.check(data)
    assert data.origin.episode_seeds == (100, 101, 102, 103)
    assert data.origin.reference_scores == (-1, 9)
    subset = load_dataset(minari.MinariDataset(path / "data", np.array([2, 3])))
    del log.episodes[:2]
    log.check(subset)
    assert subset.origin.episode_seeds == (102, 103)


@every_storage
def test_nested_observations_follow_the_spaces_order(make_log, storage, tmp_path):
    log = make_log([2], [False], discrete=True)
    box = spaces.Box(-9, 9, (1,))
    inner = spaces.Tuple(
        [spaces.Discrete(3, start=5), spaces.Dict(OrderedDict(y=box, x=spaces.MultiDiscrete([2])))]
    )
    log.observation_space, log.action_space = (
        spaces.Dict(OrderedDict(z=box, a=inner)),
        spaces.Discrete(3, start=-1),
    )
    column = np.float32([[1], [2], [3]])
    log.episodes[0].obs = {
        "a": (np.array([5, 6, 7]), {"x": np.array([[0], [1], [0]]), "y": -column}),
        "z": column,
    }
    log.episodes[0].action = np.array([-1, 1])
    data = load_dataset(log.minari(tmp_path / "log", storage))
    assert data.next_obs.tolist() == [[2, 6, -2, 1], [3, 7, -3, 0]]
    assert data.action.tolist() == [-1, 1]
    assert data.features(data.obs[:1]).tolist() == [[1, 1, 0, 0, -1, 1, 0]]
    assert unflatten(data.observation_space, torch.tensor(data.obs))["a"][0].tolist() == [5, 6]


@every_storage
def test_episodes_without_a_final_observation(make_log, storage, tmp_path):
    log = make_log([1, 3, 4], [False, False, True])
    complete = [episode.obs for episode in log.episodes]
    for episode in log.episodes:
        episode.obs = episode.obs[:-1]
    data = load_dataset(log.minari(tmp_path / "log", storage))
    for episode, obs in zip(log.episodes, complete, strict=True):
        episode.obs = obs
    log.check(data, knows_next=False)
    assert data.notes[0].startswith("2 last steps")
    assert data.origin.episode_seeds == (101, 102)


@every_storage
def test_probabilities_skip_the_resets_entry_and_seeds_are_all_or_none(log, storage, tmp_path):
    for episode in log.episodes:
        episode.infos = {"action_probability": np.r_[np.nan, np.abs(episode.reward)]}
    log.episodes[2].seed = None
    data = load_dataset(log.minari(tmp_path / "log", storage))
    assert np.array_equal(data.action_probability, np.abs(data.reward))
    assert data.origin.episode_seeds is None


@every_storage
@pytest.mark.parametrize("jpeg", [True, False])
def test_images_are_what_minari_reads(make_log, storage, jpeg, tmp_path):
    log = make_log([2], [False])
    log.observation_space = spaces.Box(0, 255, (32, 36, 3), np.uint8)
    log.episodes[0].obs = np.random.default_rng(0).integers(256, size=(3, 32, 36, 3), dtype=np.uint8)
    path = log.minari(tmp_path / "log", storage, jpeg)
    with pytest.raises(InputError, match="encoder"):
        load_dataset(path)
    data = load_dataset(path, encoder=lambda images: images.mean((1, 2)))
    assert data.next_obs.dtype == np.uint8
    assert np.array_equal(
        data.next_obs, minari.MinariDataset(path / "data")[0].observations[1:].reshape(2, -1)
    )


def test_a_misshapen_episode_is_named(log, tmp_path):
    log.episodes[2].obs = log.episodes[2].obs[:5]
    with pytest.raises(InputError, match="Episode 2 has 5 observations, 12 actions"):
        load_dataset(log.minari(tmp_path / "log"))


def test_metadata_causes_no_import(log, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    spec = json.dumps({"id": "planted:Task-v0", "entry_point": "planted:Task"})
    with pytest.raises(InputError, match="declares no observation_space"):
        load_dataset(log.minari(tmp_path / "unknown", env_spec=spec, observation_space=None))
    spec = json.dumps({"id": "MountainCar-v0", "entry_point": "planted:Task"})
    data = load_dataset(log.minari(tmp_path / "known", env_spec=spec, observation_space=None))
    assert data.observation_space.high == pytest.approx([0.6, 0.07])
    assert not (tmp_path / "ran").exists()


def test_downloads_happen_on_request_and_a_failed_one_leaves_no_dataset(log, tmp_path, monkeypatch):
    log.minari(tmp_path / "remote" / "team" / "small-v0")

    class FolderRemote:
        online, silent = False, False

        def __init__(self, name, token):
            self.folder = tmp_path / name

        def download_dataset(self, dataset_id, path):
            shutil.copytree(self.folder / dataset_id, path / dataset_id, dirs_exist_ok=True)
            if not self.online:
                (path / dataset_id / "data" / "main_data.hdf5").unlink()
                if not self.silent:
                    raise ConnectionError("the line dropped")

    monkeypatch.setitem(remotes._registry, "folder", lambda: FolderRemote)
    monkeypatch.setenv("MINARI_REMOTE", "folder://remote")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "local"))
    with pytest.raises(InputError, match="the line dropped"):
        load_dataset("team/small-v0", download=True)
    FolderRemote.silent = True
    with pytest.raises(InputError, match="only part of it"):
        load_dataset("team/small-v0", download=True)
    FolderRemote.online = True
    with pytest.raises(InputError, match=r"log\.download=true"):
        load_dataset("team/small-v0")
    log.check(load_dataset("team/small-v0", download=True))
    FolderRemote.online = False
    log.check(load_dataset("team/small-v0", download=True))


@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_a_text_part_is_a_category(log, tmp_path, storage):
    missions = ["go to the red door", "fetch a key", "go to the red door", "öffne"]
    log.observation_space = spaces.Dict({"mission": spaces.Text(20), "place": log.observation_space})
    places = log.flat()["observations"]
    for episode, mission in zip(log.episodes, missions, strict=True):
        episode.obs = {"mission": [mission] * len(episode.obs), "place": episode.obs}
    data = load_dataset(log.minari(tmp_path / "log", storage))
    assert data.observation_space["mission"] == spaces.Discrete(3)
    assert data.starts[:, 0].tolist() == [1, 0, 1, 2]
    assert np.array_equal(data.obs[:, 1:], places)
    assert data.table.frame(data.starts)["mission"].tolist() == missions


def test_the_evaluation_environment_is_the_one_to_roll_out_in(log, tmp_path):
    logged_in, judged_in = ({"id": "Maze-v0", "max_episode_steps": limit} for limit in (10**6, 300))
    data = load_dataset(
        log.minari(tmp_path / "a", env_spec=json.dumps(logged_in), eval_env_spec=json.dumps(judged_in))
    )
    assert (data.origin.env_spec, data.origin.episode_seeds) == (judged_in, None)
    data = load_dataset(log.minari(tmp_path / "b", env_spec=json.dumps(logged_in)))
    assert (data.origin.env_spec, data.origin.episode_seeds) == (logged_in, (100, 101, 102, 103))


@pytest.mark.parametrize(
    ("limit", "random", "expert", "stale"),
    [(10, 0, 10, False), (10, 0, 5, True), (5, 0, 5, False), (10, 20, 30, True), (10, 20, 0, True)],
)
def test_reference_scores_that_the_log_contradicts_are_named(
    make_log, tmp_path, limit, random, expert, stale
):
    log = make_log([10] * 4)
    for episode in log.episodes:
        episode.reward[:] = 1
    spec = json.dumps({"id": "Pen-v1", "max_episode_steps": limit})
    data = load_dataset(
        log.minari(tmp_path / "log", env_spec=spec, ref_min_score=random, ref_max_score=expert)
    )
    assert any("reference scores" in note for note in data.notes) == stale
