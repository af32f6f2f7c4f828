"""What a policy returned for one batch, checked, and in one form whatever its type was."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal, OneHotCategorical

from deep_minmax.core.errors import InputError
from deep_minmax.policies.distributions import ClippedNormal

ActionSpace = spaces.Box | spaces.Discrete
FRAME_HINT = "If it is a function of a dataframe, load it with inputs=frame."


def bounds(space: spaces.Box) -> tuple[Tensor, Tensor]:
    """Flat float32 bounds. [A], [A]."""
    low, high = (torch.from_numpy(edge.astype(np.float32).ravel()) for edge in (space.low, space.high))
    return low, high


@dataclass
class Choice:
    """Actions are [B, A] float32, not yet clipped, or [B] int64 in the environment's numbering."""

    space: ActionSpace

    def sample(self, draws: int) -> Tensor:
        """[draws, B, ...]."""
        raise NotImplementedError

    def probabilities(self) -> Tensor | None:
        """[B, n], where the actions are discrete and their chances are known."""
        return None

    def log_density(self, actions: Tensor) -> Tensor | None:
        """[B], where the actions are continuous and have a density."""
        return None


@dataclass
class Fixed(Choice):
    actions: Tensor

    def sample(self, draws: int) -> Tensor:
        return self.actions.expand(draws, *self.actions.shape)

    def probabilities(self) -> Tensor | None:
        if isinstance(self.space, spaces.Box):
            return None
        return torch.nn.functional.one_hot(self.actions - int(self.space.start), int(self.space.n)).float()


@dataclass
class Probabilities(Choice):
    space: spaces.Discrete
    chances: Tensor

    def sample(self, draws: int) -> Tensor:
        return torch.multinomial(self.chances, draws, replacement=True).T + int(self.space.start)

    def probabilities(self) -> Tensor:
        return self.chances


@dataclass
class Drawn(Choice):
    distribution: Distribution
    count: int

    def sample(self, draws: int) -> Tensor:
        return _checked(self.distribution.sample((draws,)), self.space, self.count)

    def log_density(self, actions: Tensor) -> Tensor | None:
        if isinstance(self.space, spaces.Discrete):
            return None
        law = self.distribution
        while isinstance(law, Independent):
            law = law.base_dist
        with torch.random.fork_rng([]):
            example = law.sample()  # For its shape, type and device.
        if isinstance(law, Normal):
            low, high = (edge.to(example).reshape(example.shape[1:]) for edge in bounds(self.space))
            law = ClippedNormal(law.loc, law.scale, low, high)
        value = actions.to(example).reshape(example.shape)
        try:
            # PyTorch raises outside the support, where the answer is simply "never".
            possible = (law.support or torch.distributions.constraints.real).check(value)
            inside = possible.reshape(possible.shape + (1,) * (value.ndim - possible.ndim))
            density = law.log_prob(torch.where(inside, value, example)).where(possible, -math.inf)
        except NotImplementedError:
            return None
        return density.reshape(self.count, -1).sum(1).float().cpu()


def read_choice(output: Any, space: ActionSpace, count: int, take_mode: bool = False) -> Choice:
    """Read a policy's output for `count` observations. An error's message continues "The policy ..."."""
    if isinstance(output, Distribution):
        is_categorical = isinstance(output, Categorical | OneHotCategorical | Bernoulli)
        if is_categorical and isinstance(space, spaces.Discrete):
            chances = _chances(output, space, count)
            return (
                Fixed(space, chances.argmax(1) + int(space.start))
                if take_mode
                else Probabilities(space, chances)
            )
        if not take_mode:
            return Drawn(space, output, count)
        try:
            output = output.mode
        except NotImplementedError:
            raise InputError(
                f"returns a {type(output).__name__}, which has no mode. Leave out deterministic=true."
            ) from None
    return Fixed(space, _checked(_as_tensor(output)[None], space, count)[0])


def _as_tensor(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output.detach()
    if not isinstance(output, tuple):  # That is actions and something else, in an unknown order.
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(output))
    raise InputError(
        f"returns a {type(output).__name__} that is not an array of numbers. "
        f"Return the actions alone, as a tensor or an array, or a torch Distribution. {FRAME_HINT}"
    )


def _chances(law: Any, space: spaces.Discrete, count: int) -> Tensor:
    chances: Tensor = law.probs.detach().float().cpu()
    if isinstance(law, Bernoulli):
        chances = torch.stack([1 - chances, chances], dim=-1)
    if chances.shape[-1] != space.n or chances.numel() != count * space.n:
        raise InputError(
            f"gives probabilities of shape {list(chances.shape)} for {count} observations, but the action "
            f"space is {space}. Give one row of {space.n} for each observation."
        )
    if not (chances >= 0).all():
        raise InputError("gives NaN or negative probabilities. Check its weights and its arithmetic.")
    return chances.reshape(count, -1)


def _checked(draws: Tensor, space: ActionSpace, count: int) -> Tensor:
    """[draws, B, ...] as the policy shaped it -> [draws, B, A] or [draws, B], on the CPU."""
    shape, size = list(draws.shape[1:]), math.prod(space.shape or ())
    # A policy that ends in squeeze() loses the batch dimension of a single observation.
    if math.prod(shape) != count * size or (count > 1 and shape[0] != count):
        fix = "Check that it was made for this environment, and that it takes a batch."
        if isinstance(space, spaces.Discrete) and shape == [count, space.n]:
            fix = "If these are scores, return their argmax(1), or Categorical(logits=scores) to sample."
        raise InputError(
            f"returns shape {shape} for {count} observations, but the action space {space} "
            f"needs {[count, *(space.shape or ())]}. {fix}"
        )
    draws = draws.cpu()
    if isinstance(space, spaces.Box):
        if not draws.is_floating_point() and np.issubdtype(space.dtype, np.floating):
            raise InputError(
                f"returns {draws.dtype}, as for discrete actions, but the action space is {space}. "
                "If it was made for this environment, return floats."
            )
        draws = draws.float()
    if draws.is_floating_point() and not np.isfinite(draws.float().numpy()).all():
        raise InputError("returns NaN or infinite actions. Check its weights and its arithmetic.")
    if isinstance(space, spaces.Box):
        return draws.reshape(len(draws), count, size)
    actions, first, last = draws.long(), int(space.start), int(space.start + space.n - 1)
    wrong = (actions != draws) | (actions < first) | (actions > last)
    if wrong.any():
        raise InputError(
            f"returns the action {draws[wrong][0].item():g}, but the action space is {space}. "
            f"Return integers from {first} to {last}."
        )
    return actions.reshape(len(draws), count)
