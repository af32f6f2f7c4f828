"""Policies in the user's own code: `file.py:name`, `module:name` and Hydra's `_target_`."""

import importlib
import importlib.util
import inspect
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded


def load_object(home: str, name: str) -> Any:
    """The object `name` in a file or a module. A class, or a function of no arguments, is called first."""
    with _running(f"{home}:{name}"):
        module = _run_file(Path(home).resolve()) if home.endswith(".py") else importlib.import_module(home)
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            offered = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
            raise InputError(f"{home} has no {name!r}. Name one of its callables: {offered[:20]}.") from None
        is_factory = inspect.isfunction(found) and not inspect.signature(found).parameters
        return found() if is_factory or inspect.isclass(found) else found


def instantiate_target(config: Mapping[str, Any]) -> Any:
    from hydra.utils import instantiate

    with _running(f"_target_ {config['_target_']}"):
        return instantiate(config, _convert_="all")


def read_yaml(path: Path) -> Any:
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    if not isinstance(config, dict) or "_target_" not in config:
        raise InputError(f"{path} has no _target_. Name the policy's class or factory under that key.")
    return config


@contextmanager
def _running(label: str) -> Iterator[None]:
    _make_importable(Path.cwd())  # `python` does this for a script, but an installed command doesn't.
    try:
        with seeded(0):  # A network that is initialised at random is then the same one in every run.
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = error.__cause__ or error
        raise InputError(
            f"Loading the policy {label} raised {type(cause).__name__}: {cause}. Fix that code, or its name."
        ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(path: Path) -> ModuleType:
    name = f"policy_file_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    before = set(sys.modules)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
        _make_importable(path.parent)  # For imports inside its functions.
        # Forget the file and its siblings: another policy may have its own `model.py`, and what
        # can't be imported is pickled by value, which is how it reaches worker processes.
        for key in set(sys.modules) - before:
            if Path(vars(sys.modules[key]).get("__file__") or "/").parent == path.parent and "." not in key:
                del sys.modules[key]
    return module
