"""A checkpoint folder belongs to one piece of work, and to one process at a time."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import Array
from deep_minmax.data.summary import fingerprint
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.runs.folders import differences, flattened, locked

IDENTITY_FILE = "identity.json"
FORMAT_VERSION = 2  # Version 1 has no such key.
FINGERPRINT_ROWS = 4096


def fingerprints(
    data: Transitions, policies: Sequence[BoundPolicy], starts: Array | None, of_log: str | None = None
) -> dict[str, str]:
    """What the inputs hold, since a file may change under its name. A policy is known by its actions."""
    rows = data.obs[:: max(1, len(data) // FINGERPRINT_ROWS)]
    found = {"the log": of_log or fingerprint(data)}
    if data.encoder is not None:
        found["the encoder"] = _signature(data.features(rows[:64]).numpy())
    if starts is not None:
        found["the set of starts"] = hashlib.sha256(starts.tobytes()).hexdigest()
    for policy in policies:
        try:
            with seeded(0):
                found[f"the policy {policy.name}"] = _signature(policy.act(rows).numpy())
        except InputError:  # The evaluation reports this.
            found[f"the policy {policy.name}"] = "unusable"
    return found


def _signature(values: Array) -> str:
    """Rounded random projections. A hash would change with the last bit, which differs between machines."""
    directions = np.random.RandomState(0).normal(size=(2, values.size)) / values.size**0.5
    return str((np.round(directions @ values.ravel(), 4) + 0.0).tolist())


def predates_imagining(folder: Path) -> bool:
    """Whether the folder holds checkpoints of version 0.1, whose games must go on without imagined rows."""
    with suppress(OSError, ValueError, TypeError):  # `claimed` reports a damaged record.
        if any(folder.glob("*.safetensors")):
            return "format_version" not in json.loads((folder / IDENTITY_FILE).read_bytes())
    return False


@contextmanager
def claimed(
    folder: Path, settings: Mapping[str, Any], inputs: Mapping[str, str], group_size: int
) -> Iterator[int]:
    """Hold the folder, and give the size of the groups that its checkpoints were made with."""
    order = [name for name in inputs if name.startswith("the policy ")]
    record = {
        "settings": dict(flattened(settings)) | {"the order of the policies": order},
        "inputs": dict(inputs),
    }
    with locked(folder):
        file = folder / IDENTITY_FILE
        if any(folder.glob("*.safetensors")):
            if changes := list(differences(file, record)):
                raise InputError(
                    f"{folder} holds another run: {'; '.join(changes[:4])}. Choose another folder."
                )
            group_size = json.loads(file.read_bytes())["group_size"]
        else:
            stored = record | {"group_size": group_size, "format_version": FORMAT_VERSION}
            write_atomically(file, json.dumps(stored).encode())
        yield group_size
