"""What earlier releases stored, brought up to date one format version at a time."""

from collections.abc import Callable
from typing import Any

from deep_minmax.core.errors import InputError

# A JSON file's content, or a safetensors file's header, with its arrays by name under "tensors".
Stored = dict[str, Any]

# A kind's first step takes version 1 to 2, and so on. To change a format, append a step.
STEPS: dict[str, list[Callable[[Stored], Stored]]] = {
    "result": [],
    "identity": [],
    "game": [],
    "greedy policy": [],
}


def current_version(kind: str) -> int:
    """The `format_version` that this release writes."""
    return len(STEPS.get(kind, ())) + 1


def migrated(kind: str, stored: Stored) -> Stored:
    """`stored` in the current format. Without a `format_version`, it is of the first."""
    version = stored.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"This {kind} is damaged: its format version is {version!r}.")
    if version > current_version(kind):
        raise InputError(f"This {kind} has format version {version}, which needs a newer deep-minmax.")
    for step in STEPS.get(kind, [])[version - 1 :]:
        stored = step(stored)
    return stored | {"format_version": current_version(kind)}
