"""Logs held as named arrays with one row a step: a mapping, an .npz file, or a flat HDF5 file."""

import math
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium.spaces import Discrete

from deep_minmax.core.errors import InputError
from deep_minmax.data.limits import check_depth, check_memory, reading
from deep_minmax.data.names import VECTORS, assign_roles
from deep_minmax.data.ordering import put_in_order
from deep_minmax.data.request import Request
from deep_minmax.data.rows import discrete_space, infer_space, numeric, observation_rows
from deep_minmax.data.saved import HEADER, read_fields
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, counted
from deep_minmax.data.transitions import Origin, Transitions


def read_arrays(arrays: Mapping[Any, Any], request: Request, origin: Origin) -> Steps:
    """Arrays under D4RL's keys, or under any other name that a table's column could have."""
    arrays = _by_path(arrays)
    roles = assign_roles(list(arrays), request.options, spread=False)

    def fetch(role: str) -> Any:
        names = roles.get(role, [])
        if len(names) > 1 and role in VECTORS:
            return np.column_stack([numeric(arrays[name], repr(name))[:] for name in names])
        return arrays[names[0]] if names else None

    steps = steps_from(fetch, request, origin)
    if steps.next_obs is None and len(steps.obs) == len(steps.reward) + 1 > 1:
        steps.obs, steps.closing = steps.obs[:-1], (np.array([len(steps.reward) - 1]), steps.obs[-1:])
    if "episode_terminals" in arrays:
        _split_as_old_d3rlpy(steps, numeric(arrays["episode_terminals"], "'episode_terminals'")[:])
    elif "episode" in roles or "step" in roles:
        episode = np.asarray(fetch("episode")[:]).reshape(-1) if "episode" in roles else None
        put_in_order(
            steps, episode, numeric(fetch("step"), "'step'")[:].reshape(-1) if "step" in roles else None
        )
    return steps


def steps_from(fetch: Callable[[str], Any], request: Request, origin: Origin) -> Steps:
    """`fetch` gives the values for a role, or None. It is asked once for each."""

    def whole(role: str) -> Any:
        values = fetch(role)
        return None if values is None else numeric(values, f"the {role} field")[:]

    obs, following = fetch("observation"), fetch("next_observation")
    space, kind = request.observation_space, request.options.observation_kind
    notes = []
    if space is None:
        space = infer_space(obs, "the observations", kind)
        if (
            isinstance(space, Discrete) and following is not None
        ):  # A terminal state occurs only as a next one.
            states = [numeric(values, "the observations")[:].reshape(-1) for values in (obs, following)]
            space = discrete_space(np.concatenate(states))
        if isinstance(space, Discrete) and kind == "auto":
            notes.append(
                f"The observations are read as {space}. For amounts, set log.observation_kind=continuous."
            )
    request.check(space)
    obs = observation_rows(space, obs, "the observations")
    if following is not None:
        # Casting to uint8 would wrap values round, where the other types round them.
        dtype = None if obs.dtype == np.uint8 else obs.dtype
        following = observation_rows(space, following, "the next observations", dtype)
        obs = obs.astype(following.dtype, copy=False)
    return Steps(
        obs=obs,
        action=whole("action"),
        reward=whole("reward"),
        observation_space=space,
        action_space=request.action_space,
        next_obs=following,
        terminated=whole("terminated"),
        truncated=whole("truncated"),
        done=whole("done"),
        probability=_probabilities(whole("probability"), whole("log_probability")),
        origin=origin,
        notes=notes,
    )


def _probabilities(given: Array | None, logarithms: Array | None) -> Array | None:
    """The logging policy's probabilities. Logarithms that are all 0 are taken for a placeholder."""
    if given is not None or logarithms is None or not logarithms.any():
        return given
    with np.errstate(over="ignore"):
        exponentials: Array = np.exp(logarithms, dtype=np.float64)
    return exponentials


def _by_path(arrays: Mapping[Any, Any]) -> dict[str, Any]:
    """Also offers `infos/x` for {"infos": {"x": ...}}, and `observations` for keys `observations/x`."""
    found = {str(key): value for key, value in arrays.items()}
    for key, value in list(found.items()):
        if key == "infos" and isinstance(value, Mapping):
            found.update({f"infos/{name}": part for name, part in value.items()})
        elif "/" in key and key.split("/")[0] not in arrays:
            *parents, leaf = key.split("/")
            check_depth(len(parents))
            branch = found
            for parent in parents:
                branch = branch.setdefault(parent, {})
                if not isinstance(branch, dict):
                    raise InputError(f"{parent!r} is both an array and a group, in {key!r}. Rename one.")
            branch[leaf] = value
    return found


def _split_as_old_d3rlpy(steps: Steps, episode_terminals: Array) -> None:
    """`episode_terminals` alone ends episodes. `terminals` may be set a row early as well."""
    steps.last = episode_terminals.reshape(-1) == 1
    steps.episodes_are_stored = True
    if steps.terminated is not None and steps.terminated.size == steps.last.size:
        flags = steps.terminated.reshape(-1).copy()
        early = np.flatnonzero((flags[:-1] == 1) & ~steps.last[:-1] & (flags[1:] == 1) & steps.last[1:])
        flags[early] = 0
        steps.terminated = flags
        if len(early):
            steps.notes.append(
                f"{counted(len(early), 'episode')} had `terminals` on the last two rows. The last counts."
            )


class _StoredArray:
    """An array in an .npz, read a slice at a time. Its header is checked before anything is allocated."""

    def __init__(self, file: IO[bytes]) -> None:
        version = np.lib.format.read_magic(file)
        read = (
            np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read(file)
        self._file, self._start = file, file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self.dtype.hasobject:
            raise InputError("The .npz holds pickled objects, which could run code. Save arrays of numbers.")
        if not self._by_column:
            start, stop, _ = rows.indices(self.shape[0])
            return self._read(start, stop, "C")
        if self._whole is None:
            self._whole = self._read(0, self.shape[0], "F")
        return self._whole[rows]

    def _read(self, start: int, stop: int, order: Any) -> Array:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        check_memory((stop - start) * row_bytes, f"An array of shape {self.shape}")
        self._file.seek(self._start + start * row_bytes)
        content = bytearray(self._file.read((stop - start) * row_bytes))
        return np.frombuffer(content, self.dtype).reshape((stop - start, *self.shape[1:]), order=order)


def read_npz(path: Path, request: Request) -> Steps | Transitions:
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive, ExitStack() as files:
        arrays = {
            name.removesuffix(".npy"): _StoredArray(files.enter_context(archive.open(name)))
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        if HEADER in arrays:
            fields = read_fields(arrays)
            origin = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.pop("origin").items()}
            return Transitions(**fields, origin=Origin(**origin))
        return read_arrays(arrays, request, Origin(str(path), "npz"))
