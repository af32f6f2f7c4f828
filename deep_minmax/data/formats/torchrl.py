"""TorchRL: a TensorDict in memory, in HDF5 or in a folder, and a replay buffer's `dumps`."""

import json
import math
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats.raw_log import RawLog, changes, mapped
from deep_minmax.data.request import Request
from deep_minmax.data.rows import numeric
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS

_ROLES = {f"next/{role}": role for role in ("reward", *FLAGS)} | {
    "sample_log_prob": "log_probability",
    "action_log_prob": "log_probability",
}
_BOOKKEEPING = (*FLAGS, "reward", "episode_reward", "step_count", "is_init")
_IDS = ("collector/traj_ids", "traj_ids", "episode")


def from_tensordict(data: Any, request: Request) -> RawLog:
    leaves = {"/".join([key] if isinstance(key, str) else key): part for key, part in data.items(True, True)}
    arrays = {name: numeric(part, name) for name, part in leaves.items() if torch.is_tensor(part)}
    return from_arrays(arrays, request, tuple(data.batch_size))


def read_hdf5(file: Any, request: Request) -> RawLog:
    names: list[str] = []
    file.visit(names.append)
    shape = file["next/reward"].shape
    shape = shape[:-1] if shape[1:][-1:] == (1,) else shape
    per_step = [name for name in names if getattr(file[name], "shape", ())[: len(shape)] == shape]
    arrays = {name: numeric(file[name], name)[:] for name in per_step if file[name].dtype.kind in "biuf"}
    return from_arrays(arrays, request, shape)


def read_folder(folder: Path, request: Request) -> RawLog:
    folder = folder / "storage" if (folder / "storage").is_dir() else folder
    arrays: dict[str, Array] = {}
    for file in folder.rglob("*.memmap"):
        about = json.loads((file.parent / "meta.json").read_bytes()).get(unquote(file.stem))
        if about and (dtype := about["dtype"].removeprefix("torch.")) in np.sctypeDict:
            name = unquote(file.relative_to(folder).with_suffix("").as_posix())
            arrays[name] = np.memmap(file, dtype, "r", shape=tuple(about["shape"]))
    shape = tuple(json.loads((folder / "meta.json").read_bytes()).get("shape", ()))
    if not (folder / "storage_metadata.json").is_file():
        if shape and shape[0] > 32 and arrays and not any(values[-32:].any() for values in arrays.values()):
            raise InputError(
                f"{folder} ends in unused rows, as a buffer's scratch_dir does. Save the buffer with `dumps`."
            )
        return from_arrays(arrays, request, shape)
    if "next/reward" not in arrays:
        raise InputError(f"{folder} has no next/reward. Dump the buffer with its default checkpointer.")

    # A ring of slots. Each holds a step, a stretch of steps, or (with ndim=2) a step of every environment.
    filled = json.loads((folder / "storage_metadata.json").read_bytes())["len"]
    writer = json.loads((folder.parent / "writer" / "metadata.json").read_bytes())
    slots, across, cursor = shape[0], math.prod(shape[1:]), writer.get("cursor", 0)
    time_first = across > 1 and (
        filled == slots * across or (filled == cursor * across and writer.get("write_count", cursor) < slots)
    )
    filled //= across if time_first else 1
    order = np.roll(np.arange(min(filled, slots)), -cursor)
    arrays = {name: values[order] for name, values in arrays.items()}
    shape = (len(order), *shape[1:])
    if time_first:
        arrays = {name: np.moveaxis(values, 0, len(shape) - 1) for name, values in arrays.items()}
        shape = (*shape[1:], len(order))
    log = from_arrays(arrays, request, shape, filled == slots != writer.get("write_count"), time_first)
    log.reordered |= time_first or bool(order[0])
    return log


def from_arrays(
    arrays: dict[str, Array],
    request: Request,
    shape: tuple[int, ...],
    wrapped: bool = False,
    exact: bool = False,
) -> RawLog:
    """Time is the last dimension of `shape`. With `exact`, the others number the environments."""
    count = math.prod(shape)
    columns = {name: np.reshape(part, (count, *part.shape[len(shape) :])) for name, part in arrays.items()}
    stretch = np.arange(count) // shape[-1]
    if "next/reward" not in columns:  # Not TorchRL's layout, but TD-MPC2's or the user's own.
        return RawLog("tensordict", {"episode": stretch} | columns if len(shape) > 1 else columns)
    if "steps_to_next_obs" in columns:
        raise InputError("MultiStep has summed these rewards over several steps. Save the log without it.")
    log = RawLog("torchrl", columns, {role: name for name, role in _ROLES.items() if name in columns})
    parts = [name for name in sorted(columns) if f"next/{name}" in columns and name not in _BOOKKEEPING]
    log.observe(parts, request, "next/")

    named = [columns[name].reshape(count) for name in _IDS if name in columns]
    ids = named[0] if named else _traced(log, changes(stretch))
    if "step_count" in columns:
        doubtful = columns["step_count"].reshape(count) > 0
    elif exact:
        doubtful = wrapped & changes(stretch)
    else:
        doubtful = wrapped & _may_continue(ids, log.follows_an_end())
    order = np.argsort(ids, kind="stable")
    if "collector/mask" in columns:  # Padding.
        order = order[columns["collector/mask"].reshape(count)[order]]
    log.select(order)
    log.number_episodes(changes(ids[order]) | log.follows_a_reset(), doubtful[order])
    return log


def _traced(log: RawLog, first: Array) -> Array:
    """[N] ids for a log with none: a piece that begins where an unfinished one stopped continues it."""
    if "next_observation" not in log.roles:
        return np.cumsum(first)

    def state(role: str, row: int) -> str:
        return str(mapped(log.columns[role], lambda leaf: leaf[row].tobytes()))

    starts = np.flatnonzero(first | log.follows_a_reset())
    ends, ended = np.append(starts[1:], len(first)) - 1, np.roll(log.follows_an_end(), -1)
    unfinished: dict[str, int] = {}
    ids = []
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        ids.append(unfinished.pop(state("observation", start), start))
        if not ended[end]:
            unfinished[state("next_observation", end)] = ids[-1]
    return np.repeat(ids, ends - starts + 1)


def _may_continue(ids: Array, follows_an_end: Array) -> Array:
    """[N] bool: where a flat buffer's trajectories may go on from steps that have been overwritten.

    Environments take turns in it. By the row where one resumes, each has had its first turn.
    """
    rows, turns = np.arange(len(ids)), np.flatnonzero(changes(ids))
    resumed = np.delete(turns, np.unique(ids[turns], return_index=True)[1])
    return np.asarray(rows < resumed[0] if len(resumed) else (rows == 0) | ~follows_an_end)
