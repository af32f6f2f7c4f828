"""What an estimator gives back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from deep_minmax.fitting.model_value import ModelValue
from deep_minmax.fitting.paths import Paths
from deep_minmax.learning.log import Log

_SLACK = 0.25  # A critic that leaves the range of returns by this share of it has diverged.
Saved = tuple[dict[str, Tensor], dict[str, Any]]  # Tensors, and details that JSON can hold.


@dataclass(frozen=True)
class Evidence:
    """A critic's residuals on rows that it wasn't fitted to, and their weights. All in scaled units.

    For any Q, Σ weight·residual is the error of Q(s₀, π(s₀)), as far as the weights are d^π/ρ.
    """

    rows: Tensor  # [n] rows of the log.
    weight: Tensor  # [n]. They sum to the policy's discounted number of steps.
    residual: Tensor  # [n] δ.
    start_values: Tensor  # [n_starts]
    replica_values: Sequence[float] = ()  # From critics or models that were fitted to different episodes.
    noise: float = 0.0  # The standard error from anything else, such as the number of model rollouts.
    timed_errors: Tensor | None = None  # In place of weight·residual, where both change with the time left.
    onward: Tensor | None = None  # [n] γ·Q(s′, π(s′)), from a critic that was solved on every row.
    local: "Evidence | None" = None  # With weights that keep closer to d^π/ρ than the fit itself does.
    correction: float = 0.0  # What the game's value has already added to a model's.
    model: ModelValue | None = None  # Where the value is from model rollouts.

    @property
    def paths(self) -> Paths | None:
        return None if self.model is None else self.model.paths

    @property
    def errors(self) -> Tensor:
        return self.weight * self.residual if self.timed_errors is None else self.timed_errors


@dataclass(frozen=True)
class Fit:
    """One estimator's outcome for one policy. Only the value, in the log's reward units, is needed.

    A fit with `evidence` gets its interval from that. Any other borrows the default estimator's.
    """

    value: float
    failure: str | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)
    weight_histogram: dict[str, list[float]] = field(default_factory=dict)
    evidence: Evidence | None = None
    networks: Callable[[], Saved] | None = None  # What `load_networks` is to open.


def checked(log: Log, value: float, **more: Any) -> Fit:
    """From a scaled value, which is put in the range of returns, or else called diverged."""
    low, high = log.value_range
    slack = _SLACK * (high - low) + 1e-3
    if low - slack <= value <= high + slack:
        return Fit(log.returns(min(max(value, low), high)), **more)
    advice = "Use the default minimax estimator, or a lower learning rate."
    if log.gamma == 1 and log.horizon is None:
        advice = "Its episodes may never end, and then gamma=1 gives it no value. Give a horizon."
    return Fit(
        math.nan,
        f"It diverged: the estimate left the range of possible returns, {log.returns(low):.4g} to "
        f"{log.returns(high):.4g}. {advice}",
        more.get("curves", {}),
    )


def histogram(weights: Tensor) -> dict[str, list[float]]:
    """Symmetric about 0, as the class of weights is."""
    if not weights.isfinite().all():
        return {}
    weights = weights.float().cpu()
    edge = float(weights.abs().max()) or 1.0
    counts, edges = weights.histogram(41, range=(-edge, edge))
    return {"edges": edges.tolist(), "shares": (counts / len(weights)).tolist()}
