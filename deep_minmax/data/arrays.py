"""Logs held as named arrays with one row a step: a mapping, an .npz file, or a flat HDF5 file."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.extra import stored
from deep_minmax.data.limits import MAX_ACTIONS, check_depth, check_memory
from deep_minmax.data.names import VECTORS, Roles, assign_roles, has_next_keys, listed
from deep_minmax.data.request import Request
from deep_minmax.data.rows import numeric
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps, counted, steps_from
from deep_minmax.data.tables import read_table
from deep_minmax.data.transitions import Origin

_GROUPS = ("infos", "next", "collector")  # These hold fields. Other groups hold an observation's parts.


def read_arrays(arrays: Mapping[Any, Any], request: Request, origin: Origin) -> Steps:
    """Arrays under D4RL's keys, TorchRL's, or any other name that a table's column could have."""
    arrays = _by_path(arrays)
    roles = assign_roles(list(arrays), request.options, spread=False)

    def fetch(role: str) -> Any:
        parts = [arrays[name] for name in roles.get(role, [])]
        if not parts or (role in ("episode", "step") and "episode_terminals" in arrays):
            return None
        if role == "episode":
            ids = [_loaded(part).reshape(-1) for part in parts]
            return ids[0] if len(ids) == 1 else np.rec.fromarrays(ids)
        if len(parts) > 1:
            return np.column_stack([numeric(part, f"the {role} field")[:] for part in parts])
        return _loaded(parts[0]).reshape(-1) if role == "step" else parts[0]

    if _is_a_table(arrays, roles):
        count = len(_loaded(arrays[roles["reward"][0]]))
        columns = {name: _column(values, count) for name, values in arrays.items()}
        series = {name: _series(values) for name, values in columns.items() if values is not None}
        if unfit := [name for names in roles.values() for name in names if name not in series]:
            raise InputError(
                f"The log has {count:,} rewards. Give {listed(unfit)} one value or list for each."
            )
        steps = read_table(series, roles, request, origin)
        steps.episode = fetch("episode")  # Arrays' ids sort as plain text, and a table's by their numbers.
        return steps

    steps = steps_from(fetch, request, origin)
    steps.step_name = roles.get("step", ["step"])[0]
    steps.one_hot_actions = has_next_keys(list(arrays)) or "first" in roles
    if steps.next_obs is None and len(steps.obs) == len(steps) + 1 > 1:
        steps.obs, steps.final_obs = steps.obs[:-1], (np.array([len(steps) - 1]), steps.obs[-1:])
    if "episode_terminals" in arrays:
        _split_as_old_d3rlpy(steps, numeric(arrays.pop("episode_terminals"), "'episode_terminals'")[:])
    used = {name for role, names in roles.items() for name in names if role not in ("episode", "step")}
    for name in arrays:
        if name not in used and "/" not in name and (values := _column(arrays[name], len(steps))) is not None:
            steps.extra |= stored(name, values)
    return steps


def _loaded(values: Any) -> Array:
    """Of any type, text included."""
    if hasattr(values, "detach"):
        return np.asarray(numeric(values, "A tensor"))
    if getattr(values, "shape", ()) and not hasattr(values, "iloc"):
        check_memory(8 * math.prod(values.shape), f"An array of shape {values.shape}")
        values = values[:]
    found = np.asarray(values)
    return found.astype(str) if found.dtype.kind == "S" else found


def _column(values: Any, count: int) -> Array | None:
    """The values, if there is one for each row, or a short list of them."""
    if isinstance(values, list):
        values = pd.Series(values)
    shape = tuple(getattr(values, "shape", ()))
    is_pickled = getattr(values, "is_pickled", False)
    if shape[:1] != (count,) or len(shape) > 2 or math.prod(shape[1:]) > MAX_ACTIONS or is_pickled:
        return None
    return _loaded(values)


def _series(values: Array) -> pd.Series:
    return pd.Series(values if values.ndim == 1 else list(values), pd.RangeIndex(1, len(values) + 1))


def _is_a_table(arrays: Mapping[str, Any], roles: Roles) -> bool:
    """Whether the arrays are a table's columns: some hold text, or each holds one measurement."""

    def is_flat(values: Any) -> bool:
        return len(np.shape(values[:1]) if isinstance(values, list) else getattr(values, "shape", ())) == 1

    def is_text(values: Any) -> bool:
        first = _loaded(values[:1])
        return first.dtype.kind == "M" or any(isinstance(cell, str) for cell in first)

    named = [arrays[name] for role in (*VECTORS, "step") for name in roles.get(role, ())]
    observations = [arrays[name] for name in roles["observation"]]
    return (len(observations) > 1 and all(map(is_flat, observations))) or any(
        is_flat(values) and is_text(values) for values in named
    )


def _by_path(arrays: Mapping[Any, Any]) -> dict[str, Any]:
    """Also offers `infos/x` for {"infos": {"x": ...}}, and `observations` for keys `observations/x`."""
    found = {"/".join(key) if isinstance(key, tuple) else str(key): value for key, value in arrays.items()}
    given = set(found)
    for key, value in list(found.items()):
        if "/" in key and key.split("/")[0] not in given:
            *parents, leaf = key.split("/")
            check_depth(len(parents))
            branch = found
            for parent in parents:
                branch = branch.setdefault(parent, {})
                if not isinstance(branch, dict):
                    raise InputError(f"{parent!r} is both an array and a group, in {key!r}. Rename one.")
            branch[leaf] = value
    for group in _GROUPS:
        if isinstance(found.get(group), Mapping):
            found |= {f"{group}/{name}": part for name, part in found[group].items()}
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
