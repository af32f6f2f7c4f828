"""Without a GPU, a pretend one shows that no operation mixes the host's tensors with the device's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import deep_minmax as dm
from deep_minmax import estimation, evaluation
from deep_minmax.estimators.settings import PRESETS

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "__set__"}


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(outputs, is_on_gpu):
    for tensor in tree_leaves(outputs):
        if isinstance(tensor, Tensor) and is_on_gpu:
            tensor.untyped_storage().on_gpu = True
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


@pytest.fixture(params=[GPU, CPU], ids=["log on the device", "log on the host"])
def evaluate_on_both(request, monkeypatch):
    def evaluate(*inputs, **options):
        on_cpu = dm.evaluate(*inputs, device="cpu", **options)
        monkeypatch.setattr(evaluation, "choose_device", lambda _: GPU)
        monkeypatch.setattr(evaluation, "storage_for", lambda *_: request.param)
        monkeypatch.setattr(estimation, "free_bytes", lambda _: 2**35)
        with PretendGPU():
            return on_cpu, dm.evaluate(*inputs, **options)

    return evaluate


def values(result):
    return [estimate.value for estimate in result.estimates]


def test_the_pretend_gpu_refuses_to_mix():
    with PretendGPU(), pytest.raises(AssertionError, match="mixes"):
        torch.ones(2, device=GPU) + torch.ones(2)


def test_a_game_with_imagined_rows(drift, evaluate_on_both, tmp_path):
    settings = dm.Minimax(steps=150, width=8)
    policy = lambda obs: torch.rand(len(obs), 1)  # noqa: E731
    on_cpu, pretend = evaluate_on_both(drift, policy, gamma=0.5, estimators=[settings])
    assert np.isfinite(pretend.estimate().diagnostics["model_error"])
    assert values(pretend) == pytest.approx(values(on_cpu), rel=0.02)


def test_every_estimator_on_a_table(finite, evaluate_on_both):
    brief = {
        name: replace(each, steps=5) if hasattr(each, "steps") else each for name, each in PRESETS.items()
    }
    on_cpu, pretend = evaluate_on_both(finite.log, finite.policies["first"], gamma=0.5, estimators=brief)
    assert values(pretend) == pytest.approx(values(on_cpu), rel=0.02, nan_ok=True)


def test_a_finite_horizon(drift, evaluate_on_both):
    policy = lambda obs: torch.rand(len(obs), 1)  # noqa: E731
    on_cpu, pretend = evaluate_on_both(drift, policy, gamma=1.0, horizon=3, estimators=[dm.Minimax(steps=5)])
    assert values(pretend) == pytest.approx(values(on_cpu), rel=0.02)
