import json
from pathlib import Path

import numpy as np
import pytest

import deep_minmax as dm
from deep_minmax import evaluation
from tests import made_up, wards


def test_evaluate_gives_the_known_values_and_a_whole_folder(evaluate):
    network = "estimator=minimax estimator.critic=network estimator.steps=200 estimator.width=32"
    done = evaluate(f"policy=mine.py:left,mine.py:right {network} out=run")
    result = dm.Result.load("run")
    assert done.status == 0
    assert [result.estimate(name).value for name in ("left", "right")] == pytest.approx([0, 2], abs=0.15)
    assert "names no environment" in done.out
    assert "right" in Path("run/report.html").read_text(encoding="utf-8")
    assert len(list(Path("run/tensorboard/minimax").glob("*/events*"))) == 2


def test_a_collected_log_is_inspected_and_evaluated_beside_rollouts(command, evaluate):
    line = "collect env=CartPole-v1 policy=mine.py:left collect.steps=5e2 collect.noise=[0.5,1] out=log-v0"
    assert command(line).status == 0
    assert "CartPole-v1" in command("inspect dataset=log-v0 out=look").out
    assert json.loads(Path("look/summary.json").read_text())["transitions"] == 500
    done = evaluate("dataset=log-v0 out=run")
    # The pole stays up for 8 to 11 steps.
    assert dm.Result.load("run").rollouts["right"].value == pytest.approx(2, abs=0.01)
    assert "Rollouts" in done.out


def test_rollout(command, evaluate):
    assert (
        command("rollout env=CartPole-v1 policy=mine.py:left gamma=1 horizon=5 rollouts=3 out=r").status == 0
    )
    measured = json.loads(Path("r/rollouts.json").read_text())
    assert measured == {"left": {"value": 5, "standard_error": 0, "episodes": 3}}


def test_fqi_saves_the_policy_that_earns_most(command, evaluate):
    assert command("fqi dataset=log.npz gamma=0.5 fqi.steps=200 fqi.width=16 out=learned").status == 0
    rows = dm.load_dataset("log.npz").features(np.load("log.npz")["observations"]).float()
    assert dm.load_policy("learned/policy.safetensors")(rows).tolist() == [1] * len(rows)


def test_a_failed_policy_fails_the_command_after_the_others_are_written(evaluate, monkeypatch):
    result = made_up.result(
        made_up.estimate("left", 1.0), dm.Estimate("right", "minimax", failure="Diverged.")
    )
    monkeypatch.setattr(evaluation, "evaluate", lambda *_, **__: result)
    assert [evaluate("out=run").status for _ in range(2)] == [1, 1]
    assert dm.Result.load("run").estimate("left").value == 1
    assert Path("run/report.html").exists()


@pytest.mark.parametrize("line", ["dataset=absent.h5", "policy=absent.zip", "starts=absent.npy"])
@pytest.mark.parametrize("sweep", ["", "-m seed=0,1"])
def test_a_missing_file_gets_one_message(evaluate, line, sweep):
    done = evaluate(f"{line} {sweep}")
    assert done.status == 2
    (said,) = done.err.splitlines()
    assert "absent" in said


def test_split_writes_two_logs_that_share_no_episode(command, evaluate):
    assert command("split dataset=log.npz out=parts share=0.7 seed=1").status == 0
    train, test = (dm.load_dataset(f"parts/{name}.npz") for name in ("train", "test"))
    assert (train.n_episodes, test.n_episodes) == (21, 9)
    assert sorted([*train.obs[:, 0], *test.obs[:, 0]]) == sorted(np.load("log.npz")["observations"][:, 0])
    assert "seed was 1 and is now 2" in command("split dataset=log.npz out=parts share=0.7 seed=2").err


@pytest.mark.parametrize("failure", ["RuntimeError", "SystemExit"])
@pytest.mark.parametrize(("method", "status"), [("step", 0), ("reset", 0), ("__init__", 2)])
def test_a_broken_simulator_is_refused_before_training_or_noted_after_it(evaluate, failure, method, status):
    Path("broken.py").write_text(f"""
import gymnasium as gym
class Broken(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)
    def reset(self, **_): return self.observation_space.sample(), {{}}
    def {method}(self, *_, **__): raise {failure}("no licence")
make = lambda: Broken
""")
    done = evaluate("env=broken.py:make rollouts=2 out=run")
    assert done.status == status
    assert "no licence" in done.out + done.err
    assert Path("run/result.json").exists() == (status == 0)


def test_the_d4rl_score_stops_at_the_environments_own_limit(command, evaluate):
    assert (
        command(
            "rollout env=MountainCar-v0 policy=mine.py:left experiment=d4rl_score rollouts=2 out=r"
        ).status
        == 0
    )
    assert '"value": -200.0' in Path("r/rollouts.json").read_text()  # Each step costs 1.


def test_a_cautious_version_and_its_subgroups(command):
    frame = wards.patients(600)
    drug = (frame.Kidneys != "weak") & (frame.Age % 2 == 0)
    frame.assign(action=np.where(drug, "drug", "wait"), reward=1.0 * drug).to_csv("log.csv", index=False)
    Path("rules.py").write_text("def everyone(rows):\n    return 'drug'\n")
    done = command(
        "dataset=log.csv log.columns.observation=[Kidneys] horizon=1 by=Site out=run",
        *("policy=rules.py:everyone", "policy_options.inputs=frame", "policy_options.within_support=true"),
    )
    found = dm.Result.load("run").estimate()
    assert found.value == pytest.approx((frame.Kidneys != "weak").mean(), abs=0.01)
    assert [group.label for group in found.subgroups] == ["north", "south"]
    assert "south" in done.out
