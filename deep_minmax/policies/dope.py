"""DOPE's pickled policies, and the same weights inside D4RL's HDF5 files."""

import itertools
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from deep_minmax.core.errors import InputError
from deep_minmax.core.pickles import as_array, read_pickle
from deep_minmax.policies.networks import MAX_WEIGHT_BYTES, Actor, AsFloat, Scale, activated, linear
from deep_minmax.policies.options import PolicyOptions

FIRST_WEIGHT = "fc0/weight"
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}
IS_SQUASHED = {"tanh_gaussian": True, "gaussian": False}


def is_dope(path: Path) -> bool:
    """Damaged files count, so that they are reported."""
    if not path.stat().st_size:
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(FIRST_WEIGHT.encode()) >= 0


def load_dope(path: Path, options: PolicyOptions) -> Actor:
    content = read_pickle(path.read_bytes())
    entries = {
        key: value if isinstance(value, str | bytes) else as_array(value) for key, value in content.items()
    }
    return _actor(entries, options)


def load_d4rl(path: Path, options: PolicyOptions) -> Actor:
    import h5py

    with h5py.File(path, "r") as file:
        if f"metadata/policy/{FIRST_WEIGHT}" not in file:
            raise InputError(
                f"{path} has no weights under metadata/policy. To imitate the log, give policy=clone."
            )
        group, names = file["metadata/policy"], list[str]()
        group.visit(names.append)
        arrays = {name: group[name] for name in names if isinstance(group[name], h5py.Dataset)}
        if sum(array.nbytes for array in arrays.values()) > MAX_WEIGHT_BYTES:
            raise ValueError(f"it declares more than {MAX_WEIGHT_BYTES:,} bytes of weights")
        return _actor({name: array[()] for name, array in arrays.items()}, options)


def _actor(entries: dict[str, Any], options: PolicyOptions) -> Actor:
    def layer(name: str) -> nn.Linear:
        return linear(torch.tensor(entries[f"{name}/weight"]), torch.tensor(entries[f"{name}/bias"]))

    def setting(key: str, meanings: dict[str, Any]) -> Any:
        word = entries[key].decode() if isinstance(entries[key], bytes) else entries[key]
        if word not in meanings:
            raise ValueError(f"its {key} is {word!r}, not {' or '.join(meanings)}")
        return meanings[word]

    hidden = itertools.takewhile(
        lambda name: f"{name}/weight" in entries, map("fc{}".format, itertools.count())
    )
    body = nn.Sequential(AsFloat(), *activated(map(layer, hidden), setting("nonlinearity", ACTIVATIONS)))
    head, squash = layer("last_fc"), setting("output_distribution", IS_SQUASHED)
    scale = None if options.deterministic else Scale(layer("last_fc_log_std"))
    # Every D4RL environment takes actions in [-1, 1].
    return Actor(body, head, scale, squash, spaces.Box(-1, 1, (head.out_features,), np.float32))
