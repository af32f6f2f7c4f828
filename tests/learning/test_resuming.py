"""Training that is stopped in any stage goes on to the very same result, and a cache saves fitting a log."""

from dataclasses import replace

import pytest
import torch

import deep_minmax as dm
from deep_minmax.fitting import model_value
from deep_minmax.learning import checkpoints, run
from deep_minmax.learning.loop import ROUND, train
from tests.worlds import MODELLED, NETWORK, constant, evaluated, glide, log_of, uniform


class Stages:
    """An observer of training. It can press Ctrl-C once in each stage, at its second reading."""

    def __init__(self, interrupts=False):
        self.interrupts, self.steps, self.stopped = interrupts, {}, set()

    def progress(self, task, done, total):
        if task.startswith("Training"):
            self.steps.setdefault(task, []).append(done)
            if self.interrupts and done > ROUND and task not in self.stopped:
                self.stopped.add(task)
                raise KeyboardInterrupt

    def metrics(self, *_):
        pass


def to_the_end(work, stages):
    while True:
        try:
            return work(observers=[stages])
        except KeyboardInterrupt:
            continue


@pytest.fixture(autouse=True)
def _train_three_rounds_and_save_each(monkeypatch):
    def brief(learner, steps, **options):
        return train(learner, min(steps, 3 * ROUND), **options)

    monkeypatch.setattr(run, "train", brief)
    monkeypatch.setattr(model_value, "MOST_ROWS", 2**12)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)


@pytest.mark.parametrize(
    ("world", "settings", "expected"),
    [
        (
            glide(policy=uniform(0, 1)),
            MODELLED,
            {"dynamics", "ratio", "critic", "policy"},
        ),
        (
            glide(0.3, logger=uniform(-1, 0.5), policy=uniform(0, 1)),
            NETWORK,
            {"log) critic"},
        ),
    ],
    ids=["in a model", "on the log, with a gap"],
)
def test_an_evaluation_resumes_in_every_stage(world, settings, expected, tmp_path):
    def work(**options):
        return evaluated(replace(world, gamma=0.5), settings, 1500, **options).estimate()

    stages = Stages(interrupts=True)
    resumed, unbroken = to_the_end(lambda **x: work(checkpoints=tmp_path, **x), stages), work()
    assert all(any(task.endswith(stage) for task in stages.stopped) for stage in expected)
    for name in ("value", "low", "high", "escape_chance", "curves"):
        assert getattr(resumed, name) == getattr(unbroken, name)
    # Only the round that was under way is done again.
    assert all(steps.count(min(ROUND, *steps)) == 1 for steps in stages.steps.values())


def test_fitted_q_iteration_resumes(tmp_path):
    log, settings, stages = log_of(glide(0.3), 500), dm.FQI(steps=75, width=16, batch=32), Stages(True)

    def work(name, **options):
        return dm.load_policy(
            dm.fitted_q_iteration(log, tmp_path / name, settings=settings, **options)
        ).critic

    resumed = to_the_end(lambda **x: work("a.safetensors", checkpoints=tmp_path / "run", **x), stages)
    assert list(stages.steps.values()) == [[25, 50, 50, 75]]
    torch.testing.assert_close(resumed.state_dict(), work("b.safetensors").state_dict(), rtol=0, atol=0)


def test_a_cache_serves_other_policies_on_the_same_log_and_no_other_log(tmp_path):
    def found(action, **options):
        stages, world = Stages(), glide(0.3, gamma=0.5, policy=constant(action))
        estimate = evaluated(world, dm.Minimax(steps=25), 500, observers=[stages], **options).estimate()
        per_log = stages.steps.keys() & {"Training dynamics", "Training logging policy"}
        return (estimate.value, estimate.low, estimate.high), len(per_log)

    assert found(0.5, cache=tmp_path)[1] == 2
    assert found(-0.2, cache=tmp_path) == (found(-0.2)[0], 0)
    assert found(-0.2, cache=tmp_path, seed=1)[1] == 2


def test_a_cache_keeps_the_self_check(tmp_path, monkeypatch):
    def checked(**options):
        result = evaluated(glide(0.3), dm.Minimax(critic="linear"), 500, **options)
        return result.self_check.value, result.self_check.low, result.logging_policy

    fresh = checked()
    assert checked(cache=tmp_path) == fresh
    monkeypatch.delattr("deep_minmax.assessment.practice._measured")
    assert checked(cache=tmp_path) == fresh
