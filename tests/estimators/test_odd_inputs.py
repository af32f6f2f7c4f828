"""Logs, settings and callers at the edges of what the default estimator takes."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import deep_minmax as dm
from tests.worlds import LINEAR, NETWORK, constant, evaluated, glide, holds, ladder, log_of, value_of

pytestmark = pytest.mark.usefixtures("_rough_logging_policy")
BRIEF = replace(NETWORK, steps=25)
CASES = {"table": (ladder(), dm.Minimax()), "linear": (glide(0.3), LINEAR)}


def estimate(log, policy, settings, gamma=0.9):
    return dm.evaluate(log, policy, gamma=gamma, estimators=[settings]).estimate()


@pytest.mark.parametrize(
    ("rows", "settings"), [(1, dm.Minimax(steps=25)), (1, BRIEF), (25, LINEAR), (50, LINEAR)]
)
def test_a_row_or_an_episode_or_two_support_nothing(rows, settings):
    log = {name: column[:rows] for name, column in log_of(glide(0.3)).items()}
    found = estimate(log, constant(0.5), settings)
    assert found.verdict == "unsupported"
    assert found.low <= found.value <= found.high
    assert found.high - found.low > 0.5 * found.value


@pytest.mark.parametrize("reward", [0, -3])
@pytest.mark.parametrize(("world", "settings"), CASES.values(), ids=CASES)
def test_constant_rewards(world, settings, reward):
    log = log_of(world, 1000)
    found = estimate(log | {"rewards": 0 * log["rewards"] + reward}, world.policy, settings)
    assert [found.low, found.value, found.high] == pytest.approx([10 * reward] * 3, abs=1e-3)


@pytest.mark.parametrize(("world", "settings"), CASES.values(), ids=CASES)
def test_one_long_trajectory(world, settings):
    world = replace(world, start=lambda n: torch.zeros(n, 1), time_limit=3000)
    found, truth = evaluated(world, settings).estimate(), value_of(world)
    assert found.value == pytest.approx(truth, rel=0.06)
    assert holds(found, truth)


def test_a_log_of_one_action_supports_that_action_alone():
    log, policies = log_of(glide(0.3, logger=constant(0.5))), {"same": constant(0.5), "other": constant(0.4)}
    same, other = dm.evaluate(log, policies, gamma=0.9, estimators=[LINEAR]).estimates
    assert (same.verdict, other.verdict) == ("supported", "unsupported")
    assert holds(same, value_of(glide(0.3)))


def test_a_horizon_far_past_the_time_limit():
    world = ladder(gamma=1.0, horizon=10_000)
    found = evaluated(world).estimate()
    # At length, each rung is 0.85/0.15 times as likely as the one below it.
    rungs = np.arange(5)
    assert holds(found, 10_000 * np.average(1 + rungs / 4, weights=(0.85 / 0.15) ** rungs))
    assert found.high - found.low < 0.06 * found.value


def test_images_through_an_encoder_and_dict_observations():
    log, truth = log_of(glide(0.3)), value_of(glide(0.3))

    def shown(form):
        return log | {name: form(log[name]) for name in ("observations", "next_observations")}

    images = shown(lambda x: np.tile((127 + 40 * x).astype(np.uint8)[..., None, None], (1, 4, 4, 3)))
    encoded = dm.load_dataset(images, encoder=lambda batch: batch.mean((2, 3)))
    parts = shown(lambda x: {"place": x, "side": (x > 0).astype(np.float32)})
    for data, policy in ((encoded, constant(0.5)), (parts, lambda obs: 0 * obs["place"] + 0.5)):
        found = estimate(data, policy, dm.Minimax(steps=50))
        assert found.verdict == "supported"
        assert holds(found, truth)


@pytest.mark.parametrize("replicas", [1, 5])
def test_any_number_of_replicas(replicas):
    world = ladder(gamma=0.5)
    found = evaluated(world, replace(NETWORK, steps=100, replicas=replicas)).estimate()
    assert holds(found, evaluated(world).estimate().value)
    assert found.high - found.low < 0.15 * found.value


@contextmanager
def in_double_precision():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_modes_of_a_callers_training_script_change_nothing(tmp_path):
    log, settings = log_of(glide(0.3), 500), replace(BRIEF, envelope_share=0.0)

    def found(name):
        dm.fitted_q_iteration(
            log, file := tmp_path / f"{name}.safetensors", settings=dm.FQI(steps=5, width=8)
        )
        result = dm.evaluate(log, constant(0.5), gamma=0.5, estimators=[settings], intervals=False)
        return result.estimate().value, file.stat().st_size

    plain = found("plain")
    for i, mode in enumerate(
        [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"), in_double_precision]
    ):
        with mode():
            assert found(i) == plain
