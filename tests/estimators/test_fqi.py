"""A policy from fitted Q-iteration is judged only on episodes that it wasn't fitted to."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax.policies.greedy import TrainingEpisodes
from scripts.calibration.worlds import World
from tests.worlds import LINEAR, by_chance, fair_coin, holds, ladder, log_of

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")
SETTINGS = dm.FQI(steps=400, width=64, batch=128)
# No action matters, so every policy is worth 0, and any gain that shows on a log is that log's noise.
NOISE = World(
    lambda n: torch.randn(n, 10),
    lambda s, _: (torch.randn_like(s), torch.randn(len(s)), by_chance(s, 0.3)),
    *(fair_coin, fair_coin, 0.9, 100),
)


def trained(data, folder, settings=SETTINGS):
    return dm.load_policy(dm.fitted_q_iteration(data, folder / "p.safetensors", gamma=0.9, settings=settings))


def evaluate(data, policy):
    return dm.evaluate(data, {"greedy": policy}, gamma=0.9, estimators=[LINEAR])


@pytest.fixture(scope="module")
def noise():
    return dm.load_dataset(log_of(NOISE, 1500))


@pytest.fixture(scope="module")
def overfitted(noise, tmp_path_factory):
    return trained(noise, tmp_path_factory.mktemp("fqi"))


def test_on_its_own_log_the_episodes_held_back_judge_it(noise, overfitted):
    result = evaluate(noise, overfitted)
    assert holds(result.estimate(), 0)
    assert f"its other {round(0.3 * noise.n_episodes)} episodes" in " ".join(result.notes)
    unrecognised = evaluate(noise, lambda obs: overfitted(obs)).estimate()
    assert unrecognised.low > 0


def test_its_training_episodes_alone_give_no_estimate(noise, overfitted):
    estimate = evaluate(noise.split(SETTINGS.held_out)[1], overfitted).estimate()
    assert np.isnan(estimate.value)
    assert estimate.verdict == "unsupported"
    assert "fitted to every episode" in estimate.failure


def test_a_fresh_log_is_used_whole(overfitted):
    fresh = log_of(NOISE, 1500, seed=1)
    result = evaluate(fresh, overfitted)
    assert result.estimate().value == evaluate(fresh, lambda obs: overfitted(obs)).estimate().value
    assert not any("fitted" in note for note in result.notes)


def test_equal_episodes_are_counted_and_do_not_make_a_fresh_log_look_seen(tmp_path):
    def step(state, action):
        return state, (action == state[:, 0]).float(), action > -1

    world = replace(ladder(), start=lambda n: torch.randint(2, (n, 1)).float(), step=step)
    data = dm.load_dataset(log_of(world, 400))
    policy = trained(data, tmp_path, replace(SETTINGS, steps=100))
    own, fresh = evaluate(data, policy), evaluate(log_of(world, 280, seed=1), policy)
    assert "its other 120 episodes" in " ".join(own.notes)
    assert not any("fitted" in note for note in fresh.notes)
    assert [own.estimate().value, fresh.estimate().value] == pytest.approx([1, 1], abs=0.01)


def test_a_file_of_format_1_is_evaluated_with_a_note(drift):
    result = evaluate(drift, dm.load_policy(Path(__file__).parents[1] / "stored_run_v1/greedy.safetensors"))
    assert not result.estimate().failed
    assert "doesn't say which episodes" in " ".join(result.notes)


def test_it_finds_the_best_actions_on_a_table(finite, tmp_path):
    chosen = trained(finite.log, tmp_path)(torch.arange(6))
    best = finite.mdp.value(finite.mdp.optimal_policy(0.9), 0.9)
    assert finite.mdp.value(np.eye(2)[chosen], 0.9) == pytest.approx(best, rel=0.02)
    assert finite.mdp.value(finite.mdp.uniform_policy(), 0.9) < 0.9 * best


def test_one_repeated_episode_does_not_make_an_overlapping_log_look_fresh(noise):
    used, other = noise.episode_digests()[:300], noise.select(np.arange(noise.n_episodes) >= 100)
    unseen = TrainingEpisodes(np.append(used, used[0]), may_recur=True).unseen(other)
    assert unseen.tolist() == [False] * 200 + [True] * (noise.n_episodes - 300)
