"""`load_dataset`. A log goes one way: a reader -> `Steps` -> the stages of `_transitions` -> `Transitions`.

A reader is a function `(source, request: Request) -> Steps`, chosen in `_read` or `_read_file`. It only says
which of a format's fields is which, and hands them to one of these, under the names of `options.ROLES`:

    arrays.read_arrays(mapping, request, origin)    arrays with one row a step
    tables.read_dataframe(frame, request, origin)   named columns, with text, times and gaps
    stored_episodes.gather(episodes, ...)           a format that stores each episode apart

It may then set fields of the `Steps`, such as `action_space` or `notes`. It sorts, pairs and checks nothing.
Other libraries' logs go through `formats`, whose readers first undo how each library stores its rows.
"""

import copy
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.arrays import read_arrays
from deep_minmax.data.checks import check_shapes, check_values
from deep_minmax.data.csv_files import read_csv
from deep_minmax.data.episodes import is_one_step, settle_episodes
from deep_minmax.data.fillers import fill_rewards, remove_fillers
from deep_minmax.data.formats import reagent, rlds, torchrl
from deep_minmax.data.limits import reading
from deep_minmax.data.minari_ids import data_folder, find_by_id
from deep_minmax.data.npz import read_npz
from deep_minmax.data.options import LogOptions
from deep_minmax.data.ordering import put_in_order
from deep_minmax.data.pairing import to_transitions
from deep_minmax.data.parquet import read_parquet
from deep_minmax.data.request import Request
from deep_minmax.data.spaces import Space
from deep_minmax.data.steps import Steps
from deep_minmax.data.tables import read_dataframe
from deep_minmax.data.transitions import Origin, Transitions


def load_dataset(
    source: Any,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    encoder: Any = None,
    **options: Any,
) -> Transitions:
    """Read a log into checked transitions.

    `source` is a Minari id, a path, a MinariDataset, a dataframe, or a mapping of arrays with D4RL's keys.
    The spaces replace those that the log declares or implies. `encoder` maps a batch of observations to the
    features that the networks see. `options` are the fields of `LogOptions`.
    """
    known = [field.name for field in fields(LogOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"load_dataset has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        if space is not None and not isinstance(space, spaces.Space):
            raise InputError(f"{name} is a {type(space).__name__}. Give a Gymnasium space.")
    request = Request(LogOptions(**options), observation_space, action_space, encoder is not None)
    source = source if isinstance(source, Transitions) else _read(source, request)
    if not isinstance(source, Transitions):
        data = _transitions(source, request.options)
    elif request == Request(LogOptions(), None, None, request.has_encoder):
        data = source
    else:
        raise InputError(
            "These transitions are already loaded. Give the options with the log they came from."
        )
    return data if encoder is None else _with_encoder(data, encoder)


def _transitions(steps: Steps, options: LogOptions) -> Transitions:
    check_shapes(steps)
    put_in_order(steps, options)
    remove_fillers(steps, options)
    check_values(steps)
    last, terminated, beyond = settle_episodes(steps, options)
    fill_rewards(steps, last, terminated, options)
    one_step = is_one_step(steps, options)
    return replace(to_transitions(steps, last, terminated, beyond, options), one_step=one_step)


def _is_a(source: Any, module: str, name: str) -> bool:
    """Without importing the module: if nothing has, `source` can't be one of its objects."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))


def _read(source: Any, request: Request) -> Steps | Transitions:
    # Minari and h5py are slow to import, so their readers are imported when they are needed.
    if _is_a(source, "tensordict", "TensorDictBase"):
        return torchrl.from_tensordict(source, request).steps(request, "tensordict")
    if isinstance(source, Mapping):
        return read_arrays(source, request, Origin())
    if isinstance(source, pd.DataFrame) and reagent.holds_maps(source):
        with reading("The dataframe", "a ReAgent table"):
            return reagent.read(source).steps(request, "dataframe")
    if isinstance(source, pd.DataFrame):
        return read_dataframe(source, request)
    if _is_a(source, "minari", "MinariDataset"):
        from deep_minmax.data.minari_logs import read_minari

        return read_minari(source.storage.data_path, request, source.id, source.episode_indices)
    if isinstance(source, Iterable) and not isinstance(source, str | bytes) and not hasattr(source, "shape"):
        with reading("The sequence", "RLDS episodes"):
            return rlds.read(source, request).steps(request, "episodes")
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        given = "an empty name" if isinstance(source, str) else f"of type {type(source).__name__}"
        raise InputError(
            f"The dataset is {given}. Give a path, "
            "a Minari id, a MinariDataset, a pandas dataframe, a mapping of arrays, or RLDS episodes."
        )
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path) or path.name in ("main_data.hdf5", "metadata.json"):
        name = str(source)
        if (
            folder := data_folder(path)
            if os.path.exists(path)
            else find_by_id(name, request.options.download)
        ):
            from deep_minmax.data.minari_logs import read_minari

            return read_minari(folder, request, name)
    from deep_minmax.data.formats.catalog import read_path

    steps = read_path(path, request)
    return _read_file(path, request) if steps is None else steps


def _read_file(path: Path, request: Request) -> Steps | Transitions:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq") or (path.is_dir() and any(path.glob("*.parquet"))):
        return read_parquet(path, request)
    if not path.is_file():
        raise InputError(
            f"{path} is a folder with no Minari dataset (data/metadata.json) or other log in it. "
            "Give the dataset's own folder, or a file."
        )
    if suffix in (".h5", ".hdf5", ".hdf"):
        from deep_minmax.data.hdf5 import read_hdf5

        return read_hdf5(path, request)
    if suffix == ".npz":
        return read_npz(path, request)
    if suffix in (".csv", ".tsv", ".txt"):
        return read_csv(path, request)
    raise InputError(
        f"{path} isn't in a format that is read. Save it as .csv, .tsv, .parquet, .npz, .h5 or .hdf5, or "
        "load it yourself and pass the dataframe or a mapping of arrays."
    )


def _with_encoder(data: Transitions, encoder: Any) -> Transitions:
    """The log with an encoder that has been tried on it. A module is copied, in eval mode."""
    if not callable(encoder):
        raise InputError(f"The encoder is a {type(encoder).__name__}. Give a function or a torch module.")
    if isinstance(encoder, torch.nn.Module):
        encoder = copy.deepcopy(encoder)
        for module in encoder.modules():
            module.training = False  # An exported module raises on .eval().
    data = replace(data, encoder=encoder)
    rows = data.obs[[0, len(data) // 2, -1]]
    try:
        features = data.features(rows)
    except Exception as error:
        raise InputError(
            f"The encoder failed on a batch of the log's observations ({type(error).__name__}: {error}). "
            "It gets float32 tensors in the log's own shape and units, and returns [batch, features]."
        ) from error
    if len(features) != len(rows) or not features.numel() or not features.isfinite().all():
        raise InputError(
            f"For {len(rows)} observations the encoder gave shape {tuple(features.shape)}, or values that "
            "aren't finite. It must return finite numbers, one row an observation."
        )
    return data
