"""Which library wrote a log. None stands for none of those in this package."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from deep_minmax.core.errors import InputError
from deep_minmax.data.formats import dreamer, imitation, lerobot, reagent, rllib, tianshou, torchrl
from deep_minmax.data.formats.raw_log import RawLog
from deep_minmax.data.limits import reading
from deep_minmax.data.request import Request
from deep_minmax.data.steps import Steps

_JSON = re.compile(r".*\.jsonl?(\.gz|\.bz2)?", re.IGNORECASE)


def read_path(path: Path, request: Request) -> Steps | None:
    is_json = _JSON.fullmatch(path.name)
    with reading(path, "JSON with a record on each line" if is_json else "a log"):
        log = _from_folder(path, request) if path.is_dir() else _from_file(path, request)
    return None if log is None else log.steps(request, str(path))


def _from_folder(folder: Path, request: Request) -> RawLog | None:
    if (folder / "meta.json").is_file() or (folder / "storage" / "meta.json").is_file():
        return torchrl.read_folder(folder, request)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return imitation.read_folder(folder)
    if any(folder.glob("*.tfrecord*")):
        raise InputError(
            f"{folder} holds TFRecords. Open them with tensorflow_datasets, and pass the episodes to "
            "load_dataset: tfds.builder_from_directory(folder).as_dataset(split='train')."
        )
    inside = folder / "data" if (folder / "meta" / "info.json").is_file() else folder
    if files := sorted(inside.rglob("*.parquet")):
        return _from_parquet(files, folder, request)
    if files := sorted(folder.glob("*.npz")):
        return dreamer.read(files, request)
    files = sorted(file for file in folder.rglob("*.json*") if _JSON.fullmatch(file.name))
    if files and re.search(b'"(policy_batches|new_obs|mdp_id)"', pa.input_stream(files[0]).read(2**24)):
        return _from_json(files)
    return None


def _from_file(path: Path, request: Request) -> RawLog | None:
    suffix = path.suffix.lower()
    if suffix in (".h5", ".hdf5", ".hdf"):
        with h5py.File(path) as file:
            if "_meta" in file and "maxsize" in file.attrs:
                return tianshou.read(file)
            return torchrl.read_hdf5(file, request) if "next/reward" in file else None
    if re.fullmatch(r"\d{8}T\d{6}.*\d+\.npz", path.name):
        return dreamer.read([path], request)
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return imitation.read_npz(archive) if {"indices", "acts", "terminal"} <= set(archive) else None
    if suffix in (".parquet", ".pq"):
        return _from_parquet([path], path.parent, request)
    return _from_json([path]) if _JSON.fullmatch(path.name) else None


def _from_parquet(files: list[Path], folder: Path, request: Request) -> RawLog | None:
    schema = pq.read_schema(files[0])
    names = set(schema.names)
    if _is_rllib(names):
        return rllib.read(chain.from_iterable(map(_parquet_records, files)))
    if {"episode_index", "frame_index"} <= names and any(name.startswith("observation.") for name in names):
        return lerobot.read(pa.concat_tables(pq.ParquetFile(file).read() for file in files), folder, request)
    if {"mdp_id", "state_features"} <= names and schema.field("state_features").type.num_fields:
        frame = pd.DataFrame(chain.from_iterable(map(_parquet_records, files)))
        return reagent.read(frame) if reagent.holds_maps(frame) else None
    return None


def _from_json(files: list[Path]) -> RawLog:
    records = chain.from_iterable(map(_json_records, files))
    first = next(records, None)
    if not isinstance(first, dict):
        raise InputError(f"{files[0]} doesn't begin with a record. Write a JSON object on each line.")
    if _is_rllib(set(first)):
        return rllib.read(chain([first], records))
    frame = pd.DataFrame(chain([first], records))
    return reagent.read(frame) if reagent.holds_maps(frame) else RawLog("json", frame)


def _is_rllib(names: set[str]) -> bool:
    return names == {"item"} or "policy_batches" in names or {"obs", "new_obs", "actions", "rewards"} <= names


def _json_records(path: Path) -> Iterator[Any]:
    with pa.input_stream(path) as stream:  # It decompresses by the file's suffix.
        yield from (json.loads(line) for line in io.BufferedReader(stream) if line.strip())


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    table = pq.ParquetFile(path).read()
    for batch in table.cast(pa.schema(_plain(pa.struct(table.schema)))).to_batches(4096):
        yield from batch.to_pylist()


def _plain(kind: Any) -> Any:
    """A type without extensions. Where Ray has been imported, reading one of its own would unpickle it."""
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct([(part.name, _plain(part.type)) for part in kind])
    return (
        pa.large_list(_plain(kind.value_type)) if isinstance(kind, pa.ListType | pa.LargeListType) else kind
    )
