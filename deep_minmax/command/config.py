"""The command's settings. They are checked without PyTorch, so a mistake is refused at once."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from deep_minmax.core import defaults
from deep_minmax.core.errors import InputError
from deep_minmax.core.validation import Count, NotNegative, Share, updated
from deep_minmax.data.options import LogOptions
from deep_minmax.estimators.catalog import name_of, settings_of
from deep_minmax.estimators.settings import FQI, PRESETS, Settings
from deep_minmax.policies.options import PolicyOptions
from deep_minmax.results.result import to_json

Job = Literal["evaluate", "collect", "inspect", "rollout", "fqi", "split", "report"]
Episodes = Annotated[int, Field(ge=0, description="a whole number, at least 0")]
Seed = Annotated[int, Field(ge=0, lt=2**32, description="a whole number between 0 and 2³² − 1")]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="auto, cpu or cuda")]
Starts = Annotated[str, Field(pattern=r"^(log|env|.+\.npy)$", description="log, env or a .npy file")]
Horizon = Annotated[PositiveInt | Literal["env"], Field(description="a positive whole number, or env")]
NEEDS = {
    "evaluate": ("dataset", "policy"),
    "collect": ("env", "policy", "out"),
    "inspect": ("dataset",),
    "rollout": ("policy",),
    "fqi": ("dataset",),
    "split": ("dataset", "out"),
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
    steps: Count = 100_000
    noise: tuple[NotNegative, ...] = (0.0,)


@dataclass(frozen=True)
class Config:
    """docs/command.md describes each setting."""

    job: Job = "evaluate"
    dataset: str | None = None
    policy: str | dict[str, Any] | list[Any] | None = None
    out: str | None = None
    overwrite: bool = False
    cache: str | None = None
    gamma: Share = defaults.GAMMA
    horizon: Horizon | None = None
    starts: Starts = defaults.STARTS
    env: str | dict[str, Any] | None = None
    encoder: str | None = None
    rollouts: Episodes = defaults.ROLLOUT_EPISODES
    return_range: tuple[float, float] | None = None
    by: str | None = None
    intervals: bool = True
    self_check: bool = False
    seed: Seed = 0
    device: Device = defaults.DEVICE
    reduced_precision: bool = True
    preset: str = defaults.ESTIMATOR  # Set by the `estimator` group, and stored as estimator.name.
    estimator: Settings = PRESETS[defaults.ESTIMATOR]
    compare: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()
    share: Share = 0.5
    log: LogOptions = field(default_factory=LogOptions)
    policy_options: PolicyOptions = field(default_factory=PolicyOptions)
    collect: Collection = field(default_factory=Collection)
    fqi: FQI = field(default_factory=FQI)

    @property
    def estimators(self) -> dict[str, Settings]:
        """By the names that results give them. One from a file goes by its class's, unless that is taken."""
        chosen = {self.preset: self.estimator}
        chosen |= {source: settings_of(source) for source in self.compare if source != self.preset}
        named: dict[str, Settings] = {}
        for source, settings in chosen.items():
            is_free = source not in PRESETS and name_of(settings) not in (*named, *chosen)
            named[name_of(settings) if is_free else source] = settings
        return named

    def plain(self) -> dict[str, Any]:
        """As Hydra composes it, and as config.yaml stores it."""
        values: dict[str, Any] = to_json(self)
        values["estimator"] = {"name": values.pop("preset"), **values["estimator"]}
        return values


def checked(values: dict[str, Any]) -> Config:
    """A composed config as a record, or the first thing wrong with it."""
    settings = values["estimator"]
    if "preset" in values or not isinstance(settings, dict):
        raise InputError("Choose the estimator as in estimator=fqe, and set it as in estimator.steps=5000.")
    settings = dict(settings)
    name = str(settings.pop("name", None))
    config = updated(Config(preset=name, estimator=settings_of(name)), {**values, "estimator": settings})
    for other in config.compare:
        settings_of(other)
    if config.job == "rollout" and not config.rollouts:
        raise InputError("rollouts must be at least 1, not 0.")
    if missing := [key for key in NEEDS[config.job] if not getattr(config, key)]:
        example = " ".join(f"{key}={EXAMPLES[key]}" for key in missing)
        raise InputError(f"The {config.job} job needs {' and '.join(missing)}, as in {example}. See --help.")
    if config.job == "rollout" and not (config.env or config.dataset):
        raise InputError("The rollout job needs an env, as in env=Pendulum-v1, or a dataset that names one.")
    if config.job == "fqi" and (config.horizon is not None or config.gamma == 1):
        raise InputError("The fqi job learns for an infinite horizon. Leave horizon out, with gamma below 1.")
    return config
