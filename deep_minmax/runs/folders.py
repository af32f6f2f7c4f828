"""Folders that hold work: one writer at a time, and a record of what the work was."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from deep_minmax.core.errors import InputError

LOCK_FILE = ".lock"
# Records of version 0.1 lack this setting. Their runs go on as they began, without imagined rows.
LATER_SETTING = "imagined_share"


@contextmanager
def locked(folder: Path, *, or_next: bool = False) -> Iterator[Path]:
    """Hold `folder`, or with `or_next` the first of folder, folder-2 ... that no running process holds."""
    for attempt in count(1):
        candidate = folder if attempt == 1 else folder.with_name(f"{folder.name}-{attempt}")
        candidate.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(candidate / LOCK_FILE)  # The system frees it even after kill -9.
        try:
            lock.acquire(blocking=False)
            break
        except filelock.Timeout:
            if not or_next:
                raise InputError(
                    f"Another run is using {folder}. Wait for it, or choose another folder."
                ) from None
    try:
        yield candidate
    finally:
        lock.release()


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings by their dotted names."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(file: Path, record: Mapping[str, Any]) -> Iterator[str]:
    """How a record of "inputs" and "settings" differs from the one stored in `file`."""
    try:
        stored = json.loads(file.read_bytes())
        settings, inputs = stored["settings"], stored["inputs"]
    except (OSError, ValueError, KeyError, TypeError):
        yield f"its {file.name} is missing or damaged"
        return
    for key in settings | record["settings"]:
        old, new = (json.dumps(side.get(key), ensure_ascii=False) for side in (settings, record["settings"]))
        if old != new and (key in settings or not key.endswith(LATER_SETTING)):
            yield f"{key} was {old} and is now {new}"
    for name in inputs | record["inputs"]:
        old, new = inputs.get(name), record["inputs"].get(name)
        if old != new:
            yield f"{name} {'has changed' if old and new else 'is gone' if old else 'is new'}"
