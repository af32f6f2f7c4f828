from functools import partial

import numpy as np
import pytest
import torch

import deep_minmax as dm
from deep_minmax import evaluation
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.fitting import problem
from deep_minmax.learning import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def values(finite, **options):
    result = dm.evaluate(finite.log, finite.policies, gamma=0.9, **{"device": "cuda"} | options)
    return np.array([estimate.value for estimate in result.estimates])


def test_graphs_agree_with_eager_steps(finite, monkeypatch):
    options = {"estimators": [dm.Minimax(steps=110, exact_solve=False)], "intervals": False}
    replayed = values(finite, reduced_precision=False, **options)
    monkeypatch.setattr(problem, "train", partial(loop.train, graphs=False))
    assert replayed == pytest.approx(values(finite, reduced_precision=False, **options), abs=1e-4)


def test_reduced_precision_agrees_with_float32_on_the_cpu(finite):
    assert values(finite) == pytest.approx(values(finite, device="cpu", reduced_precision=False), abs=0.01)


def test_a_log_fed_from_the_host_gives_the_same_values(finite, monkeypatch):
    options = {"estimators": ["minimax", "doubly_robust", "linear"]}
    resident = values(finite, **options)
    monkeypatch.setattr(evaluation, "storage_for", lambda *_: torch.device("cpu"))
    assert values(finite, **options) == pytest.approx(resident, abs=0.03)


def test_every_estimator_runs(finite):
    names = [name for name in PRESETS if name != "minimax_plain"]
    assert np.isfinite(values(finite, estimators=names)).all()


def test_a_finite_horizon(finite):
    assert values(finite, horizon=5) == pytest.approx(finite.truths(0.9, 5), abs=0.1)
