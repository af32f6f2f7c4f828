"""Tables with one row a step: CSV, Parquet and dataframes, read a block at a time through pandas."""

import codecs
import gzip
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from deep_minmax.core.errors import InputError
from deep_minmax.data.arrays import steps_from
from deep_minmax.data.cells import Cells
from deep_minmax.data.csv_layout import Layout, find_layout
from deep_minmax.data.limits import check_depth, check_memory, reading
from deep_minmax.data.names import VECTORS, assign_roles, listed, plain
from deep_minmax.data.options import LogOptions
from deep_minmax.data.ordering import put_in_order
from deep_minmax.data.request import Request
from deep_minmax.data.rows import BLOCK_VALUES, Pile, cast, storage_type
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, empty_log
from deep_minmax.data.transitions import Origin

_MAX_LINE = 2**24  # Characters.


def read_csv(path: Path, request: Request) -> Steps:
    options = request.options
    try:
        codecs.lookup(options.encoding)
    except LookupError as error:
        raise InputError(f"log.encoding is {options.encoding!r}. Use one such as utf-8 or utf-16.") from error
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Only names and ids hold letters, and escaping keeps different ones different.
    with (
        reading(path, "CSV"),
        opener(path, "rt", encoding=options.encoding, errors="backslashreplace") as file,
    ):
        layout = find_layout(list(islice(iter(lambda: file.readline(_MAX_LINE), ""), 500)), options)
        file.seek(0)
        roles = assign_roles(layout.names, options, spread=True)
        frames = _csv_frames(file, layout, roles, options)
        cells = Cells(layout.decimal, options.thousands)
        return _read(frames, layout.names, request, Origin(str(path), "csv"), cells)


def _csv_frames(file: Any, layout: Layout, roles: dict[str, list[str]], options: LogOptions) -> Iterator[Any]:
    count, reward = len(layout.names), roles["reward"][0]
    too_long = (
        f"has more cells than the header's {count}. If numbers or lists contain {layout.separator!r}, "
        "put them in quotes, or save the file with another separator."
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)  # The spare column shows long rows.
            for frame in pd.read_csv(
                file,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                decimal=layout.decimal,
                thousands=options.thousands,
                skiprows=layout.header_row,
                names=range(count + 1),
                index_col=False,
                dtype={layout.names.index(name): "category" for name in roles.get("episode", ())},
                skipinitialspace=layout.separator != "\t",
                skip_blank_lines=False,  # So that the index counts rows as a spreadsheet does.
                low_memory=False,
                chunksize=max(16, BLOCK_VALUES // count),
            ):
                frame.index += layout.header_row + 1
                if (row := frame.pop(count).first_valid_index()) is not None:
                    raise InputError(f"Row {row:,} {too_long}")
                frame.columns = layout.names
                # Files that were joined end to end repeat their header.
                yield frame if frame[reward].dtype.kind in "if" else frame[frame[reward] != reward]
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise InputError(f"Row {int(line[1]):,} {too_long}") from error
        raise


def read_parquet(path: Path, request: Request) -> Steps:
    """One file, or a folder of them in the order of their names."""
    paths = sorted(path.glob("*.parquet"), key=lambda part: _natural(part.name)) if path.is_dir() else [path]

    def frames() -> Iterator[Any]:
        done = 0
        for part in paths:
            with pq.ParquetFile(
                part, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True
            ) as file:
                size = file.metadata.num_rows * file.metadata.num_columns
                check_memory(4 * size, f"The {file.metadata.num_rows:,} rows of {part}")
                for batch in file.iter_batches(2**13, use_threads=False):
                    frame = _flat(pa.Table.from_batches([batch])).to_pandas(
                        ignore_metadata=True, use_threads=False
                    )
                    frame.index += done + 1
                    done += len(frame)
                    yield frame

    with reading(path, "Parquet"):
        names = _flat(pq.read_schema(paths[0]).empty_table()).column_names
        return _read(frames(), names, request, Origin(str(path), "parquet"), Cells())


def _flat(table: Any, depth: int = 0) -> Any:
    """A struct column `obs` becomes `obs.x`, `obs.y`."""
    check_depth(depth)
    return _flat(table.flatten(), depth + 1) if any(map(pa.types.is_struct, table.schema.types)) else table


def read_dataframe(table: Any, request: Request) -> Steps:
    table = table.reset_index([name for name in table.index.names if name is not None and name not in table])
    names = ["_".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in table.columns]
    table = table.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(table) + 1))
    size = max(16, BLOCK_VALUES // max(1, len(names)))
    frames = (table.iloc[start : start + size] for start in range(0, len(table), size))
    return _read(frames, names, request, Origin("dataframe", "dataframe"), Cells())


def _read(frames: Iterable[Any], names: list[str], request: Request, origin: Origin, cells: Cells) -> Steps:
    roles = assign_roles(names, request.options, spread=True)
    _align_next(roles)
    used = list(dict.fromkeys(name for found in roles.values() for name in found))
    ids: dict[str, int] = {}
    columns = _columns((frame[used] for frame in frames), roles, cells, ids)
    if not columns:
        raise empty_log(origin)
    closing: Array = np.isnan(columns["reward"])
    closing &= np.isnan(columns["action"]).reshape(len(closing), -1).all(axis=1)
    for role in FLAGS:
        # People often mark only the rows that end an episode.
        if role in columns and columns[role].dtype.kind == "f":
            blank = np.isnan(columns[role])
            columns[role][blank if (columns[role][~closing] != 0).all() else blank & closing] = 0

    steps = steps_from(lambda role: columns.pop(role, None), request, origin)
    if unused := [
        name
        for name in names
        if name not in used and not re.fullmatch(r"(unnamed_\d+|index(_level_\d+)?)?", plain(name))
    ]:
        steps.notes.append(
            f"Columns not used: {listed(unused)}. Give one a role with log.columns.<role>=<name>."
        )
    episode = labels = None
    if "episode" in columns:
        labels = sorted(ids, key=_natural)
        episode = np.argsort([ids[label] for label in labels]).astype(np.int32)[columns.pop("episode")]
    if episode is not None or "step" in columns or closing.any():
        put_in_order(steps, episode, columns.pop("step", None), closing, labels)
    if request.options.action_kind == "auto" and (origin.format == "csv" or closing.any()):
        steps.action = _retyped(steps.action)
    return steps


def _columns(
    frames: Iterable[Any], roles: dict[str, list[str]], cells: Cells, ids: dict[str, int]
) -> dict[str, Array]:
    piles: dict[str, Pile] = defaultdict(Pile)
    for frame in frames:
        if frame[roles["reward"][0]].hasnans:
            frame = frame.dropna(how="all")
        for role, values in _numbers(frame, roles, cells, ids).items() if len(frame) else ():
            shape = piles[role].row_shape
            if shape not in (None, values.shape[1:]):
                if values.ndim > 1 or not np.isnan(values).all():
                    raise InputError(
                        f"The lists in {listed(roles[role])} change length near row {frame.index[0]:,}. "
                        "Give them one length."
                    )
                values = np.full((len(values), *(shape or ())), np.nan, np.float32)  # A block of blanks.
            piles[role].add(values)
    return {role: pile.rows() for role, pile in piles.items()}


def _align_next(roles: dict[str, list[str]]) -> None:
    """Pair next_obs_x with obs_x, even if the two groups of columns are in different orders."""
    current = {plain(name).split("_", 1)[-1]: i for i, name in enumerate(roles["observation"])}
    following = roles.get("next_observation", [])
    keys = [re.sub(r"^(next|new)_?|_next", "", plain(name)).split("_", 1)[-1] for name in following]
    if sorted(keys) == sorted(current):
        roles["next_observation"] = [
            name for _, name in sorted(zip(map(current.get, keys), following, strict=True))
        ]


def _numbers(frame: Any, roles: dict[str, list[str]], cells: Cells, ids: dict[str, int]) -> dict[str, Array]:
    """One block of the table, by role, in the smallest types that lose nothing."""
    block = {}
    for role, names in roles.items():
        if role == "episode":
            block[role] = _episode_codes(frame[names], ids)
        elif role == "step" and pd.api.types.is_datetime64_any_dtype(frame[names[0]]):
            block[role] = np.asarray(frame[names[0]].astype("int64"))
        else:
            parts = [cells.numbers(frame[name]) for name in names]
            # A name such as obs_0 is one element of a vector, even when it is the only one.
            if len(parts) > 1 or (role in VECTORS and parts[0].ndim == 1 and plain(names[0])[-1:].isdigit()):
                block[role] = np.column_stack([part.reshape(len(part), -1) for part in parts])
            else:
                block[role] = parts[0]
    obs = block["observation"]
    if obs.ndim > 1 or obs.dtype.kind == "f":
        dtype = storage_type(obs.reshape(len(obs), -1), constants_matter=True)
        for role in ("observation", "next_observation"):
            if role in block and not (dtype == np.uint8 and block[role].dtype != dtype):
                block[role] = cast(block[role], dtype)
    for role in ("action", "reward", *FLAGS):
        if role in block and block[role].dtype == np.float64:
            block[role] = cast(block[role], np.float32)
    for role in ("reward", "step", *FLAGS):
        if role in block:
            if block[role].size != len(frame):
                raise InputError(f"The column {roles[role][0]!r} holds lists. Give one {role} value a row.")
            block[role] = block[role].reshape(-1)
    return block


def _episode_codes(columns: Any, ids: dict[str, int]) -> Array:
    """Number the ids in order of appearance, across blocks."""
    if (blank := columns.isna().any(axis=1)).any():
        raise InputError(
            f"Row {blank.idxmax():,} has no episode id in {listed(list(columns))}. "
            "Fill it in, or delete the row if it isn't a step."
        )
    codes, values = pd.factorize(
        columns.iloc[:, 0] if columns.shape[1] == 1 else pd.MultiIndex.from_frame(columns)
    )
    texts = ("/".join(map(str, value)) if isinstance(value, tuple) else str(value) for value in values)
    # 7, 7.0 and " 7" are one episode.
    labels = [re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(normalize("NFKC", text).split())) for text in texts]
    if labels[codes[-1]].lower() in ("total", "grand total", "sum", "mean", "average"):
        raise InputError(f"Row {columns.index[-1]:,} is a {labels[codes[-1]]!r} row, not a step. Delete it.")
    numbers = [ids.setdefault(label, len(ids)) for label in labels]
    found: Array = np.array(numbers, np.int32)[codes]
    return found


def _natural(text: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,100})", text))]


def _retyped(action: Array) -> Array:
    """Text and blank cells blur integers and floats (Excel saves 2.0 as 2), so the values decide the kind."""
    if action.size != len(action) or not (np.abs(action) < 2**31).all() or (action % 1).any():
        return action
    values = np.unique(action).astype(np.int64)
    consecutive = len(values) == values[-1] - values[0] + 1
    if action.dtype.kind == "f":
        discrete = consecutive and values[0] in (0, 1)
    else:
        discrete = consecutive or values[0] >= 0
    return action.astype(np.int64 if discrete else np.float32)
