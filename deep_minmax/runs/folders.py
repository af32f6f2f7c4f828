"""A run's folder: one writer at a time, one identity, and a list of the files that the run wrote.

Only files on that list are ever replaced or removed.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.migrations import Stored, current_version, migrated
from deep_minmax.runs import earlier
from deep_minmax.runs.identity import Identity

LOCK_FILE, IDENTITY_FILE = ".lock", "identity.json"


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


def read_record(file: Path) -> Stored:
    try:
        stored = migrated("identity", json.loads(file.read_bytes()))
        stored["files"] = list(map(str, stored.get("files", ())))
        stored["settings"], stored["inputs"] = dict(stored["settings"]), dict(stored["inputs"])
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged, or from other work. Choose another folder.") from error
    return stored


@dataclass
class RunFolder:
    """A folder that this process has `locked`."""

    file: Path  # The record.
    identity: Identity
    checkpoints: str = ""  # Where in the folder training writes.
    notes: list[str] = field(default_factory=list)
    _record: Stored = field(default_factory=lambda: {"files": []})

    @property
    def path(self) -> Path:
        return self.file.parent

    def open(
        self,
        outputs: Iterable[str] = (),
        answers: Iterable[str] = (),
        overwrite: bool = False,
        advice: str = "Choose another folder.",
    ) -> None:
        """Take up the run that the folder holds, or begin one.

        `outputs` are the files and folders that it will write, and any of `answers` marks a finished run.
        """
        changes = []
        if self.file.exists():
            self._record = read_record(self.file)
            changes = list(self.identity.differences(self._record))
            if self._record.get("rounded") and not self._record["files"]:
                self._record["files"] = earlier.own_files(self.path, self._record["settings"].get("job"))
        for name in outputs:
            if not any(Path(own).is_relative_to(name) for own in self._record["files"]):
                self._refuse_foreign(name)
        finished = any(map(self.holds, answers))
        trained = any(name.endswith(".safetensors") and self.holds(name) for name in self._record["files"])
        # A run that was refused before it trained has nothing to lose, so its correction may take the folder.
        if (changes and not (finished or trained)) or (overwrite and (finished or changes)):
            self._clear()
        elif changes:
            raise InputError(f"{self.path} holds another run: {'; '.join(changes[:4])}. {advice}")
        elif finished:
            return
        if not self._record.get("settings") or self._record.get("rounded"):
            self._begin()

    def holds(self, name: str) -> bool:
        return name in self._record["files"] and (self.path / name).exists()

    def claim(self, name: str) -> Path:
        """The path of a file that this run may write. It is listed first, so a crash can't disown it."""
        if name not in self._record["files"]:
            self._refuse_foreign(name)
            self._record["files"].append(name)
            self._save()
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name

    def claim_checkpoint(self, name: str) -> Path:
        return self.claim(self.checkpoints + name)

    def remembered(self, key: str, value: Any) -> Any:
        """The value that the run began with, for a choice that depends on the machine."""
        if key not in self._record:
            self._record[key] = value
            self._save()
        return self._record[key]

    def _begin(self) -> None:
        if earlier.has_training(self.path / self.checkpoints):
            self.notes.append(
                f"The checkpoints in {self.path} are from an earlier release, whose training can't be "
                "continued. They are kept, and training starts again."
            )
            logging.getLogger(__name__).warning(self.notes[-1])
        self._record = self.identity.record() | {"files": self._record["files"]}
        self._save()

    def _save(self) -> None:
        stored = self._record | {"format_version": current_version("identity")}
        write_atomically(self.file, json.dumps(stored).encode())

    def _refuse_foreign(self, name: str) -> None:
        path = self.path / name
        if path.is_symlink() or (any(path.iterdir()) if path.is_dir() else path.exists()):
            raise InputError(f"{self.path} already holds {name}, from other work. Choose another folder.")

    def _clear(self) -> None:
        # Answers lie at the top, and go last: until then, an interrupted clearing leaves a finished run.
        for name in sorted(self._record["files"], key=lambda name: -name.count("/")):
            path = self.path / name
            if path.parent.resolve().is_relative_to(self.path.resolve()):  # The list is only data.
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    for parent in path.relative_to(self.path).parents[:-1]:
                        (self.path / parent).rmdir()  # This stops at a folder with anything left in it.
        self._record = {"files": []}


@contextmanager
def checkpoint_folder(where: str | Path | RunFolder | None, identity: Identity) -> Iterator[RunFolder | None]:
    """The `checkpoints` argument of the API, held and opened. The command passes its own open folder."""
    if where is None or isinstance(where, RunFolder):
        yield where
        return
    with locked(Path(where).expanduser()) as path:
        folder = RunFolder(path / IDENTITY_FILE, identity)
        folder.open()
        yield folder
