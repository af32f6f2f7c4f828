"""From what the user names to callable policies."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from deep_minmax.core.errors import InputError
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies import columns, d3rlpy, dope, exported, fitted, sb3, user_code
from deep_minmax.policies.cloning import clone_logging_policy
from deep_minmax.policies.folders import (
    HDF5_SUFFIXES,
    PICKLE_SUFFIXES,
    TORCH_SUFFIXES,
    YAML_SUFFIXES,
    distinct_names,
    file_named,
    find_policy_files,
)
from deep_minmax.policies.noise import Adjusted, Policy
from deep_minmax.policies.options import CLONE, COLUMN, PolicyOptions
from deep_minmax.policies.sb3_live import is_live_agent, load_live_agent
from deep_minmax.policies.wording import FramePolicy

OPTION_NAMES = [field.name for field in fields(PolicyOptions)]
FORMATS = (
    "Give a Stable-Baselines3 .zip, a d3rlpy .d3, a DOPE .pkl, a D4RL .hdf5, a saved model, a .pt, .pt2, "
    f".onnx, .safetensors, .npy or .yaml file, file.py:name, module:name, {COLUMN}NAME, or '{CLONE}'."
)


def _load_greedy(path: Path, _: PolicyOptions) -> Any:
    from deep_minmax.policies.greedy import load_greedy_policy

    return load_greedy_policy(path)


def _load_torch(path: Path, options: PolicyOptions) -> Any:
    if reader := exported.torch_format(path):
        return reader(path.read_bytes())
    if d3rlpy.has_settings(path):
        return d3rlpy.load_weights(path, options)
    raise InputError(
        f"{path} is not a whole TorchScript or torch.export file. If it is from d3rlpy's save_model, put the "
        f"run's {d3rlpy.SETTINGS_FILE} beside it. If it is another checkpoint from torch.save, build the "
        "network and load the weights in a Python file, and give file.py:name."
    )


def _load_pickle(path: Path, options: PolicyOptions) -> Any:
    return dope.load_dope(path, options) if dope.is_dope(path) else fitted.load_pickled(path, options)


READERS: dict[str, Callable[[Path, PolicyOptions], Any]] = {
    ".zip": sb3.load_zip,
    ".d3": d3rlpy.load_d3,
    ".npy": lambda path, _: np.load(path, allow_pickle=False),
    ".safetensors": _load_greedy,
    ".onnx": lambda path, _: exported.load_onnx(path),
    **dict.fromkeys(PICKLE_SUFFIXES, _load_pickle),
    **dict.fromkeys(fitted.BOOSTER_SUFFIXES, fitted.load_booster),
    **dict.fromkeys(HDF5_SUFFIXES, dope.load_d4rl),
    **dict.fromkeys(TORCH_SUFFIXES, _load_torch),
    **dict.fromkeys(YAML_SUFFIXES, lambda path, _: user_code.instantiate_target(user_code.read_yaml(path))),
}


def load_policy(source: Any, *, data: Transitions | None = None, **options: Any) -> Policy:
    """One policy: a file, `file.py:name`, `module:name`, a `_target_` mapping, a live model or a callable.

    The sources "clone", "column:NAME" and "column:prefix*", and an array with an entry for each row, need the
    log as `data`. `options` are the fields of `PolicyOptions`.
    """
    if _has_own_options(source):
        own = dict(source)
        return load_policy(own.pop("source"), data=data, **options | own)
    settings = _settings(options)
    if _is_in_the_log(source):
        found = source
    elif isinstance(source, str | os.PathLike):
        found = _load_named(os.path.expanduser(source), settings)
    else:
        found = user_code.instantiate_target(source) if _is_target(source) else source
    label = f"The policy {os.fspath(source)!r}" if isinstance(source, str | os.PathLike) else "The policy"
    policy = _as_policy(found, data, settings, label)
    take_mode = bool(settings.deterministic)
    is_from_script = isinstance(source, str) and ".py:" in source  # The wrapper makes it picklable.
    if settings.noise or settings.clip or take_mode or is_from_script:
        space = None if data is None else data.action_space
        policy = Adjusted(policy, float(settings.noise), space, settings.clip, take_mode)
    if not settings.within_support:
        return policy
    if data is None:
        raise InputError(f"{label} needs its log for within_support. Give the log as data= or dataset=.")
    from deep_minmax.policies.cautious import within_support  # It loads policies itself.

    return within_support(policy, data)


def _is_in_the_log(source: Any) -> bool:
    return isinstance(source, str) and (source == CLONE or source.startswith(COLUMN))


def _is_array(source: Any) -> bool:
    is_numbers = isinstance(source, list) and bool(source) and isinstance(source[0], Number)
    return is_numbers or isinstance(source, np.ndarray | torch.Tensor | pd.Series | pd.DataFrame)


def _as_policy(found: Any, data: Transitions | None, settings: PolicyOptions, label: str) -> Policy:
    if _is_in_the_log(found) or _is_array(found):
        if data is None:
            raise InputError(f"{label} needs its log. Give the log as data=.")
        if isinstance(found, str) and found == CLONE:
            return clone_logging_policy(data)
        try:
            if isinstance(found, str):
                return columns.load_columns(found.removeprefix(COLUMN), data, settings.labels)
            return columns.load_array(found, data, settings.labels)
        except InputError as error:
            raise InputError(f"{label} {error}") from None
    if is_live_agent(found):
        return load_live_agent(found, settings)
    table = None if data is None else data.table
    if callable(found):
        # One setting may cover a list of sources, of which only the user's own functions take frames.
        is_ours = type(found).__module__.startswith("deep_minmax.")
        takes_frames = settings.inputs == "frame" and not is_ours
        return FramePolicy(found, numbering=settings.labels, table=table) if takes_frames else found
    if hasattr(found, "predict"):
        sampled = settings.deterministic is False
        return fitted.ModelPolicy(found, sampled, numbering=settings.labels, table=table)
    raise InputError(
        f"{label} is a {type(found).__name__}, which can't be called. "
        "Give a fitted model, or a function or a module from a batch of observations to a batch of actions."
    )


def load_policies(sources: Any, *, data: Transitions | None = None, **options: Any) -> dict[str, Policy]:
    """Policies by name: from one source, a folder, a glob, a list of those, or a mapping of names to them."""
    _settings(options)
    policies: dict[str, Policy] = {}
    for label, source, own in _listed(sources, options):
        name, copies = label, 1
        while name in policies:
            copies += 1
            name = f"{label} ({copies})"
        policies[name] = load_policy(source, data=data, **own)
    if not policies:
        raise InputError(f"No policy was given. {FORMATS}")
    return policies


def _settings(options: dict[str, Any]) -> PolicyOptions:
    if unknown := [key for key in options if key not in OPTION_NAMES]:
        raise InputError(f"{unknown[0]!r} is not a policy option. Choose from: {', '.join(OPTION_NAMES)}.")
    return PolicyOptions(**options)


def _is_target(source: Any) -> bool:
    return isinstance(source, Mapping) and "_target_" in source


def _has_own_options(source: Any) -> bool:
    """{"source": ..., "noise": ...}, as opposed to several policies of which one is named "source"."""
    return isinstance(source, Mapping) and "source" in source and set(source) <= {"source", *OPTION_NAMES}


def _listed(sources: Any, options: dict[str, Any]) -> list[tuple[str, Any, dict[str, Any]]]:
    """A name, a single source and its options, for each policy."""
    if isinstance(sources, Mapping) and not _is_target(sources) and not _has_own_options(sources):
        listed = []
        for key, source in sources.items():
            inner = _listed(source, options)
            listed += [(f"{key}/{name}" if inner[1:] else str(key), each, own) for name, each, own in inner]
        return listed
    singles = list(_expanded(sources, options))
    names = iter(distinct_names([source for source, _ in singles if isinstance(source, Path)]))
    return [(next(names) if isinstance(each, Path) else _name(each), each, own) for each, own in singles]


def _expanded(source: Any, options: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    if _has_own_options(source):
        own = dict(source)
        yield from _expanded(own.pop("source"), options | own)
    elif isinstance(source, str | os.PathLike) and not _is_in_the_log(source):
        text = os.path.expanduser(source)
        files = find_policy_files(text, _settings(options).trust_code)
        singles: Sequence[Path | str] = files or [Path(text) if os.path.isfile(text) else text]
        yield from ((each, options) for each in singles)
    elif isinstance(source, Sequence) and not isinstance(source, str | bytes) and not _is_array(source):
        for each in source:
            yield from _expanded(each, options)
    else:
        yield source, options


def _name(source: Any) -> str:
    if _is_in_the_log(source):
        return str(source).removeprefix(COLUMN)
    if isinstance(source, str):
        home, _, name = source.rpartition(":")
        return Path(home or name).stem if home.endswith(".onnx") or not home else name
    if _is_target(source):
        return str(source["_target_"]).rpartition(".")[2]
    own = getattr(source, "__name__", getattr(source, "name", None))
    return own if isinstance(own, str) and own != "<lambda>" else "policy"


def _load_named(text: str, options: PolicyOptions) -> Any:
    home, _, name = text.rpartition(":")
    if (file := file_named(text)) is None:
        if os.path.isdir(text):
            raise InputError(f"{text} is a folder. Name one file in it, or use load_policies for them all.")
        if re.fullmatch(r"[\w.]+:[\w.]+", text) and Path(home).suffix not in (".py", *READERS):
            return user_code.load_object(home, name)
        raise InputError(f"The policy {text!r} was not found. Check the path. {FORMATS}")
    path = Path(file)
    suffix, has_name = path.suffix.lower(), file == home
    if suffix == ".py":
        if not has_name:
            raise InputError(f"Say which object in {text} is the policy, as in {text}:name")
        return user_code.load_object(home, name)
    if suffix not in READERS or (has_name and suffix != ".onnx"):
        raise InputError(f"{text} is not in a known policy format. {FORMATS}")
    try:
        return exported.load_onnx(path, name) if has_name else READERS[suffix](path, options)
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from error
    except Exception as error:  # Each library has its own errors for a damaged file.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise InputError(
            f"{path} can't be read as a policy ({reason}). It is damaged or in another format: save it again."
        ) from error
