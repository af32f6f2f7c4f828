"""Run folders: one writer at a time, resumed by the same command, and never overwritten by another."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from deep_minmax.command.config import Config
from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.names import digest, folder_name
from deep_minmax.results.result import RESULT_FILE
from deep_minmax.runs.folders import differences, flattened, locked

RUNS = Path("runs")
RECORD_FILE, CONFIG_FILE, SWEEP_FILE = ".run.json", "config.yaml", "multirun.yaml"
CHECKPOINTS, EVENTS = "checkpoints", "tensorboard"
POLICY_FILE, ROLLOUTS_FILE, SUMMARY_FILE = "policy.safetensors", "rollouts.json", "summary.json"
ANSWERS = (RESULT_FILE, POLICY_FILE, ROLLOUTS_FILE)
OUTPUTS = (*ANSWERS, CHECKPOINTS, SUMMARY_FILE, "report.html", EVENTS, CONFIG_FILE)
_NOT_COMPARED = ("out", "overwrite", "device")  # A run may move to another machine.


def default_folder(name: str, identity: object) -> Path:
    """The same for the same work, so that a command without `out` resumes too."""
    return RUNS / f"{folder_name(Path(name).stem or 'run')}-{digest(json.dumps(identity, sort_keys=True))}"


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


def _prepare(folder: Path, record: dict[str, Any], overwrite: bool) -> None:
    if (folder / SWEEP_FILE).exists():
        raise InputError(f"{folder} holds a sweep. Choose another out, or add -m to continue the sweep.")
    if not (folder / RECORD_FILE).exists():
        refuse_foreign_files(folder)
    else:
        changes = list(differences(folder / RECORD_FILE, record))
        finished = any((folder / name).exists() for name in ANSWERS)
        # A run that was refused before it trained has nothing to lose, so its correction may take the folder.
        untouched = not finished and not any((folder / CHECKPOINTS).rglob("*.safetensors"))
        if untouched or (overwrite and (finished or changes)):
            _clear(folder)
        elif changes:
            raise InputError(
                f"{folder} holds another run: {'; '.join(changes[:4])}. "
                "Choose another out, or add overwrite=true to discard that run."
            )
    write_atomically(folder / RECORD_FILE, json.dumps(record).encode())


def _clear(folder: Path) -> None:
    # The answers go last: until then, an interrupted clearing still counts as the old, finished run.
    for path in (folder / name for name in reversed(OUTPUTS)):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
