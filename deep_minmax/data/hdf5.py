"""HDF5 files: D4RL's flat arrays, and d3rlpy's old and current layouts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.arrays import read_arrays
from deep_minmax.data.limits import check_depth, check_memory, reading
from deep_minmax.data.request import Request
from deep_minmax.data.rows import infer_space
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, empty_log
from deep_minmax.data.stored_episodes import Episode, check_episode_count, gather
from deep_minmax.data.transitions import Origin

_MAX_ENTRIES = 10_000  # Arrays and groups in a flat file.


class Field:
    """Reads one array of many episodes. h5py's high-level objects cost more than a short episode's data."""

    def __init__(self, example: Any) -> None:
        # Other types widen, because an episode of whole rewards may be followed by one of fractions.
        self._dtype = example.dtype if example.dtype in (np.float32, np.uint8, bool) else np.dtype(np.float64)
        self._type = h5py.h5t.py_create(self._dtype)

    def read(self, group: Any, name: bytes) -> Array:
        dataset = h5py.h5d.open(group, name)
        shape = dataset.get_space().get_simple_extent_dims()
        if (size := math.prod(shape) * self._dtype.itemsize) > 2**24:
            check_memory(size, f"{name.decode()!r}, of shape {shape},")
        values = np.empty(shape, self._dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values, self._type)
        return values


def open_file(path: Path) -> Any:
    """With small caches: each array is read once, and setting up the default ones takes longer than that."""
    file = h5py.File(path, "r", rdcc_nslots=1)
    config = file.id.get_mdc_config()
    # The episodes' names are in one block. It must fit, or each look-up reads it again.
    names = h5py.h5o.get_info(file["/"].id).meta_size.obj.heap_size
    config.set_initial_size = 1
    config.initial_size = config.min_size = config.max_size = min(2**18 + names, 2**27)
    file.id.set_mdc_config(config)
    return file


def read_hdf5(path: Path, request: Request) -> Steps:
    with reading(path, "HDF5"), open_file(path) as file:
        if "columns" in file and "num_episodes" in file:
            return _read_d3rlpy(file, request, Origin(str(path), "d3rlpy"))
        if "episode_0" in file:
            raise InputError(
                f"{path} holds Minari's episodes, without the metadata.json that belongs beside it. "
                "Give the dataset's whole folder."
            )
        kind = "d3rlpy" if "episode_terminals" in file or "discrete_action" in file else "d4rl"
        steps = read_arrays(_tree(file, [0]), request, Origin(str(path), kind))
        if "discrete_action" in file and request.options.action_kind == "auto":
            steps.action = _typed(steps.action, bool(file["discrete_action"][()]))
        return steps


def _typed(action: Array, discrete: bool) -> Array:
    """The shared checks tell discrete actions from continuous ones by their type."""
    whole = discrete and bool((np.abs(action) < 2**31).all() and (action == np.floor(action)).all())
    return action.astype(np.int64 if whole else np.float32, copy=False)


def _tree(group: Any, seen: list[int], depth: int = 0) -> dict[str, Any]:
    """A group's arrays, still on disk. Links can make a small file endless, hence the two limits."""
    check_depth(depth)
    seen[0] += len(group)
    if seen[0] > _MAX_ENTRIES:
        raise InputError(f"The file has over {_MAX_ENTRIES:,} entries. Store one array for each field.")
    return {
        name: _tree(item, seen, depth + 1) if isinstance(item, h5py.Group) else item
        for name, item in ((name, group[name]) for name in group if name != "metadata")
    }


def _read_d3rlpy(file: Any, request: Request, origin: Origin) -> Steps:
    count = check_episode_count(file["num_episodes"][()])
    if count == 0:
        raise empty_log(origin)
    # A tuple of observations is stored as observations_<episode>_<part>.
    suffixes = [""] if "observations_0" in file else []
    while f"observations_0_{len(suffixes)}" in file and suffixes != [""]:
        suffixes.append(f"_{len(suffixes)}")
    first = tuple(file[f"observations_0{suffix}"] for suffix in suffixes or [""])
    # One episode doesn't show a Discrete space's size, and d3rlpy has no such observations.
    space = request.observation_space or infer_space(
        first[0] if suffixes == [""] else first, "'observations'", "continuous"
    )
    request.check(space)
    parts = [Field(dataset) for dataset in first]
    action, reward, flag = (Field(file[f"{name}_0"]) for name in ("actions", "rewards", "terminated"))

    def episodes() -> Iterator[Episode]:
        root = file.id
        for i in range(count):
            rewards = reward.read(root, b"rewards_%d" % i)
            terminated = np.zeros(len(rewards), bool)
            terminated[-1:] = flag.read(root, b"terminated_%d" % i)
            obs = [
                part.read(root, f"observations_{i}{suffix}".encode())
                for part, suffix in zip(parts, suffixes, strict=True)
            ]
            yield Episode(i, obs, action.read(root, b"actions_%d" % i), rewards, terminated)

    steps = gather(episodes(), space, request.action_space, origin)
    return replace(steps, action=_typed(steps.action, file["actions_0"].dtype.kind in "iu"))
