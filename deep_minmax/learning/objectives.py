"""The equations. Per-transition values are [K, B] for K stacked members, and results are [K]."""

import math

import torch
from torch import Tensor


def bellman_residual(q: Tensor, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """δ = Q(s, a) − r − γ·Q(s′, π(s′)). `discount` is γ, or 0 where s′ is terminal. [K, B]."""
    return q - torch.addcmul(reward, discount, next_q)


def minimax_loss(weight: Tensor, residual: Tensor) -> Tensor:
    """ℓ̂(w, Q) = mean of w·δ over the batch."""
    return (weight * residual).mean(-1)


def damping(values: Tensor) -> Tensor:
    """Half the mean square: what makes each side of the game strongly convex."""
    return 0.5 * values.square().mean(-1)


def kernel_loss(x: Tensor, residual: Tensor) -> Tensor:
    """The square of max ℓ̂ over the unit ball of a Gaussian kernel's space. x is [K, B, D].

    Each row is paired with itself too, so random transitions bias it unless Q(s′) is held fixed.
    """
    kernel = torch.exp(-0.5 * torch.cdist(x, x).square().clamp(max=60))
    return (residual[:, None] @ kernel @ residual[..., None]).flatten() / residual.shape[-1] ** 2


def flow_loss(
    log_ratio: Tensor, log_density: Tensor, discount: Tensor, next_log_ratio: Tensor, start_log_ratio: Tensor
) -> Tensor:
    """KL from the reweighted log, moved one step by π or restarted, to the reweighted log itself.

    At its fixed point the ratio is d^π/ρ. Rows were drawn with density exp(`log_density`) relative to ρ.
    """
    logits = log_ratio - log_density
    onward = logits.detach().softmax(-1) * discount
    restarted = 1 - onward.sum(-1)
    return logits.logsumexp(-1) - (onward * next_log_ratio).sum(-1) - restarted * start_log_ratio.mean(-1)


def flow_sum(weight: Tensor, values: Tensor, discount: Tensor) -> Tensor:
    """The discounted sum of `values` along π's path, from weights proportional to d^π/ρ.

    One unit of flow enters at the start, so one unit must leave: that fixes the weights' scale.
    """
    return (weight * values).sum(-1) / (weight * (1 - discount)).sum(-1)


def effective_share(weight: Tensor) -> Tensor:
    """Kish's effective sample size, as a share of the rows."""
    return weight.abs().mean(-1).square() / weight.square().mean(-1).clamp(min=1e-30)


def hoeffding_bound(
    samples: int, critics: int, weights: int, weight_bound: float, gamma: float, failure_chance: float = 0.05
) -> float:
    """The bound on |V̂ − V^π| for finite classes, rewards in [0, 1] and independent samples."""
    deviation = math.sqrt(2 * math.log(2 * weights * critics / failure_chance) / samples)
    return 2 * weight_bound * deviation / (1 - gamma) ** 2
