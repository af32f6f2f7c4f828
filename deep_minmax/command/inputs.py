"""The log, policies and start states that a config names, and their fingerprints."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.command.config import Config
from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policies
from deep_minmax.policies.user_code import load_object
from deep_minmax.runs import resuming


def log(config: Config) -> Transitions:
    encoder = _imported("encoder", config.encoder) if config.encoder else None
    return load_dataset(config.dataset, encoder=encoder, **asdict(config.log))


def policies(config: Config, data: Transitions | None) -> dict[str, Any]:
    return load_policies(config.policy, data=data, **asdict(config.policy_options))


def env(config: Config) -> Any:
    """A Gymnasium id stays as it is, and file.py:name becomes the function that makes the environment."""
    return (
        _imported("env", config.env) if isinstance(config.env, str) and ".py:" in config.env else config.env
    )


def starts(config: Config) -> str | Array:
    if not config.starts.endswith(".npy"):
        return config.starts
    try:
        with Path(config.starts).expanduser().open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read {config.starts} ({error}). Write the starts with numpy.save."
        ) from error


def fingerprints(data: Transitions, named: Mapping[str, Any], first: str | Array = "log") -> dict[str, str]:
    """Of the log, the policies, and the starts if they come from a file."""
    spaces = data.observation_space, data.action_space
    bound = [bind(policy, *spaces, data.obs, name) for name, policy in named.items()]
    return resuming.fingerprints(data, bound, None if isinstance(first, str) else first)


def _imported(key: str, source: str) -> Any:
    home, _, name = source.rpartition(":")
    if not home:
        raise InputError(f"{key} is {source!r}. Name it as file.py:name or module:name.")
    return load_object(os.path.expanduser(home), name)
