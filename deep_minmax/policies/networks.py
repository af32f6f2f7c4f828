"""The actor that saved weights are rebuilt into."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from deep_minmax.policies.choices import ActionSpace, bounds
from deep_minmax.policies.distributions import ClippedNormal, TanhNormal

MAX_WEIGHT_BYTES = 2**31  # Far above any real actor, and checked before anything is unpacked.


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    given = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    layer.load_state_dict({key: each.float() for key, each in given.items()}, assign=True)
    return layer.requires_grad_(False)


def layer_of(weights: dict[str, Tensor], stride: int = 1) -> nn.Module:
    """The layer that has weights of these names and shapes."""
    size, *rest = weights["weight"].shape
    layer: nn.Module
    if len(rest) == 3:
        layer = nn.Conv2d(rest[0], size, rest[1], stride, device="meta")
    elif rest:
        layer = nn.Linear(rest[0], size, device="meta")
    else:
        layer = (BatchNorm if "running_mean" in weights else nn.LayerNorm)(size, device="meta")
    layer.load_state_dict(weights, assign=True)
    return layer.requires_grad_(False)


class BatchNorm(nn.BatchNorm1d):
    def _check_input_dim(self, input: Tensor) -> None:
        """It serves after convolutions too."""


def activated(layers: Iterable[nn.Module], activation: Callable[[], nn.Module]) -> list[nn.Module]:
    """The layers, each followed by the activation."""
    modules = [module for layer in layers for module in (layer, activation())]
    for module in modules:
        if isinstance(module, nn.ReLU):
            module.inplace = True
    return modules


class Scale(nn.Module):
    """A Gaussian's scale from the last hidden layer, by a layer that gives its logarithm."""

    def __init__(self, layer: nn.Module, limits: tuple[float, float] = (-torch.inf, torch.inf)) -> None:
        super().__init__()
        self.layer, self.limits = layer, limits

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.exp(self.layer(hidden).clamp(*self.limits))


class Actor(nn.Module):
    """A body, then a mean or scores. With a `scale` it gives a Distribution, or else its best action."""

    def __init__(
        self,
        body: nn.Module,
        head: nn.Module,
        scale: nn.Module | None,
        squash: bool,
        action_space: ActionSpace,
    ) -> None:
        super().__init__()
        self.body, self.head, self.scale = body, head, scale
        self.squash, self.action_space = squash, action_space
        self.limits = bounds(action_space) if isinstance(action_space, spaces.Box) else None
        self.eval()

    def forward(self, obs: Any) -> Any:
        hidden = self.body(obs)
        output = self.head(hidden)
        if self.limits is None:
            if output.isnan().any():  # argmax would turn it into a valid action.
                raise ValueError("its scores are NaN")
            return output.argmax(1) if self.scale is None else torch.distributions.Categorical(logits=output)
        family = TanhNormal if self.squash else ClippedNormal
        if self.scale is None:
            return family.confine(output, *self.limits)
        return family(output, self.scale(hidden), *self.limits)


class AsFloat(nn.Module):
    """Observations as float32 rows."""

    def forward(self, obs: Any) -> Tensor:
        return torch.as_tensor(obs).float().reshape(len(obs), -1)
