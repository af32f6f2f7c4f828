"""imitation's trajectories: one .npz, or a Hugging Face folder. Its `terminal` is set at time limits too."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from deep_minmax.core.pickles import read_pickle
from deep_minmax.data.formats.raw_log import RawLog, arrow_values
from deep_minmax.data.steps import last_rows

_CUT = "TimeLimit.truncated"  # In the last info, unless the infos were left out, as they are by default.


def read_npz(archive: Any) -> RawLog:
    columns = {name: archive[name] for name in ("obs", "acts", "rews", "terminal") if name in archive}
    ends, infos = np.append(archive["indices"], len(columns["acts"])).astype(int), []
    if "infos" in archive:  # An array of objects: a line of header, then a pickle.
        with archive.zip.open("infos.npy") as file:
            file.seek(10)
            file.readline()
            every_info = read_pickle(file.read()).state[-1]
        infos = [every_info[end - 1] or {} for end in ends]
    return _log(columns, np.diff(ends, prepend=0), infos)


def read_folder(folder: Path) -> RawLog:
    files = sorted(folder.glob("data-*.arrow"))
    table = pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in files)
    if not {"obs", "acts", "infos", "terminal"} <= set(table.column_names):
        return RawLog("arrow", table.to_pandas())
    lists = {name: table[name].combine_chunks() for name in {"obs", "acts", "rews"} & set(table.column_names)}
    columns = {name: arrow_values(column.flatten()) for name, column in sorted(lists.items())}
    columns["terminal"] = arrow_values(table["terminal"])
    # Each info is jsonpickle's text. Read as plain JSON, it builds no objects.
    infos = [json.loads(episode[-1].as_py()) for episode in table["infos"]]
    return _log(columns, lists["acts"].value_lengths().to_numpy(), infos)


def _log(columns: dict[str, Any], lengths: Any, last_infos: list[dict[str, Any]]) -> RawLog:
    episode = np.repeat(np.arange(len(lengths)), lengths)
    rows, obs = np.arange(len(episode)) + episode, columns["obs"]  # Each episode has a final observation.
    if len(obs) != len(episode) + len(lengths):
        raise ValueError(f"{len(obs)} observations for {len(episode)} steps in {len(lengths)} episodes")
    ended, flag = columns.pop("terminal"), "done"
    if any(_CUT in info for info in last_infos):
        ended, flag = ended & [info.get(_CUT) is not True for info in last_infos], "terminated"
    columns |= {"obs": obs[rows], "next_obs": obs[rows + 1], "episode": episode}
    return RawLog("imitation", columns | {flag: last_rows(lengths) & ended[episode]})
