"""Stepping a group of environments, in this process or in a worker.

Workers import this module, so it stays free of PyTorch, which would triple their start-up.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector.utils import concatenate, create_empty_array

Env = gym.Env[Any, Any]
TRACE_STEPS = 32


class Start(NamedTuple):
    """How one episode begins."""

    seed: int
    noise_seed: int | None = None  # Replaces the randomness that follows the reset.
    place: Callable[[Env], Any] | None = None  # Sets the state after the reset, and returns the observation.

    def begin(self, env: Env) -> Any:
        observation, _ = env.reset(seed=self.seed)
        if self.noise_seed is not None:
            bits = env.unwrapped.np_random.bit_generator
            bits.state = type(bits)(self.noise_seed).state
        return observation if self.place is None else self.place(env)


def build(make: Callable[[], Env]) -> Env:
    """MuJoCo would print a model's warnings for every copy, and leave a file of them behind."""
    if not (mujoco := sys.modules.get("mujoco")):
        return make()
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
    try:
        return make()
    finally:
        mujoco.set_mju_user_warning(handler)


def make_registered(spec: EnvSpec | str, kwargs: dict[str, Any]) -> Env:
    if isinstance(spec, EnvSpec) and isinstance(spec.entry_point, str):
        load_env_creator(spec.entry_point)  # Imports the simulator, for `build` to find.
    return build(lambda: gym.make(spec, **{"disable_env_checker": True, **kwargs}))


def layers(env: Env) -> Iterator[Env]:
    """The wrappers from the outside in, then the environment itself."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)


def stack(space: gym.Space[Any], observations: Sequence[Any]) -> Any:
    """Observations as one batch, in the space's structure."""
    batch: Any = create_empty_array(space, len(observations), np.empty)
    return concatenate(space, observations, batch)


def trace(env: Env) -> list[Any]:
    """A short seeded run. A copy of the environment is trusted only if it gives the same."""
    env.action_space.seed(0)
    seen: list[Any] = [gym.spaces.flatten(env.observation_space, env.reset(seed=0)[0])]
    for _ in range(TRACE_STEPS):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        seen += [gym.spaces.flatten(env.observation_space, observation), reward]
        if terminated or truncated:
            break
    return [np.asarray(item).tobytes() for item in seen]


class Group:
    """Environments in numbered slots, each made on first use."""

    def __init__(self, make: Callable[[], Env]) -> None:
        self.make = make
        self.envs: dict[int, Env] = {}
        self.time_limits: dict[gym.wrappers.TimeLimit[Any, Any], int] = {}

    def env(self, slot: int) -> Env:
        if slot not in self.envs:
            self.envs[slot] = build(self.make)
            # The caller counts steps: rollouts go on past the limit, and outer wrappers must not see it.
            for layer in layers(self.envs[slot]):
                if isinstance(layer, gym.wrappers.TimeLimit):
                    self.time_limits[layer], layer._max_episode_steps = layer._max_episode_steps, sys.maxsize
        return self.envs[slot]

    def trace(self) -> list[Any]:
        return trace(self.env(0))

    def reset(self, slots: list[int], starts: Sequence[Start]) -> Any:
        observations = [start.begin(self.env(slot)) for slot, start in zip(slots, starts, strict=True)]
        return stack(self.envs[slots[0]].observation_space, observations)

    def step(self, slots: list[int], actions: Any) -> tuple[Any, Any]:
        """The next observations, and [B, 3] of reward, terminated and truncated."""
        actions = actions.tolist() if actions.ndim == 1 else actions.copy()
        steps = [self.envs[slot].step(action) for slot, action in zip(slots, actions, strict=True)]
        observations, *outcomes, _ = zip(*steps, strict=True)
        columns = [np.array(column, dtype=np.float64).reshape(len(slots)) for column in outcomes]
        return stack(self.envs[slots[0]].observation_space, observations), np.stack(columns, axis=1)

    def close(self, borrowed: bool = False) -> None:
        for layer, limit in self.time_limits.items():
            layer._max_episode_steps = limit
        for env in () if borrowed else self.envs.values():
            env.close()


class Worker:
    """A Group in a fresh interpreter.

    Forking is unsafe beside threads and CUDA, and multiprocessing's spawn runs the user's script again.
    """

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
        )

    def send(self, *message: Any) -> None:
        assert self.process.stdin
        pickle.dump(message, self.process.stdin)
        self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        reply, failure = pickle.load(self.process.stdout)
        if failure:
            raise RuntimeError(failure)
        return reply

    def close(self) -> None:
        with suppress(OSError, subprocess.TimeoutExpired):
            self.process.communicate(timeout=2)
        self.process.kill()
        self.process.wait()


def serve() -> None:
    """A worker's life: build the Group, then call its methods until the parent hangs up or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not land among the replies.
    with suppress(EOFError, OSError):
        (pickled_factory,) = pickle.load(sys.stdin.buffer)
        group = Group(lambda: pickle.loads(pickled_factory)())
        try:
            while True:
                method, *arguments = pickle.load(sys.stdin.buffer)
                try:
                    reply: tuple[Any, str | None] = getattr(group, method)(*arguments), None
                except Exception as error:
                    reply = None, f"{type(error).__name__}: {error}"
                pickle.dump(reply, replies)
                replies.flush()
        finally:
            group.close()
