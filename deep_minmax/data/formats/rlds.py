"""RLDS in memory: episodes, each with its "steps" one by one or as arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.core.names import flattened
from deep_minmax.data.formats.raw_log import RawLog, combined, mapped
from deep_minmax.data.names import listed
from deep_minmax.data.request import Request
from deep_minmax.data.steps import last_rows


def read(episodes: Iterable[Any], request: Request) -> RawLog:
    parts = []
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Mapping) or "steps" not in episode:
            raise InputError(
                f"The dataset is a sequence, but its item {number} isn't an RLDS episode: a mapping with "
                "'steps'. Give such episodes, a dataframe, or a mapping of arrays."
            )
        steps = episode["steps"]
        if isinstance(steps, Mapping):
            parts.append(mapped(steps, np.asarray))
        elif steps := list(steps):
            parts.append(combined(steps, np.stack))
    if not parts:
        raise InputError("The dataset is empty. Give one with at least one transition.")
    log = RawLog("rlds", dict(flattened(combined(parts, np.concatenate), "/")))
    columns = log.columns
    names = sorted(name for name in columns if name.split("/")[0] == "observation")
    for name in names:
        if columns[name].dtype.kind in "OSU":  # Such as an instruction.
            labels, columns[name] = np.unique(columns[name], return_inverse=True)
            texts = [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
            log.notes.append(f"{name!r} is read as the index of its text in {listed(texts)}.")
    flags = {"done": "is_last", "terminated": "is_terminal"}
    log.roles = {role: name for role, name in flags.items() if name in columns}
    arriving = list(log.roles.values())
    log.observe(names, request)
    last = last_rows([len(part["reward"]) for part in parts])
    log.number_episodes(np.roll(last, 1), np.zeros_like(last))
    # By the standard, a last step is only the final observation. Many robot logs put the outcome there.
    if np.nan_to_num(columns["reward"][last]).any() or request.options.rows != "auto":
        columns["is_first"], log.roles["first"] = np.roll(last, 1), "is_first"
    else:
        log.pair_up(last, arriving)
    return log
