"""Dreamer's folders of .npz files: an episode in each, or (DreamerV3) a chunk of one environment's steps."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats.raw_log import RawLog, changes, combined
from deep_minmax.data.request import Request

_CHUNK = re.compile(r"\d{8}T\d{6}F\d+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)\.npz")
_AGENTS_OWN = re.compile(r"(log[/_]|(enc|dyn|dec|finite)/).*|id|stepid|consec|deter|stoch|logprob|reset")
_NOT_OBSERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "physics")


def read(files: list[Path], request: Request) -> RawLog:
    chunked = all(_CHUNK.fullmatch(file.name) for file in files)
    pieces = list(_chains(files) if chunked else ((i, _arrays(file)) for i, file in enumerate(files)))
    columns = combined([arrays for _, arrays in pieces], np.concatenate)
    stream = np.concatenate([np.full(len(next(iter(arrays.values()))), i) for i, arrays in pieces])
    first = changes(stream)
    if not ({"action", "reward"} <= set(columns) and {"is_first", "discount"} & set(columns)) or (
        not chunked and np.nan_to_num(columns["action"][first]).any()
    ):
        return RawLog("npz", {"episode": stream} | columns)  # Someone else's episodes, in the usual layout.
    log = RawLog("dreamer", columns, {"action": "action", "reward": "reward"})
    log.observe(sorted(set(columns) - set(_NOT_OBSERVED)), request)
    if "observation" not in log.roles:
        raise InputError(f"The files in {files[0].parent} hold no observations.")
    terminal = columns["is_terminal"] if "is_terminal" in columns else columns["discount"] == 0
    columns["ended"] = terminal = terminal.reshape(-1) != 0
    started = columns["is_first"] != 0 if chunked else first
    # Dreamer's wrapper for Gym calls every end terminal, so the flag tells why only if some end lacks it.
    ends = columns["is_last"] != 0 if chunked else np.roll(first, -1)
    log.roles["done" if ends.any() and terminal[ends].all() else "terminated"] = "ended"
    log.number_episodes(first | started, ~started)
    # A reward comes with the observation that it led to. Only DreamerV3 keeps the action with the one before.
    arriving = ["reward", "ended"] if chunked else ["reward", "ended", "action"]
    log.pair_up(np.roll(changes(log.columns["episode"]), -1), arriving)
    return log


def _arrays(file: Path, length: int | None = None) -> dict[str, Any]:
    with np.load(file, allow_pickle=False) as archive:
        return {name: archive[name][:length] for name in archive if not _AGENTS_OWN.fullmatch(name)}


def _chains(files: list[Path]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each environment's chunks in order. A chunk that was saved again as it filled counts once."""
    named = [(name, file) for file in files if (name := _CHUNK.fullmatch(file.name))]
    named.sort(key=lambda pair: (int(pair[0]["length"]), pair[0]["successor"].strip("0") != ""))
    chunks = {name["id"]: (name["successor"], file, int(name["length"])) for name, file in named}
    heads = set(chunks) - {successor for successor, *_ in chunks.values()}
    for chain, current in enumerate(sorted(heads, key=lambda head: chunks[head][1])):
        while current in chunks:
            current, file, length = chunks.pop(current)
            yield chain, _arrays(file, length)
