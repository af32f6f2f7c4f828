"""Minari datasets, read straight from their files.

Minari's own loader is slow on short episodes, and may import and call an entry point that the metadata names.
"""

import contextlib
import io
import json
import math
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium import spaces
from minari.serialization import deserialize_space  # type: ignore[import-untyped, unused-ignore]
from PIL import Image

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats.raw_log import arrow_values
from deep_minmax.data.hdf5 import Field, open_file
from deep_minmax.data.limits import (
    MAX_METADATA_BYTES,
    check_depth,
    check_memory,
    reading,
    supported_action_space,
)
from deep_minmax.data.names import listed
from deep_minmax.data.request import Request
from deep_minmax.data.spaces import Array, Space, leaves, width
from deep_minmax.data.steps import Steps, step_numbers
from deep_minmax.data.stored_episodes import Episode, check_episode_count, gather
from deep_minmax.data.table import Column, Table
from deep_minmax.data.transitions import Origin

_PROBABILITY = "action_probability"
_SCORE_MARGIN = 25  # A log may score this far below random play's 0, or above the expert's 100.
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)  # An episode is too small to share out.


def read_minari(folder: Path, request: Request, source: str, indices: Iterable[int] | None = None) -> Steps:
    with reading(source, "a Minari dataset"):
        if (folder / "metadata.json").stat().st_size > MAX_METADATA_BYTES:
            raise InputError(f"{source} has over {MAX_METADATA_BYTES >> 20} MiB of metadata. Write it again.")
        metadata = json.loads((folder / "metadata.json").read_bytes())
        logged_in, judged_in = (_env_spec(metadata, key) for key in ("env_spec", "eval_env_spec"))
        space = request.observation_space or _space(metadata, logged_in, "observation_space")
        action_space = request.action_space or _space(metadata, logged_in, "action_space")
        request.check(_with_discrete_text(space, repeat(1)))
        action_space = supported_action_space(action_space)
        declared = metadata.get("total_steps") if indices is None else None
        row_bytes = sum(width(leaf) * (1 if leaf.dtype == np.uint8 else 4) for leaf in leaves(space))
        check_memory(2 * (declared or 0) * row_bytes, f"The {declared} steps of {source}")
        indices = range(check_episode_count(metadata["total_episodes"])) if indices is None else indices
        storage = metadata.get("data_format", "hdf5")
        if storage not in ("hdf5", "arrow", "parquet"):
            raise InputError(f"{source} is stored as {storage!r}. Save it as hdf5, arrow or parquet.")
        low, high = (np.float64(metadata.get(f"ref_{end}_score")) for end in ("min", "max"))
        scores = (float(low), float(high)) if np.isfinite([low, high]).all() and low != high else None
        origin = Origin(source, f"minari/{storage}", judged_in or logged_in, scores)
        read = _hdf5_episodes if storage == "hdf5" else partial(_arrow_episodes, storage=storage)
        with contextlib.closing(read(folder, map(int, indices), space)) as episodes:
            if any(isinstance(leaf, spaces.Text) for leaf in leaves(space)):
                steps = _gather_with_text(list(episodes), space, action_space, origin)
                request.check(steps.observation_space)
            else:
                steps = gather(episodes, space, action_space, origin)
    if declared is not None and declared != len(steps):
        steps.notes.append(f"The metadata declares {declared:,} steps, but the episodes hold {len(steps):,}.")
    if judged_in not in (None, logged_in):
        steps.origin = replace(steps.origin, episode_seeds=None)  # They reset the other environment.
        steps.notes.append(
            "Rollouts use the dataset's evaluation environment, not the one that it was logged in."
        )
    _note_stale_scores(steps)
    return steps


def _env_spec(metadata: dict[str, Any], key: str) -> dict[str, Any] | None:
    spec = json.loads(metadata.get(key) or "null")
    return spec if isinstance(spec, dict) else None


def _note_stale_scores(steps: Steps) -> None:
    """Reference scores outlive changes of the rewards or the time limit, as the log's own score shows."""
    if steps.origin.reference_scores is None or steps.last is None:
        return
    random, expert = steps.origin.reference_scores
    limit = (steps.origin.env_spec or {}).get("max_episode_steps")
    in_time = step_numbers(steps.last) < (limit if isinstance(limit, int) else np.inf)
    returns = np.bincount(
        np.cumsum(steps.last) - steps.last, steps.reward.reshape(len(steps), -1)[:, 0] * in_time
    )
    score = 100 * (returns - random) / (expert - random)
    if expert < random or abs(score.mean() - 50) > 50 + _SCORE_MARGIN + 3 * score.std() / len(score) ** 0.5:
        steps.notes.append(
            f"The reference scores (random {random:.6g}, expert {expert:.6g}) don't fit this log, whose "
            f"mean return of {returns.mean():.6g} scores {score.mean():.0f}. They may be for another time "
            "limit or reward: compare returns, not normalized scores."
        )


def _with_discrete_text(space: Space, counts: Iterator[int]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_discrete_text(part, counts)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_with_discrete_text(part, counts) for part in space])
    return spaces.Discrete(next(counts)) if isinstance(space, spaces.Text) else space


def _gather_with_text(episodes: list[Episode], space: Space, action_space: Space, origin: Origin) -> Steps:
    """Each text, such as a mission, becomes its index among the log's texts, as a table's category does."""
    columns = []
    for i, (path, leaf) in enumerate(zip(_leaf_paths(space, "{}"), leaves(space), strict=True)):
        name = "/".join(path) or "observation"
        if not isinstance(leaf, spaces.Text):
            columns.append(
                Column(name, "vector", shape=leaf.shape) if leaf.shape else Column(name, dtype="int64")
            )
            continue
        labels = np.array(sorted({text for episode in episodes for text in episode.obs[i]}), object)
        for episode in episodes:
            episode.obs[i] = labels.searchsorted(episode.obs[i])
        columns.append(Column(name, "category", tuple(labels)))
    texts = [column for column in columns if column.kind == "category"]
    space = _with_discrete_text(space, (len(column.labels) or 1 for column in texts))
    steps = gather(episodes, space, action_space, origin)
    steps.table = Table(tuple(columns))
    steps.notes += [
        f"{text.name!r} is read as the index of its text in {listed(text.labels)}." for text in texts
    ]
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
    """Minari stores text as UTF-8, and images as JPEG unless told not to."""
    if isinstance(leaf, spaces.Text):
        check_memory(len(frames) * leaf.max_length, "One episode's text")
        return np.asarray(frames.asstr()[:])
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
    parts = dict(zip(names, leaves(space), strict=True))
    fields: dict[bytes, Field] = {}
    encoded = {name for name, leaf in parts.items() if isinstance(leaf, spaces.Text)}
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
                encoded |= {
                    name
                    for name, leaf in parts.items()
                    if leaf.dtype == np.uint8 and first[name].ndim <= 2 <= len(leaf.shape or ())
                }
            obs = [
                _decode(h5py.Group(group)[name], leaf) if name in encoded else fields[name].read(group, name)
                for name, leaf in parts.items()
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
                _decode(column.to_pylist(), leaf) if column.type == pa.binary() else arrow_values(column)
            )
        action, reward, terminated = (
            arrow_values(batch.column(name))[:count] for name in ("actions", "rewards", "terminations")
        )
        episode = Episode(index, obs, action, reward, terminated, seed=metadata.get("seed"))
        if (
            "infos" in batch.schema.names
            and (infos := batch.column("infos")).type.get_field_index(_PROBABILITY) >= 0
        ):
            episode.probability = arrow_values(infos.field(_PROBABILITY))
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
