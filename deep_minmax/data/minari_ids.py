"""Where a Minari dataset is, given its id or any path in it, and fetching one that is missing."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

from filelock import FileLock

from deep_minmax.core.errors import InputError


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().absolute()


def data_folder(path: Path) -> Path | None:
    """The folder with a dataset's metadata, given the dataset's folder, that one, or a file in it."""
    beside = [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    return next(
        (folder for folder in (path / "data", path, *beside) if (folder / "metadata.json").is_file()), None
    )


def find_by_id(name: str, download: bool) -> Path:
    """The data folder of a Minari id, fetched first if that is allowed and needed."""
    if not re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name):
        raise InputError(
            f"There is no file or folder {name!r} (looked from {Path.cwd()}). Check the path. "
            "A Minari id ends in its version, as in mujoco/hopper/medium-v0."
        )
    root = datasets_root()
    if data_folder(root / name) is None and download:
        _download(name, root)
    if (folder := data_folder(root / name)) is None:
        raise InputError(
            f"The dataset {name!r} is neither a path nor in {root}. Check the name, or fetch it with "
            "log.download=true (download=True in Python)."
        )
    return folder


def _download(name: str, root: Path) -> None:
    """Fetch into a hidden folder and move it into place, so that an interruption leaves no broken dataset."""
    from minari.storage.remotes import get_cloud_storage  # type: ignore[import-untyped, unused-ignore]

    draft = root / ".downloads"  # Kept after a failure, so that the next attempt resumes.
    try:
        draft.mkdir(parents=True, exist_ok=True)
        with FileLock(draft / "lock"), contextlib.redirect_stdout(sys.stderr):
            if data_folder(root / name) is not None:
                return  # Another job of the same sweep fetched it meanwhile.
            get_cloud_storage().download_dataset(name, draft)
            # When offline, Hugging Face's client returns what an earlier attempt left, and raises nothing.
            if not _is_complete(draft / name / "data"):
                raise FileNotFoundError("the remote has no such dataset, or sent only part of it")
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).rename(root / name)
    except ImportError as error:
        raise InputError('Downloading needs an extra. Install it with: pip install ".[download]"') from error
    except Exception as error:  # Each remote raises its own network errors.
        raise InputError(
            f"Downloading {name!r} to {root} failed ({type(error).__name__}: {str(error)[:300]}). "
            "Check the name and the connection, and run again."
        ) from error


def _is_complete(folder: Path) -> bool:
    if not (folder / "metadata.json").is_file():
        return False
    episodes = json.loads((folder / "metadata.json").read_bytes())["total_episodes"]
    # An episode's own folder holds its metadata and its data.
    return (folder / "main_data.hdf5").is_file() or all(
        len(list(folder.glob(f"{index}/*"))) >= 2 for index in range(episodes)
    )
