"""Run folders: one writer at a time, resumed by the same command, and never overwritten by another."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import yaml

from deep_minmax.command.config import Config
from deep_minmax.errors import InputError
from deep_minmax.files import write_atomically
from deep_minmax.reporting.names import digest, folder_name
from deep_minmax.result import RESULT_FILE

RUNS = Path("runs")
RECORD_FILE, LOCK_FILE, CONFIG_FILE, SWEEP_FILE = ".run.json", ".lock", "config.yaml", "multirun.yaml"
CHECKPOINTS, EVENTS = "checkpoints", "tensorboard"
POLICY_FILE, ROLLOUTS_FILE, SUMMARY_FILE = "policy.safetensors", "rollouts.json", "summary.json"
WORK = (RESULT_FILE, POLICY_FILE, ROLLOUTS_FILE, CHECKPOINTS)
OUTPUTS = (*WORK, SUMMARY_FILE, "report.html", EVENTS, CONFIG_FILE)
_NOT_COMPARED = ("out", "overwrite", "device")  # A run may move to another machine.


def default_folder(name: str, identity: object) -> Path:
    """The same for the same work, so that a command without `out` resumes too."""
    return RUNS / f"{folder_name(Path(name).stem or 'run')}-{digest(json.dumps(identity, sort_keys=True))}"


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
                    f"Another run is using {folder}. Wait for it, or choose another out."
                ) from None
    try:
        yield candidate
    finally:
        lock.release()


@contextmanager
def run_folder(config: Config, inputs: Mapping[str, str]) -> Iterator[Path]:
    """The folder for this run, with whatever it has already done. `inputs` has the files' fingerprints."""
    settings = {key: value for key, value in config.plain().items() if key not in _NOT_COMPARED}
    record = {"settings": dict(flattened(settings)), "inputs": dict(inputs)}
    wanted = (
        Path(config.out).expanduser() if config.out else default_folder(config.dataset or config.job, record)
    )
    with locked(wanted, or_next=not config.out) as folder:
        _prepare(folder, record, config.overwrite)
        # Without out and overwrite, rerunning this file can't replace the run that it came from.
        stored = config.plain() | {"out": None, "overwrite": False}
        text = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
        write_atomically(folder / CONFIG_FILE, text.encode())
        yield folder


def refuse_foreign_files(folder: Path) -> None:
    """Outputs take fixed names, which must not replace files that something else put there."""
    if found := [name for name in OUTPUTS if (folder / name).exists()]:
        raise InputError(f"{folder} already holds {found[0]}, from other work. Choose another out.")


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings by their dotted names."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _prepare(folder: Path, record: dict[str, Any], overwrite: bool) -> None:
    if (folder / SWEEP_FILE).exists():
        raise InputError(f"{folder} holds a sweep. Choose another out, or add -m to continue the sweep.")
    if not (folder / RECORD_FILE).exists():
        refuse_foreign_files(folder)
    elif overwrite or not _has_work(folder):
        for path in (folder / name for name in OUTPUTS):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    elif changes := list(_changes(folder, record)):
        raise InputError(
            f"{folder} holds another run: {'; '.join(changes[:4])}. "
            "Choose another out, or add overwrite=true to discard that run."
        )
    write_atomically(folder / RECORD_FILE, json.dumps(record).encode())


def _has_work(folder: Path) -> bool:
    """False after a run that was refused before it trained, whose corrected command may take the folder."""
    return any(path.is_file() or any(path.rglob("*.*")) for path in (folder / name for name in WORK))


def _changes(folder: Path, record: dict[str, Any]) -> Iterator[str]:
    try:
        stored = json.loads((folder / RECORD_FILE).read_bytes())
        settings, inputs = stored["settings"], stored["inputs"]
    except (ValueError, KeyError, TypeError):
        yield f"its {RECORD_FILE} is damaged"
        return
    for key in settings | record["settings"]:
        old, new = (json.dumps(side.get(key), ensure_ascii=False) for side in (settings, record["settings"]))
        if old != new:
            yield f"{key} was {old} and is now {new}"
    for name in inputs | record["inputs"]:
        old, new = inputs.get(name), record["inputs"].get(name)
        if old != new:
            yield f"{name} {'has changed' if old and new else 'is gone' if old else 'is new'}"
