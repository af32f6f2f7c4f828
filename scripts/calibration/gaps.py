"""Surprises planted in a world. Each comes as twins: a log that never meets it, and a log that does."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical

from scripts.calibration.worlds import Outcome, Policy, Steps, World

Test = Callable[[Tensor], Tensor]


class Twins(NamedTuple):
    covered: World
    with_gap: World


def untried_action(world: World) -> Twins:
    """A discrete action that the policy takes in some region, and the log never does."""
    visited = _visited(world)
    region = _region(visited.observations, _share(0.03, 0.4))
    inside = visited.actions[region(visited.observations)]
    untried = int(inside.mode().values) if len(inside) else 0

    def logger(state: Tensor) -> Categorical:
        chances = world.logger(state).probs.clone()
        chances[region(state), untried] = 0
        return Categorical(chances)

    covered = _with_surprise(world, lambda state, action: region(state) & (action == untried))
    return Twins(covered, replace(covered, logger=logger))


def untried_range(world: World) -> Twins:
    """One control has a cliff, in some region or everywhere, and the log turns back a little before it."""
    visited = _visited(world)
    region = _region(visited.observations, random.choice([1.0, _share(0.2, 0.6)]))
    control, side = random.randrange(visited.actions.shape[1]), random.choice([-1, 1])
    pushes = side * visited.actions[region(visited.observations), control]
    cliff = float(pushes.quantile(1 - _share(0.08, 0.5)))
    edge = cliff - random.uniform(0.05, 0.3)

    def logger(state: Tensor) -> Tensor:
        action = world.logger(state)
        action[:, control] -= 2 * side * (side * action[:, control] - edge).clamp(min=0) * region(state)
        return action

    covered = _with_surprise(world, lambda state, action: region(state) & (side * action[:, control] > cliff))
    return Twins(covered, replace(covered, logger=logger))


def drift(world: World) -> Twins:
    """A further column creeps toward 1, and matters only past a point that the time limit comes before."""
    onset = max(math.log(random.uniform(0.25, 0.55), world.gamma), 6)  # In steps.
    point = random.uniform(0.4, 0.7)
    rate = 1 - (1 - point) ** (1 / onset)

    def step(state: Tensor, action: Tensor) -> Outcome:
        after, reward, ended = world.step(state[:, :-1], action)
        wear = state[:, -1:]
        wear = wear + rate * (1 - wear) * (0.8 + 0.4 * torch.rand_like(wear))
        return torch.cat([after, wear], 1), reward, ended

    def unaware(policy: Policy) -> Policy:
        return lambda state: policy(state[:, :-1])

    wearing = replace(
        world,
        start=lambda n: torch.cat([world.start(n), 0.05 * torch.rand(n, 1)], 1),
        step=step,
        logger=unaware(world.logger),
        policy=unaware(world.policy),
        time_limit=round(max(5 / (1 - world.gamma), 3 * onset)),
    )
    covered = _with_surprise(wearing, lambda state, _: state[:, -1] > point)
    return Twins(covered, replace(covered, time_limit=round(random.uniform(0.5, 0.8) * onset)))


def possible_in(world: World) -> list[Callable[[World], Twins]]:
    """Drift needs episodes that go on, and states that aren't a table's."""
    rows = world.sample(world.logger, 50, world.time_limit)
    gaps = [untried_range if rows.actions.is_floating_point() else untried_action]
    can_drift = world.gamma < 1 and world.horizon is None and bool(rows.observations.frac().any())
    return [*gaps, drift] if can_drift else gaps


def _with_surprise(world: World, happens: Callable[[Tensor, Tensor], Tensor]) -> World:
    """It pays a reward that is extreme but not unheard of, so the default `return_range` stays true."""
    rows = world.sample(world.logger, 500, world.time_limit)
    level, ends = random.choice([(0.02, False), (0.02, True), (0.02, True), (0.98, False)])
    paid = float(rows.rewards[~rows.terminals | ends | rows.terminals.all()].quantile(level))

    def step(state: Tensor, action: Tensor) -> Outcome:
        met = happens(state[:, world.hidden :], action)
        after, reward, ended = world.step(state, action)
        return after, reward.masked_fill(met, paid), ended | (met & ends)

    return replace(world, step=step, surprise=happens)


def _visited(world: World) -> Steps:
    return world.sample(world.policy, 2000 // min(world.time_limit, 8), world.time_limit)


def _share(least: float, most: float) -> float:
    return least * (most / least) ** random.random()


def _region(states: Tensor, share: float) -> Test:
    """A half-space, slab, ball or box in up to three columns, which holds this share of the states."""
    columns = torch.randperm(states.shape[1])[: random.randint(1, 3)]
    centre, spread = random.choice(states)[columns], states[:, columns].std(0) + 1e-6
    normal = torch.randn(len(columns))
    shape = random.choice(
        [
            lambda x: x @ normal,
            lambda x: (x @ normal).abs(),
            lambda x: x.norm(dim=1),
            lambda x: x.abs().amax(1),
        ]
    )

    def distance(state: Tensor) -> Tensor:
        return shape((state[:, columns] - centre) / spread)

    radius = float(distance(states).quantile(share)) + 1e-4 if share < 1 else math.inf
    return lambda state: distance(state) <= radius
