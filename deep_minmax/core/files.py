"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path

# Gives the path for a relative name, after adding that name to the list of the files that the run wrote.
Claim = Callable[[str], Path]


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
