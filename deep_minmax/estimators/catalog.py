"""From what the user names to the estimator that runs: a preset, or one in the user's own file."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from deep_minmax.core.errors import InputError
from deep_minmax.core.names import digest
from deep_minmax.core.user_code import loading, run_file
from deep_minmax.core.validation import suggestion
from deep_minmax.estimators.settings import PRESETS, Settings

if TYPE_CHECKING:
    from deep_minmax.fitting.fit import Fit
    from deep_minmax.fitting.problem import Problem
    from deep_minmax.learning.log import Log

Estimators = str | Settings | Iterable[str | Settings] | Mapping[str, str | Settings]
_HOW = "Write a frozen dataclass that inherits from dm.Settings and defines fit(self, problem)."


def named_estimators(estimators: Estimators) -> dict[str, Settings]:
    """Configured objects take the name of the preset that they are closest to, or else of their class."""
    if isinstance(estimators, Mapping):
        named = {str(name): settings_of(each) for name, each in estimators.items()}
    else:
        named = {}
        is_several = isinstance(estimators, Iterable) and not isinstance(estimators, str)
        for each in estimators if is_several else [estimators]:  # type: ignore[union-attr]
            settings = settings_of(each)
            name = label = each if isinstance(each, str) and each in PRESETS else name_of(settings)
            while name in named:
                name = f"{label}_{len(named) + 1}" if name == label else f"{name}_"
            named[name] = settings
    if not named:
        raise InputError(f"No estimator was given. Choose from {', '.join(PRESETS)}.")
    return named


def settings_of(estimator: Any) -> Settings:
    """From a preset's name, file.py:Name, module:Name, a `Settings` class or one of its objects."""
    if isinstance(estimator, str) and estimator in PRESETS:
        return PRESETS[estimator]
    found = _named(estimator) if isinstance(estimator, str) and ":" in estimator else estimator
    if inspect.isclass(found) and issubclass(found, Settings):
        try:
            found = found()
        except TypeError as error:
            raise InputError(f"Give each setting of {found.__name__} a default: {error}.") from error
    if not isinstance(found, Settings):
        advice = suggestion(found, PRESETS) if isinstance(found, str) else _HOW
        raise InputError(f"{estimator!r} is not an estimator. {advice}")
    kind = type(found)
    if inspect.get_annotations(kind).keys() - {"module"} and "__dataclass_fields__" not in vars(kind):
        raise InputError(f"{kind.__name__} has settings, so put @dataclass(frozen=True) above it.")
    if not hasattr(found, "fit") and not hasattr(_module(found), "fit"):
        raise InputError(f"{kind.__name__} is not an estimator. {_HOW}")
    if any(field.name == "name" for field in fields(found)):
        raise InputError(f"{kind.__name__} has a setting called name, which names the estimator. Rename it.")
    return found


def name_of(settings: Settings) -> str:
    def changes(name: str) -> int:
        return sum(value != getattr(PRESETS[name], key) for key, value in asdict(settings).items())

    alike = [name for name, preset in PRESETS.items() if type(preset) is type(settings)]
    return min(alike, key=changes, default=type(settings).__name__.lower())


def code_fingerprints(estimators: Mapping[str, Settings]) -> dict[str, str]:
    """For each of the user's own estimators, a hash of its class's name and of the files that define it."""
    found = {}
    for name, settings in estimators.items():
        if own := [kind for kind in type(settings).__mro__[:-1] if not _is_built_in(kind)]:
            modules = [*(sys.modules.get(kind.__module__) for kind in own), _module(settings)]
            files = [Path(getattr(each, "__file__", None) or "") for each in modules]  # None in a notebook.
            code = b"".join(file.read_bytes() for file in dict.fromkeys(files) if file.is_file())
            found[f"the estimator {name}"] = hashlib.sha256(own[0].__name__.encode() + code).hexdigest()[:16]
    return found


def check_log(settings: Settings, log: "Log") -> None:
    """Refuse, before any training, a log that the estimator can't use."""
    if check := getattr(settings if hasattr(settings, "fit") else _module(settings), "check", None):
        check(log)


def fit(settings: Settings, problem: "Problem") -> list["Fit"]:
    from deep_minmax.fitting.fit import Fit

    seen, count = as_seen_by(settings, problem), len(problem.policies)
    fits = settings.fit(seen) if hasattr(settings, "fit") else _module(settings).fit(settings, seen)
    if not isinstance(fits, list) or len(fits) != count or not all(isinstance(each, Fit) for each in fits):
        raise InputError(
            f"The fit of {type(settings).__name__} returned {fits!r:.80}. "
            f"Return a list with one dm.Fit(value) for each of the {count} in problem.policies."
        )
    return [replace(each, value=float(each.value)) for each in fits]


def as_seen_by(settings: Settings, problem: "Problem") -> "Problem":
    return replace(problem, policy_inputs=getattr(settings, "policy_inputs", False))


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("deep_minmax.")


def _module(settings: Settings) -> Any:
    """What `module` names. For a user's class, a file beside that class comes before any other."""
    owner = next((kind for kind in type(settings).__mro__ if "module" in vars(kind)), None)
    if owner is None:
        return None
    name, ours = settings.module, Path(__file__).with_name(f"{Path(settings.module).name}.py")
    if _is_built_in(owner):
        return importlib.import_module(f"{__package__}.{name}")
    home = sys.modules.get(owner.__module__)
    own_file = Path(getattr(home, "__file__", None) or "notebook").absolute()
    beside = own_file.parent / (name if name.endswith(".py") else f"{name}.py")
    if beside.is_file():
        return home if beside == own_file else _imported(str(beside))
    return _imported(f"{__package__}.{name}" if ours.is_file() else name)


def _named(source: str) -> Any:
    home, _, name = source.rpartition(":")
    if not hasattr(module := _imported(home), name):
        raise InputError(f"{home} has no {name!r}. {_HOW}")
    return getattr(module, name)


def _imported(home: str) -> ModuleType:
    """A module, or a .py file, which runs again only when its bytes have changed."""
    with loading(home):
        if not home.endswith(".py"):
            return importlib.import_module(home)
        file = Path(home).expanduser().absolute()
        name = f"estimator_file_{digest(repr((file, file.read_bytes())))}"
        return sys.modules.get(name) or run_file(file, name)
