"""Where episodes end and how, and what the summary says when that looks wrong."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.load import load_dataset
from deep_minmax.data.summary import summarize


def walks(episodes=12, length=60):
    """Smooth trajectories that start near the origin and drift away, with no next observations."""
    rng = np.random.default_rng(0)
    obs = np.cumsum(rng.normal(0.1, 0.05, (episodes, length, 3)), axis=1).reshape(-1, 3)
    return {
        "observations": obs,
        "actions": rng.normal(size=len(obs)),
        "rewards": np.ones(len(obs)),
        "terminals": np.zeros(len(obs), bool),
        "timeouts": np.arange(len(obs)) % length == length - 1,
    }


def with_done(log):
    arrays = log.flat()
    return log.flat("terminals", "timeouts") | {"done": arrays["terminals"] | arrays["timeouts"]}


def warnings_of(arrays, **options):
    return " ".join(summarize(load_dataset(arrays, **options))["warnings"])


def test_very_short_and_very_long_episodes_together(make_log):
    log = make_log([1, 1, 1, 3, 200, 20_000], [True, True, True, False, True, False])
    data = load_dataset(log.flat())
    log.check(data)
    assert np.array_equal(data.starts, [episode.obs[0] for episode in log.episodes])


def test_a_log_of_single_steps_keeps_them_all(make_log):
    log = make_log([1] * 200, [True] * 200)
    log.check(load_dataset(log.flat()))


def test_both_flags_mean_terminated_and_no_flag_means_truncated(log):
    arrays = log.flat()
    arrays["timeouts"] |= arrays["terminals"]
    arrays["timeouts"][-1] = False
    data = load_dataset(arrays)
    log.check(data)
    assert data.notes == [
        "2 steps with both end flags read as terminated.",
        "The last episode has no end flag, and is kept as truncated.",
    ]


def test_cut_steps_with_no_successor_are_dropped_and_counted(log):
    data = load_dataset(log.flat("next_observations"))
    log.check(data, knows_next=False)
    assert data.notes[0].startswith("2 last steps")


def test_one_observation_more_than_steps(make_log):
    log = make_log([9], [False])
    log.check(load_dataset(log.flat("next_observations") | {"observations": log.episodes[0].obs}))


@pytest.mark.parametrize(
    ("lengths", "terminal", "options"),
    [
        ([8, 8, 8], [False] * 3, {"time_limit": 8}),
        ([3, 9, 5], [True] * 3, {}),
        ([20, 4, 20, 9, 20], [False, True, False, True, False], {"time_limit": 20}),
        ([8, 8, 8], [True] * 3, {"done": "terminal"}),
        ([3, 9, 5], [False] * 3, {"done": "time_limit"}),
        ([9, 4, 9], [False, True, False], {"time_limit": 9}),
    ],
)
def test_what_one_done_column_means(make_log, lengths, terminal, options):
    log = make_log(lengths, terminal)
    log.check(load_dataset(with_done(log), **options))


@pytest.mark.parametrize("lengths", [[9, 4, 9], [9], [1, 1, 1]])
def test_an_ambiguous_done_column_asks(make_log, lengths):
    with pytest.raises(InputError, match=r"log\.done=terminal, log\.done=time_limit, or log\.time_limit"):
        load_dataset(with_done(make_log(lengths, [True] * len(lengths))))


def test_done_beside_either_flag(log):
    for name in ("terminals", "timeouts"):
        log.check(load_dataset(with_done(log) | {name: log.flat()[name]}))


def test_episode_ids_with_no_flags(make_log):
    log = make_log([20, 4, 20, 20, 7], [False, True, False, False, True])
    with pytest.raises(InputError, match="3 of its 5 episodes end at step 20"):
        load_dataset(log.arrays("terminals", "timeouts"))
    log.check(load_dataset(log.arrays("terminals", "timeouts"), time_limit=20))
    log = make_log([3, 9, 5], [True] * 3)
    with pytest.raises(InputError, match="has no end flags"):
        load_dataset(log.arrays("terminals", "timeouts"))
    log.check(load_dataset(log.arrays("terminals", "timeouts"), done="terminal"))
    with pytest.raises(InputError, match="where episodes end"):
        load_dataset(log.flat("terminals", "timeouts"))


def test_missing_timeouts_are_found_from_next_observations(log):
    log.check(load_dataset(log.flat("timeouts")))


def test_missing_timeouts_are_found_from_regular_jumps():
    arrays = walks()
    right = load_dataset(arrays)
    del arrays["timeouts"]
    for options in ({}, {"time_limit": 60}):
        assert np.array_equal(load_dataset(arrays, **options).next_obs, right.next_obs)
    assert load_dataset(arrays, jumps="keep").n_episodes == 1


@pytest.mark.parametrize("shift", [-1, 1])
def test_misaligned_timeouts_join_no_episodes(shift):
    arrays = walks()
    right = load_dataset(arrays)
    arrays["timeouts"][-1] = False
    data = load_dataset(arrays | {"timeouts": np.roll(arrays["timeouts"], shift)})
    assert np.array_equal(data.next_obs, right.next_obs)
    assert np.array_equal(data.starts, right.starts)
    assert data.notes[0].startswith("11 timeouts moved")


def test_timeouts_that_drift_from_the_resets():
    arrays = walks()
    data = load_dataset(arrays | {"timeouts": np.arange(720) % 61 == 60})
    assert np.array_equal(data.next_obs, load_dataset(arrays).next_obs)


@pytest.mark.parametrize("name", ["Pendulum-v1", "MountainCar-v0", "Acrobot-v1", "CartPole-v1"])
def test_real_resets_are_found_and_none_invented(name):
    env, rows = gymnasium.make(name, max_episode_steps=200), []
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    for _ in range(2400):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else following
    arrays = dict(
        zip(
            ("obs", "action", "reward", "terminated", "truncated"),
            map(np.array, zip(*rows, strict=True)),
            strict=True,
        )
    )
    right = load_dataset(arrays)
    assert summarize(right)["warnings"] == []
    timeouts = arrays.pop("truncated")
    for flags in ({}, {"truncated": np.roll(timeouts, -1)}):
        assert np.array_equal(load_dataset(arrays | flags).starts, right.starts)


def test_a_lone_jump_is_reported_and_can_be_cut():
    arrays = walks()
    arrays["timeouts"][119] = False
    assert "jump inside an episode at 1 step (first in episode 1, step 59)" in warnings_of(arrays)
    assert load_dataset(arrays, jumps="cut").n_episodes == 12


def test_terminals_repeated_at_a_goal_start_no_episodes():
    arrays = walks()
    starts = arrays["observations"][::60].astype(np.float32)
    arrays["terminals"][40:50] = arrays["terminals"][170:180] = True
    data = load_dataset(arrays)
    assert np.array_equal(data.starts, starts)
    assert data.step[data.terminated].tolist() == [40, 50]
    assert data.notes[1].startswith("28 steps dropped")


def test_the_next_episodes_start_is_no_next_observation():
    arrays = walks()
    right = load_dataset(arrays)
    data = load_dataset(arrays | {"next_observations": np.roll(arrays["observations"], -1, axis=0)})
    assert np.array_equal(data.next_obs, right.next_obs)


def test_a_sound_log_has_no_warnings():
    summary = json.loads(json.dumps(summarize(load_dataset(walks())), allow_nan=False))
    assert (summary["transitions"], summary["episodes"], summary["truncated"]) == (708, 12, 12)
    assert summary["return"] == {"mean": 59, "min": 59, "max": 59}
    assert summary["warnings"] == []
    assert summary["starts_are_resets"]


def test_one_trajectory_cut_at_goals_has_no_resets():
    arrays = walks(1, 720) | {"timeouts": walks()["timeouts"]}
    assert "not resets" in warnings_of(arrays)
    few = walks(1, 181)
    few["next_observations"] = few["observations"][1:]
    few = {name: values[:180] for name, values in few.items()} | {"timeouts": walks(3)["timeouts"]}
    assert "not resets" in warnings_of(few)
    assert len(load_dataset(few)) == 180


def test_a_table_sorted_by_a_fixed_trait_has_true_starts():
    arrays = walks(40, 10)
    arrays["observations"] = np.column_stack([np.repeat(np.arange(40), 10), arrays["actions"]])
    assert "not resets" not in warnings_of(arrays)


def test_a_shuffled_buffer_has_no_known_starts(make_log):
    order = np.random.default_rng(0).permutation(100)
    arrays = make_log([50, 50], [False, True]).flat()
    assert "starts=env" in warnings_of({name: values[order] for name, values in arrays.items()})


def test_terminals_that_look_like_time_limits():
    arrays = walks()
    arrays["terminals"] = arrays.pop("timeouts")
    assert "log.time_limit=60" in warnings_of(arrays)
    assert not load_dataset(arrays, time_limit=60).terminated.any()


def test_other_warnings(log):
    assert "out of the bounds" in warnings_of(walks(), action_space=spaces.Box(-1, 1, (1,)))
    assert "only 4 episodes" in warnings_of(log.flat())
    assert "never takes 2 of the 3" in warnings_of(log.flat() | {"actions": np.zeros(21, int)}, n_actions=3)


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "next_observations"])
def test_the_fingerprint_sees_one_changed_value(log, name):
    arrays = log.flat()
    arrays[name][6] += 1
    assert (
        summarize(load_dataset(arrays))["fingerprint"] != summarize(load_dataset(log.flat()))["fingerprint"]
    )
