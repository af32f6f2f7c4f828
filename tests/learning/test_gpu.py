from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax import evaluation
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.learning import loop, run
from tests.worlds import (
    LINEAR,
    MODELLED,
    NETWORK,
    cliff_in_a_model,
    cliff_in_the_actions,
    critic_of,
    evaluated,
    glide,
    holds,
    ladder,
    one_pair_of_a_table,
    value_of,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

COVERED = {
    "table": (ladder(), dm.Minimax()),
    "linear": (glide(0.2, gamma=0.8, time_limit=8), LINEAR),
    "network": (glide(0.2, gamma=0.8, time_limit=8), NETWORK),
    "model": (glide(gamma=0.8, time_limit=8), MODELLED),
}
GAPS = {
    "table": (one_pair_of_a_table(False), dm.Minimax()),
    "linear": (cliff_in_the_actions(False), LINEAR),
    "network": (cliff_in_the_actions(False), NETWORK),
    "model": (cliff_in_a_model(False), MODELLED),
}


def estimate(world, settings, **options):
    return evaluated(world, settings, 8000, **{"device": "cuda"} | options).estimate()


@pytest.fixture(params=["cuda", "cpu"], ids=["log on the device", "log on the host"])
def _storage(request, monkeypatch):
    monkeypatch.setattr(evaluation, "storage_for", lambda *_: torch.device(request.param))


@pytest.mark.parametrize("critic", ["network", "model"])
def test_graphs_are_captured_and_agree_with_eager_steps(critic, monkeypatch, caplog):
    options = {"reduced_precision": False, "intervals": False}
    replayed = estimate(*COVERED[critic], **options)
    assert "without CUDA graphs" not in caplog.text
    monkeypatch.setattr(run, "train", partial(loop.train, graphs=False))
    assert replayed.value == pytest.approx(estimate(*COVERED[critic], **options).value, rel=5e-3)


@pytest.mark.usefixtures("_storage")
@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("critic", COVERED)
def test_each_class_of_critic_agrees_with_float32_on_the_cpu(critic, horizon):
    world, settings = replace(COVERED[critic][0], horizon=horizon), COVERED[critic][1]
    on_gpu, on_cpu = (
        estimate(world, settings),
        estimate(world, settings, device="cpu", reduced_precision=False),
    )
    assert critic_of(on_gpu) == critic_of(on_cpu)
    assert [on_gpu.value, value_of(world)] == pytest.approx([on_cpu.value] * 2, rel=0.04)


@pytest.mark.usefixtures("_storage")
@pytest.mark.parametrize("critic", GAPS)
def test_gaps_are_found(critic):
    found = estimate(*GAPS[critic])
    assert found.verdict == "unsupported"
    assert holds(found, value_of(GAPS[critic][0]))


@pytest.mark.usefixtures("_storage")
def test_every_estimator_runs(finite):
    names = [name for name in PRESETS if name != "minimax_plain"]
    result = dm.evaluate(finite.log, finite.policies, gamma=0.9, device="cuda", estimators=names)
    assert np.isfinite([each.value for each in result.estimates]).all()
