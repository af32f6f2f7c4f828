"""Stable-Baselines3 and sb3-contrib agents, rebuilt from their weights without the library."""

import base64
import io
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.functional import one_hot

from deep_minmax.core.errors import InputError
from deep_minmax.core.pickles import as_array, read_pickle
from deep_minmax.data.spaces import Array, Space, width
from deep_minmax.learning.units import part_of
from deep_minmax.policies.choices import ActionSpace
from deep_minmax.policies.networks import MAX_WEIGHT_BYTES, Actor, Scale, activated, layer_of, linear
from deep_minmax.policies.noise import Policy, with_noise
from deep_minmax.policies.options import PolicyOptions
from deep_minmax.policies.vecnormalize import Statistics, Traces, as_observation, find_statistics


class CustomAgent(InputError):
    """The agent's network is the user's code, which the zip can't give us without running it."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"This agent uses {part}, which can't be rebuilt from its weights. If you trust the file, "
            "load it with Stable-Baselines3 and give the model itself, or file.py:name."
        )


@dataclass(frozen=True)
class Layout:
    """Where a family of algorithms keeps its actor in the state dict."""

    extractor: str
    stacks: tuple[str, ...]  # Their linear layers, in order. The last of all is the head.
    log_std: str | None = None
    activation: str = "ReLU"


SOFT = Layout("actor.features_extractor", ("actor.latent_pi", "actor.mu"), "actor.log_std")
LAYOUTS = {
    "stable_baselines3.common.policies": Layout(  # PPO, A2C and TRPO. Before 1.8 they could share layers.
        "features_extractor",
        ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
        "log_std",
        "Tanh",
    ),
    "stable_baselines3.sac.policies": SOFT,
    "sb3_contrib.tqc.policies": SOFT,
    "stable_baselines3.td3.policies": Layout("actor.features_extractor", ("actor.mu",)),  # And DDPG.
    "stable_baselines3.dqn.policies": Layout("q_net.features_extractor", ("q_net.q_net",)),
    "sb3_contrib.ars.policies": Layout("features_extractor", ("action_net",)),
}


class Features(nn.Module):
    """VecNormalize, then SB3's preprocessing and its standard extractors."""

    def __init__(self, space: Space, statistics: Statistics | None, cnns: dict[Any, nn.Module], scale: bool):
        super().__init__()
        self.space, self.statistics, self.cnns, self.scale_images = space, statistics, cnns, scale

    def forward(self, obs: Any) -> Tensor:
        if isinstance(self.space, spaces.Dict):
            obs = {key: _channels_first(obs[key], part) for key, part in self.space.items()}
            obs = self.statistics(obs) if self.statistics else obs
            return torch.cat([self._extract(key, obs[key], part) for key, part in self.space.items()], dim=1)
        obs = _channels_first(obs, self.space)
        return self._extract(None, self.statistics(obs) if self.statistics else obs, self.space)

    def _extract(self, key: str | None, obs: Tensor, space: Space) -> Tensor:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            columns = obs.long().reshape(len(obs), -1).T
            parts = [one_hot(column, size) for column, size in zip(columns, sizes.tolist(), strict=True)]
            return torch.cat(parts, 1).float()
        obs = obs.float() / 255 if self.scale_images and _is_image(space) else obs.float()
        features: Tensor = self.cnns[key](obs) if key in self.cnns else obs.reshape(len(obs), -1)
        return features


def _is_image(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _channels_first(obs: Any, space: Space) -> Tensor:
    batch = torch.as_tensor(obs)
    return batch.permute(0, 3, 1, 2) if batch.ndim == 4 and batch.shape[1:] != space.shape else batch


class GaussianScale(nn.Module):
    """One scale for all states; or, with gSDE, the scale that its noise has in each state."""

    def __init__(self, log_std: Tensor, use_expln: bool) -> None:
        super().__init__()
        self.std = log_std.float().exp()
        if use_expln and log_std.ndim == 2:
            self.std = torch.where(log_std > 0, log_std.clamp(min=0).log1p() + 1, self.std)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.std if self.std.ndim == 1 else (hidden.square() @ self.std.square() + 1e-6).sqrt()


class Agent(Actor):
    observation_space: Space
    doubt: Traces | None = None  # Kept where the zip alone can't rule out a VecNormalize.

    def check_fit(self, observation_space: Space, action_space: ActionSpace, rows: Array) -> None:
        """Called by `bind`. An error's message continues "The policy ..."."""
        own = self.action_space
        if isinstance(own, spaces.Box) and isinstance(action_space, spaces.Box):
            same_actions = own.shape == action_space.shape and (
                not (own.is_bounded() and action_space.is_bounded())
                or np.allclose([own.low, own.high], [action_space.low, action_space.high])
            )
        else:
            same_actions = getattr(own, "n", None) == getattr(action_space, "n", None)
        if not same_actions or width(observation_space) < width(self.observation_space):
            raise InputError(
                f"was trained on observations {self.observation_space} and actions {own}, but here they are "
                f"{observation_space} and {action_space}. If it was trained behind a wrapper that stacks "
                "frames or rescales actions, give a function that does the same around it."
            )
        if self.doubt:
            self.doubt.check_raw(observation_space, rows)


def check_usable(module: str) -> None:
    """Refuse the kinds of policy, by their module, that need more than an observation."""
    if module.startswith("sb3_contrib.common.recurrent."):
        raise InputError(
            "This agent is recurrent. Give a policy whose action depends on one observation only."
        )
    if module.startswith("sb3_contrib.common.maskable."):
        raise InputError(
            "This agent is a MaskablePPO, and without its action masks it is another policy. Give a function "
            "that passes them: lambda obs: model.predict(obs, action_masks=masks(obs), deterministic=True)[0]"
        )


def load_zip(path: Path, options: PolicyOptions) -> Policy:
    return rebuild(path, options, path)


def rebuild(
    file: Path | io.BytesIO, options: PolicyOptions, home: Path | None, statistics: Statistics | None = None
) -> Policy:
    """The agent in a zip. Unless `statistics` are given, they are looked for beside `home`."""
    with zipfile.ZipFile(file) as archive:
        if archive.getinfo("data").file_size + archive.getinfo("policy.pth").file_size > MAX_WEIGHT_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_WEIGHT_BYTES:,} bytes")
        data = json.loads(archive.read("data"))
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
    module, _, policy_class = _unpickled(data["policy_class"]).origin.rpartition(".")
    check_usable(module)
    if module not in LAYOUTS:
        raise CustomAgent(f"the policy class {data['policy_class'].get('__module__', module)}")
    layout, settings = LAYOUTS[module], data.get("policy_kwargs") or {}
    obs_space, action_space = (_space(_unpickled(data[key])) for key in ("observation_space", "action_space"))
    if not isinstance(action_space, spaces.Box | spaces.Discrete):
        raise InputError(f"This agent's actions are {action_space}. Only Box and Discrete can be evaluated.")

    seen, original = (
        as_observation(_unpickled(data.get(key))) for key in ("_last_obs", "_last_original_obs")
    )
    traces = Traces(obs_space, seen, original, off_policy="buffer_size" in data)
    statistics = statistics or find_statistics(home, traces, options.vecnormalize)
    cnns = _cnns(weights, layout, settings, obs_space)
    features = Features(obs_space, statistics, cnns, settings.get("normalize_images", True))

    *hidden, last = (layer for stack in layout.stacks for layer in _linears(weights, stack))
    body = nn.Sequential(features, *activated(hidden, _activation(settings, layout)))
    head: nn.Module = last
    if layout is SOFT and data.get("use_sde") and (limit := settings.get("clip_mean", 2.0)) > 0:
        head = nn.Sequential(last, nn.Hardtanh(-limit, limit))
    squashes_by_default = layout.stacks[-1] == "actor.mu" or policy_class == "ARSPolicy"
    squash = settings.get("squash_output", squashes_by_default)
    sampled = options.deterministic is False
    scale = _scale(weights, layout, settings, action_space) if sampled else None
    agent = Agent(body, head, scale, squash, action_space)
    agent.observation_space = obs_space
    agent.doubt = traces.in_doubt(statistics, options.vecnormalize)
    # DQN's own predict flips one coin for the whole batch. This flips one for each row.
    return with_noise(agent, data.get("exploration_rate", 0) if sampled else 0, action_space)


def _unpickled(entry: Any) -> Any:
    return None if entry is None else read_pickle(base64.b64decode(entry[":serialized:"]))


def _space(saved: Any) -> Space:
    """From the pickle, since the text beside it abbreviates large arrays. Gym's classes are read too."""
    kind, state = saved.origin.rpartition(".")[2], saved.state
    if kind == "Box":
        low, high = as_array(state["low"]), as_array(state["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if kind == "Discrete":
        return spaces.Discrete(int(as_array(state["n"])))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(as_array(state["nvec"]))
    if kind == "MultiBinary":
        return spaces.MultiBinary(state.get("_shape") or state["shape"])
    if kind == "Dict":
        return spaces.Dict([(key, _space(part)) for key, part in state["spaces"].items()])
    raise CustomAgent(f"the space {saved.origin}")


def _linears(weights: dict[str, Tensor], stack: str) -> list[nn.Linear]:
    names = [key.removesuffix(".weight") for key in weights if re.fullmatch(rf"{stack}(\.\d+)?\.weight", key)]
    if any(weights[f"{name}.weight"].ndim != 2 for name in names):
        raise CustomAgent("an activation with weights of its own")
    return [linear(weights[f"{name}.weight"], weights.get(f"{name}.bias")) for name in names]


def _activation(settings: dict[str, Any], layout: Layout) -> Any:
    text = settings.get("activation_fn")
    match = re.fullmatch(r"<class 'torch\.nn\.modules\.(?:activation|linear)\.(\w+)'>", text or "")
    if text and not match:
        raise CustomAgent(f"the activation {text}")
    return getattr(nn, match[1] if match else layout.activation)


def _cnns(
    weights: dict[str, Tensor], layout: Layout, settings: dict[str, Any], space: Space
) -> dict[Any, nn.Module]:
    extractor = settings.get("features_extractor_class")
    if extractor and "'stable_baselines3.common.torch_layers." not in extractor:
        raise CustomAgent(f"the features extractor {extractor}")
    if settings.get("sde_net_arch") is not None:
        raise CustomAgent("sde_net_arch")
    cnns: dict[Any, nn.Module] = {}
    for key in space.keys() if isinstance(space, spaces.Dict) else [None]:
        prefix = layout.extractor if key is None else f"{layout.extractor}.extractors.{key}"
        if f"{prefix}.cnn.0.weight" in weights:  # NatureCNN.
            strides = {"cnn.0": 4, "cnn.2": 2, "cnn.4": 1, "linear.0": 1}
            *layers, dense = (
                layer_of(part_of(weights, f"{prefix}.{name}"), stride) for name, stride in strides.items()
            )
            cnns[key] = nn.Sequential(*activated(layers, nn.ReLU), nn.Flatten(), dense, nn.ReLU())
    return cnns


def _scale(
    weights: dict[str, Tensor], layout: Layout, settings: dict[str, Any], space: Space
) -> nn.Module | None:
    if layout.log_std is None:
        return None
    if isinstance(space, spaces.Discrete):
        return nn.Identity()  # Scores need no scale to be sampled.
    if layout.log_std in weights:
        return GaussianScale(weights[layout.log_std], settings.get("use_expln", False))
    return Scale(_linears(weights, layout.log_std)[0], limits=(-20, 2))
