"""Without a GPU, a pretend one shows that no operation mixes the host's tensors with the device's."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import deep_minmax as dm
from deep_minmax import estimation, evaluation, optimization
from deep_minmax.assessment import practice
from deep_minmax.estimators.settings import PRESETS
from deep_minmax.fitting import model_rollouts, model_value
from deep_minmax.learning import loop, run
from tests.worlds import (
    cliff_in_a_model,
    cliff_in_the_actions,
    constant,
    critic_of,
    drift_past_the_time_limit,
    glide,
    log_of,
    one_pair_of_a_table,
    uniform,
)

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "__set__"}


def on_gpu(tensor):
    tensor = torch.func.debug_unwrap(tensor)
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(outputs, is_on_gpu):
    for tensor in tree_leaves(outputs):
        if isinstance(tensor, Tensor) and is_on_gpu:
            torch.func.debug_unwrap(tensor).untyped_storage().on_gpu = True
    return outputs


class PretendGPU(TorchFunctionMode):
    """Computes on the CPU, marks what would be on the GPU, and refuses what CUDA would."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_on_gpu = any(map(on_gpu, tensors))
        if func == Tensor.device.__get__:
            return GPU if is_on_gpu else CPU
        target = (
            CPU if name == "cpu" else kwargs.get("device", args[1:] and args[1]) if name == "to" else None
        )
        if isinstance(target, torch.device):
            to_gpu = target == GPU
            return args[0] if to_gpu == is_on_gpu else marked(args[0].clone(), to_gpu)
        if name in ("_parse_to", "_fused_adam_"):
            return func(*args, **kwargs)
        assert not (is_on_gpu and name in ("numpy", "__array__", "histogram")), f"{name} on the GPU"
        if kwargs.get("device") is not None:
            is_on_gpu, kwargs["device"] = kwargs["device"] == GPU, CPU
        elif is_on_gpu and name not in MAY_MIX:
            # The host's indices may pick from the GPU's tensor, and its single numbers go anywhere.
            checked = (
                tensors[:1] + tensors[len(tensors) - (name == "__setitem__") :]
                if "item__" in name
                else tensors
            )
            assert all(on_gpu(each) or each.dim() == 0 for each in checked), f"{name} mixes devices"
        outputs = func(*args, **kwargs)
        return outputs if name in ("copy_", "expand_as", "view_as") else marked(outputs, is_on_gpu)


@contextmanager
def pretending(storage, monkeypatch):
    for module in (evaluation, optimization):
        monkeypatch.setattr(module, "choose_device", lambda _: GPU)
    monkeypatch.setattr(evaluation, "storage_for", lambda *_: storage)
    monkeypatch.setattr(estimation, "free_bytes", lambda _: 2**35)
    with PretendGPU():
        yield


@pytest.fixture(autouse=True)
def _brief_training(monkeypatch):
    """Where a tensor lives shows in the first steps, and each costs much more here."""

    def brief(learner, steps, **options):
        return loop.train(learner, min(steps, 3), **options)

    monkeypatch.setattr(run, "train", brief)
    monkeypatch.setattr(model_rollouts, "MOST_ERROR", np.inf)
    monkeypatch.setattr(model_rollouts, "N_STEPS", 2)
    monkeypatch.setattr(model_value, "MOST_ROWS", 2**12)


def numbers(result):
    return np.array([[each.value, each.low, each.high, each.escape_chance] for each in result.estimates])


def test_the_pretend_gpu_refuses_to_mix():
    with PretendGPU(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device=GPU) + torch.ones(2)


def test_no_copy_is_left_to_race_with_its_reader():
    sources = list(Path(dm.__file__).parent.rglob("*.py"))
    assert len(sources) > 50
    assert not [file.name for file in sources if "non_blocking" in file.read_text(encoding="utf-8")]


MODELLED = dm.Minimax(steps=3, width=8, batch=16, adversary_width=4)
AUTO = replace(MODELLED, imagined_share=0.0)
NETWORK = replace(AUTO, critic="network")
FAR = {"starts": [[0.0], [30.0]]}
# Every world has a gap. The settings choose the critic.
PATHS = {
    "table": (one_pair_of_a_table(False), AUTO, {}),
    "timed table": (one_pair_of_a_table(False), AUTO, {"horizon": 5}),
    "network on a table": (one_pair_of_a_table(False), NETWORK, {"horizon": 5}),
    "drift": (drift_past_the_time_limit(False), AUTO, {}),
    "timed drift": (drift_past_the_time_limit(False), NETWORK, {"horizon": 9}),
    "linear": (cliff_in_the_actions(False), AUTO, FAR),
    "network": (cliff_in_the_actions(False), NETWORK, FAR | {"self_check": True}),
    "model": (cliff_in_a_model(False), MODELLED, FAR),
    "timed model": (replace(cliff_in_a_model(False), policy=uniform(0, 3)), MODELLED, {"horizon": 4}),
}
STORAGES = pytest.mark.parametrize("storage", [GPU, CPU], ids=["log on the device", "log on the host"])


@pytest.mark.parametrize("path", PATHS)
def test_every_path_of_the_default_estimator(path, monkeypatch, tmp_path):
    world, settings, options = PATHS[path]
    log, options = log_of(world, 600), {"gamma": 0.8, "estimators": [settings]} | options
    on_cpu = dm.evaluate(log, world.policy, device="cpu", **options)
    assert on_cpu.estimate().escape_chance > 0
    assert (critic_of(on_cpu.estimate()) == "model") == ("model" in path)
    for storage in (GPU, CPU):
        with pretending(storage, monkeypatch):
            pretend = dm.evaluate(log, world.policy, checkpoints=tmp_path / storage.type, **options)
        assert numbers(pretend) == pytest.approx(numbers(on_cpu), rel=0.02, abs=0.02)


@STORAGES
def test_single_decisions_with_logged_probabilities(storage, monkeypatch):
    log = log_of(replace(drift_past_the_time_limit(True), time_limit=1), 300)
    data = dm.load_dataset(log | {"terminals": log["timeouts"], "timeouts": log["terminals"]})
    with pretending(storage, monkeypatch):
        result = dm.evaluate(
            replace(data, action_probability=np.full(300, 0.5)), constant(1), estimators=[AUTO]
        )
    assert result.estimate().value == pytest.approx(1.3, abs=0.03)


@STORAGES
def test_a_failed_self_check(storage, monkeypatch):
    monkeypatch.setattr(practice, "SIGNIFICANT", 0)
    monkeypatch.setattr(practice, "MATERIAL", 0)
    log = log_of(glide(0.3), 300)
    with pretending(storage, monkeypatch):
        assert dm.evaluate(log, constant(0.0), gamma=0.8, estimators=[AUTO]).self_check.verdict == "weak"


def test_every_estimator_on_a_table(finite, monkeypatch):
    given = {"data": finite.log.split(0.05)[0], "policies": finite.policies["first"], "estimators": PRESETS}
    on_cpu = dm.evaluate(gamma=0.5, device="cpu", **given)
    for storage in (GPU, CPU):
        with pretending(storage, monkeypatch):
            pretend = dm.evaluate(gamma=0.5, **given)
        assert numbers(pretend) == pytest.approx(numbers(on_cpu), rel=0.02, abs=0.02, nan_ok=True)


def test_fitted_q_iteration(drift, monkeypatch, tmp_path):
    on_cpu = dm.fitted_q_iteration(drift, tmp_path / "cpu.safetensors", device="cpu")
    with pretending(GPU, monkeypatch):
        pretend = dm.fitted_q_iteration(drift, tmp_path / "gpu.safetensors")
    critics = [dm.load_policy(each).critic.state_dict() for each in (on_cpu, pretend)]
    torch.testing.assert_close(*critics, atol=1e-3, rtol=0)
