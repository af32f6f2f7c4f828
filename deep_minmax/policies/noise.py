"""Action noise: Gaussian for a Box, ε-greedy for Discrete."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Space
from deep_minmax.policies.choices import ActionSpace, Choice, Drawn, Fixed, bounds, read_choice
from deep_minmax.policies.distributions import ClippedNormal
from deep_minmax.policies.options import check_noise

Policy = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Adjusted:
    """A policy and the options that act on its output. `bind` takes it apart and probes the policy itself."""

    policy: Policy
    noise: float = 0.0
    action_space: Space | None = None  # Sets the noise's scale. None: the log's, once bound.
    clip: bool = False
    take_mode: bool = False

    def __call__(self, obs: Any) -> Any:
        output = self.policy(obs)
        if self.noise == 0:
            return getattr(output, "mode", output) if self.take_mode and hasattr(output, "sample") else output
        space = self.noise_space(None)
        choice = read_choice(output, space, len(tree_leaves(obs)[0]), self.take_mode)
        return Noisy(space, choice, self.noise).sample(1).reshape(-1, *(space.shape or ()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Worker processes can't import a lambda or a script's class, so those travel by value.
        return _restore, (cloudpickle.dumps(vars(self)),)

    def noise_space(self, fallback: Space | None) -> ActionSpace:
        for space in (self.action_space, fallback, getattr(self.policy, "action_space", None)):
            if isinstance(space, spaces.Discrete) and self.noise > 1:
                raise InputError(f"For discrete actions, noise is a chance. Give 0 to 1, not {self.noise}.")
            if isinstance(space, spaces.Discrete) or (isinstance(space, spaces.Box) and space.is_bounded()):
                return space
        raise InputError(
            "Noise is a share of the action bound, and no bounds are known. Give a bounded action_space."
        )


def _restore(fields: bytes) -> Adjusted:
    return Adjusted(**cloudpickle.loads(fields))


def with_noise(policy: Policy, sigma: float, action_space: Space | None = None) -> Policy:
    """Add Gaussian noise of `sigma` times the bound and clip; or, with chance `sigma`, act uniformly."""
    check_noise(sigma)
    return Adjusted(policy, float(sigma), action_space) if sigma else policy


@dataclass
class Noisy(Choice):
    inner: Choice
    sigma: float

    def _around(self, actions: Tensor) -> ClippedNormal:
        assert isinstance(self.space, spaces.Box)
        low, high = bounds(self.space)
        return ClippedNormal(actions.clamp(low, high), self.sigma * (high - low) / 2, low, high)

    def sample(self, draws: int) -> Tensor:
        actions = self.inner.sample(draws)
        if isinstance(self.space, spaces.Box):
            return self._around(actions).sample()
        uniform = torch.randint(int(self.space.n), actions.shape) + int(self.space.start)
        return torch.where(torch.rand(actions.shape) < self.sigma, uniform, actions)

    def probabilities(self) -> Tensor | None:
        chances = self.inner.probabilities()
        return None if chances is None else (1 - self.sigma) * chances + self.sigma / chances.shape[1]

    def log_density(self, actions: Tensor) -> Tensor | None:
        if not isinstance(self.inner, Fixed) or isinstance(self.space, spaces.Discrete):
            return None
        return Drawn(self.space, self._around(self.inner.actions), len(actions)).log_density(actions)
