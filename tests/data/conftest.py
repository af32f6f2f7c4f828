"""One small log, and writers that save it in every format."""

import json
from types import SimpleNamespace

import h5py
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage


class Log:
    """Episodes of random steps, with the transitions that a right reading gives."""

    def __init__(self, lengths=(1, 3, 12, 5), terminal=(True, False, True, False), discrete=False, seed=0):
        rng = np.random.default_rng(seed)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        self.episodes = []
        for length, ends in zip(lengths, terminal, strict=True):
            last = np.arange(length) == length - 1
            self.episodes.append(
                SimpleNamespace(
                    obs=rng.normal(size=(length + 1, 2)).astype(np.float32),
                    action=rng.integers(3, size=length) if discrete else np.float32(rng.random((length, 2))),
                    reward=rng.normal(size=length).astype(np.float32),
                    terminated=last & ends,
                    truncated=last & (not ends),
                )
            )

    def arrays(self, *without):
        whole = {
            "observations": [e.obs[:-1] for e in self.episodes],
            "actions": [e.action for e in self.episodes],
            "rewards": [e.reward for e in self.episodes],
            "next_observations": [e.obs[1:] for e in self.episodes],
            "terminals": [e.terminated for e in self.episodes],
            "timeouts": [e.truncated for e in self.episodes],
            "episode": [np.full(len(e.reward), i) for i, e in enumerate(self.episodes)],
            "step": [np.arange(len(e.reward)) for e in self.episodes],
        }
        return {name: np.concatenate(parts) for name, parts in whole.items() if name not in without}

    def flat(self, *without):
        return self.arrays("episode", "step", *without)

    def table(self, *without):
        columns = {}
        for name, values in self.arrays(*without).items():
            columns |= (
                {name: values} if values.ndim == 1 else {f"{name}_{i}": v for i, v in enumerate(values.T)}
            )
        return pd.DataFrame(columns)

    def check(self, data, knows_next=True):
        truth = self.arrays()
        kept = knows_next | ~truth["timeouts"]
        truth = {name: values[kept] for name, values in truth.items()}
        assert np.array_equal(data.obs, truth["observations"])
        assert np.array_equal(data.action, truth["actions"])
        assert np.array_equal(data.reward, truth["rewards"])
        assert np.array_equal(data.terminated, truth["terminals"])
        assert np.array_equal(data.next_obs[~data.terminated], truth["next_observations"][~data.terminated])
        assert np.array_equal(data.step, truth["step"])
        assert np.array_equal(data.episode, np.unique(truth["episode"], return_inverse=True)[1])
        assert (data.obs.dtype, data.action.dtype) == (np.float32, truth["actions"].dtype)

    def write(self, kind, folder):
        if kind.startswith("minari_"):
            return self.minari(folder / kind, kind.removeprefix("minari_"))
        path = folder / f"{kind}.{kind if kind in ('csv', 'parquet', 'npz') else 'h5'}"
        if kind == "csv":
            self.table().to_csv(path)
        elif kind == "parquet":
            self.table().to_parquet(path)
        elif kind == "npz":
            np.savez_compressed(path, **self.flat())
        else:
            with h5py.File(path, "w") as file:
                file.update(getattr(self, kind)())
        return path

    def d4rl(self):
        return self.flat()

    def old_d3rlpy(self):
        arrays = self.flat("next_observations")
        arrays["episode_terminals"] = np.float32(arrays.pop("timeouts") | arrays["terminals"])
        return arrays | {"discrete_action": isinstance(self.action_space, spaces.Discrete), "version": "1.0"}

    def d3rlpy(self):
        arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "version": "2.1"}
        for i, e in enumerate(self.episodes):
            arrays[f"observations_{i}"], arrays[f"actions_{i}"] = (
                e.obs[:-1],
                e.action.reshape(len(e.reward), -1),
            )
            arrays[f"rewards_{i}"], arrays[f"terminated_{i}"] = e.reward[:, None], e.terminated[-1]
        return arrays | {"num_episodes": len(self.episodes)}

    def minari(self, path, storage="hdf5", jpeg=True, **metadata):
        """Through Minari's own writer. `metadata` then replaces entries of metadata.json."""
        path.mkdir(parents=True)
        store = MinariStorage.new(
            path / "data", self.observation_space, self.action_space, data_format=storage, jpeg_encoding=jpeg
        )
        store.update_episodes(
            EpisodeBuffer(
                id=i,
                seed=getattr(e, "seed", 100 + i),
                observations=e.obs,
                actions=e.action,
                rewards=e.reward,
                terminations=e.terminated,
                truncations=e.truncated,
                infos=getattr(e, "infos", {}),
            )
            for i, e in enumerate(self.episodes)
        )
        file = path / "data" / "metadata.json"
        written = json.loads(file.read_text()) | {
            "dataset_id": "small-v0",
            "minari_version": minari.__version__,
        }
        file.write_text(json.dumps({k: v for k, v in (written | metadata).items() if v is not None}))
        return path


@pytest.fixture(scope="session")
def make_log():
    return Log


@pytest.fixture
def log():
    return Log()


@pytest.fixture(
    scope="session",
    params=[
        "minari_hdf5",
        "minari_arrow",
        "minari_parquet",
        "d4rl",
        "d3rlpy",
        "old_d3rlpy",
        "npz",
        "parquet",
        "csv",
    ],
)
def kind(request):
    return request.param
