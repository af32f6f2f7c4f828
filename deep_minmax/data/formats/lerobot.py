"""LeRobot's Parquet files. Its videos and stored pictures aren't decoded."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.data.formats.raw_log import RawLog, arrow_values, changes
from deep_minmax.data.names import listed
from deep_minmax.data.request import Request

_ROLES = {
    "action": "action",
    "reward": "next.reward",
    "done": "next.done",
    "truncated": "next.truncated",
    "episode": "episode_index",
    "step": "frame_index",
}


def read(table: Any, folder: Path, request: Request) -> RawLog:
    nested = [column.name for column in table.schema if "struct<" in str(column.type)]
    columns = {name: arrow_values(table[name]) for name in table.column_names if name not in nested}
    log = RawLog("lerobot", columns, {role: name for role, name in _ROLES.items() if name in columns})
    log.select(np.lexsort([columns[name].ravel() for name in ("frame_index", "episode_index")]))
    columns = log.columns
    log.observe(sorted(name for name in columns if name.startswith("observation.")), request)
    info = folder / "meta" / "info.json"
    declared = json.loads(info.read_bytes())["features"] if info.is_file() else nested
    unread = [name for name in declared if name in nested or name not in table.column_names]
    if cameras := [name for name in unread if name.startswith("observation.")]:
        log.notes.append(
            f"The cameras {listed(cameras)} aren't read. If the logged actions depended on what only they "
            "show, the estimates are confounded."
        )
    if "next.done" in columns and "observation" in log.roles:
        # Some writers add a frame for the final observation, and copy its other columns from the one before.
        first, done = changes(columns["episode_index"]), columns["next.done"].reshape(-1) != 0
        last = np.roll(first, -1)
        copied = last & done & np.roll(done, 1) & ~first
        if (copied == last).all():
            log.pair_up(last)
        else:
            log.select(~copied)
    return log
