"""Tianshou's `save_hdf5`: one ring of steps, or one for each environment."""

from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats.raw_log import RawLog, changes, mapped
from deep_minmax.data.rows import numeric

_ROLES = {
    "info/TimeLimit.truncated": "truncated",  # In versions with only `done`.
    "obs": "observation",
    "obs_next": "next_observation",
    "act": "action",
    "rew": "reward",
    **{flag: flag for flag in ("terminated", "truncated", "done")},
}


def read(file: Any) -> RawLog:
    newest = file["last_index"][:]
    if "_lengths" in file:
        lengths, edges = file["_lengths"][:], file["_extend_offset"][:]
        cursors = newest + 1 - edges[:-1]
    else:
        lengths, edges = np.array([file.attrs["_size"]]), np.array([0, file.attrs["maxsize"]])
        cursors = np.array([file.attrs.get("_insertion_idx", file.attrs.get("_index"))])
    # `from_data` fills a buffer without moving either position, and overwrites nothing.
    wrapped = (lengths == np.diff(edges)) & ((cursors != 0) | (newest != 0))
    roles = {role: name for name, role in _ROLES.items() if name in file["_meta"]}
    log = RawLog("tianshou", mapped({name: file["_meta"][name] for name in roles.values()}, _numbers), roles)
    rows = np.arange(len(log.columns["rew"]))
    rings = [
        np.roll(rows[at : at + n], -cursor) for at, n, cursor in zip(edges, lengths, cursors, strict=False)
    ]
    log.select(np.concatenate(rings))
    ring = np.repeat(np.arange(len(lengths)), lengths)
    oldest = changes(ring)
    log.number_episodes(oldest | log.follows_a_reset(), oldest & wrapped[ring])
    return log


def _numbers(array: Any) -> Any:
    if array.attrs["__data_type__"] not in ("ndarray", "Tensor"):
        raise InputError(f"The buffer's {array.name!r} holds pickled objects. Save it with numbers there.")
    return numeric(array, repr(array.name))[:]
