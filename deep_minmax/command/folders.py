"""The command's folders: resumed by the same command, and never overwritten by another."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from deep_minmax.command.config import Config
from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.names import digest, folder_name
from deep_minmax.estimators.catalog import settings_of
from deep_minmax.results.result import RESULT_FILE
from deep_minmax.runs.folders import RunFolder, locked, read_record
from deep_minmax.runs.identity import Identity

RUNS = Path("runs")
RECORD_FILE, CONFIG_FILE, SWEEP_FILE = ".run.json", "config.yaml", "multirun.yaml"
CHECKPOINTS, EVENTS, REPORT_FILE = "checkpoints", "tensorboard", "report.html"
POLICY_FILE, ROLLOUTS_FILE, SUMMARY_FILE = "policy.safetensors", "rollouts.json", "summary.json"
PARTS = ("train.npz", "test.npz")
ANSWERS = (RESULT_FILE, POLICY_FILE, ROLLOUTS_FILE, *PARTS)
OUTPUTS = {
    "evaluate": (RESULT_FILE, REPORT_FILE, CHECKPOINTS, EVENTS),
    "fqi": (POLICY_FILE, CHECKPOINTS, EVENTS),
    "rollout": (ROLLOUTS_FILE,),
    "split": PARTS,
    "inspect": (SUMMARY_FILE,),
}
_NOT_COMPARED = ("out", "overwrite", "device", "cache")  # A run may move to another machine.


def compared_settings(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.plain().items() if key not in _NOT_COMPARED}


@contextmanager
def run_folder(config: Config, inputs: Identity) -> Iterator[RunFolder]:
    """The folder for this run, with whatever it has already done. `inputs` has the fingerprints."""
    defaults = Config(preset=config.preset, estimator=settings_of(config.preset))
    identity = replace(inputs, settings=compared_settings(config), defaults=compared_settings(defaults))
    wanted = Path(config.out).expanduser() if config.out else _default_folder(config, identity)
    with locked(wanted, or_next=not config.out) as path:
        if (path / SWEEP_FILE).exists():
            raise InputError(f"{path} holds a sweep. Choose another out, or add -m to continue the sweep.")
        folder = RunFolder(path / RECORD_FILE, identity, f"{CHECKPOINTS}/")
        advice = "Choose another out, or add overwrite=true to discard that run."
        folder.open((*OUTPUTS[config.job], CONFIG_FILE), ANSWERS, config.overwrite, advice)
        if not folder.holds(CONFIG_FILE):
            # Without out and overwrite, rerunning this file can't replace the run that it came from.
            stored = config.plain() | {"out": None, "overwrite": False}
            text = yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)
            write_atomically(folder.claim(CONFIG_FILE), text.encode())
        yield folder


def _default_folder(config: Config, identity: Identity) -> Path:
    """The same for the same work, so that a command without `out` resumes too."""
    name = folder_name(Path(config.dataset or config.job).stem or "run")
    folder = RUNS / f"{name}-{digest(json.dumps(identity.record(), sort_keys=True))}"
    # Another machine or release gives the same work another hash.
    for record in [] if folder.exists() else sorted(RUNS.glob(f"{name}-{'[0-9a-f]' * 8}/{RECORD_FILE}")):
        with suppress(InputError, OSError):
            if next(identity.differences(read_record(record)), None) is None:
                return record.parent
    return folder


@contextmanager
def sweep_folder(configs: list[Config], overrides: list[str]) -> Iterator[Path]:
    """The folder that holds a sweep's runs, each of which checks its own identity."""
    out, work = configs[0].out, json.dumps(list(map(compared_settings, configs)), sort_keys=True)
    earlier = (path for path in sorted(RUNS.glob(f"sweep-{'[0-9a-f]' * 8}")) if _swept(path) == overrides)
    wanted = Path(out).expanduser() if out else RUNS / f"sweep-{digest(work)}"
    if not out and not wanted.exists():
        wanted = next((path for path in earlier if _is_of_0_2(path)), wanted)
    with locked(wanted, or_next=not out) as folder:
        if _swept(folder) is None:
            refuse_foreign_files(folder, SWEEP_FILE, RECORD_FILE, RESULT_FILE, REPORT_FILE)
        yield folder


def _swept(folder: Path) -> list[str] | None:
    """The overrides of this program's sweep in `folder`. Other programs' Hydra writes that file too."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        hydra = yaml.safe_load((folder / SWEEP_FILE).read_bytes())["hydra"]
        return list(hydra["overrides"]["task"]) if hydra["job"]["name"] == "deep-minmax" else None
    return None


def _is_of_0_2(sweep: Path) -> bool:
    with suppress(InputError, OSError):
        return any(read_record(record).get("rounded") for record in sweep.glob(f"*/{RECORD_FILE}"))
    return False


def refuse_foreign_files(folder: Path, *names: str) -> None:
    """Outputs take fixed names, which must not replace files that something else put there."""
    if found := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder} already holds {found[0]}, from other work. Choose another out.")
