"""What the benchmark needs beyond the public checkpoints: written-out controllers, and noisy bodies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from torch import Tensor

Controller = Callable[[Tensor], Tensor]


class NoisyPendulum(PendulumEnv):
    """Each step also kicks the angular velocity at random. The full torque adds 0.3 to it."""

    def __init__(self, kick: float, **options: Any) -> None:
        super().__init__(**options)
        self.kick = kick

    def step(self, action: Any) -> Any:
        _, *outcome = super().step(action)
        self.state[1] = np.clip(
            self.state[1] + self.kick * self.np_random.normal(), -self.max_speed, self.max_speed
        )
        return self._get_obs(), *outcome


class NoisyHopper(HopperEnv):
    """Each step begins with a random kick to every speed."""

    def step(self, action: Any) -> Any:
        self.data.qvel += 0.1 * self.np_random.normal(size=self.model.nv)
        return super().step(action)


gym.register("NoisyHopper-v0", f"{__name__}:NoisyHopper", max_episode_steps=1000)
for name, kick in [("NoisyPendulum-v0", 0.2), ("TremblingPendulum-v0", 0.06)]:
    gym.register(name, f"{__name__}:NoisyPendulum", max_episode_steps=200, kwargs={"kick": kick})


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


def _balance(obs: Tensor, gains: tuple[float, ...]) -> Tensor:
    """Linear feedback on the cart's position, the pole's angle and their speeds."""
    return (obs.float() @ torch.tensor(gains))[:, None].clamp(-3, 3)


def _wriggle(obs: Tensor, gain: float, lag: float) -> Tensor:
    """Each joint follows the other, a quarter of a turn apart, which sends a wave down the body."""
    front, back = (obs[:, 1:3] + lag * obs[:, 6:8]).unbind(1)
    return (gain * torch.stack([-back, front], 1)).tanh()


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
INVERTED_PENDULUM: dict[str, Controller] = {
    name: partial(_balance, gains=gains)
    for name, gains in [
        ("steady", (0.3, 6.0, 0.6, 0.9)),
        ("loose", (0.0, 2.0, 0.1, 0.3)),
        ("drifting", (0.0, 3.0, 0.0, 0.1)),
    ]
}
SWIMMER: dict[str, Controller] = {
    name: partial(_wriggle, gain=gain, lag=lag)
    for name, gain, lag in [("brisk", 4.0, 0.0), ("lazy", 0.7, 0.0), ("late", 2.0, -0.3)]
}
