"""imitation's trajectories: one .npz, or a Hugging Face folder. Its `terminal` is set at time limits too."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from deep_minmax.data.formats.columns import Log, arrow_values
from deep_minmax.data.steps import last_rows


def read_npz(archive: Any) -> Log:
    columns = {name: archive[name] for name in ("obs", "acts", "rews", "terminal") if name in archive}
    return _log(columns, np.diff(archive["indices"], prepend=0, append=len(columns["acts"])), [])


def read_folder(folder: Path) -> Log:
    table = pa.concat_tables(
        pa.ipc.open_stream(file).read_all() for file in sorted(folder.glob("data-*.arrow"))
    )
    if not {"obs", "acts", "infos", "terminal"} <= set(table.column_names):
        return Log("arrow", table.to_pandas())
    lists = {
        name: table[name].combine_chunks() for name in ("obs", "acts", "rews") if name in table.column_names
    }
    columns = {name: arrow_values(column.flatten()) for name, column in lists.items()}
    # Each info is jsonpickle's text. As plain JSON it builds no objects.
    infos = [json.loads(episode[-1].as_py()) for episode in table["infos"]]
    cut = [info.get("TimeLimit.truncated") for info in infos]
    return _log(
        columns | {"terminal": arrow_values(table["terminal"])}, lists["acts"].value_lengths().to_numpy(), cut
    )


def _log(columns: dict[str, Any], lengths: Any, cut: list[bool | None]) -> Log:
    roles = {"observation": "obs", "next_observation": "next_obs", "action": "acts", "episode": "episode"}
    episode = np.repeat(np.arange(len(lengths)), lengths)
    rows, obs = np.arange(len(episode)) + episode, columns["obs"]  # Each episode has a final observation.
    if len(obs) != len(episode) + len(lengths):
        raise ValueError(f"{len(obs)} observations for {len(episode)} steps in {len(lengths)} episodes")
    knows_why = any(flag is not None for flag in cut)
    ended = columns["terminal"] & ~np.array(cut, bool) if knows_why else columns["terminal"]
    columns |= {
        "obs": obs[rows],
        "next_obs": obs[rows + 1],
        "episode": episode,
        "terminal": last_rows(lengths) & ended[episode],
    }
    return Log("imitation", columns, roles | {"terminated" if knows_why else "done": "terminal"})
