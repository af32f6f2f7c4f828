"""Every estimator's settings. A setting left at None adapts to the log and the discount."""

import math
from dataclasses import dataclass, fields, replace
from typing import ClassVar, TypeVar

from deep_minmax.core.errors import InputError

AnySettings = TypeVar("AnySettings", bound="Settings")
_SHARES = {"envelope_share", "imagined_share"}
_MAY_BE_ZERO = {*_SHARES, "critic_penalty", "weight_penalty"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks shared by all settings. `module` names the file whose `fit` takes them."""

    module: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.type is bool:
                valid, wanted = isinstance(value, bool), "true or false"
            elif field.type in (int, int | None):
                valid, wanted = type(value) is int and value > 0, "a positive whole number"
            else:
                top = 1 if name in _SHARES else math.inf
                valid = isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= top
                valid = valid and (value > 0 or name in _MAY_BE_ZERO)
                wanted = "at least 0" if name in _MAY_BE_ZERO else "above 0"
                wanted = f"a number {wanted}" + (" and at most 1" if name in _SHARES else "")
            if not valid:
                raise InputError(f"estimator.{name} must be {wanted}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """What every neural estimator sets."""

    steps: int | None = None
    batch: int = 256
    width: int = 128
    learning_rate: float = 4e-3


@dataclass(frozen=True, kw_only=True)
class CriticTraining(Training):
    """What every estimator with a neural critic sets."""

    policy_inputs: bool = True  # The networks also see how the action differs from the policy's.


@dataclass(frozen=True, kw_only=True)
class Minimax(CriticTraining):
    """A critic against a bounded, odd weight network."""

    module = "minimax"
    weight_bound: float = 100.0  # c.
    envelope_share: float = 0.8  # Of the envelope, the part that follows d^π/ρ. At 0 it is flat.
    imagined_share: float = 0.8  # Of each batch, where a learned model predicts held-out episodes closely.
    adversary: bool = True
    adversary_width: int = 32
    damped: bool = True  # Quadratic terms on both sides, and Q(s′) from a slow copy.
    exact_solve: bool = True
    replicas: int | None = None  # Critics averaged for each policy.

    @property
    def can_judge(self) -> bool:
        """Whether this game has the parts that intervals and verdicts are measured from."""
        return self.damped and self.exact_solve and self.envelope_share > 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.adversary or self.damped):
            raise InputError("Without estimator.adversary and estimator.damped nothing trains. Keep one.")


@dataclass(frozen=True, kw_only=True)
class FQE(CriticTraining):
    """Fitted Q-evaluation."""

    module = "fqe"


@dataclass(frozen=True, kw_only=True)
class Residual(CriticTraining):
    """Minimises the squared Bellman residual."""

    module = "residual"


@dataclass(frozen=True, kw_only=True)
class Kernel(CriticTraining):
    """Minimax Q-learning against a Gaussian kernel's unit ball."""

    module = "kernel"
    bandwidth: float = 0.5  # Times the median distance between inputs.


@dataclass(frozen=True, kw_only=True)
class Linear(Settings):
    """The exact game between linear classes, on fixed random features."""

    module = "linear"
    features: int = 256


@dataclass(frozen=True, kw_only=True)
class Lagrangian(CriticTraining):
    """Learns d^π/ρ against a critic, and averages the rewards with it."""

    module = "lagrangian"
    critic_penalty: float = 0.0
    weight_penalty: float = 1.0
    use_reward: bool = True


@dataclass(frozen=True, kw_only=True)
class DoublyRobust(CriticTraining):
    """FQE's value, corrected by its residuals under the learned ratio."""

    module = "doubly_robust"


@dataclass(frozen=True, kw_only=True)
class Model(Training):
    """Rollouts in a learned ensemble of dynamics models."""

    module = "model"
    width: int = 256
    learning_rate: float = 1e-3
    members: int = 2
    episodes: int = 1024


@dataclass(frozen=True, kw_only=True)
class ImportanceSampling(Settings):
    """Per-decision importance sampling, from the log's action probabilities."""

    module = "importance"
    self_normalized: bool = False


@dataclass(frozen=True, kw_only=True)
class FQI(Training):
    """Fitted Q-iteration, which learns a greedy policy."""

    module = "fqi"
    candidates: int = 16  # Continuous actions tried for each maximum.


def on_the_log_alone(settings: AnySettings) -> AnySettings:
    """The same estimator without imagined rows."""
    return replace(settings, imagined_share=0.0) if isinstance(settings, Minimax) else settings


PRESETS: dict[str, Settings] = {
    "minimax": Minimax(),
    "minimax_plain": Minimax(
        envelope_share=0.0, imagined_share=0.0, damped=False, exact_solve=False, policy_inputs=False
    ),
    "fqe": FQE(),
    "residual": Residual(),
    "kernel": Kernel(),
    "linear": Linear(),
    "mwl": Lagrangian(critic_penalty=1.0, weight_penalty=0.0, use_reward=False),
    "dice": Lagrangian(),
    "doubly_robust": DoublyRobust(),
    "model": Model(),
    "per_decision_is": ImportanceSampling(),
    "self_normalized_is": ImportanceSampling(self_normalized=True),
}
