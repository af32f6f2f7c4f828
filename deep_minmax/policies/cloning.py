"""Behaviour cloning: the model of the logging policy, as a random policy."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily

from deep_minmax.core.hardware import torch_defaults
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run
from deep_minmax.learning.units import Units
from deep_minmax.models.logging_policy import LoggingPolicy, mixture, mixture_parts
from deep_minmax.policies.choices import bounds
from deep_minmax.policies.distributions import ClippedNormal


class Mixture(MixtureSameFamily):
    """Of clipped Gaussians, in the shape of the action space's flat rows."""

    @property
    def mode(self) -> Tensor:
        """The centre of the heaviest component."""
        centres: Tensor = self.component_distribution.mode
        return centres[torch.arange(len(centres)), self.mixture_distribution.mode]


class Clone:
    """The even mixture of the model's members."""

    def __init__(self, log: Log, model: LoggingPolicy) -> None:
        data = log.data
        self.units = Units.load(*Units.stored(log), data.encoder)
        self.network = model.network.cpu()
        self.bounds: Sequence[Tensor] = ()
        if isinstance(data.action_space, spaces.Box):
            # Where the log declares no bounds, the clone stays within the actions that it saw.
            seen = torch.tensor(data.action).aminmax(dim=0)
            self.bounds = [
                a.where(a.isfinite(), b) for a, b in zip(bounds(data.action_space), seen, strict=True)
            ]

    def __call__(self, obs: Any) -> Distribution:
        return self.at(self.units.states(self.units.rows(obs)))

    def at(self, state: Tensor) -> Distribution:
        """In scaled states."""
        scales = self.units.scales
        outputs = self.network(state.expand(len(self.network.weights[0]), -1, -1))
        if not self.bounds:
            return Categorical(outputs.softmax(-1).mean(0), validate_args=False)
        logits, mean, scale = (torch.cat(list(each), 1) for each in mixture_parts(outputs))
        mean, scale = scales.action_mean + scales.action_spread * mean, scales.action_spread * scale
        plain = mixture(logits, ClippedNormal(mean, scale, *self.bounds))
        return Mixture(plain.mixture_distribution, plain.component_distribution, validate_args=False)


@torch_defaults()
def clone_logging_policy(data: Transitions, seed: int = 0, gamma: float = 1.0) -> Clone:
    """Fit the log's actions by maximum likelihood, keeping the weights that do best on held-out episodes.

    Rows count by `gamma` to the power of their step. Where a log mixes policies, that is the weighting
    whose clone has the log's return at that discount.
    """
    data.check_action_units()
    log = Log.build(data, data.obs[:1], 0.0, None, seed=seed)
    density = gamma**log.step + 1e-3  # Late states keep a little say.
    return Clone(log, LoggingPolicy(log, Run(seed), density))
