"""Turning what the user names, or what a log says, into environments."""

import inspect
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.spaces import Array, Space, flatten
from deep_minmax.data.transitions import Transitions
from deep_minmax.simulation.stepping import Env, build, layers, make_registered, stack, trace

# A registered id, {"id": ..., **kwargs}, a function that makes an environment, or an environment.
EnvSource = str | Mapping[str, Any] | Callable[[], Env] | Env

PASSIVE_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering")


class NoSimulator(InputError):
    """The log's own environment is unknown, not installed, or not safe to build unasked."""


@contextmanager
def blaming_environment(doing: str, advice: str = "") -> Iterator[None]:
    """Report whatever the user's environment raises as bad input."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if "mujoco" in str(error).lower() and isinstance(error, gym.error.DependencyNotInstalled):
            advice = 'In a clone of this project, run pip install ".[mujoco]".'
        cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
        raise InputError(f"The environment failed {doing} ({cause}). {advice}".strip()) from error


def _registered(name: str) -> EnvSpec | None:
    if name not in gym.registry:
        with suppress(ImportError):  # It registers D4RL's doors, mazes and kitchen on being imported.
            import_module("gymnasium_robotics")
    return gym.registry.get(name)


def factory_for(env: EnvSource) -> Callable[[], Env] | Env:
    """A function that makes independent environments, or the user's own where it can't be copied."""
    if isinstance(env, str):
        env = {"id": env}
    if isinstance(env, Mapping):
        if not isinstance(env.get("id"), str):
            raise InputError('An environment with arguments needs its id: {"id": "Pendulum-v1", "g": 9.8}.')
        kwargs = {key: value for key, value in env.items() if key != "id"}
        # Workers lack the registrations made in this process, so they get the spec itself.
        return partial(make_registered, _registered(env["id"]) or env["id"], kwargs)
    if callable(env) and not isinstance(env, gym.Env):
        first, second = env(), build(env)
        if not isinstance(first, gym.Env):
            raise InputError(f"The env function returned {type(first).__name__}. Return a gymnasium.Env.")
        if first.unwrapped is not second.unwrapped:
            first.close()
            second.close()
            return env
        env = first
    if not isinstance(env, gym.Env):
        raise InputError(
            f"env is {type(env).__name__}. Give a Gymnasium id, a single gymnasium.Env, "
            "or a function that makes one."
        )
    with suppress(Exception):
        pickled = io.BytesIO()
        _StatePickler(pickled).dump(env)
        copy = partial(pickle.loads, pickled.getvalue())
        with seeded(0):
            expected = trace(copy())
        with seeded(0):
            if trace(env) == expected:
                return copy
    return env


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """EzPickle rebuilds from constructor arguments, which would lose whatever the user changed since."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, gym.utils.EzPickle):
            return object.__new__, (type(obj),), vars(obj), None, None, _restore
        return super().reducer_override(obj)


def _restore(obj: Any, state: dict[str, Any]) -> None:
    vars(obj).update(state)


@contextmanager
def opened(env: EnvSource) -> Iterator[Env]:
    """One environment, closed afterwards unless it is the user's own."""
    with blaming_environment("to start"):
        make = factory_for(env)
        instance = make if isinstance(make, gym.Env) else build(make)
    try:
        yield instance
    finally:
        if instance is not make:
            instance.close()


def as_rows(space: Space, observations: list[Any]) -> Array:
    """Single observations as flat rows."""
    return flatten(space, stack(space, observations))


def episode_seed(seed: int, episode: int) -> int:
    """Hashed, because with seed + episode, adjacent seeds would share all starts but one."""
    return derive_seed("episode", int(seed), episode)


def check_count(name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"{name} is {count!r}. Give a whole number, at least 1.")


def reset_rows(env: EnvSource, episodes: int, seed: int = 0) -> Array:
    """The starts of `rollout(env, ..., episodes=episodes, seed=seed)`, as flat rows."""
    check_count("episodes", episodes)
    with opened(env) as instance, blaming_environment("to reset"):
        rows = []
        for episode in range(episodes):
            with seeded(episode_seed(seed, episode)):
                observation, _ = instance.reset(seed=episode_seed(seed, episode))
            rows.append(as_rows(instance.observation_space, [observation]))
        return np.concatenate(rows)


def simulator_for(data: Transitions, env: EnvSource | None = None) -> EnvSource:
    """The user's `env`, or else the log's own, once its spaces are known to match the log's."""
    if env is not None:
        _check_spaces(data, env)
        return env
    try:
        own = named_by(data.origin.env_spec)
        _check_spaces(data, own)
    except InputError as error:
        raise NoSimulator(f"{error} To roll out, name an environment with env=.") from error
    return own


def step_limit(data: Transitions | None, env: EnvSource | None = None) -> int | None:
    """The steps in an episode of the user's `env`, or else of the log's own. None if nothing says."""
    if env is not None:
        with opened(env) as instance:
            limits = (each._max_episode_steps for each in layers(instance) if isinstance(each, TimeLimit))
            return min(limits, default=None)
    if data is None or not (spec := data.origin.env_spec):
        return None
    key = "max_episode_steps"
    limit = spec.get(key) or getattr(_registered(str(spec.get("id"))), key, None)
    return limit if isinstance(limit, int) and limit > 0 else None


def named_by(spec: dict[str, Any] | None) -> dict[str, Any]:
    """The environment in a log's metadata. Only its id and plain settings are used, never its code paths."""
    if not isinstance(spec, dict) or not isinstance(name := spec.get("id"), str):
        raise InputError("The log names no environment.")
    if (registered := _registered(name)) is None:
        raise InputError(
            f"The log's environment {name!r} is not registered with Gymnasium: "
            "install and import the package that provides it, such as gymnasium-robotics."
        )
    logged, installed = spec.get("entry_point"), registered.entry_point
    if logged and isinstance(installed, str) and str(logged).split(":")[-1] != installed.split(":")[-1]:
        raise InputError(f"The log was made by {logged!r}, which is not what {name!r} names here.")
    kwargs, wrappers = spec.get("kwargs") or {}, spec.get("additional_wrappers") or []
    if not isinstance(kwargs, dict) or not isinstance(wrappers, list | tuple):
        raise InputError("The log's description of its environment is damaged.")
    for wrapper in wrappers:
        wrapper_name = wrapper.get("name") if isinstance(wrapper, dict) else wrapper
        if wrapper_name not in (*PASSIVE_WRAPPERS, *(own.name for own in registered.additional_wrappers)):
            raise InputError(
                f"The log was made through the wrapper {wrapper_name!r}, which isn't run unasked."
            )
    kwargs = {key: value for key, value in kwargs.items() if key != "render_mode"}
    # Toy-text environments and mazes take their maps as text. Elsewhere, text may name a file or a module.
    is_toy = str(installed).startswith("gymnasium.envs.toy_text.")
    is_maze = str(installed).startswith("gymnasium_robotics.envs.maze.")
    for key, value in kwargs.items():
        is_map = is_toy or (is_maze and key == "maze_map")
        if key == "id" or not (is_map or _is_numeric(value) or value == _default(registered, key)):
            raise InputError(f"The log sets {key!r} to {value!r:.80}, which could name a file or code.")
    return {"id": name, **kwargs}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_numeric, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float)


def _default(spec: EnvSpec, key: str) -> Any:
    if key in spec.kwargs:
        return spec.kwargs[key]
    with blaming_environment("to start"):
        creator = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
        return getattr(inspect.signature(creator).parameters.get(key), "default", None)


def _check_spaces(data: Transitions, env: EnvSource) -> None:
    with opened(env) as instance:
        observations, actions = instance.observation_space, instance.action_space
    same_actions = _layout(actions) == _layout(data.action_space)
    if same_actions and isinstance(actions, gym.spaces.Box) and isinstance(data.action_space, gym.spaces.Box):
        logged = np.array([data.action_space.low, data.action_space.high])
        same_actions = bool((np.isinf(logged) | np.isclose(logged, [actions.low, actions.high])).all())
    fix = "Use the environment that made the log, or load the log with that environment's spaces."
    if _layout(observations) != _layout(data.observation_space):
        raise InputError(
            f"The environment's observations are {observations}, but the log's are {data.observation_space}. "
            + fix
        )
    if not same_actions:
        raise InputError(
            f"The environment's actions are {actions}, but the log's are {data.action_space}. {fix}"
        )


def _layout(space: Space) -> Any:
    """A space without its bounds and precision, which many logs don't record."""
    if isinstance(space, gym.spaces.Dict):
        return [(key, _layout(child)) for key, child in space.items()]
    if isinstance(space, gym.spaces.Tuple):
        return [_layout(child) for child in space]
    if isinstance(space, gym.spaces.Discrete):
        return range(space.start, space.start + space.n)
    return space.shape
