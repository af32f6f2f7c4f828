"""Runs of 0.2.0 and earlier kept no list of their files, which are recognised by name and content."""

import re
from pathlib import Path

_TRAINING = r"[\w-]+-[0-9a-f]{8}-\d+[ab]*\.safetensors"
_TENSORS = rb'.{8}\{"__metadata__":\{"deep_minmax"'
_REPORT = rb"\s*<!doctype html>.*?Deep MinMax</title>"
# The jobs that wrote each name, and how the file begins. The API's folders have no job.
_FILES = [
    ("evaluate fqi inspect rollout", r"config\.yaml", rb"job: "),
    ("evaluate", r"result\.json", rb'\{\s*"format_version"'),
    ("evaluate", r"report\.html", _REPORT),
    ("inspect", r"summary\.json", rb"\{"),
    ("rollout", r"rollouts\.json", rb"\{"),
    ("fqi", r"policy\.safetensors", _TENSORS),
    ("evaluate fqi", r"tensorboard/.+/events\.out\.tfevents\.\d{19}\.[0-9a-f]{8}", rb""),
    ("evaluate fqi", rf"checkpoints/({_TRAINING}|networks/[0-9a-f]{{8}}\.safetensors)", _TENSORS),
    ("evaluate", r"checkpoints/identity\.json", rb'\{"settings"'),
    ("evaluate", r"checkpoints/\.lock", rb"\Z"),
    ("None", rf"{_TRAINING}|networks/[0-9a-f]{{8}}\.safetensors", _TENSORS),
]


def own_files(folder: Path, job: str | None) -> list[str]:
    places = ("*", "networks/*", "checkpoints/*", "checkpoints/networks/*", "tensorboard/**/*")
    names = sorted(path.relative_to(folder).as_posix() for place in places for path in folder.glob(place))
    return [
        name
        for name in names
        for jobs, pattern, start in _FILES
        if str(job) in jobs.split() and re.fullmatch(pattern, name) and _begins(folder / name, start)
    ]


def has_training(folder: Path) -> bool:
    return any(re.fullmatch(_TRAINING, path.name) and _begins(path, _TENSORS) for path in folder.glob("*"))


def is_report(path: Path) -> bool:
    return _begins(path, _REPORT)


def _begins(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(2**14), re.S) is not None
