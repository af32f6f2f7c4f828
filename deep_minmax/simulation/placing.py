"""Putting an environment in the state behind an observation. Workers import this: no PyTorch."""

from typing import Any

import numpy as np

from deep_minmax.simulation.stepping import Env


def _family(env: Env) -> str:
    """The Gymnasium module that defines the environment, such as "classic_control.pendulum"."""
    modules = [cls.__module__ for cls in type(env.unwrapped).__mro__]
    return next((m.removeprefix("gymnasium.envs.") for m in modules if m.startswith("gymnasium.envs.")), "")


def _is_tabular(base: Any) -> bool:
    return hasattr(base, "P") and hasattr(base, "s")  # The toy-text convention.


def observe(env: Env) -> Any:
    """The unwrapped environment's present observation, or None where its state is not understood."""
    base: Any = env.unwrapped
    family = _family(env)
    if _is_tabular(base):
        return int(base.s)
    if family == "classic_control.acrobot":
        return base._get_ob()
    if family == "classic_control.pendulum":
        return base._get_obs()
    if family.startswith("classic_control."):
        return np.array(base.state, dtype=np.float32)
    if family.startswith("mujoco.") and family != "mujoco.mujoco_env":
        # Walkers leave out where they are on the floor, which changes nothing. Others hide or add more.
        hidden = base.model.nq + base.model.nv - len(base._get_obs())
        return base._get_obs() if 0 <= hidden <= 2 else None
    return None


def place(row: Any, env: Env) -> Any:
    """Set the state from a flat row, and give what is observed there. Only where `observe` works."""
    base: Any = env.unwrapped
    family, row = _family(env), np.array(row, dtype=np.float64)
    if _is_tabular(base):
        base.s = int(row[0]) if base.observation_space.contains(int(row[0])) else base.s
    elif family == "classic_control.acrobot":
        base.state = np.array([np.arctan2(row[1], row[0]), np.arctan2(row[3], row[2]), *row[4:]])
    elif family == "classic_control.pendulum":
        base.state = np.array([np.arctan2(row[1], row[0]), row[2]])
    elif family.startswith("classic_control."):
        base.state = row
    else:
        state = np.concatenate([base.data.qpos[: base.model.nq + base.model.nv - len(row)], row])
        base.set_state(state[: base.model.nq], state[base.model.nq :])
    return observe(env)
