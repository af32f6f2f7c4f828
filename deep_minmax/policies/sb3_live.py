"""Stable-Baselines3 models and policies that are already in memory."""

import io
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array, Space
from deep_minmax.policies.calling import evaluating
from deep_minmax.policies.noise import Policy, with_noise
from deep_minmax.policies.options import NO_STATISTICS, PolicyOptions
from deep_minmax.policies.sb3 import CustomAgent, check_usable, rebuild
from deep_minmax.policies.vecnormalize import Statistics, Traces, find_statistics, statistics_of


def is_live_agent(source: Any) -> bool:
    return hasattr(source, "predict") and any(
        base.__module__.startswith("stable_baselines3.") for base in type(source).__mro__
    )


@dataclass(frozen=True, eq=False)
class Predicting:
    """An agent with a network of the user's own, called through its `predict`."""

    network: Any
    statistics: Statistics | None
    deterministic: bool
    doubt: Traces | None

    def check_fit(self, observation_space: Space, _: Space, rows: Array) -> None:
        if self.doubt:
            self.doubt.check_raw(observation_space, rows)

    @property
    def action_space(self) -> Any:
        return self.network.action_space

    def __call__(self, obs: Any) -> Any:
        obs = tree_map(np.asarray, self.statistics(obs) if self.statistics else obs)
        with evaluating(self.network):  # It restores the training mode that predict turns off.
            return self.network.predict(obs, deterministic=self.deterministic)[0]


def load_live_agent(model: Any, options: PolicyOptions) -> Policy:
    network = getattr(model, "policy", model)
    for base in type(network).__mro__:
        check_usable(base.__module__)
    wrapper = None if network is model else model.get_vec_normalize_env()
    statistics = statistics_of(wrapper) if wrapper is not None and options.vecnormalize is None else None
    buffer = getattr(model, "replay_buffer", None)
    if wrapper is None and options.vecnormalize is None and buffer is not None and buffer.size():
        options = replace(options, vecnormalize=NO_STATISTICS)  # It was trained here, without a wrapper.
    home = type(model).predict.__module__
    if network is not model and home.startswith(("stable_baselines3.", "sb3_contrib.")):
        saved = io.BytesIO()
        model.save(saved)
        try:
            return rebuild(saved, options, None, statistics)
        except CustomAgent:
            pass
    seen, original = (getattr(model, key, None) for key in ("_last_obs", "_last_original_obs"))
    traces = Traces(model.observation_space, seen, original, off_policy=hasattr(model, "buffer_size"))
    statistics = statistics or find_statistics(None, traces, options.vecnormalize)
    sampled = options.deterministic is False
    if sampled and getattr(getattr(network, "actor", network), "use_sde", False):
        raise InputError(
            "This agent can only be called through predict, which reuses one draw of gSDE's noise. "
            "Evaluate it deterministically, or give a function that returns its Distribution."
        )
    doubt = traces.in_doubt(statistics, options.vecnormalize)
    exploration = getattr(model, "exploration_rate", 0) if sampled else 0
    return with_noise(Predicting(network, statistics, not sampled, doubt), exploration, model.action_space)
