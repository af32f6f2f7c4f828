"""Time each reader on 1M transitions, as 1,000 long episodes and as 40,000 short ones, beside Minari's API.

    python scripts/time_readers.py [--transitions 1000000] [--formats minari/hdf5 csv ...] [--folder DIR]

Each load runs in a fresh process. Times are CPU seconds, without imports. Memory is the growth of the
process's peak, over the size of the arrays that come out.
"""

import argparse
import importlib
import json
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
import pandas as pd
import pyarrow.csv
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from deep_minmax.data.load import load_dataset

FORMATS = ["minari/hdf5", "minari/arrow", "minari/parquet", "d4rl", "d3rlpy", "npz", "parquet", "csv"]
FILE_NAMES = {
    "d4rl": "d4rl.hdf5",
    "d3rlpy": "d3rlpy.h5",
    "npz": "log.npz",
    "parquet": "log.parquet",
    "csv": "log.csv",
}
OBSERVATION = spaces.Box(-np.inf, np.inf, (17,), np.float64)  # HalfCheetah's.
ACTION = spaces.Box(-1, 1, (6,), np.float32)


def write(path: Path, kind: str, episodes: int, length: int) -> None:
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(episodes, length + 1, *OBSERVATION.shape))
    action = rng.uniform(-1, 1, (episodes, length, *ACTION.shape)).astype(np.float32)
    reward = rng.normal(size=(episodes, length))
    cut = np.arange(length) == length - 1
    if kind.startswith("minari/"):
        path.mkdir()
        storage = MinariStorage.new(path, OBSERVATION, ACTION, data_format=kind.removeprefix("minari/"))
        # Minari measures the whole folder after each episode, which makes writing many very slow.
        storage.get_size = lambda: 0.0
        # Its Arrow writer takes minutes for so many, so later episodes there are copies of the first ones.
        written = episodes if kind == "minari/hdf5" else min(episodes, 1000)
        storage.update_episodes(
            EpisodeBuffer(i, i, None, obs[i], action[i], reward[i], np.zeros_like(cut), cut)
            for i in range(written)
        )
        for i in range(written, episodes):
            shutil.copytree(path / str(i % written), path / str(i))
        storage.update_metadata({"total_episodes": episodes, "total_steps": episodes * length})
        storage.update_metadata({"dataset_id": "timing-v0", "minari_version": minari.__version__})
        return
    if kind == "d3rlpy":
        with h5py.File(path, "w") as file:
            file["columns"], file["num_episodes"] = (
                ["observations", "actions", "rewards", "terminated"],
                episodes,
            )
            for i in range(episodes):
                file[f"observations_{i}"], file[f"actions_{i}"] = obs[i, :-1], action[i]
                file[f"rewards_{i}"], file[f"terminated_{i}"] = reward[i, :, None], False
        return
    count = episodes * length
    arrays: dict[str, Any] = {
        "observations": obs[:, :-1].reshape(count, -1),
        "next_observations": obs[:, 1:].reshape(count, -1),
        "actions": action.reshape(count, -1),
        "rewards": reward.reshape(count),
        "terminals": np.zeros(count, bool),
        "timeouts": np.tile(cut, episodes),
    }
    if kind == "npz":
        np.savez(path, **arrays)
    elif kind == "d4rl":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        columns = {"episode": np.repeat(np.arange(episodes), length)}
        for name, values in arrays.items():
            columns |= (
                {name: values} if values.ndim == 1 else {f"{name}_{i}": v for i, v in enumerate(values.T)}
            )
        if kind == "parquet":
            pd.DataFrame(columns).to_parquet(path)
        else:
            pyarrow.csv.write_csv(pyarrow.table(columns), path)


def peak_bytes() -> int:
    """Linux's record of this process's peak resident memory."""
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return 1024 * int(line.split()[1])


def time_ours(path: Path) -> dict[str, float]:
    for reader in ("minari_logs", "tables"):
        importlib.import_module(f"deep_minmax.data.{reader}")
    before, start = peak_bytes(), time.process_time()
    data = load_dataset(path)
    seconds, growth = time.process_time() - start, peak_bytes() - before
    size = sum(values.nbytes for values in vars(data).values() if isinstance(values, np.ndarray))
    return {"seconds": seconds, "memory": growth / size}


def time_minari(path: Path) -> dict[str, float]:
    """Reading the episodes, and then also making from them the arrays that training needs."""
    importlib.import_module("minari.dataset._storages.arrow_storage")
    start = time.process_time()
    episodes = list(minari.MinariDataset(path).iterate_episodes())
    read = time.process_time() - start
    for rows in (slice(None, -1), slice(1, None)):
        np.concatenate([episode.observations[rows] for episode in episodes], dtype=np.float32)
    for name in ("actions", "rewards", "terminations"):
        np.concatenate([getattr(episode, name) for episode in episodes])
    return {"minari_episodes": read, "minari_arrays": time.process_time() - start}


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--transitions", type=int, default=1_000_000)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1000, 25])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--folder", type=Path, help="keep the logs here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for length in arguments.lengths:
            episodes = arguments.transitions // length
            folder = (arguments.folder or Path(scratch)) / f"{episodes}x{length}"
            folder.mkdir(parents=True, exist_ok=True)
            for kind in arguments.formats:
                path = folder / FILE_NAMES.get(kind, kind.replace("/", "_"))
                if not path.exists():
                    write(path, kind, episodes, length)
                figures = in_fresh_process(time_ours, path)
                if kind.startswith("minari/"):
                    figures |= in_fresh_process(time_minari, path)
                    figures["speedup"] = figures["minari_arrays"] / figures["seconds"]
                rounded = {name: round(value, 2) for name, value in figures.items()}
                print(json.dumps({"format": kind, "episodes": episodes} | rounded), flush=True)


if __name__ == "__main__":
    main()
