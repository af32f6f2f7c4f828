"""Policies in the user's own code: `file.py:name`, `module:name` and Hydra's `_target_`."""

import inspect
import sys
import uuid
from collections.abc import Mapping
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.core.user_code import loading, run_file


def load_object(home: str, name: str) -> Any:
    """The object `name` in a file or a module. A class, or a function of no arguments, is called first."""
    with loading(f"{home}:{name}"), seeded(0):  # A randomly initialised network is the same in every run.
        module = _run_and_forget(Path(home).resolve()) if home.endswith(".py") else import_module(home)
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            offered = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
            raise InputError(f"{home} has no {name!r}. Name one of its callables: {offered[:20]}.") from None
        is_factory = inspect.isfunction(found) and not inspect.signature(found).parameters
        return found() if is_factory or inspect.isclass(found) else found


def instantiate_target(config: Mapping[str, Any]) -> Any:
    from hydra.utils import instantiate

    with loading(f"_target_ {config['_target_']}"), seeded(0):
        return instantiate(config, _convert_="all")


def read_yaml(path: Path) -> Any:
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    if not isinstance(config, dict) or "_target_" not in config:
        raise InputError(f"{path} has no _target_. Name the policy's class or factory under that key.")
    return config


def _run_and_forget(path: Path) -> ModuleType:
    before = set(sys.modules)
    try:
        return run_file(path, f"policy_file_{uuid.uuid4().hex}")
    finally:
        # Forget the file and its siblings: another policy may have its own `model.py`, and what
        # can't be imported is pickled by value, which is how it reaches worker processes.
        for key in set(sys.modules) - before:
            if Path(vars(sys.modules[key]).get("__file__") or "/").parent == path.parent and "." not in key:
                del sys.modules[key]
