"""From what the user names to callable policies."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from deep_minmax.core.errors import InputError
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies import dope, exported, sb3, user_code
from deep_minmax.policies.cloning import clone_logging_policy
from deep_minmax.policies.folders import (
    HDF5_SUFFIXES,
    TORCH_SUFFIXES,
    YAML_SUFFIXES,
    distinct_names,
    find_policy_files,
)
from deep_minmax.policies.noise import Adjusted, Policy
from deep_minmax.policies.options import CLONE, PolicyOptions
from deep_minmax.policies.sb3_live import is_live_agent, load_live_agent

OPTION_NAMES = [field.name for field in fields(PolicyOptions)]
FORMATS = (
    "Give a Stable-Baselines3 .zip, a DOPE .pkl, a D4RL .hdf5, a .pt, .pt2, .onnx, .safetensors or .yaml "
    f"file, file.py:name, module:name, or '{CLONE}'."
)


def _load_greedy(path: Path, _: PolicyOptions) -> Any:
    from deep_minmax.policies.greedy import load_greedy_policy

    return load_greedy_policy(path)


READERS: dict[str, Callable[[Path, PolicyOptions], Any]] = {
    ".zip": sb3.load_zip,
    ".pkl": dope.load_dope,
    ".safetensors": _load_greedy,
    ".onnx": lambda path, _: exported.load_onnx(path),
    **dict.fromkeys(HDF5_SUFFIXES, dope.load_d4rl),
    **dict.fromkeys(TORCH_SUFFIXES, lambda path, _: exported.load_torch(path)),
    **dict.fromkeys(YAML_SUFFIXES, lambda path, _: user_code.instantiate_target(user_code.read_yaml(path))),
}


def load_policy(source: Any, *, data: Transitions | None = None, **options: Any) -> Policy:
    """One policy: a file, `file.py:name`, `module:name`, a `_target_` mapping, a live model or a callable.

    The source "clone" imitates the log `data`. `options` are the fields of `PolicyOptions`.
    """
    if _has_own_options(source):
        own = dict(source)
        return load_policy(own.pop("source"), data=data, **options | own)
    settings = _settings(options)
    is_named = isinstance(source, str | os.PathLike)
    if isinstance(source, str) and source == CLONE:
        if data is None:
            raise InputError(f"The policy '{CLONE}' is fitted to a log. Give the log as data=.")
        policy: Any = clone_logging_policy(data)
    elif is_named:
        policy = _load_named(os.path.expanduser(source), settings)
    else:
        policy = user_code.instantiate_target(source) if _is_target(source) else source
    if is_live_agent(policy):
        policy = load_live_agent(policy, settings)
    if not callable(policy):
        raise InputError(
            f"{source if is_named else 'The policy'} is a {type(policy).__name__}, which can't be called. "
            "Give a function or a module from a batch of observations to a batch of actions."
        )
    take_mode = bool(settings.deterministic)
    is_from_script = isinstance(source, str) and ".py:" in source  # The wrapper makes it picklable.
    if settings.noise or settings.clip or take_mode or is_from_script:
        space = None if data is None else data.action_space
        return Adjusted(policy, float(settings.noise), space, settings.clip, take_mode)
    loaded: Policy = policy
    return loaded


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
    elif isinstance(source, str | os.PathLike) and source != CLONE:
        text = os.path.expanduser(source)
        files = find_policy_files(text, _settings(options).trust_code)
        singles: Sequence[Path | str] = files or [Path(text) if os.path.isfile(text) else text]
        yield from ((each, options) for each in singles)
    elif isinstance(source, Sequence) and not isinstance(source, str | bytes):
        for each in source:
            yield from _expanded(each, options)
    else:
        yield source, options


def _name(source: Any) -> str:
    if isinstance(source, str):
        home, _, name = source.rpartition(":")
        return Path(home or name).stem if home.endswith(".onnx") or not home else name
    if _is_target(source):
        return str(source["_target_"]).rpartition(".")[2]
    own = getattr(source, "__name__", getattr(source, "name", None))
    return own if isinstance(own, str) and own != "<lambda>" else "policy"


def _load_named(text: str, options: PolicyOptions) -> Any:
    home, _, name = text.rpartition(":")
    # Stable-Baselines3 adds the suffix when it saves, so its users are used to leaving it out.
    path = next((Path(each) for each in (text, f"{text}.zip", home) if os.path.isfile(each)), None)
    if path is None:
        if os.path.isdir(text):
            raise InputError(f"{text} is a folder. Name one file in it, or use load_policies for them all.")
        if re.fullmatch(r"[\w.]+:[\w.]+", text) and Path(home).suffix not in (".py", *READERS):
            return user_code.load_object(home, name)
        raise InputError(f"The policy {text!r} was not found. Check the path. {FORMATS}")
    suffix, has_name = path.suffix.lower(), path == Path(home)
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
