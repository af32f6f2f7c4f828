"""Every estimator's settings. A setting left at None adapts to the log and the discount."""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal

from deep_minmax.core.errors import InputError
from deep_minmax.core.validation import Count, NotNegative, Positive, Share, validated


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An estimator: a frozen dataclass of settings, each checked against its annotation.

    A subclass defines `fit(self, problem) -> list[Fit]`, with one `Fit` for each of `problem.policies`.
    Or else its `module` names a file that has `fit(settings, problem)`.
    """

    module: ClassVar[str]
    _section: ClassVar[str] = "estimator"  # Where the command has these settings.

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(
                    self, field.name, validated(type(self), field.name, value, f"{self._section}.")
                )


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """What every neural estimator sets."""

    steps: Count | None = None
    batch: Count = 256
    width: Count = 128
    learning_rate: Positive = 4e-3


@dataclass(frozen=True, kw_only=True)
class CriticTraining(Training):
    """What every estimator with a neural critic sets."""

    policy_inputs: bool = True  # The networks also see how the action differs from the policy's.


@dataclass(frozen=True, kw_only=True)
class Minimax(CriticTraining):
    """A critic against a bounded, odd weight network."""

    module = "minimax"
    critic: Literal["auto", "linear", "network"] = "auto"  # Auto is chosen on held-out episodes.
    weight_bound: Positive = 100.0  # c.
    envelope_share: Share = 0.8  # Of the envelope, the part that follows d^π/ρ. At 0 it is flat.
    imagined_share: Share = 0.8  # Of each batch, where a learned model predicts held-out episodes closely.
    adversary: bool = True
    adversary_width: Count = 32
    damped: bool = True  # The critic also minimises δ². Without that, it is the plain game.
    exact_solve: bool = True
    replicas: Count | None = None  # Critics averaged for each policy.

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
    width: Count = 64
    bandwidth: Positive = 0.25  # Times the median distance between inputs.


@dataclass(frozen=True, kw_only=True)
class Linear(Settings):
    """The exact game between linear classes, on fixed random features."""

    module = "linear"
    features: Count = 256


@dataclass(frozen=True, kw_only=True)
class Lagrangian(CriticTraining):
    """Learns d^π/ρ against a critic, and averages the rewards with it."""

    module = "lagrangian"
    critic_penalty: NotNegative = 0.0
    weight_penalty: NotNegative = 1.0
    use_reward: bool = True
    nonnegative: bool = True  # Signed weights can extrapolate, and are solved for in one step.


@dataclass(frozen=True, kw_only=True)
class DoublyRobust(CriticTraining):
    """FQE's value, corrected by its residuals under DICE's weights."""

    module = "doubly_robust"


@dataclass(frozen=True, kw_only=True)
class Model(Training):
    """Rollouts in a learned ensemble of dynamics models."""

    module = "model"
    batch: Count = 512
    learning_rate: Positive = 1.5e-2
    members: Count = 2
    episodes: Count = 1024


@dataclass(frozen=True, kw_only=True)
class ImportanceSampling(Settings):
    """Per-decision importance sampling, from the log's action probabilities."""

    module = "importance"
    self_normalized: bool = False


@dataclass(frozen=True, kw_only=True)
class FQI(Training):
    """Fitted Q-iteration, which learns a greedy policy."""

    module = "fqi"
    _section = "fqi"
    held_out: Share = 0.3  # Of the episodes, kept back so that the policy can be evaluated on them.
    candidates: Count = 16  # Continuous actions tried for each maximum.


PRESETS: dict[str, Settings] = {
    "minimax": Minimax(),
    "minimax_plain": Minimax(
        width=64,
        adversary_width=64,
        replicas=1,
        envelope_share=0.0,
        imagined_share=0.0,
        damped=False,
        exact_solve=False,
    ),
    "fqe": FQE(),
    "residual": Residual(),
    "kernel": Kernel(),
    "linear": Linear(),
    "mwl": Lagrangian(critic_penalty=1.0, weight_penalty=0.0, use_reward=False, nonnegative=False),
    "dice": Lagrangian(),
    "doubly_robust": DoublyRobust(),
    "model": Model(),
    "per_decision_is": ImportanceSampling(),
    "self_normalized_is": ImportanceSampling(self_normalized=True),
}
