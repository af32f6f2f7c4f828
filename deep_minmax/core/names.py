"""Users' names as names of folders, and nested settings by dotted names."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

LONGEST = 60  # Characters; at four bytes each, this still fits a file system's 255 bytes.


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def folder_name(text: str) -> str:
    """The text itself where it is one safe path component. Different texts give different names."""
    safe = re.sub(r"[^\w=,.+-]+", "_", text)[-LONGEST:].strip(".")
    return safe if safe and safe == text else f"{safe}-{digest(text)}"


def flattened(values: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
