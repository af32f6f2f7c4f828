"""A game's trained critic and weight network: saved, reloaded and queried."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.estimators.minimax import Game
from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.choices import mean_action
from deep_minmax.fitting.ratio import occupancy_ratio
from deep_minmax.learning.checkpoints import load_tensors, save_tensors
from deep_minmax.learning.networks import Critic, LogRatio, Sign, Stack, envelope, pair_inputs, time_inputs
from deep_minmax.learning.units import Units, part_of
from deep_minmax.policies.bound import bind

KIND, FOLDER = "game", "networks"


@dataclass(frozen=True)
class Networks:
    """One policy's networks. Queries take that policy too, as the networks compare actions with its own."""

    units: Units
    details: dict[str, Any]
    critic: Critic
    sign: Sign
    log_ratio: LogRatio | None

    @torch.no_grad()
    def q(self, policy: Any, obs: Any, action: Any, steps_left: int | None = None) -> Tensor:
        """Q(s, a) in the log's reward units, for a batch of raw observations and actions. [B]."""
        inputs = self._timed(self._inputs(policy, obs, action), steps_left)
        values: Tensor = self.details["reward_unit"] * self.critic.bounded(inputs).mean(0)
        return values

    @torch.no_grad()
    def ratio(self, policy: Any, obs: Any, action: Any) -> Tensor:
        """d^π/ρ, scaled to have mean 1 on the log. [B]."""
        if self.log_ratio is None:
            raise InputError("This game had no envelope, so it learned no ratio.")
        ratio: Tensor = (
            self.log_ratio(self._inputs(policy, obs, action))[0] - self.details["log_scale"]
        ).exp()
        return ratio

    @torch.no_grad()
    def weight(self, policy: Any, obs: Any, action: Any, steps_left: int | None = None) -> Tensor:
        """w = m·u, in [−c, c], with the envelope's base at its mean of 1. [B]."""
        bound, share = self.details["weight_bound"], self.details["envelope_share"]
        m = envelope(self.ratio(policy, obs, action), 1.0, share, bound) if share else bound
        weight: Tensor = m * self.sign(self._timed(self._inputs(policy, obs, action), steps_left)).mean(0)
        return weight

    def _inputs(self, policy: Any, obs: Any, action: Any) -> Tensor:
        layout, scales, rows = self.units.layout, self.units.scales, self.units.rows(obs)
        taken, mean = torch.as_tensor(action).cpu(), None
        if taken.numel() != len(rows) * (
            len(scales.action_mean) if scales.action_mean.is_floating_point() else 1
        ):
            raise InputError(
                f"action is {tuple(taken.shape)}. Give one of {layout.action_space} for each observation."
            )
        taken = taken.float().reshape(len(rows), -1) if layout.action_space.shape else taken.reshape(-1)
        if self.details["policy_inputs"]:
            with seeded(0):
                mean = mean_action(
                    bind(policy, layout.observation_space, layout.action_space, rows), scales, rows
                )
        return pair_inputs(self.units.states(rows), scales.actions(taken), mean)[None]

    def _timed(self, inputs: Tensor, steps_left: int | None) -> Tensor:
        if horizon := self.details["horizon"]:
            remaining = torch.full(inputs.shape[:2], horizon if steps_left is None else steps_left)
            inputs = torch.cat([inputs, time_inputs(remaining, self.details["gamma"], horizon)], -1)
        return inputs.expand(len(self.critic.weights[0]), -1, -1)


def save_networks(game: Game, settings: Minimax, skip: Container[str]) -> None:
    """One file for each policy, if the run has a folder."""
    problem, replicas, critic = game.critics.problem, game.critics.replicas, game.critics.network
    log, run = problem.log, problem.run
    if run.checkpoints is None:
        return
    shared, details = Units.stored(log)
    details |= {name: getattr(settings, name) for name in ("weight_bound", "envelope_share", "policy_inputs")}
    details |= {"gamma": log.gamma, "horizon": log.horizon, "reward_unit": log.reward_unit}
    details |= {"scale": critic.scale, "bounds": log.value_range, "estimator": run.estimator}
    for k, name in enumerate(run.policies):
        if name in skip or game.fits[k].failure:
            continue
        own = slice(k * replicas, (k + 1) * replicas)
        networks: dict[str, Stack] = {"critic": critic.members(own), "sign": game.sign.members(own)}
        if settings.envelope_share:
            networks["ratio"] = occupancy_ratio(problem).network.members(slice(k, k + 1))
            details["log_scale"] = float(occupancy_ratio(problem).log_scale[k])
        tensors = {
            f"{role}.{key}": value
            for role, net in networks.items()
            for key, value in net.state_dict().items()
        }
        file = run.checkpoints(f"{FOLDER}/{derive_seed(run.estimator, name):08x}.safetensors")
        save_tensors(file, KIND, shared | tensors, policy=name, **details)


def load_networks(
    folder: str | Path, estimator: str | None = None, encoder: Callable[[Any], Tensor] | None = None
) -> dict[str, Networks]:
    """Each policy's networks, from a run's folder or the `checkpoints` folder of `evaluate`."""
    folder = Path(folder).expanduser()
    files = [*folder.glob(f"{FOLDER}/*.safetensors"), *folder.glob(f"checkpoints/{FOLDER}/*.safetensors")]
    stored = [load_tensors(file, KIND) for file in sorted(files)]
    names = sorted({details["estimator"] for _, details in stored})
    if not names:
        raise InputError(
            f"{folder} holds no trained networks. Minimax estimators leave them in a run's folder."
        )
    if (estimator or names[0]) not in names or (estimator is None and len(names) > 1):
        raise InputError(f"{folder} holds the networks of {', '.join(names)}. Name one as estimator=.")
    found = {}
    for tensors, details in stored:
        if details["estimator"] == (estimator or names[0]):
            options = {
                "scale": details["scale"],
                "bounds": details["bounds"],
                "timed": bool(details["horizon"]),
            }
            found[details["policy"]] = Networks(
                Units.load(tensors, details, encoder),
                details,
                Critic.from_state(part_of(tensors, "critic"), **options),
                Sign.from_state(part_of(tensors, "sign")),
                LogRatio.from_state(part_of(tensors, "ratio")) if details["envelope_share"] else None,
            )
    return found
