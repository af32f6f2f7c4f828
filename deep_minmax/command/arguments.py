"""Arguments as people type them, rewritten in Hydra's override grammar."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from deep_minmax.command.config import Job
from deep_minmax.core.errors import InputError

PATHS = (
    "dataset",
    "policy",
    "out",
    "runs",
    "starts",
    "env",
    "cache",
    "encoder",
    "policy_options.vecnormalize",
)
GROUPS = ("estimator", "experiment")


def rewritten(
    arguments: Sequence[str], sweep: bool, parses: Callable[[str], bool], option_for: Callable[[str], str]
) -> Iterator[str]:
    """Hydra's overrides for `arguments`.

    `parses` says whether Hydra's grammar accepts one, and `option_for` names an estimator in its group.
    """
    for argument in arguments:
        key, equals, value = (f"job={argument}" if argument in get_args(Job) else argument).partition("=")
        if key.lstrip("+~").startswith(("hydra.", "hydra/")):
            yield argument
            continue
        key = key.lstrip("+")
        if not equals or not parses(f"{key}=1") or key.startswith("~"):
            raise InputError(
                f"{argument!r} is not a setting. Write key=value, as in dataset=log.hdf5, with quotes around "
                f"a value that has spaces or a *. The jobs are {', '.join(get_args(Job))}."
            )
        if key == "estimator.name":
            key = "estimator"
        if key == "estimator" and (not sweep or value.startswith("[")):
            # Hydra would blend the settings of a list of estimators into one.
            value, *others = _split(value.strip("[]"))
            yield from [f"++compare=[{','.join(map(quoted, others))}]"] if others else []
        if key == "estimator" and ":" in value:
            value = ",".join(option_for(name.strip("'\"")) for name in _split(value))
        if key in PATHS:
            value = _paths(value, sweep and key != "out", several=key in ("policy", "runs"))
        elif key == "compare" and ":" in value and not sweep:
            value = _paths(value, sweep, several=True)
        elif not parses(f"{key}={value}"):
            value = quoted(value)
        # With ++, Hydra accepts any key, which leaves unknown ones to the config's own check.
        yield f"{key}={value}" if key in GROUPS else f"++{key}={value}"


def _paths(value: str, sweep: bool, several: bool) -> str:
    """One path, a list of them, or a sweep over them. A path that exists is always taken as typed."""
    if value and _exists(value):
        return quoted(value)
    if value == "null" or re.fullmatch(r"""\{.*\}|'.*'|".*"|\[.*['"{\[].*\]""", value):
        return value
    if several and (listed := re.fullmatch(r"\[(.*)\]", value)):
        return f"[{','.join(map(quoted, _split(listed[1])))}]"
    parts = list(map(quoted, _split(value) if sweep or several else [value]))
    return ",".join(parts) if sweep or len(parts) == 1 else f"[{','.join(parts)}]"


def _split(value: str) -> list[str]:
    """Split at commas, except those inside the name of a file that exists."""
    pieces, parts = value.split(","), []
    while pieces:
        whole = (n for n in range(len(pieces), 1, -1) if _exists(",".join(pieces[:n]).strip()))
        count = next(whole, 1)
        parts.append(",".join(pieces[:count]).strip())
        del pieces[:count]
    return parts


def _exists(source: str) -> bool:
    """Whether a file exists, or the file in file.py:name, or the folder of a glob."""
    path = os.path.expanduser(re.sub(r"(?<=\.py):[\w.]+$|/[^/,]*\*[^/,]*$", "", source))
    return os.path.exists(path)


def quoted(text: str) -> str:
    if _exists(text):
        text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # Otherwise ${...} is an interpolation.
    # Hydra doubles backslashes only before a quote, the closing one included.
    return "'" + re.sub(r"(\\+)(?='|\Z)", r"\1\1", text).replace("'", r"\'") + "'"
