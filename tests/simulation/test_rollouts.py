import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from deep_minmax import InputError
from deep_minmax.simulation import episodes, rollouts
from deep_minmax.simulation.environments import episode_seed, reset_rows
from deep_minmax.simulation.finite import FiniteMDP
from deep_minmax.simulation.rollouts import CannotStartThere, rollout


class Toy(gym.Env):
    """Starts at a random x and stays there. `pay` gives each step's reward."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=lambda env: 1.0, ends_at=None):
        self.pay, self.ends_at = pay, ends_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.random(1), 0
        return self.x, {}

    def step(self, action):
        self.time += 1
        return self.x, self.pay(self), self.time == self.ends_at, False, {}


def idle(obs):
    return torch.zeros(len(obs), 1)


def test_a_time_limit_does_not_stop_the_return_but_a_termination_does():
    def value(ends_at, **settings):
        return rollout(
            lambda: gym.wrappers.TimeLimit(Toy(ends_at=ends_at), 5), idle, episodes=3, **settings
        ).value

    assert value(None, gamma=0.9) == pytest.approx(10, rel=1e-4)
    assert value(2, gamma=0.9) == pytest.approx(1.9)
    assert value(None, gamma=0) == 1
    assert value(None, gamma=1, horizon=12) == 12


def test_without_a_discount_or_a_horizon_every_episode_must_end(monkeypatch):
    monkeypatch.setattr(rollouts, "LONGEST_EPISODE", 50)
    assert rollout(lambda: gym.wrappers.TimeLimit(Toy(ends_at=50), 5), idle, gamma=1, episodes=3).value == 50
    with pytest.raises(InputError, match=r"not ended after 50 steps.*horizon"):
        rollout(lambda: Toy(ends_at=51), idle, gamma=1, episodes=3)


def test_value_and_standard_error_are_those_of_the_reset_rows():
    def make():
        return Toy(lambda env: env.x[0])

    rows = reset_rows(make, 300, seed=4)
    measured = rollout(make, idle, gamma=0, episodes=300, seed=4)
    assert measured.value == pytest.approx(rows.mean())
    assert measured.standard_error == pytest.approx(rows.std(ddof=1) / 300**0.5)
    assert not set(rows[:, 0]) & set(reset_rows(make, 300, seed=5)[:, 0])


def test_workers_do_not_change_the_result(monkeypatch):
    calls = []
    send = episodes.Worker.send
    monkeypatch.setattr(episodes.Worker, "send", lambda self, *m: calls.append(m[0]) or send(self, *m))

    def coin(obs):
        return torch.randint(2, (len(obs),))

    def measure(**settings):
        return rollout(lambda: gym.make("CartPole-v1"), coin, episodes=20, **settings)

    alone = measure()
    assert not calls  # So little work would not repay a worker.
    assert measure(workers=3) == alone != measure(seed=1)
    assert "step" in calls


def test_workers_are_hired_when_the_work_repays_them(monkeypatch):
    hired = []
    monkeypatch.setattr(episodes, "WORKER_START_SECONDS", 1e-9)
    monkeypatch.setattr(episodes, "cpu_count", lambda: 5)
    monkeypatch.setattr(episodes.Simulator, "start_workers", lambda self, processes: hired.append(processes))
    rollout(Toy, idle, gamma=0.5, episodes=10)
    assert hired == [5]


def test_a_script_without_a_main_guard_runs_once_and_its_environment_may_print(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, gymnasium as gym, deep_minmax as dm\n"
        "print('top')\n"
        "home = os.getpid()\n"
        "class Loud(gym.Wrapper):\n"
        "    def step(self, action):\n"
        "        if os.getpid() != home and action[0] == 0: print('in a worker', flush=True)\n"
        "        return super().step(action)\n"
        "make = lambda: Loud(gym.make('Pendulum-v1'))\n"
        "print(dm.rollout(make, lambda obs: obs[:, :1] * 0, horizon=2, episodes=4, workers=2).episodes)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["top", *["in a worker"] * 4, "4"]
    assert not done.stderr


def test_a_worker_that_fails_or_dies_is_reported():
    home = os.getpid()
    for fault, message in [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(1), "process died")]:

        def make(fault=fault):
            def pay(reward):
                paid.append(reward)
                return fault() if len(paid) > 40 and os.getpid() != home else reward

            paid = []
            return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), pay)

        with pytest.raises(InputError, match=message):
            rollout(make, idle, horizon=50, episodes=4, workers=2)


def test_an_environment_on_the_global_generator_is_still_seeded():
    def measure(workers):
        return rollout(
            lambda: Toy(lambda env: np.random.normal()), idle, gamma=0.5, episodes=8, workers=workers
        )

    np.random.seed(3)
    assert measure(1) == measure(2)
    assert np.random.random() == np.random.RandomState(3).random()


@pytest.mark.parametrize("through_a_function", [False, True])
def test_an_environment_that_cannot_be_copied_is_used_and_left_as_it_was(through_a_function):
    env = gym.wrappers.TimeLimit(Toy(), 5)
    env.unwrapped.lock = threading.Lock()
    source = (lambda: env) if through_a_function else env
    assert rollout(source, idle, gamma=1, horizon=7, episodes=3, workers=2).value == 7
    env.reset()
    assert [env.step(0)[3] for _ in range(5)] == [False] * 4 + [True]


def test_changes_made_to_an_instance_reach_its_copies():
    class Rebuilt(Toy, gym.utils.EzPickle):
        def __init__(self):
            Toy.__init__(self, lambda env: env.bonus * (env.time == 100))
            gym.utils.EzPickle.__init__(self)
            self.bonus = 0

    env = Rebuilt()
    env.bonus = 5
    assert rollout(env, idle, gamma=1, horizon=100, episodes=4).value == 5


def test_a_start_is_set_where_no_seed_gives_it():
    upright, hanging = [1, 0, 0], [-1, 0, 0]
    measured = rollout("Pendulum-v1", idle, gamma=1, horizon=10, episodes=5, starts=[upright, hanging])
    assert measured.value == pytest.approx(
        -10 * np.pi**2 / 2
    )  # Five episodes, but the two starts count equally.
    assert measured.standard_error == pytest.approx(0)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Hopper-v5"])
def test_setting_a_state_gives_what_resetting_to_it_gives(name):
    if name == "Hopper-v5":
        pytest.importorskip("mujoco")

    def seen(**settings):
        observed = []

        def policy(obs):
            observed.append(obs)
            return (
                torch.zeros(len(obs), 3) if name == "Hopper-v5" else torch.zeros(len(obs), dtype=torch.long)
            )

        rollout(name, policy, horizon=6, episodes=1, **settings)
        return observed[-1]

    assert seen(starts=reset_rows(name, 1, seed=7)) == pytest.approx(seen(seed=7), abs=1e-4)
    assert seen() != pytest.approx(seen(seed=7), abs=1e-4)


def test_a_tabular_start_has_its_exact_value():
    lake = FiniteMDP.from_env("FrozenLake-v1")
    policy = lake.optimal_policy(0.9)
    measured = rollout("FrozenLake-v1", policy, gamma=0.9, episodes=300, starts=[14])
    assert measured.value == pytest.approx(
        lake.state_values(policy, 0.9)[14], abs=3 * measured.standard_error
    )


def test_reset_seeds_give_the_start_but_not_the_noise_that_follows():
    def make():
        return Toy(lambda env: 100 * env.x[0] + env.np_random.normal())

    row = reset_rows(make, 1, seed=9)
    measured = rollout(make, idle, gamma=0, episodes=400, starts=row, reset_seeds=[episode_seed(9, 0)])
    assert measured.value == pytest.approx(100 * row.item(), abs=0.2)
    assert measured.standard_error == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize(
    ("env", "start"),
    [
        (Toy, [0.5]),
        ("Pendulum-v1", [0.2, 0.2, 0]),  # Not on the circle.
        (lambda: gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), np.negative, None), [1, 0, 0]),
    ],
)
def test_an_unreachable_start_is_refused(env, start):
    with pytest.raises(CannotStartThere):
        rollout(env, idle, episodes=1, starts=[start], reset_seeds=[1])


def test_progress_rises_to_the_total():
    seen = []
    observer = SimpleNamespace(progress=lambda task, done, total: seen.append(done / total))
    rollout(Toy, idle, gamma=0.9, episodes=30, observers=[observer])
    assert seen == sorted(seen)
    assert len(set(seen)) > 10
    assert seen[-1] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": float("nan")}, "gamma"),
        ({"episodes": 0}, "episodes"),
        ({"horizon": 2.5}, "horizon"),
        ({"workers": 0}, "workers"),
        ({"starts": [[1, 2]]}, r"\[S, 1\]"),
        ({"env": "Pendulm-v1"}, "Pendulum"),
        ({"env": lambda: 3}, "returned int"),
        ({"env": lambda: Toy(lambda env: np.nan)}, "NaN"),
        ({"env": lambda: Toy(lambda env: 1 / (50 - env.time))}, "step 49.*ZeroDivisionError"),
    ],
)
def test_bad_input_gets_a_message(settings, message):
    with pytest.raises(InputError, match=message):
        rollout(**{"env": Toy, "policy": idle, "episodes": 2, **settings})
