"""Small worlds whose values are known, for the tests of the estimator and its assessment."""

import math
from dataclasses import replace

import torch
from torch.distributions import Categorical

import deep_minmax as dm
from deep_minmax.core.randomness import seeded
from scripts.calibration.worlds import World

LINEAR = dm.Minimax(critic="linear")
NETWORK = dm.Minimax(critic="network", imagined_share=0.0, steps=300, width=32, batch=128)
MODELLED = dm.Minimax(steps=200, width=32, batch=128)


def constant(action):
    """A whole number is a discrete action."""
    return lambda obs: torch.full((len(obs),) if isinstance(action, int) else (len(obs), 1), action)


def coin(chance):
    return Categorical(torch.stack([1 - chance, chance], -1), validate_args=False)


def fair_coin(obs):
    return coin(torch.full((len(obs),), 0.5))


def uniform(low=-1.0, high=1.0):
    return lambda obs: low + (high - low) * torch.rand(len(obs), 1)


def by_chance(state, chance):
    return torch.rand(len(state)) < chance


def glide(noise=0.0, end_chance=0.0, level=1.0, **changes):
    """s′ = s/2 + a + noise, which pays level + s′. The policy always pushes by a half."""

    def step(state, action):
        after = state / 2 + action + noise * torch.randn_like(state)
        return after, level + after[:, 0], by_chance(state, end_chance)

    return replace(
        World(lambda n: torch.rand(n, 1) - 0.5, step, uniform(), constant(0.5), 0.9, 25), **changes
    )


def ladder(end_chance=0.0, level=1.0, **changes):
    """A table of five rungs, where each pays more. Action 1 mostly climbs, and action 0 mostly descends."""

    def step(state, action):
        climbs = (action == 1) ^ by_chance(state, 0.15)
        after = (state + 2 * climbs[:, None] - 1).clamp(0, 4)
        return after, level + after[:, 0] / 4 + 0.1 * torch.randn(len(state)), by_chance(state, end_chance)

    return replace(
        World(lambda n: torch.randint(3, (n, 1)).float(), step, fair_coin, constant(1), 0.9, 25), **changes
    )


def fatal(world, is_fatal):
    """The episode ends there, with no reward."""

    def step(state, action):
        (after, reward, ended), dies = world.step(state, action), is_fatal(state, action)
        return after, reward * ~dies, ended | dies

    return replace(world, step=step)


def one_pair_of_a_table(is_logged):
    world = fatal(ladder(), lambda state, action: (state[:, 0] == 3) & (action == 1))
    return replace(world, logger=lambda state: coin(torch.where(state[:, 0] == 3, 0.5 * is_logged, 0.5)))


def corner_among_idle_columns(is_logged):
    """One step in eight is there, which a mean over the path would hide, and chances add up."""

    def step(state, action):
        return torch.randn_like(state), 1 + 0.3 * action, by_chance(state, 0)

    def logger(state):
        return coin(torch.where(state[:, 3] > 1.15, 0.5 * is_logged, 0.5))

    world = World(lambda n: torch.randn(n, 10), step, logger, constant(1), 0.85, 15)
    return fatal(world, lambda state, action: (state[:, 3] > 1.15) & (action == 1))


def cliff_in_the_actions(is_logged, noise=0.3):
    world = glide(noise, gamma=0.8, logger=uniform(-1, 1 if is_logged else 0.1))

    def step(state, action):
        after, reward, ended = world.step(state, action)
        return after, reward - 2 * (action[:, 0] - 0.1).clamp(0, 0.2) / 0.2, ended

    return replace(world, step=step)


def cliff_in_a_model(is_logged):
    return cliff_in_the_actions(is_logged, noise=0.0)


def drift_past_the_time_limit(is_logged):
    def step(state, action):
        age = state[:, 0] + 0.1 * (0.5 + torch.rand(len(state)))
        return torch.stack([age, torch.randn(len(state))], 1), 1 + 0.3 * action + 0.1 * state[:, 1], age > 1

    def start(n):
        return torch.stack([0.1 * torch.rand(n), torch.randn(n)], 1)

    return World(start, step, fair_coin, constant(1), 0.93, 30 if is_logged else 5)


def log_of(world, rows=3000, seed=0):
    with seeded(seed):
        return world.log(rows)


def value_of(world):
    """Its standard error is well under 1% of the spread of a return."""
    with seeded(0):
        return world.truth(
            20_000 * max(round(world.mean_length(world.policy, world.steps_that_count)), 8)
        ).value


def evaluated(world, settings=None, rows=3000, seed=0, **options):
    """The result on a fresh log, with the one policy named "policy"."""
    options = {
        "gamma": world.gamma,
        "horizon": world.horizon,
        "estimators": [settings or "minimax"],
    } | options
    return dm.evaluate(log_of(world, rows, seed), {"policy": world.policy}, **{"device": "cpu"} | options)


def critic_of(estimate):
    """Tables and linear critics are solved, so they have no training curve."""
    if "model_error" in estimate.diagnostics:
        return "model"
    return "network" if "game_value" in estimate.curves else "solved"


def half_width(estimate):
    return (estimate.high - estimate.low) / 2


def holds(estimate, truth):
    """With a little room, as an honest 95% interval on one seeded log may just miss."""
    room = 0.3 * math.hypot(estimate.margins["sampling"], estimate.margins["fitting"])
    return estimate.low - room <= truth <= estimate.high + room
