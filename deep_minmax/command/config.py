"""The command's settings. They are checked without PyTorch, so a mistake is refused at once."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from deep_minmax.command.conversion import suggestion, updated
from deep_minmax.core import defaults
from deep_minmax.core.errors import InputError
from deep_minmax.data.options import LogOptions
from deep_minmax.estimators.settings import FQI, PRESETS, Settings
from deep_minmax.policies.options import PolicyOptions
from deep_minmax.results.result import to_json

Job = Literal["evaluate", "collect", "inspect", "rollout", "fqi", "report"]
NEEDS = {
    "evaluate": ("dataset", "policy"),
    "collect": ("env", "policy", "out"),
    "inspect": ("dataset",),
    "rollout": ("policy",),
    "fqi": ("dataset",),
    "report": ("runs",),
}
EXAMPLES = {
    "dataset": "log.hdf5",
    "policy": "agent.zip",
    "env": "Pendulum-v1",
    "out": "logs/pendulum-v0",
    "runs": "runs/hopper",
}


@dataclass(frozen=True)
class Collection:
    steps: int = 100_000
    noise: tuple[float, ...] = (0.0,)


@dataclass(frozen=True)
class Config:
    """docs/command.md describes each setting."""

    job: Job = "evaluate"
    dataset: str | None = None
    policy: str | dict[str, Any] | list[Any] | None = None
    out: str | None = None
    overwrite: bool = False
    gamma: float = defaults.GAMMA
    horizon: int | None = None
    starts: str = defaults.STARTS
    env: str | dict[str, Any] | None = None
    encoder: str | None = None
    rollouts: int = defaults.ROLLOUT_EPISODES
    intervals: bool = True
    self_check: bool = False
    seed: int = 0
    device: str = defaults.DEVICE
    reduced_precision: bool = True
    preset: str = defaults.ESTIMATOR  # Set by the `estimator` group, and stored as estimator.name.
    estimator: Settings = PRESETS[defaults.ESTIMATOR]
    compare: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()
    log: LogOptions = field(default_factory=LogOptions)
    policy_options: PolicyOptions = field(default_factory=PolicyOptions)
    collect: Collection = field(default_factory=Collection)
    fqi: FQI = field(default_factory=FQI)

    @property
    def estimators(self) -> dict[str, Settings]:
        others = {name: preset(name) for name in self.compare if name != self.preset}
        return {self.preset: self.estimator, **others}

    def plain(self) -> dict[str, Any]:
        """As Hydra composes it, and as config.yaml stores it."""
        values: dict[str, Any] = to_json(self)
        values["estimator"] = {"name": values.pop("preset"), **values["estimator"]}
        return values


def preset(name: str) -> Settings:
    if name not in PRESETS:
        raise InputError(f"There is no estimator {name!r}. {suggestion(name, PRESETS)}")
    return PRESETS[name]


def checked(values: dict[str, Any]) -> Config:
    """A composed config as a record, or the first thing wrong with it."""
    settings = values["estimator"]
    if "preset" in values or not isinstance(settings, dict):
        raise InputError("Choose the estimator as in estimator=fqe, and set it as in estimator.steps=5000.")
    name, settings = (
        str(settings.get("name")),
        {key: value for key, value in settings.items() if key != "name"},
    )
    config = updated(Config(preset=name, estimator=preset(name)), {**values, "estimator": settings})
    for other in config.compare:
        preset(other)
    gamma_allowed = 0 <= config.gamma < 1 or (config.gamma == 1 and config.horizon is not None)
    fewest = 1 if config.job == "rollout" else 0
    for key, value, valid, wanted in [
        ("gamma", config.gamma, gamma_allowed, "in [0, 1), or 1 together with a horizon"),
        ("horizon", config.horizon, config.horizon is None or config.horizon > 0, "at least 1, or null"),
        ("rollouts", config.rollouts, config.rollouts >= fewest, f"at least {fewest}"),
        ("seed", config.seed, 0 <= config.seed < 2**32, "between 0 and 2³² − 1"),
        ("device", config.device, re.fullmatch(r"auto|cpu|cuda(:\d+)?", config.device), "auto, cpu or cuda"),
        ("starts", config.starts, re.fullmatch(r"log|env|.+\.npy", config.starts), "log, env or a .npy file"),
        ("collect.steps", config.collect.steps, config.collect.steps > 0, "at least 1"),
        *(("collect.noise", level, 0 <= level < math.inf, "at least 0") for level in config.collect.noise),
    ]:
        if not valid:
            raise InputError(f"{key} must be {wanted}, not {value!r}.")
    if missing := [key for key in NEEDS[config.job] if not getattr(config, key)]:
        example = " ".join(f"{key}={EXAMPLES[key]}" for key in missing)
        raise InputError(f"The {config.job} job needs {' and '.join(missing)}, as in {example}. See --help.")
    if config.job == "rollout" and not (config.env or config.dataset):
        raise InputError("The rollout job needs an env, as in env=Pendulum-v1, or a dataset that names one.")
    if config.job == "fqi" and config.horizon is not None:
        raise InputError("The fqi job learns for an infinite horizon. Leave horizon out, with gamma below 1.")
    return config
