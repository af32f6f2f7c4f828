"""Stepping a group of environments, in this process or in a worker.

Workers import this module, so it stays free of PyTorch, which would triple their start-up.
"""

import logging
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector.utils import concatenate, create_empty_array
from joblib.externals.loky.backend import get_context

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


def walk(env: Env, seed: int) -> Iterator[tuple[Any, Any]]:
    """The observations and rewards of a short seeded run of random actions."""
    env.action_space.seed(seed)
    yield deepcopy(env.reset(seed=seed)[0]), 0
    for _ in range(TRACE_STEPS):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        yield deepcopy(observation), reward  # Some environments reuse one array.
        if terminated or truncated:
            break


def trace(env: Env) -> list[bytes]:
    """A copy of the environment is trusted only if it gives the same."""
    space = env.observation_space
    return [
        np.append(np.array(gym.spaces.flatten(space, obs)), reward).tobytes() for obs, reward in walk(env, 0)
    ]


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
    """A Group in a loky process, which is safe beside threads and CUDA and needs no `__main__` guard.

    Calls go down a pipe, not through loky's executor: that replaces a worker whose memory grows, which would
    lose its episodes, and its threads would wait for the GIL at every step.
    """

    def __init__(self, pickled_factory: bytes) -> None:
        loky = get_context("loky")
        self.pipe, theirs = loky.Pipe()
        settings = {"OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
        self.process = loky.Process(target=_serve, args=(theirs,), env=settings)
        with theirs:
            self.process.start()
        self.pipe.send_bytes(pickled_factory)

    def send(self, *message: Any) -> None:
        self.pipe.send(message)

    def receive(self) -> Any:
        try:
            reply = self.pipe.recv()
        except EOFError:
            raise RuntimeError("its worker process died") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self.pipe.close()
        self.process.join(timeout=2)
        self.process.terminate()


def _serve(pipe: Connection) -> None:
    """A worker's life: call the Group's methods until the parent hangs up or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        factory = pipe.recv_bytes()
        with closing(Group(lambda: pickle.loads(factory)())) as group:
            while True:
                method, *arguments = pipe.recv()
                try:
                    reply = getattr(group, method)(*arguments)
                except Exception as error:  # Its own class may not survive pickling.
                    reply = RuntimeError(f"{type(error).__name__}: {error}")
                pipe.send(reply)
