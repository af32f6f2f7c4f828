from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

from deep_minmax import InputError, collect, load_dataset, rollout
from deep_minmax.simulation.environments import simulator_for


def left(obs):
    return torch.zeros(len(obs), dtype=torch.long)


def right(obs):
    return torch.ones(len(obs), dtype=torch.long)


def idle(obs):
    return torch.zeros(len(obs), 1)


def test_minari_opens_the_log_and_every_episode_replays_from_its_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = {"id": "CartPole-v1", "max_episode_steps": 15}
    collect(env, left, steps=300, noise=0.7, out=tmp_path / "mine" / "cart-v1")
    dataset = minari.load_dataset("mine/cart-v1")
    assert (dataset.id, dataset.total_steps) == ("mine/cart-v1", 300)
    env, endings = dataset.recover_environment(), set()
    for episode, about in zip(
        dataset, dataset.storage.get_episode_metadata(range(len(dataset))), strict=True
    ):
        first, _ = env.reset(seed=about["seed"])
        obs, rewards, terminated, truncated, _ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(episode.observations, [first, *obs])
        assert np.array_equal(episode.rewards, rewards)
        assert np.array_equal(episode.terminations, terminated)
        assert episode.terminations[-1] != episode.truncations[-1]
        assert terminated[-1] or truncated[-1] or episode.id == len(dataset) - 1
        endings.add(terminated[-1])
    assert endings == {True, False}


def test_shares_are_equal_and_probabilities_line_up_with_actions(tmp_path):
    out = collect("CartPole-v1", {"l": left, "r": right}, steps=400, noise=[0, 0.5], out=tmp_path / "log")
    data = load_dataset(out)
    actions, probabilities = data.action.reshape(4, 100), data.action_probability.reshape(4, 100)
    assert (actions[0] == 0).all()
    assert (actions[2] == 1).all()
    assert probabilities[[0, 2]] == pytest.approx(1)
    assert probabilities[1] == pytest.approx(np.where(actions[1] == 0, 0.75, 0.25))
    assert probabilities[3] == pytest.approx(np.where(actions[3] == 1, 0.75, 0.25))


def test_rollouts_from_the_logs_starts_give_the_logs_returns(tmp_path):
    data = load_dataset(collect({"id": "Pendulum-v1", "g": 4.0}, idle, steps=600, out=tmp_path / "log"))
    assert data.action_probability is None  # A deterministic continuous policy has no density.
    starts = {"starts": data.starts, "reset_seeds": data.origin.episode_seeds}
    measured = rollout(simulator_for(data), idle, gamma=1, horizon=200, episodes=3, **starts)
    assert measured.value == pytest.approx(data.reward.sum() / 3)


def test_one_seed_gives_one_log_with_any_workers(tmp_path):
    def actions(name, **settings):
        return load_dataset(
            collect("CartPole-v1", left, steps=200, noise=1, out=tmp_path / name, **settings)
        ).obs

    alone = actions("alone")
    assert np.array_equal(alone, actions("shared", workers=2))
    assert not np.array_equal(alone, actions("other", seed=1))


def test_structured_observations_keep_their_structure(tmp_path):
    space = gym.spaces.Dict(
        [("z", gym.spaces.Box(0, 40, (1,))), ("a", gym.spaces.Tuple([gym.spaces.Discrete(11)]))]
    )

    def make():
        return gym.wrappers.TransformObservation(
            gym.make("Blackjack-v1"), lambda obs: {"z": np.float32([obs[0] + 0.5]), "a": (obs[1],)}, space
        )

    out = collect(make, lambda obs: (obs["z"][:, 0] < 15).long(), steps=40, out=tmp_path / "log")
    dataset = minari.MinariDataset(out / "data")
    assert dataset.env_spec is None  # A lambda can't be stored.
    for episode in dataset:
        assert np.array_equal(episode.actions, episode.observations["z"][:-1, 0] < 15)
        assert episode.observations["a"][0].dtype == np.int64


def test_a_changed_environment_is_not_recorded_as_the_registered_one(tmp_path):
    env = gym.make("Pendulum-v1")
    assert (
        load_dataset(collect(env, idle, steps=5, out=tmp_path / "same")).origin.env_spec["id"]
        == "Pendulum-v1"
    )
    env.unwrapped.m = 3.0
    assert load_dataset(collect(env, idle, steps=5, out=tmp_path / "heavy")).origin.env_spec is None


def test_nothing_is_overwritten_even_by_a_race(tmp_path):
    def rival(*_):
        (tmp_path / "log").mkdir(exist_ok=True)
        (tmp_path / "log" / "theirs").write_text("kept")

    for observers in [SimpleNamespace(progress=rival)], []:
        with pytest.raises(InputError, match="already exists"):
            collect("CartPole-v1", left, steps=20, out=tmp_path / "log", observers=observers)
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["log", "theirs"]


def test_an_interrupted_collection_leaves_nothing(tmp_path):
    def interrupt(*_):
        assert not (tmp_path / "log").exists()  # So kill -9 would leave no dataset either.
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collect(
            "CartPole-v1",
            left,
            steps=99,
            out=tmp_path / "log",
            observers=[SimpleNamespace(progress=interrupt)],
        )
    assert not list(tmp_path.iterdir())
