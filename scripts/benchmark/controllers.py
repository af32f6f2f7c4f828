"""What the benchmark needs beyond the public checkpoints: written-out controllers, and a noisy Pendulum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control import PendulumEnv
from torch import Tensor

Controller = Callable[[Tensor], Tensor]


class NoisyPendulum(PendulumEnv):
    """Each step also kicks the angular velocity, by about two thirds of what the full torque does."""

    def step(self, action: Any) -> Any:
        _, *outcome = super().step(action)
        self.state[1] = np.clip(
            self.state[1] + 0.2 * self.np_random.normal(), -self.max_speed, self.max_speed
        )
        return self._get_obs(), *outcome


gym.register("NoisyPendulum-v0", f"{__name__}:NoisyPendulum", max_episode_steps=200)


def _pump(obs: Tensor, gain: float) -> Tensor:
    """Push the car the way it is already rolling."""
    return gain * torch.where(obs[:, 1:] > 0, 1.0, -1.0)


def _reach(obs: Tensor, stiffness: float, damping: float) -> Tensor:
    """Pull the fingertip toward the target, through the transpose of the arm's Jacobian."""
    shoulder = torch.atan2(obs[:, 2], obs[:, 0])
    miss = obs[:, 8:10]
    tip = obs[:, 4:6] + miss
    forearm = tip - 0.1 * torch.stack([shoulder.cos(), shoulder.sin()], 1)
    torque = torch.stack([arm[:, 1] * miss[:, 0] - arm[:, 0] * miss[:, 1] for arm in (tip, forearm)], 1)
    return (stiffness * torque - damping * obs[:, 6:8]).clamp(-1, 1)


# Acrobot's last two observations are the joints' speeds, and actions 0, 1 and 2 are torques -1, 0 and 1.
ACROBOT: dict[str, Controller] = {
    "against_shoulder": lambda obs: 2 * (obs[:, 4] < 0).long(),
    "speed_limited": lambda obs: 1 + (obs[:, 5].sign() * (obs[:, 5].abs() < 3)).long(),
    "one_sided": lambda obs: 1 + (obs[:, 4] < 0).long(),
}
MOUNTAIN_CAR: dict[str, Controller] = {
    name: partial(_pump, gain=gain) for name, gain in [("full", 1.0), ("half", 0.5), ("gentle", 0.3)]
}
REACHER: dict[str, Controller] = {
    name: partial(_reach, stiffness=stiffness, damping=damping)
    for name, stiffness, damping in [("firm", 10.0, 0.04), ("soft", 1.5, 0.04), ("sluggish", 1.0, 0.15)]
}
