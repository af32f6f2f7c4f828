import csv

import pytest

from deep_minmax.simulation.rollouts import rollout
from scripts.benchmark.tasks import load_task


@pytest.mark.parametrize(
    ("name", "policy", "episodes"), [("cartpole", "ppo 0.6", 500), ("hopper", "sac 0", 4)]
)
def test_rollouts_agree_with_a_separate_implementation(shared, tmp_path, name, policy, episodes):
    if name == "hopper":
        pytest.importorskip("mujoco")
    task = load_task(name, shared / "agents", shared / "datasets", tmp_path)
    with (shared / "truth.csv").open() as file:
        rows = {(row["env"], f"{row['agent']} {row['noise']}"): row for row in csv.DictReader(file)}
    measured = rollout(task.recipe.env, task.policies[policy], episodes=episodes)
    assert measured.value == pytest.approx(float(rows[task.recipe.env, policy]["value"]), rel=0.06)


def test_a_tasks_true_values_are_cached_and_need_no_log(tmp_path):
    truth = load_task("frozenlake", tmp_path, tmp_path, tmp_path).truth()
    assert truth["patient 0"].value == pytest.approx(0.542026)
    assert truth["patient 0.3"].value < truth["patient 0.1"].value < truth["patient 0"].value
    assert [path.name for path in tmp_path.iterdir()] == ["truths"]
    (tmp_path / "truths/frozenlake/hasty_0.json").write_text(
        '{"value": 7, "standard_error": 0, "episodes": 0}'
    )
    assert load_task("frozenlake", tmp_path, tmp_path, tmp_path).truth()["hasty 0"].value == 7
