"""The accuracy suite: logs, policies and true values, built on first use and cached.

python -m scripts.benchmark.tasks --agents DIR --datasets DIR [--logs] [--truth] [--workers N] [TASK ...]
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from deep_minmax.core.errors import InputError
from deep_minmax.core.files import write_atomically
from deep_minmax.core.randomness import derive_seed
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import bind
from deep_minmax.policies.load import load_policy
from deep_minmax.policies.noise import with_noise
from deep_minmax.results.result import Measured
from deep_minmax.simulation.collection import collect
from deep_minmax.simulation.environments import episode_seed, opened, reset_rows
from deep_minmax.simulation.finite import FiniteMDP
from deep_minmax.simulation.rollouts import rollout
from scripts.benchmark import controllers
from scripts.benchmark.checkpoints import ALPHAS, checkpoints

GAMMA = 0.99
CACHE = Path(".cache/benchmark")
SUBSET = ("a2c 0", "ars 0", "ppo 0.4", "sac 0", "tqc 0.4", "trpo 0")
STARTS_SEED = 0
Agents = Callable[[Path], Mapping[str, Any]]


def _zoo(env: str, folder: Path) -> dict[str, Any]:
    paths = sorted(folder.glob(f"sb3/*/{env}_1/{env}.zip"))
    if not paths:
        raise InputError(
            f"{folder} has no sb3/ALGORITHM/{env}_1/{env}.zip. Give the folder of public agents."
        )
    return {path.parents[1].name: load_policy(path) for path in paths}


def _dope(body: str, folder: Path) -> dict[str, Any]:
    return {f"dope {i}": load_policy(folder / "dope" / body / f"{body}_online_{i}.pkl") for i in range(11)}


def _lake_planners(_: Path) -> dict[str, Any]:
    lake = FiniteMDP.from_env("FrozenLake-v1")
    return {"patient": lake.optimal_policy(GAMMA), "hasty": lake.optimal_policy(0.5)}


@dataclass(frozen=True)
class Recipe:
    """How one task is built."""

    group: str
    env: str
    agents: Agents
    steps: int = 100_000
    log_noise: tuple[float, ...] = (0.15, 0.3, 0.6)
    policy_noise: tuple[float, ...] | None = (0, 0.4)  # None: the agents as they are.
    logging_policy: str | None = None  # None: every agent.
    log_file: str | None = None  # Someone else's log, in place of a collected one.
    time_limit: int | None = None  # For the log, in place of the environment's own.
    subset: tuple[str, ...] | None = None
    # Where the return depends much on the start, the estimator and the rollouts share this many starts.
    shared_starts: int | None = None
    episodes: int = 200
    noisy_episodes: int | None = None  # For policies with noise, where they need more.
    exact: bool = False
    truth_of: str | None = None  # The task with the same policies and starts.
    log_of: str | None = None  # The task with the same log.
    is_offline: bool = False  # The policies are checkpoints that were trained on the log.
    gamma: float = GAMMA
    horizon: int | None = None


_PENDULUM = Recipe(
    "covered",
    "Pendulum-v1",
    partial(_zoo, "Pendulum-v1"),
    shared_starts=200,
    episodes=400,
    noisy_episodes=800,
)
_CARTPOLE = Recipe(
    "covered",
    "CartPole-v1",
    partial(_zoo, "CartPole-v1"),
    log_noise=(0.3, 0.5, 0.7),
    policy_noise=(0, 0.6),
    noisy_episodes=4000,
)
_SHIFTED = partial(Recipe, "shifted", steps=300_000, log_noise=(0,), policy_noise=None)
TASKS = {
    "hopper": Recipe("covered", "Hopper-v5", partial(_zoo, "Hopper-v3"), 500_000, subset=SUBSET),
    "halfcheetah": Recipe(
        "covered", "HalfCheetah-v5", partial(_zoo, "HalfCheetah-v3"), 500_000, subset=SUBSET
    ),
    "pendulum": _PENDULUM,
    "cartpole": _CARTPOLE,
    "d3rlpy_pendulum": replace(
        _PENDULUM, group="others' logs", log_file="pendulum_random_v1.1.0.h5", truth_of="pendulum"
    ),
    "d3rlpy_cartpole": replace(
        _CARTPOLE, group="others' logs", log_file="cartpole_v1.1.0.h5", truth_of="cartpole"
    ),
    "frozenlake": Recipe(
        "random transitions", "FrozenLake-v1", _lake_planners, 300_000, (0.1, 0.3), (0, 0.1, 0.3), exact=True
    ),
    "noisy_pendulum": replace(_PENDULUM, group="random transitions", env="NoisyPendulum-v0", episodes=800),
    "noisy_hopper": Recipe(
        "random transitions", "NoisyHopper-v0", partial(_zoo, "Hopper-v3"), 500_000, subset=SUBSET
    ),
    "shifted_hopper": _SHIFTED("Hopper-v5", partial(_dope, "hopper"), logging_policy="dope 3"),
    "shifted_halfcheetah": _SHIFTED("HalfCheetah-v5", partial(_dope, "halfcheetah"), logging_policy="dope 1"),
    # Covered tasks to keep out of tuning.
    "acrobot": Recipe(
        "unseen",
        "Acrobot-v1",
        lambda _: controllers.ACROBOT,
        100_000,
        (0.1, 0.3, 0.6),
        (0, 0.5),
        episodes=400,
    ),
    "mountain_car": Recipe(
        "unseen",
        "MountainCarContinuous-v0",
        lambda _: controllers.MOUNTAIN_CAR,
        shared_starts=200,
        episodes=800,
    ),
    "reacher": Recipe(
        "unseen",
        "Reacher-v5",
        lambda _: controllers.REACHER,
        200_000,
        (0.05, 0.1, 0.2),
        (0, 0.15),
        time_limit=200,
        shared_starts=100,
    ),
    "inverted_pendulum": Recipe(
        "unseen",
        "InvertedPendulum-v5",
        lambda _: controllers.INVERTED_PENDULUM,
        100_000,
        (0.05, 0.1, 0.2),
        (0, 0.15),
        episodes=100,
        noisy_episodes=1000,
    ),
    "swimmer": Recipe(
        "unseen", "Swimmer-v5", lambda _: controllers.SWIMMER, 200_000, shared_starts=100, episodes=100
    ),
    "trembling_pendulum": replace(
        _PENDULUM, group="unseen", env="TremblingPendulum-v0", policy_noise=(0,), episodes=800
    ),
}
_OFFLINE = {
    "hopper": replace(TASKS["shifted_hopper"], group="offline", log_of="shifted_hopper"),
    "halfcheetah": replace(TASKS["shifted_halfcheetah"], group="offline", log_of="shifted_halfcheetah"),
    "walker": Recipe(
        "offline, unseen",
        "Walker2d-v5",
        partial(_zoo, "Walker2d-v3"),
        300_000,
        (0.2,),
        logging_policy="trpo",
        log_of="walker",
    ),
}
for _body, _recipe in _OFFLINE.items():
    _subset = tuple(f"alpha {alpha:g} at 10000" for alpha in ALPHAS)
    TASKS[f"offline_{_body}"] = _recipe = replace(_recipe, is_offline=True, subset=_subset, episodes=100)
    TASKS[f"offline_{_body}_1000"] = replace(_recipe, gamma=1.0, horizon=1000)


@dataclass
class Task:
    """One task. Each part is built when first asked for, so true values need no log."""

    name: str
    recipe: Recipe
    agents: Path
    datasets: Path
    cache: Path
    workers: int | None = None

    @property
    def group(self) -> str:
        return self.recipe.group

    @property
    def subset(self) -> list[str] | None:
        return None if self.recipe.subset is None else list(self.recipe.subset)

    @property
    def logging_policy(self) -> str | None:
        return self.recipe.logging_policy

    @cached_property
    def _spaces(self) -> dict[str, Any]:
        with opened(self.recipe.env) as env:
            return {"observation_space": env.observation_space, "action_space": env.action_space}

    @cached_property
    def _agents(self) -> Mapping[str, Any]:
        return self.recipe.agents(self.agents)

    @cached_property
    def policies(self) -> dict[str, Any]:
        if self.recipe.is_offline:
            return checkpoints(self.data, self.cache / "checkpoints" / f"{self.recipe.log_of}.safetensors")
        if self.recipe.policy_noise is None:
            return dict(self._agents)
        return {
            f"{name} {noise:g}": with_noise(agent, noise, self._spaces["action_space"]) if noise else agent
            for name, agent in self._agents.items()
            for noise in self.recipe.policy_noise
        }

    def log(self) -> Path:
        """Where the log is, collecting it if need be."""
        recipe, owner = self.recipe, self.recipe.log_of or self.name
        path = self.cache / "logs" / f"{owner}-v0"
        if recipe.log_file:
            return self.datasets / recipe.log_file
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{owner}.lock")):
            if not path.exists():
                collect(
                    {"id": recipe.env, "max_episode_steps": recipe.time_limit},
                    {name: a for name, a in self._agents.items() if recipe.logging_policy in (None, name)},
                    steps=recipe.steps,
                    noise=recipe.log_noise,
                    out=path,
                    seed=derive_seed(owner),
                    workers=self.workers,
                )
        return path

    @cached_property
    def data(self) -> Transitions:
        return load_dataset(self.log(), **(self._spaces if self.recipe.log_file else {}))

    @cached_property
    def starts(self) -> Array:
        """The flat rows that an estimator should start from."""
        shared = self.recipe.shared_starts
        return reset_rows(self.recipe.env, shared, STARTS_SEED) if shared else self.data.starts

    def truth(self) -> dict[str, Measured]:
        """Each policy's true value."""
        return {name: self.true_value(name) for name in self.policies}

    def true_value(self, policy: str) -> Measured:
        path = (
            self.cache / "truths" / (self.recipe.truth_of or self.name) / f"{policy.replace(' ', '_')}.json"
        )
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(asdict(self._measure(policy))).encode())
        return Measured(**json.loads(path.read_bytes()))

    def _measure(self, name: str) -> Measured:
        recipe, policy = self.recipe, self.policies[name]
        if recipe.exact:
            mdp = FiniteMDP.from_env(recipe.env)
            states = np.arange(mdp.n_states)[:, None]
            table = bind(policy, *self._spaces.values(), states).probabilities(states)
            return Measured(mdp.value(np.asarray(table), GAMMA), 0.0, 0)
        shared = recipe.shared_starts
        return rollout(
            recipe.env,
            policy,
            gamma=recipe.gamma,
            horizon=recipe.horizon,
            episodes=recipe.episodes if name.endswith(" 0") else recipe.noisy_episodes or recipe.episodes,
            seed=derive_seed("truth", name),
            starts=self.starts if shared else None,
            reset_seeds=[episode_seed(STARTS_SEED, index) for index in range(shared)] if shared else None,
            workers=self.workers,
        )


def load_task(
    name: str, agents: str | Path, datasets: str | Path, cache: str | Path = CACHE, workers: int | None = None
) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    return Task(name, TASKS[name], Path(agents), Path(datasets), Path(cache), workers)


def _build(load: Callable[[str], Task], job: tuple[str, str | None]) -> str:
    name, policy = job
    if policy is None:
        return f"{name}: {load(name).log()}"
    truth = load(name).true_value(policy)
    return f"{name}, {policy}: {truth.value:.4g} ± {truth.standard_error:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Build and cache the accuracy suite's logs and true values.")
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"any of {', '.join(TASKS)}")
    parser.add_argument("--agents", type=Path, required=True, help="the folder with sb3/ and dope/")
    parser.add_argument("--datasets", type=Path, required=True, help="the folder with d3rlpy's logs")
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--logs", action="store_true", help="only the logs")
    parser.add_argument("--truth", action="store_true", help="only the true values")
    parser.add_argument(
        "--workers", type=int, default=1, help="processes, each on one log or policy at a time"
    )
    args = parser.parse_args()
    load = partial(load_task, agents=args.agents, datasets=args.datasets, cache=args.cache, workers=1)
    try:
        jobs: list[tuple[str, str | None]] = []
        if args.logs or not args.truth:
            jobs += [(name, None) for name in args.tasks]
        if args.truth or not args.logs:
            jobs += [(name, policy) for name in args.tasks for policy in load(name).policies]
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            for line in (pool.map if args.workers > 1 else map)(partial(_build, load), jobs):
                print(line, flush=True)
    except InputError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
