"""Users' names as names of folders."""

import hashlib
import re

LONGEST = 60  # Characters; at four bytes each, this still fits a file system's 255 bytes.


def digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


def folder_name(text: str) -> str:
    """The text itself where it is one safe path component. Different texts give different names."""
    safe = re.sub(r"[^\w=,.+-]+", "_", text)[-LONGEST:].strip(".")
    return safe if safe and safe == text else f"{safe}-{digest(text)}"
