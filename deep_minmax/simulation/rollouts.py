"""Monte Carlo values: the reference that estimates are compared with."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from deep_minmax.core import defaults
from deep_minmax.core.errors import InputError
from deep_minmax.core.progress import Observer
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.rows import observation_rows
from deep_minmax.data.spaces import Array, Space, categories, width
from deep_minmax.results.result import Measured
from deep_minmax.simulation.environments import (
    EnvSource,
    as_rows,
    blaming_environment,
    check_count,
    episode_seed,
)
from deep_minmax.simulation.episodes import PILOT_EPISODES, Simulator, simulating
from deep_minmax.simulation.placing import observe, place
from deep_minmax.simulation.stepping import Start, stack

NEGLIGIBLE_WEIGHT = 1e-4  # The share of the discount's total weight that an infinite horizon leaves out.
LONGEST_EPISODE = 20_000  # Steps, where neither a discount nor a horizon ends the return.
SAME_OBSERVATION = 1e-5  # Allows for logs stored as float32.


class CannotStartThere(InputError):
    """The environment can't be put in the requested start states."""


def rollout(
    env: EnvSource,
    policy: Any,
    *,
    gamma: float = defaults.GAMMA,
    episodes: int = defaults.ROLLOUT_EPISODES,
    seed: int = 0,
    horizon: int | None = None,
    starts: Array | None = None,
    reset_seeds: Sequence[int] | None = None,
    workers: int | None = None,
    observers: Iterable[Observer] = (),
) -> Measured:
    """The policy's mean discounted return, over `horizon` steps or else for ever. Time limits don't stop it.

    Episodes begin at the environment's resets, or at the flat rows `starts`, which all count equally.
    `reset_seeds` may give the seed that first produced each row. `workers` never changes the result.
    """
    check_count("episodes", episodes)
    limit, observers = steps_needed(gamma, horizon), tuple(observers)
    with simulating(env, derive_seed("rollout", int(seed)), workers) as simulator:
        bound = simulator.bind(policy)
        plan = [Start(episode_seed(seed, episode)) for episode in range(episodes)]
        if starts is not None:
            starts = checked_starts(starts, simulator.env.observation_space, reset_seeds)
            order = np.random.default_rng(derive_seed("starts", int(seed))).permutation(len(starts))
            plan = [
                start_at(simulator, starts[row], start, None if reset_seeds is None else reset_seeds[row])
                for start, row in zip(plan, np.resize(order, episodes).tolist(), strict=True)
            ]
        returns, done, steps, reported = np.zeros(episodes), 0, 0, -1
        while done < episodes:
            left = episodes - done
            size = math.ceil(left / math.ceil(left / simulator.wave_size))
            size = size if done else min(size, PILOT_EPISODES)
            for step in simulator.play(bound, plan[done : done + size], limit, past_truncation=True):
                returns[done + step.episodes] += gamma**step.time * step.reward
                steps += len(step.reward)
                finished = done + size - math.ceil(len(step.reward) * (1 - step.time / limit))
                for observer in observers if finished > reported else ():
                    observer.progress("Rollouts", finished, episodes)
                reported = finished
            if gamma == 1 and horizon is None and not step.terminated.all():
                raise InputError(
                    f"An episode had not ended after {limit:,} steps, so with gamma=1 its return may have "
                    "no limit. A time limit doesn't end it. Give a horizon, or a gamma below 1."
                )
            done += size
            simulator.expect(steps / done * (episodes - done))
    for observer in observers:
        observer.progress("Rollouts", episodes, episodes)
    return _average(returns, None if starts is None else len(starts))


def steps_needed(gamma: float, horizon: int | None) -> int:
    """The horizon, or the step that leaves a negligible discount weight, or by which episodes must end."""
    if not isinstance(gamma, Real) or not 0 <= gamma <= 1:
        raise InputError(f"gamma is {gamma!r}. Give a number from 0 to 1.")
    if horizon is not None:
        check_count("horizon", horizon)
        return horizon
    if gamma == 1:
        return LONGEST_EPISODE
    return math.ceil(math.log(NEGLIGIBLE_WEIGHT) / math.log(gamma)) if gamma else 1


def checked_starts(starts: Any, space: Space, reset_seeds: Sequence[int] | None = None) -> Array:
    """One observation or a batch of them, as flat rows."""
    columns = width(space)
    try:
        if isinstance(starts, Mapping):
            starts = observation_rows(
                space, starts if _is_batch(starts, space) else stack(space, [starts]), "starts"
            )
        rows = np.atleast_2d(np.asarray(starts, dtype=np.float64))
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"starts must be an array of flat observations, [S, {columns}].") from error
    rows = rows.reshape(-1, 1) if columns == 1 and np.ndim(starts) == 1 else rows
    if rows.shape[1:] != (columns,) or not len(rows) or not np.isfinite(rows).all():
        raise InputError(f"starts has shape {rows.shape}. Give finite flat observations, [S, {columns}].")
    for column, first, count in categories(space):
        if not np.isin(rows[:, column], np.arange(first, first + count)).all():
            raise InputError(
                f"Column {column} of starts must hold whole numbers from {first} to {first + count - 1}."
            )
    if reset_seeds is not None and len(reset_seeds) != len(rows):
        raise InputError(f"There are {len(reset_seeds)} reset_seeds for {len(rows)} starts. Give one each.")
    return rows


def _is_batch(obs: Any, space: Any) -> bool:
    while isinstance(obs, Mapping):
        obs, space = obs[key := next(iter(obs))], space[key]
    return np.ndim(obs) > len(space.shape)


def start_at(simulator: Simulator, row: Array, fresh: Start, logged_seed: int | None) -> Start:
    """A way to begin at `row`. It is tried on `simulator.env`, and checked against the observation."""
    env = simulator.env

    def begin(start: Start) -> Array:
        with seeded(start.seed) if simulator.uses_global_randomness else nullcontext():
            return as_rows(env.observation_space, [start.begin(env)]).ravel()

    def same(seen: Any, wanted: Array) -> bool:
        return np.size(seen) == len(wanted) and np.allclose(seen, wanted, SAME_OBSERVATION, SAME_OBSERVATION)

    with blaming_environment("to reset"):
        if same(usual := begin(fresh), row):
            return fresh
        # The state can be set only if no wrapper stands between it and the observation.
        settable = (inner := observe(env)) is not None and same(inner, usual)
        # With the logged seed alone, every episode from this row would meet the same random transitions.
        ways = [] if logged_seed is None else [Start(int(logged_seed), noise_seed=fresh.seed)]
        ways += [Start(fresh.seed, place=partial(place, row))] if settable else []
        for start in ways:
            if same(begin(start), row):
                return start
    raise CannotStartThere(
        f"The environment can't be started at {np.array2string(row, precision=3, threshold=8)}: no known "
        "seed resets it there, and its state can't be set to that observation. "
        'Start from its own resets instead (starts="env" when evaluating).'
    )


def _average(returns: Array, n_starts: int | None) -> Measured:
    """Episode i began at start i mod `n_starts`."""
    episodes = len(returns)
    strata = min(n_starts or episodes, episodes)
    start = np.arange(episodes) % strata
    counts = np.bincount(start)
    means = np.bincount(start, returns) / counts
    if counts.min() > 1:  # Every start was repeated, so the differences between starts are not error.
        variances = np.bincount(start, (returns - means[start]) ** 2) / (counts - 1)
    else:
        variances = np.full(strata, returns.var(ddof=1) if episodes > 1 else math.nan)
    return Measured(float(means.mean()), float(np.sqrt((variances / counts).sum()) / strata), episodes)
