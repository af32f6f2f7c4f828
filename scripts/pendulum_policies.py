"""The demo's four Pendulum controllers. An observation is (cos θ, sin θ, speed), with θ = 0 upright."""

import torch
from torch import Tensor


def swing_up(obs: Tensor, strength: float = 2.0) -> Tensor:
    """Pump energy in until the pendulum is near the top, then balance it."""
    cos, sin, speed = obs.unbind(-1)
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    pump = (missing_energy * speed).clamp(-strength, strength)
    balance = -10 * torch.atan2(sin, cos) - 2 * speed
    return torch.where(cos > 0.85, balance, pump).clamp(-2, 2).unsqueeze(-1)


def slow_swing_up(obs: Tensor) -> Tensor:
    return swing_up(obs, strength=0.6)


def brake(obs: Tensor) -> Tensor:
    """Come to rest at the bottom."""
    return (-obs[:, 2:]).clamp(-2, 2)


def coast(obs: Tensor) -> Tensor:
    """Apply no torque."""
    return torch.zeros_like(obs[:, :1])
