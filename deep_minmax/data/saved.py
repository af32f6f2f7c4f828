"""Checked transitions in a file of their own: an .npz of arrays, with the rest as JSON in one of them."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.data.extra import Extra
from deep_minmax.data.spaces import described_space, space_from_described
from deep_minmax.data.table import Table

HEADER = "deep_minmax_transitions"
PER_TRANSITION = (
    "obs",
    "action",
    "reward",
    "next_obs",
    "terminated",
    "episode",
    "step",
    "action_probability",
)
_SPACES = ("observation_space", "action_space")
_VERSION = 1


def write_fields(path: Path, fields: Mapping[str, Any]) -> None:
    """`fields` are those of `Transitions`, with the origin as a dict."""
    if path.suffix.lower() != ".npz":
        raise InputError(f"Transitions are saved as .npz, so name the file {path.with_suffix('.npz')}.")
    extra, table = fields["extra"], fields["table"]
    arrays = {name: fields[name] for name in PER_TRANSITION if fields[name] is not None}
    arrays |= {"row": extra.row, "next_row": extra.next_row}
    labels = {}
    for i, (name, values) in enumerate(extra.stored.items()):
        is_text = isinstance(values, pd.Categorical)
        labels[name] = values.categories.tolist() if is_text else None
        arrays[f"extra_{i}"] = values.codes if is_text else values
    header = {name: fields[name] for name in ("origin", "notes", "one_step")}
    header |= {name: described_space(fields[name]) for name in _SPACES}
    header |= {"version": _VERSION, "table": table and table.described(), "extra": labels}
    arrays[HEADER] = np.frombuffer(json.dumps(header, default=str).encode(), np.uint8)
    content = io.BytesIO()
    np.savez(content, **arrays)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise InputError(f"{path} can't be written ({error.strerror}). Choose another place.") from error


def read_fields(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """What `write_fields` was given."""
    header = json.loads(arrays[HEADER][:].tobytes())
    if header["version"] > _VERSION:
        raise InputError("A later version of deep-minmax saved these transitions. Upgrade to read them.")
    fields = {name: arrays[name][:] for name in PER_TRANSITION if name in arrays}
    stored = {}
    for i, (name, labels) in enumerate(header["extra"].items()):
        values = arrays[f"extra_{i}"][:]
        stored[name] = values if labels is None else pd.Categorical.from_codes(values, labels)
    fields["extra"] = Extra(stored, arrays["row"][:], arrays["next_row"][:])
    fields["table"] = header["table"] and Table.from_described(header["table"])
    fields |= {name: space_from_described(header[name]) for name in _SPACES}
    return fields | {name: header[name] for name in ("origin", "notes", "one_step")}
