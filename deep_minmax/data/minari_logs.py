"""Minari datasets, read straight from their files.

Minari's own loader is slow on short episodes, and may import and call an entry point that the metadata names.
"""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from gymnasium import spaces
from minari.serialization import deserialize_space  # type: ignore[import-untyped, unused-ignore]
from PIL import Image

from deep_minmax.core.errors import InputError
from deep_minmax.data.hdf5 import Field, open_file
from deep_minmax.data.limits import (
    MAX_METADATA_BYTES,
    check_depth,
    check_memory,
    reading,
    supported_action_space,
)
from deep_minmax.data.request import Request
from deep_minmax.data.spaces import Array, Space, leaves, width
from deep_minmax.data.steps import Steps
from deep_minmax.data.stored_episodes import Episode, check_episode_count, gather
from deep_minmax.data.transitions import Origin

_PROBABILITY = "action_probability"
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)  # An episode is too small to share out.


def data_folder(path: Path) -> Path | None:
    """The folder with a dataset's metadata, given the dataset's folder, that one, or a file in it."""
    beside = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    return next(
        (folder for folder in (path / "data", path, *beside) if (folder / "metadata.json").is_file()), None
    )


def find_by_id(name: str, download: bool) -> Path:
    """The data folder of a Minari id, fetched first if that is allowed and needed."""
    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name):
        raise InputError(
            f"There is no file or folder {name!r} (looked from {Path.cwd()}). Check the path. "
            "A Minari id ends in its version, as in mujoco/hopper/medium-v0."
        )
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    if data_folder(root / name) is None and download:
        _download(name, root)
    if (folder := data_folder(root / name)) is None:
        raise InputError(
            f"The dataset {name!r} is neither a path nor in {root}. Check the name, or fetch it with "
            "log.download=true (download=True in Python)."
        )
    return folder


def _download(name: str, root: Path) -> None:
    """Fetch into a hidden folder and move it into place, so that an interruption leaves no broken dataset."""
    from minari.storage.remotes import get_cloud_storage  # type: ignore[import-untyped, unused-ignore]

    draft = root / ".downloads"  # Kept after a failure, so that the next attempt resumes.
    try:
        draft.mkdir(parents=True, exist_ok=True)
        with FileLock(draft / "lock"), contextlib.redirect_stdout(sys.stderr):
            if data_folder(root / name) is not None:
                return  # Another job of the same sweep fetched it meanwhile.
            get_cloud_storage().download_dataset(name, draft)
            # When offline, Hugging Face's client returns what an earlier attempt left, and raises nothing.
            if not _is_complete(draft / name / "data"):
                raise FileNotFoundError("the remote has no such dataset, or sent only part of it")
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).rename(root / name)
    except ImportError as error:
        raise InputError('Downloading needs an extra. Install it with: pip install ".[download]"') from error
    except Exception as error:  # Each remote raises its own network errors.
        raise InputError(
            f"Downloading {name!r} to {root} failed ({type(error).__name__}: {str(error)[:300]}). "
            "Check the name and the connection, and run again."
        ) from error


def _is_complete(folder: Path) -> bool:
    if not (folder / "metadata.json").is_file():
        return False
    episodes = json.loads((folder / "metadata.json").read_bytes())["total_episodes"]
    # An episode's own folder holds its metadata and its data.
    return (folder / "main_data.hdf5").is_file() or all(
        len(list(folder.glob(f"{index}/*"))) >= 2 for index in range(episodes)
    )


def read_minari(folder: Path, request: Request, source: str, indices: Iterable[int] | None = None) -> Steps:
    with reading(source, "a Minari dataset"):
        if (folder / "metadata.json").stat().st_size > MAX_METADATA_BYTES:
            raise InputError(f"{source} has over {MAX_METADATA_BYTES >> 20} MiB of metadata. Write it again.")
        metadata = json.loads((folder / "metadata.json").read_bytes())
        env_spec = json.loads(metadata["env_spec"]) if metadata.get("env_spec") else None
        space = request.observation_space or _space(metadata, env_spec, "observation_space")
        action_space = request.action_space or _space(metadata, env_spec, "action_space")
        request.check(space)
        action_space = supported_action_space(action_space)
        declared = None
        if indices is None:
            indices, declared = (
                range(check_episode_count(metadata["total_episodes"])),
                metadata.get("total_steps"),
            )
            row_bytes = sum(width(leaf) * (1 if leaf.dtype == np.uint8 else 4) for leaf in leaves(space))
            check_memory(2 * (declared or 0) * row_bytes, f"The {declared} steps of {source}")
        storage = metadata.get("data_format", "hdf5")
        if storage not in ("hdf5", "arrow", "parquet"):
            raise InputError(f"{source} is stored as {storage!r}. Save it as hdf5, arrow or parquet.")
        low, high = (np.float64(metadata.get(f"ref_{end}_score")) for end in ("min", "max"))
        origin = Origin(
            source,
            f"minari/{storage}",
            env_spec if isinstance(env_spec, dict) else None,
            (float(low), float(high)) if np.isfinite([low, high]).all() and low != high else None,
        )
        numbers = [int(index) for index in indices] if declared is None else indices
        read = (
            _hdf5_episodes(folder, numbers, space)
            if storage == "hdf5"
            else _arrow_episodes(folder, numbers, space, storage)
        )
        with contextlib.closing(read):
            steps = gather(read, space, action_space, origin)
    if declared is not None and declared != len(steps.reward):
        steps.notes.append(
            f"The metadata declares {declared:,} steps, but the episodes hold {len(steps.reward):,}."
        )
    return steps


def _space(metadata: dict[str, Any], env_spec: Any, key: str) -> Space:
    if metadata.get(key) is not None:
        description = json.loads(metadata[key])
        _check_description(description)
        space: Space = deserialize_space(description)
        return space
    # Only the id is taken from the log, and only if this process has registered it.
    name = env_spec.get("id") if isinstance(env_spec, dict) else None
    if name not in gymnasium.registry or env_spec.get("additional_wrappers"):
        raise InputError(
            f"The dataset declares no {key}, and its environment ({name!r}) isn't a plain, registered "
            f"Gymnasium one. Register it first, or pass {key}= to load_dataset."
        )
    with gymnasium.make(name) as env:
        space = getattr(env, key)
    return space


def _check_description(description: dict[str, Any], depth: int = 0) -> None:
    check_depth(depth)
    check_memory(32 * math.prod(description.get("shape", ())), "One observation")
    children = description.get("subspaces", ())
    for child in children.values() if isinstance(children, dict) else children:
        _check_description(child, depth + 1)


def _leaf_paths(space: Space, index_name: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Where each leaf is stored, in the space's order and not the file's."""
    if isinstance(space, spaces.Dict):
        for key, child in space.items():
            yield from _leaf_paths(child, index_name, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for i, child in enumerate(space):
            yield from _leaf_paths(child, index_name, (*path, index_name.format(i)))
    else:
        yield path


def _decode(frames: Any, leaf: Space) -> Array:
    """Minari stores images as JPEG unless told not to."""
    check_memory(len(frames) * width(leaf), "One episode's images")
    images = np.empty((len(frames), *(leaf.shape or ())), np.uint8)
    for i, frame in enumerate(frames):
        with Image.open(io.BytesIO(frame), formats=["JPEG"]) as image:
            if image.size[::-1] != images.shape[1:3]:
                raise InputError(
                    f"An image is {image.size}, but its space has shape {leaf.shape}. Correct one."
                )
            images[i] = np.asarray(image)
    return images


def _hdf5_episodes(folder: Path, indices: Iterable[int], space: Space) -> Generator[Episode, None, None]:
    names = ["/".join(("observations", *path)).encode() for path in _leaf_paths(space, "_index_{}")]
    others = (b"actions", b"rewards", b"terminations")
    probability = f"infos/{_PROBABILITY}".encode()
    fields: dict[bytes, Field] = {}
    jpeg: dict[bytes, Space] = {}
    seeded = True
    with open_file(folder / "main_data.hdf5") as file:
        root = file.id
        for index in indices:
            group = h5py.h5g.open(root, b"episode_%d" % index)
            if not fields:
                first = h5py.Group(group)
                fields = {name: Field(first[name]) for name in (*names, *others)}
                if probability in first:
                    fields[probability] = Field(first[probability])
                jpeg = {
                    name: leaf
                    for name, leaf in zip(names, leaves(space), strict=True)
                    if leaf.dtype == np.uint8 and first[name].ndim <= 2 <= len(leaf.shape or ())
                }
            obs = [
                _decode(h5py.Group(group)[name], jpeg[name])
                if name in jpeg
                else fields[name].read(group, name)
                for name in names
            ]
            action, reward, terminated = (fields[name].read(group, name) for name in others)
            episode = Episode(index, obs, action, reward, terminated)
            if probability in fields:
                with contextlib.suppress(KeyError):
                    episode.probability = fields[probability].read(group, probability)
            if seeded:  # Seeds are of use only if every episode has one.
                episode.seed = _seed(group)
                seeded = episode.seed is not None
            yield episode


def _seed(group: Any) -> int | None:
    try:
        attribute = h5py.h5a.open(group, b"seed")
        if attribute.get_storage_size() > 8:
            return None
        seed = np.zeros(8, np.uint64)  # Room for whatever 8 bytes could hold.
        attribute.read(seed, h5py.h5t.NATIVE_UINT64)
    except (KeyError, OSError, TypeError):  # Early versions of Minari wrote the text "None".
        return None
    return int(seed[0])


def _arrow_episodes(
    folder: Path, indices: Iterable[int], space: Space, storage: str
) -> Generator[Episode, None, None]:
    parts = list(zip(_leaf_paths(space, "{}"), leaves(space), strict=True))
    for index in indices:
        place = f"{folder}/{index}"
        with open(f"{place}/metadata.json", "rb") as file:
            metadata = json.loads(file.read(MAX_METADATA_BYTES))
        files = sorted(
            (name for name in os.listdir(place) if name.endswith(storage)), key=lambda n: (len(n), n)
        )
        batches = [batch for name in files for batch in _batches(f"{place}/{name}", storage)]
        (batch,) = (
            batches if len(batches) == 1 else pa.Table.from_batches(batches).combine_chunks().to_batches()
        )
        batch.validate(full=True)
        # Every column is padded to the observations' length.
        count = metadata.get("total_steps", len(batch) - 1)
        if not count <= len(batch) <= count + 1:
            raise ValueError(f"episode {index} declares {count} steps and has {len(batch)} rows")
        obs = []
        for path, leaf in parts:
            column = batch.column("observations")
            for key in path:
                column = column.field(key)
            obs.append(
                _decode(column.to_pylist(), leaf) if column.type == pa.binary() else _arrow_values(column)
            )
        action, reward, terminated = (
            _arrow_values(batch.column(name))[:count] for name in ("actions", "rewards", "terminations")
        )
        episode = Episode(index, obs, action, reward, terminated, seed=metadata.get("seed"))
        if (
            "infos" in batch.schema.names
            and (infos := batch.column("infos")).type.get_field_index(_PROBABILITY) >= 0
        ):
            episode.probability = _arrow_values(infos.field(_PROBABILITY))
        yield episode


def _batches(path: str, storage: str) -> list[Any]:
    with pa.OSFile(path) as file:
        if storage == "arrow":
            reader = pa.ipc.open_file(pa.BufferReader(file.read_buffer()), options=_ONE_THREAD)
            return [reader.get_batch(i) for i in range(reader.num_record_batches)]
        reader = pq.ParquetFile(file, pre_buffer=False)
        if reader.metadata.num_rows > 2**20:
            check_memory(8 * reader.metadata.num_rows * reader.metadata.num_columns, path)
        return list(reader.read(use_threads=False).to_batches())


def _arrow_values(column: Any) -> Array:
    """A column of numbers, or of lists of one size, as an array."""
    is_list = isinstance(column, pa.FixedSizeListArray)
    values: Array = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"a column holds {column.type}, not numbers")
    return values.reshape(len(column), -1) if is_list else values
