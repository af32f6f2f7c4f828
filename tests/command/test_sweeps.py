from pathlib import Path

import pytest

from deep_minmax.results.result import Result
from tests.made_up import estimate, result


def test_a_sweep_is_merged_and_can_be_extended_but_not_changed(evaluate):
    assert evaluate("-m estimator=fqe,residual seed=choice(0) out=sweep").status == 0
    extended = evaluate("-m estimator=fqe,residual seed=0,1 out=sweep")
    assert extended.err.count("already finished") == 2
    merged = Result.load("sweep")
    values = [Result.load(f"sweep/estimator=fqe,seed={seed}").estimate().value for seed in range(2)]
    assert merged.estimators == ["fqe", "residual"]
    assert merged.estimate("right", "fqe").value == pytest.approx(sum(values) / 2)
    assert "gamma was 0.5" in evaluate("-m estimator=fqe,residual seed=choice(0) out=sweep gamma=0.6").err
    assert "holds a sweep" in evaluate("out=sweep").err


def test_one_bad_job_does_not_cost_the_others(evaluate):
    done = evaluate("-m policy=absent.zip,mine.py:left out=sweep")
    assert done.status == 2
    assert Result.load("sweep").policies == ["left"]


def test_a_report_is_rebuilt_without_touching_the_result(command):
    before = result(estimate("a", 1.0)).save("run").read_bytes()
    assert command("report runs=run").status == 0
    assert "a is worth about 1" in Path("run/report.html").read_text(encoding="utf-8")
    assert Path("run/result.json").read_bytes() == before


def test_a_merge_never_replaces_a_run(command):
    for name in "ab":
        result(estimate(name, 1.0)).save(name)
    assert "already holds result.json" in command("report runs=a,b out=a").err
    assert [command("report runs=a,b out=both").status for _ in range(2)] == [0, 0]
    assert (Result.load("a").policies, Result.load("both").policies) == (["a"], ["a", "b"])


def test_namesakes_are_not_taken_for_seeds(command):
    for seed, (policy, steps) in enumerate([("a/best.zip", 10), ("b/best.zip", 10), ("b/best.zip", 99)]):
        config = {"command": {"policy": policy, "estimator": {"name": "minimax", "steps": steps}}}
        result(estimate("best", float(seed), seed=seed), config=config).save(f"sweep/{seed}")
    command("report runs=sweep")
    assert [(e.policy, e.estimator, e.value) for e in Result.load("sweep").estimates] == [
        ("best (policy=a/best.zip)", "minimax (steps=10)", 0),
        ("best (policy=b/best.zip)", "minimax (steps=10)", 1),
        ("best (policy=b/best.zip)", "minimax (steps=99)", 2),
    ]


def test_jobs_run_in_other_processes(evaluate):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    assert evaluate("-m hydra/launcher=cores policy=mine.py:left,mine.py:right out=sweep").status == 0
    assert Result.load("sweep").policies == ["left", "right"]
