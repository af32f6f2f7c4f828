"""What is made of paths that go past the logged range, and of walls that end episodes."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import deep_minmax as dm
from deep_minmax.fitting.paths import Paths
from deep_minmax.fitting.straying import Straying
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run
from deep_minmax.models.dynamics import Dynamics
from tests.worlds import glide, log_of


@cache
def model(ending):
    """Its episodes end "never", "by chance", or "at a wall" of 0.8."""
    world = glide(end_chance=0.2 * (ending == "by chance"), gamma=0.99)

    def step(state, action):
        after, reward, ended = world.step(state, action)
        return after, reward, ended | ((after[:, 0] > 0.8) & (ending == "at a wall"))

    data = dm.load_dataset(log_of(replace(world, step=step), 6000))
    return Dynamics(Log.build(data, data.starts, 0.99, None), Run(), width=16).fitted(100, 128, 1.5e-2)


def stumbling(dynamics, share):
    """A hundred paths that pay 1 a step. In this share, one early step leaves the range in some doubt."""
    flat, stumbles = torch.zeros(200, 100), torch.zeros(200, 100)
    stumbles[3, : round(100 * share)] = 1
    doubt = 1.01 * dynamics.usual_doubt * stumbles
    return Paths(dynamics, flat, flat, flat, flat + 1, flat + 0.99, doubt, 0.01 * stumbles)


def test_one_stumble_in_many_episodes_is_a_failure_where_the_log_shows_none():
    paths = stumbling(model("never"), 0.4)
    straying = Straying.of(paths)
    assert straying.marks(paths).sum() == 40
    before, after = paths.returns()[0], straying.with_failures(paths).returns()[0]
    assert after[40:].equal(before[40:])
    assert (after[:40] < 0).all()


@pytest.mark.parametrize(("ending", "share"), [("never", 0.05), ("at a wall", 0.4)])
def test_rare_stumbles_and_logs_of_failures_are_left_to_the_model(ending, share):
    paths = stumbling(model(ending), share)
    straying = Straying.of(paths)
    assert not straying.marks(paths).any()
    assert straying.with_failures(paths).returns().equal(paths.returns())


def test_a_wall_is_found_where_episodes_end_by_crossing_it_and_nowhere_else():
    dynamics = model("at a wall")
    low, high = dynamics.observations(dynamics.walls)[:, 0]
    assert (low, high) == (-torch.inf, pytest.approx(0.8, abs=0.01))
    assert model("by chance").walls.isinf().all()
