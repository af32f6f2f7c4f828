"""Playing episodes side by side, for rollouts and for the collector.

The policy always runs here, on all live episodes at once; workers only step environments. So a policy is
never pickled, and the number of workers can't change a result.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from joblib import cpu_count

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import Array, flatten, leaves
from deep_minmax.policies.bound import BoundPolicy, bind, blaming, generator_states
from deep_minmax.simulation.environments import (
    EnvSource,
    blaming_environment,
    check_count,
    factory_for,
)
from deep_minmax.simulation.stepping import Group, Start, Worker, stack, walk

PILOT_EPISODES = 2  # Played first and timed, to learn whether workers would pay.
WAVE_EPISODES = 128  # More would save little on the policy, and each environment costs time and memory.
WORKER_START_SECONDS = 0.75


class Step(NamedTuple):
    """One step of every episode that is still going."""

    time: int
    episodes: Array  # [B] positions in the wave.
    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    truncated: Array


class Simulator:
    """Copies of one environment, spread over this process and its workers."""

    def __init__(self, source: EnvSource, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._workers: list[Worker] = []
        self._seconds, self._steps = 0.0, 0
        with blaming_environment("to start"):
            make = factory_for(source)
            borrowed = isinstance(make, gym.Env)
            self._group = Group((lambda: make) if isinstance(make, gym.Env) else make)
            cleanup.callback(self._group.close, borrowed)
            self.env = self._group.env(0)
            self.action_space = self._checked_action_space()
            before = generator_states()
            self._trace = self._group.trace()
            has_memory = self._group.trace() != self._trace
            self.sample_rows = self._rows([self._group.reset([0], [Start(seed)]) for seed in range(32)])
        self.uses_global_randomness = before != generator_states()
        self.may_start_workers = not (borrowed or has_memory or self.uses_global_randomness)
        self.wave_size = 1 if borrowed else WAVE_EPISODES
        self.time_limit = min(self._group.time_limits.values(), default=None)

    def _checked_action_space(self) -> gym.spaces.Box | gym.spaces.Discrete:
        actions, observations = self.env.action_space, self.env.observation_space
        if not isinstance(actions, gym.spaces.Box | gym.spaces.Discrete):
            raise InputError(f"The environment's actions are {actions}. Wrap it to take a Box or Discrete.")
        if any(leaf.shape is None for leaf in leaves(observations)):
            raise InputError(f"The environment's observations are {observations}. Wrap it to give arrays.")
        return actions

    def bind(self, policy: Any, name: str = "policy") -> BoundPolicy:
        bound = bind(policy, self.env.observation_space, self.action_space, self.sample_rows, name=name)
        if bound is not policy and (doubt := getattr(bound.source.policy, "doubt", None)):
            with blaming(name):
                doubt.check_raw(self.env.observation_space, self._random_observations())
        return bound

    def _random_observations(self) -> Array:
        """Observations of short random episodes, which stand in for a log."""
        with blaming_environment("under random actions"), seeded(0):
            seen = [obs for seed in range(32) for obs, _ in walk(self.env, seed)]
        return self._rows([stack(self.env.observation_space, seen)])

    def expect(self, steps: float) -> None:
        """Start as many workers as this many more steps would repay."""
        worth = int(steps * self._seconds / max(self._steps, 1) / WORKER_START_SECONDS / 2)
        if worth > 1:
            self.start_workers(min(worth, cpu_count()))

    def start_workers(self, processes: int) -> None:
        """Step on this many processes, counting this one, if workers can reproduce the environment."""
        may_start_workers, self.may_start_workers = self.may_start_workers, False
        if not may_start_workers or processes == 1:
            return
        try:
            factory = cloudpickle.dumps(self._group.make)
            workers = []
            for _ in range(min(processes, self.wave_size) - 1):
                workers.append(Worker(factory))
                self._cleanup.callback(workers[-1].close)
            for worker in workers:
                worker.send("trace")
            if all(worker.receive() == self._trace for worker in workers):
                self._workers = workers
        except Exception:  # The environment holds something that can't travel. It still runs here.
            return

    def _spread(self, method: str, slots: Array, arguments: Array) -> tuple[list[Any], Array]:
        """Call a Group method on each slot's owner. Gives the replies, and the order that sorts them."""
        owners = slots % (len(self._workers) + 1)
        here, *away = (np.flatnonzero(owners == owner) for owner in range(len(self._workers) + 1))
        busy = [(worker, share) for worker, share in zip(self._workers, away, strict=True) if len(share)]
        for worker, share in busy:
            worker.send(method, slots[share].tolist(), arguments[share])
        replies = [getattr(self._group, method)(slots[here].tolist(), arguments[here])] if len(here) else []
        replies += [worker.receive() for worker, _ in busy]
        return replies, np.argsort(np.concatenate([here, *away]))

    def _rows(self, batches: Sequence[Any]) -> Array:
        return np.concatenate([flatten(self.env.observation_space, batch) for batch in batches])

    def _reset(self, starts: Sequence[Start]) -> Array:
        with blaming_environment("to reset"):
            if not self.uses_global_randomness:
                batches, order = self._spread("reset", np.arange(len(starts)), np.fromiter(starts, object))
                return self._rows(batches)[order]
            batches = []
            for slot, start in enumerate(starts):
                with seeded(start.seed):
                    batches.append(self._group.reset([slot], [start]))
            return self._rows(batches)

    def play(
        self, policy: BoundPolicy, starts: Sequence[Start], limit: int, *, past_truncation: bool
    ) -> Iterator[Step]:
        """Play one wave of episodes, each for at most `limit` steps."""
        space = self.action_space
        obs, live, advice = self._reset(starts), np.arange(len(starts)), ""
        for step in range(limit):
            action = policy.act(obs).numpy()
            typed = action.reshape(len(live), *(space.shape or ())).astype(space.dtype)
            began = time.perf_counter()
            with blaming_environment(f"at step {step}", advice):
                replies, order = self._spread("step", live, typed)
                batches, outcomes = zip(*replies, strict=True)
                next_obs = self._rows(batches)[order]
            self._seconds += time.perf_counter() - began
            self._steps += len(live)
            reward, *flags = np.concatenate(outcomes)[order].T
            if not (np.isfinite(reward).all() and np.isfinite(next_obs).all()):
                raise InputError(f"The environment gave NaN or infinity at step {step}. Check its dynamics.")
            terminated, truncated = flags[0] != 0, flags[1] != 0
            yield Step(step, live, obs, typed, reward, next_obs, terminated, truncated)
            if not advice and (truncated & ~terminated).any():
                advice = f"If it can't go on past its own time limit, set horizon={step + 1}."
            going = ~terminated if past_truncation else ~(terminated | truncated)
            obs, live = next_obs[going], live[going]
            if not len(live):
                break


@contextmanager
def simulating(env: EnvSource, seed: int, workers: int | None) -> Iterator[Simulator]:
    """A Simulator under a seed. `workers` counts this process; None leaves the number to `expect`."""
    if workers is not None:
        check_count("workers", workers)
    with ExitStack() as cleanup:
        cleanup.enter_context(seeded(seed))
        # The batches are small, and PyTorch's idle threads spin on the cores that workers need.
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        simulator = Simulator(env, cleanup)
        if workers is not None:
            simulator.start_workers(workers)
        yield simulator
