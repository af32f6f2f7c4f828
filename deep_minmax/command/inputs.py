"""The log, policies and start states that a config names, and their fingerprints."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from deep_minmax.command.config import Config
from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.estimators.catalog import code_fingerprints
from deep_minmax.policies.bound import BoundPolicy, bind_to
from deep_minmax.policies.load import load_policies
from deep_minmax.policies.user_code import load_object
from deep_minmax.runs import inputs
from deep_minmax.runs.identity import Identity
from deep_minmax.simulation.environments import simulator_for, step_limit

USUAL_STEP_LIMIT = 1000  # That of D4RL's MuJoCo tasks, whose files name no environment.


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


def horizon(config: Config, data: Transitions | None, env: Any) -> int | None:
    return (step_limit(data, env) or USUAL_STEP_LIMIT) if config.horizon == "env" else config.horizon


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


def bound(data: Transitions, named: Mapping[str, Any]) -> dict[str, BoundPolicy]:
    return {name: bind_to(each, data, name) for name, each in named.items()}


def identity(
    config: Config, data: Transitions | None = None, named: Iterable[BoundPolicy] = (), env: Any = None
) -> Identity:
    """The fingerprints of what the config names. `folders.run_folder` adds the settings."""
    files = inputs.of_files(
        [config.dataset, config.env, config.encoder, config.starts, config.policy_options.vecnormalize],
        policies=config.policy,
    )
    files |= code_fingerprints(config.estimators)
    if data is None:
        return Identity({}, rest=files)
    acting, kind, first = list(named), "log", None
    if acting and config.starts != "log":
        from deep_minmax.evaluation import start_rows

        kind = "env" if config.starts == "env" else "given"
        simulator = simulator_for(data, env) if kind == "env" else None
        first = start_rows(data, starts(config), simulator, config.seed)
    rest = inputs.of_policies(data, acting, kind, first) | files
    return Identity({}, inputs.of_log(data), rest, as_in_0_2=partial(inputs.as_in_0_2, data, acting))


def _imported(key: str, source: str) -> Any:
    home, _, name = source.rpartition(":")
    if not home:
        raise InputError(f"{key} is {source!r}. Name it as file.py:name or module:name.")
    return load_object(os.path.expanduser(home), name)
