"""The agents of d3rlpy 2, rebuilt from their settings and weights without the library."""

import io
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from deep_minmax.core.errors import InputError
from deep_minmax.core.pickles import read_pickle
from deep_minmax.learning.units import part_of
from deep_minmax.policies.networks import Actor, Scale, layer_of, linear
from deep_minmax.policies.options import PolicyOptions

Weights = dict[str, Tensor]
Settings = dict[str, Any]

SETTINGS_FILE = "params.json"
Q_LEARNERS = ("dqn", "double_dqn", "nfq", "discrete_cql", "discrete_bcq")
CATEGORICAL = ("discrete_bc", "discrete_sac")
DETERMINISTIC = ("bc", "ddpg", "td3", "td3_plus_bc", "rebrac", "prdc")
SQUASHED = ("sac", "cql", "cal_ql")
CLIPPED = {"awac": (-6, 0), "iql": (-5, 2)}  # With the range of their log standard deviation.
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "swish": nn.SiLU, "none": nn.Identity}


class NotRebuilt(InputError):
    def __init__(self, part: str) -> None:
        super().__init__(
            f"This d3rlpy agent uses {part}, which can't be rebuilt from its weights. "
            'Export it with agent.save_policy("policy.pt"), and give that file.'
        )


def load_d3(path: Path, options: PolicyOptions) -> Actor:
    """What `save` writes, as `fit` does after each epoch."""
    saved = read_pickle(path.read_bytes())
    return _agent(json.loads(saved["config"]), io.BytesIO(saved["torch"]), options)


def has_settings(path: Path) -> bool:
    """Whether a run's settings lie beside the file."""
    settings = path.with_name(SETTINGS_FILE)
    return settings.is_file() and b'"action_size"' in settings.read_bytes()


def load_weights(path: Path, options: PolicyOptions) -> Actor:
    """What `save_model` writes. It has no settings of its own."""
    return _agent(json.loads(path.with_name(SETTINGS_FILE).read_bytes()), path, options)


def _agent(saved: Settings, file: Path | io.BytesIO, options: PolicyOptions) -> Actor:
    if "config" not in saved:
        raise NotRebuilt("the format of d3rlpy 1")
    kind, settings, size = saved["config"]["type"], saved["config"]["params"], saved["action_size"]
    if "transformer" in kind or kind == "tacr":
        raise InputError(
            "This agent is a transformer over past steps. "
            "Give a policy whose action depends on one observation only."
        )
    if kind not in (*Q_LEARNERS, *CATEGORICAL, *DETERMINISTIC, *SQUASHED, *CLIPPED):
        raise NotRebuilt(f"the algorithm {kind}")
    modules = torch.load(file, map_location="cpu", weights_only=True)
    factory = settings.get("actor_encoder_factory") or settings["encoder_factory"]
    scaler = _observation_scaler(settings["observation_scaler"], saved["observation_shape"])
    if kind in Q_LEARNERS:
        return Actor(scaler, _q_values(kind, modules, settings, size), None, False, spaces.Discrete(size))

    weights = modules["imitator" if kind in ("bc", "discrete_bc") else "policy"]
    body = nn.Sequential(scaler, _encoder(weights, factory))
    head: nn.Module = _linear(weights, "_mu" if "_mu.weight" in weights else "_fc")
    sampled = options.deterministic is False
    if kind in CATEGORICAL:
        scale = nn.Identity() if sampled and kind == "discrete_sac" else None
        return Actor(body, head, scale, False, spaces.Discrete(size))

    space = _action_range(settings["action_scaler"], size)
    if sampled and kind in CLIPPED:  # Their noise comes after the tanh.
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        half, (least, most) = (high - low) / 2, CLIPPED[kind]
        log_std = least + (most - least) * weights["_logstd"][0].sigmoid() + half.log()
        constant = Scale(linear(torch.zeros_like(weights["_mu.weight"]), log_std))
        return Actor(
            body, nn.Sequential(head, nn.Tanh(), linear(half.diag(), low + half)), constant, False, space
        )
    spread = Scale(_linear(weights, "_logstd"), (-20, 2)) if sampled and kind in SQUASHED else None
    return Actor(body, head, spread, True, space)


class Standardise(nn.Module):
    def __init__(self, shape: list[int], centre: Any, unit: Any) -> None:
        super().__init__()
        self.shape = shape
        self.centre, self.unit = (torch.tensor(each, dtype=torch.float32) for each in (centre, unit))

    def forward(self, obs: Any) -> Tensor:
        obs = torch.as_tensor(obs).float()
        if obs.ndim > 2 and len(self.shape) > 1 and list(obs.shape[1:]) != self.shape:
            raise InputError(f"was trained on observations of shape {self.shape}, not {list(obs.shape[1:])}.")
        return torch.div(obs.reshape(len(obs), *self.shape) - self.centre, self.unit)


def _observation_scaler(scaler: Settings, shape: list[int]) -> Standardise:
    given = {key: np.asarray(value) for key, value in scaler["params"].items()}
    match scaler["type"]:
        case "none":
            return Standardise(shape, 0, 1)
        case "pixel":
            return Standardise(shape, 0, 255)
        case "standard":
            return Standardise(shape, given["mean"], given["std"] + given["eps"])
        case "min_max":
            low, high = given["minimum"], given["maximum"]
            return Standardise(shape, (low + high) / 2, (high - low) / 2)
    raise NotRebuilt(f"the observation scaler {scaler['type']}")


def _action_range(scaler: Settings, size: int) -> spaces.Box:
    if scaler["type"] not in ("none", "min_max"):
        raise NotRebuilt(f"the action scaler {scaler['type']}")
    low, high = scaler["params"].get("minimum", -1), scaler["params"].get("maximum", 1)
    return spaces.Box(np.full(size, low, np.float32), np.full(size, high, np.float32))


def _linear(weights: Weights, name: str) -> nn.Linear:
    return linear(weights[f"{name}.weight"], weights[f"{name}.bias"])


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.add(self.layers(hidden))


def _encoder(weights: Weights, factory: Settings) -> nn.Sequential:
    weights, settings = part_of(weights, "_encoder"), factory["params"]
    if factory["type"] not in ("default", "vector", "pixel", "simba"):
        raise NotRebuilt(f"the encoder {factory['type']}")
    if not all(re.match(r"(_cnn|_last)?_layers\.\d+\.", key) for key in weights):
        raise NotRebuilt("the layers of an early d3rlpy 2")
    parts = [
        part_of(weights, name) for name in dict.fromkeys(".".join(key.split(".")[:2]) for key in weights)
    ]
    if factory["type"] == "simba":
        return nn.Sequential(*(layer_of(part) if "weight" in part else _simba_block(part) for part in parts))

    strides = [stride for *_, stride in settings["filters"]] if "filters" in settings else [4, 2, 1]
    names = [settings["activation"] for part in parts if part["weight"].ndim > 1]
    names[-1] = (
        "none" if settings.get("exclude_last_activation") else settings.get("last_activation") or names[-1]
    )
    if unknown := set(names) - set(ACTIVATIONS):
        raise NotRebuilt(f"the activation {unknown.pop()}")
    layers = nn.Sequential()
    for part in parts:  # Normalisation follows the activation. Dropout has no weights, and is off.
        rank = part["weight"].ndim
        layers.extend([nn.Flatten()] if rank == 2 and "_last_layers.0.weight" in weights else [])
        layers.append(layer_of(part, strides.pop(0) if rank == 4 else 1))
        layers.extend([ACTIVATIONS[names.pop(0)]()] if rank > 1 else [])
    return layers


def _simba_block(weights: Weights) -> Residual:
    norm, first, second = (layer_of(part_of(weights, f"_layers.{i}")) for i in (0, 1, 3))
    return Residual(norm, first, nn.ReLU(), second)


class QValues(nn.Module):
    """The critics' mean. With an imitator, as in BCQ, only among the actions that it finds likely enough."""

    def __init__(self, critics: list[nn.Module], imitator: nn.Module | None, flexibility: float) -> None:
        super().__init__()
        self.critics, self.imitator, self.flexibility = nn.ModuleList(critics), imitator, flexibility

    def forward(self, obs: Tensor) -> Tensor:
        values = torch.stack([critic(obs) for critic in self.critics]).mean(0)
        if self.imitator is None:
            return values
        logits = self.imitator(obs)
        is_likely = logits - logits.amax(1, keepdim=True) > math.log(self.flexibility)
        return values.where(is_likely, -torch.inf)


def _q_values(kind: str, modules: dict[str, Weights], settings: Settings, size: int) -> QValues:
    factory, q_function = settings["encoder_factory"], settings["q_func_factory"]
    if q_function["type"] not in ("mean", "qr", "iqn"):
        raise NotRebuilt(f"the Q function {q_function['type']}")
    critics: list[nn.Module] = []
    while weights := part_of(modules["q_funcs"], str(len(critics))):
        # The mean over quantiles is linear in the features, so it folds into the last layer.
        weight, bias = (
            weights[f"_fc.{name}"].unflatten(0, (size, -1)).mean(1) for name in ("weight", "bias")
        )
        if q_function["type"] == "iqn":
            embed = _linear(weights, "_embed")
            levels = torch.linspace(0, 1, q_function["params"]["n_greedy_quantiles"])
            cosines = torch.cos(math.pi * torch.arange(1, embed.in_features + 1) * levels[:, None])
            weight = weight * embed(cosines).relu().mean(0)
        critics.append(nn.Sequential(_encoder(weights, factory), linear(weight, bias)))
    if kind != "discrete_bcq":
        return QValues(critics, None, 0)
    imitator = nn.Sequential(_encoder(modules["imitator"], factory), _linear(modules["imitator"], "_fc"))
    return QValues(critics, imitator, settings["action_flexibility"])
