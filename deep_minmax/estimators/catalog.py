"""From what the user names to the estimator that runs."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from deep_minmax.core.errors import InputError
from deep_minmax.estimators.settings import PRESETS, Settings

if TYPE_CHECKING:
    from deep_minmax.fitting.problem import Fit, Problem
    from deep_minmax.learning.log import Log

Estimators = str | Settings | Iterable[str | Settings] | Mapping[str, str | Settings]


def named_estimators(estimators: Estimators) -> dict[str, Settings]:
    """Configured objects take the name of the preset that they are closest to."""
    if isinstance(estimators, Mapping):
        named = {str(name): _settings(each) for name, each in estimators.items()}
    else:
        named = {}
        for each in (
            estimators
            if isinstance(estimators, Iterable) and not isinstance(estimators, str)
            else [estimators]
        ):
            name = label = each if isinstance(each, str) else _closest_preset(_settings(each))
            while name in named:
                name = f"{label}_{len(named) + 1}" if name == label else f"{name}_"
            named[name] = _settings(each)
    if not named:
        raise InputError(f"No estimator was given. Choose from {', '.join(PRESETS)}.")
    return named


def check_log(settings: Settings, log: "Log") -> None:
    """Refuse, before any training, a log that the estimator can't use."""
    if check := getattr(_module(settings), "check", None):
        check(log)


def fit(settings: Settings, problem: "Problem") -> list["Fit"]:
    fits: list[Fit] = _module(settings).fit(settings, as_seen_by(settings, problem))
    return fits


def as_seen_by(settings: Settings, problem: "Problem") -> "Problem":
    return replace(problem, policy_inputs=getattr(settings, "policy_inputs", False))


def _module(settings: Settings) -> Any:
    return import_module(settings.module if "." in settings.module else f"{__package__}.{settings.module}")


def _settings(estimator: Any) -> Settings:
    if isinstance(estimator, str) and estimator in PRESETS:
        return PRESETS[estimator]
    if isinstance(estimator, Settings) and hasattr(_module(estimator), "fit"):
        return estimator
    raise InputError(
        f"{estimator!r} is not an estimator. Give one of {', '.join(PRESETS)}, "
        "or settings such as dm.Minimax(steps=20_000)."
    )


def _closest_preset(settings: Settings) -> str:
    def changes(name: str) -> int:
        return len(asdict(settings).items() - asdict(PRESETS[name]).items())

    alike = [name for name, preset in PRESETS.items() if type(preset) is type(settings)]
    return min(alike, key=changes, default=type(settings).__name__.lower())
