"""Networks for K members at once, as batched matmuls."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

_CLOSENESS_WIDTHS = (0.03, 0.15, 0.7)  # Of the squared gap between scaled actions.
_LOG_RATIO_BOUND = 6.0


def pair_inputs(state: Tensor, action: Tensor, policy_mean: Tensor | None) -> Tensor:
    """What a network sees of (s, a): with `policy_mean`, also how the action differs from π's.

    What π gains in one step is tiny beside Q's range. From (s, a) alone a network smooths it away,
    and the estimate drifts towards the logging policy's value.
    """
    if policy_mean is None:
        return torch.cat([state, action], -1)
    gap = action - policy_mean
    return torch.cat([state, action, 2 * gap, closeness(gap).mul_(2)], -1)


def closeness(gap: Tensor) -> Tensor:
    """Gaussian kernels of the gap between two scaled actions. [..., A] -> [..., 3]."""
    distance = gap.square().mean(-1, keepdim=True)
    return torch.cat([distance * (-1 / width) for width in _CLOSENESS_WIDTHS], -1).clamp_(min=-30).exp_()


def time_inputs(remaining: Tensor, gamma: float, horizon: int) -> Tensor:
    """For `remaining` steps to go. The last column is the share of Σ γ^t that is left."""
    share = remaining / horizon if gamma == 1 else (1 - gamma ** remaining.float()) / (1 - gamma**horizon)
    return torch.stack([1 / remaining.clamp(min=1), share], -1)


class Stack(nn.Module):
    """Independent MLPs, one for each seed. [K, B, inputs] -> [K, B, outputs]."""

    def __init__(self, seeds: Sequence[int], sizes: Sequence[int]) -> None:
        super().__init__()
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def initial(rows: int, columns: int, inputs: int) -> Tensor:
            drawn = torch.stack([torch.rand(rows, columns, generator=each) for each in generators])
            return (2 * drawn - 1) / math.sqrt(inputs)

        self.weights = nn.ParameterList([initial(i, o, i) for i, o in pairwise(sizes)])
        self.biases = nn.ParameterList([initial(1, o, i) for i, o in pairwise(sizes)])
        self.weights[-1].data.zero_()
        self.biases[-1].data.zero_()

    def features(self, x: Tensor) -> Tensor:
        """The last hidden layer."""
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[:-1]:
            x = torch.baddbmm(bias, x, weight).relu_()
        return x

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.biases[-1], self.features(x), self.weights[-1])

    def column_sizes(self, columns: int) -> Tensor:
        """The sum over the first inputs of the norm of each one's weights: a group lasso. [K]."""
        sizes: Tensor = torch.linalg.vector_norm(self.weights[0][:, :columns], dim=-1)
        return sizes.sum(-1)

    @classmethod
    def from_state(cls, state: dict[str, Tensor], **options: Any) -> Self:
        weights = [state[f"weights.{i}"] for i in range(len(state) // 2)]
        stack = cls(
            [0] * len(weights[0]), [weights[0].shape[1], *(each.shape[2] for each in weights)], **options
        )
        stack.load_state_dict(state)
        return stack.float().requires_grad_(False)

    def frozen_copy(self) -> Self:
        return copy.deepcopy(self).requires_grad_(False)

    def members(self, which: slice) -> Self:
        """Some of the members, sharing their storage with this stack."""
        views = {id(p): nn.Parameter(p.data[which], requires_grad=False) for p in self.parameters()}
        return copy.deepcopy(self, views)


class _NormalizedHead(torch.autograd.Function):
    """relu(z)·w / ‖z‖. Autograd's own backward pass would go over z twice as often."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, weight: Tensor) -> Tensor:
        hidden, gain = z.relu(), torch.linalg.vector_norm(z, dim=-1, keepdim=True).reciprocal_()
        out: Tensor = (weight.mT @ hidden.mT).mT * gain
        ctx.save_for_backward(z, hidden, weight, gain, out)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        z, hidden, weight, gain, out = ctx.saved_tensors
        scaled = gradients[0] * gain
        through_relu = torch.ops.aten.threshold_backward(scaled * weight.mT, hidden, 0)
        return through_relu.addcmul_(z, scaled * out * gain, value=-1), (scaled.mT @ hidden).view_as(weight)


class Critic(Stack):
    """Q_θ. [K, B, D] -> [K, B]. A timed critic scales with its last input, so it is 0 when time is up.

    Its second layer has LayerNorm, at a fraction of the cost: the weights are centred instead of the
    activations, and since ReLU commutes with scaling, the norm divides the one output.
    """

    def __init__(
        self, seeds: Sequence[int], sizes: Sequence[int], scale: float, bounds: Sequence[float], timed: bool
    ) -> None:
        super().__init__(seeds, sizes)
        self.scale, (self.low, self.high), self.timed = scale, bounds, timed

    def _second_layer(self, x: Tensor) -> Tensor:
        x = torch.baddbmm(self.biases[0], x, self.weights[0]).relu_()
        return torch.baddbmm(self.biases[1], x, self.weights[1] - self.weights[1].mean(-1, keepdim=True))

    def features(self, x: Tensor) -> Tensor:
        z = self._second_layer(x)
        norm: Tensor = torch.linalg.vector_norm(z, dim=-1, keepdim=True)
        return z.relu_().mul_(math.sqrt(z.shape[-1]) / norm)

    def forward(self, x: Tensor) -> Tensor:
        z = self._second_layer(x)
        head = _NormalizedHead.apply(z, self.weights[2])  # type: ignore[no-untyped-call]
        q = self.scale * torch.add(self.biases[2], head, alpha=math.sqrt(z.shape[-1])).squeeze(-1)
        return q * x[..., -1] if self.timed else q

    def bounded(self, x: Tensor) -> Tensor:
        """Q within the range of returns: what is bootstrapped from, and reported."""
        return self.forward(x).clamp(self.low, self.high)

    def basis(self, x: Tensor) -> Tensor:
        """φ, with Q = scale·φᵀ(last weights, last bias). [K, B, width + 1]."""
        features = nn.functional.pad(self.features(x), (0, 1), value=1.0)
        return features * x[..., -1:] if self.timed else features

    def last_layer(self) -> Tensor:
        """θ, with Q = φᵀθ. [K, width + 1]."""
        return self.scale * torch.cat([self.weights[-1], self.biases[-1]], 1).squeeze(-1)

    def set_last_layer(self, theta: Tensor) -> None:
        self.weights[-1].data.copy_(theta[:, :-1, None] / self.scale)
        self.biases[-1].data.copy_(theta[:, -1:, None] / self.scale)


def best_candidate(critic: Critic, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The highest Q among `actions` [C, A] in each of `states` [B, F], and that action's index."""
    shape = (len(states), len(actions), -1)
    pairs = pair_inputs(states[:, None].expand(shape), actions.expand(shape), None)
    values, indices = critic(pairs.flatten(0, 1)[None]).view(shape[:2]).max(-1)
    return values, indices


class Sign(Stack):
    """u = tanh(g), the adversary's part of w = m·u. Negating the last layer negates it."""

    def logit(self, x: Tensor) -> Tensor:
        return super().forward(x).squeeze(-1)

    def forward(self, x: Tensor) -> Tensor:
        return self.logit(x).tanh()


class LogRatio(Stack):
    """log d^π/ρ, up to a constant."""

    def forward(self, x: Tensor) -> Tensor:
        return _LOG_RATIO_BOUND * (super().forward(x).squeeze(-1) / _LOG_RATIO_BOUND).tanh()


def envelope(ratio: Tensor, base: Tensor | float, share: float, bound: float) -> Tensor:
    """m, in (0, c]. As |u| ≤ 1, the weight w = m·u stays in [−c, c]."""
    return (share * ratio + (1 - share) * base).clamp(max=bound)
