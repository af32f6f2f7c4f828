"""A game's critic and weights: saved, reloaded and queried."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.spaces import Array
from deep_minmax.fitting.choices import mean_action
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.basis import Basis, action_code
from deep_minmax.learning.checkpoints import load_tensors, save_tensors
from deep_minmax.learning.log import discounted_steps
from deep_minmax.learning.networks import Critic, LogRatio, Sign, envelope, pair_inputs, time_inputs
from deep_minmax.learning.units import Units, part_of
from deep_minmax.policies.bound import bind_to

KIND, FOLDER = "game", "networks"
_NEGLIGIBLE = 1e-3  # Of the discounted weight, past the steps that are left.


@dataclass(frozen=True)
class Networks:
    """One policy's critic and weights. Queries take that policy too, as they compare actions with its own."""

    units: Units
    details: dict[str, Any]
    tensors: dict[str, Tensor]

    @torch.no_grad()
    def q(self, policy: Any, obs: Any, action: Any, steps_left: int | None = None) -> Tensor:
        """Q(s, a) in the log's reward units, for a batch of raw observations and actions. [B]."""
        details, left = self.details, self._left(steps_left)
        shift = details["reward_shift"]
        if shift:  # Without one, the number of steps may be infinite.
            shift *= discounted_steps(details["gamma"], left)
        values: Tensor = details["reward_unit"] * self._q(policy, obs, action, left) + shift
        return values

    @torch.no_grad()
    def ratio(self, policy: Any, obs: Any, action: Any) -> Tensor:
        """d^π/ρ, scaled to have mean 1 on the log. [B]."""
        return self._ratio(policy, obs, action)

    @torch.no_grad()
    def weight(self, policy: Any, obs: Any, action: Any, steps_left: int | None = None) -> Tensor:
        """The game's w: a network's m·u, in [−c, c], or the ratio where the game was solved exactly. [B]."""
        return self._weight(policy, obs, action, self._left(steps_left))

    def _q(self, policy: Any, obs: Any, action: Any, left: float) -> Tensor:
        """A table's or a linear critic's, whose coefficients are kept at some of the times left."""
        knots, coefficients = self.tensors["knots"].numpy(), self.tensors["q"].float()
        if len(knots) == 1 and left < np.inf and self.details["gamma"] ** left > _NEGLIGIBLE:
            raise InputError(
                f"This game's horizon was too far off to matter, so it has no Q with {left} steps left. "
                f"Evaluate with horizon={left}."
            )
        place = float(np.interp(left, knots, np.arange(len(knots))))
        between = coefficients[int(place)].lerp(coefficients[min(int(place) + 1, len(knots) - 1)], place % 1)
        return self._read(between, policy, obs, action, left)

    def _ratio(self, policy: Any, obs: Any, action: Any) -> Tensor:
        return self._read(self.tensors["ratio"].float(), policy, obs, action, self._left(None))

    def _weight(self, policy: Any, obs: Any, action: Any, left: float) -> Tensor:
        return self._ratio(policy, obs, action)

    def _read(self, coefficients: Tensor, policy: Any, obs: Any, action: Any, left: float) -> Tensor:
        rows, taken = self._checked(obs, action)
        if self.details["critic"] == "table":
            known = {tuple(row): state for state, row in enumerate(self.tensors["rows"].tolist())}
            states = [
                known.get(tuple(row)) for row in rows.astype(self.tensors["rows"].numpy().dtype).tolist()
            ]
            if None in states:
                raise InputError(f"This critic is a table, and has no state {rows[states.index(None)]}.")
            return (coefficients[states] * taken).sum(-1)
        mean = self._mean_action(policy, rows)
        code = action_code(taken, mean, not self.units.scales.action_mean.is_floating_point())
        step = self.details["horizon"] - left if self.details["horizon"] else 0
        steps = torch.full((len(rows),), min(step, self.details["last_step"]))
        blocks = Basis(**part_of(self.tensors, "basis")).blocks(self.units.states(rows), steps, code, mean)
        return torch.cat(blocks, -1) @ coefficients

    def _left(self, steps_left: int | None) -> float:
        horizon: float | None = self.details["horizon"]
        if steps_left is None:
            return horizon or np.inf
        if horizon is None:
            raise InputError("This game had no horizon. Leave steps_left out, or evaluate with one.")
        if not 0 <= steps_left <= horizon:
            raise InputError(f"steps_left is {steps_left}. Give a number from 0 to {horizon}, the horizon.")
        return steps_left

    def _checked(self, obs: Any, action: Any) -> tuple[Array, Tensor]:
        """Flat rows, and scaled actions."""
        scales, rows = self.units.scales, self.units.rows(obs)
        advice = f"Give one of {self.units.layout.action_space} for each observation."
        try:
            taken, is_continuous = torch.as_tensor(action).cpu(), scales.action_mean.is_floating_point()
        except (TypeError, ValueError) as error:
            raise InputError(f"action isn't an array of numbers. {advice}") from error
        if taken.numel() != len(rows) * (len(scales.action_mean) if is_continuous else 1):
            raise InputError(f"action is {tuple(taken.shape)}. {advice}")
        scaled = scales.actions(taken.float().reshape(len(rows), -1) if is_continuous else taken.reshape(-1))
        if not is_continuous and not scaled.any(-1).all():
            raise InputError(f"action has a number that the log's actions don't. {advice}")
        return rows, scaled

    def _mean_action(self, policy: Any, rows: Array) -> Tensor:
        with seeded(0):
            return mean_action(
                bind_to(policy, replace(self.units.layout, obs=rows), "policy"), self.units.scales, rows
            )


class _NeuralNetworks(Networks):
    def _q(self, policy: Any, obs: Any, action: Any, left: float) -> Tensor:
        options = {name: self.details[name] for name in ("scale", "bounds")}
        critic = Critic.from_state(part_of(self.tensors, "critic"), timed=left < np.inf, **options)
        return critic.bounded(self._timed(self._inputs(policy, obs, action), left)).mean(0)

    def _ratio(self, policy: Any, obs: Any, action: Any) -> Tensor:
        if not self.details["envelope_share"]:
            raise InputError("This game had no envelope, so it learned no ratio.")
        log_ratio = LogRatio.from_state(part_of(self.tensors, "ratio"))
        ratio: Tensor = (log_ratio(self._inputs(policy, obs, action))[0] - self.details["log_scale"]).exp()
        return ratio

    def _weight(self, policy: Any, obs: Any, action: Any, left: float) -> Tensor:
        bound, share = self.details["weight_bound"], self.details["envelope_share"]
        m = envelope(self._ratio(policy, obs, action), 1.0, share, bound) if share else bound
        sign = Sign.from_state(part_of(self.tensors, "sign"))
        weight: Tensor = m * sign(self._timed(self._inputs(policy, obs, action), left)).mean(0)
        return weight

    def _inputs(self, policy: Any, obs: Any, action: Any) -> Tensor:
        rows, taken = self._checked(obs, action)
        mean = self._mean_action(policy, rows) if self.details["policy_inputs"] else None
        return pair_inputs(self.units.states(rows), taken, mean)[None]

    def _timed(self, inputs: Tensor, left: float) -> Tensor:
        if horizon := self.details["horizon"]:
            time = time_inputs(torch.full(inputs.shape[:2], left), self.details["gamma"], horizon)
            inputs = torch.cat([inputs, time], -1)
        return inputs.expand(len(self.tensors["critic.weights.0"]), -1, -1)


def save_networks(problem: Problem, fits: Sequence[Fit]) -> None:
    """One file for each fit that has networks, if the run has a folder."""
    log, run = problem.log, problem.run
    for name, fit in zip(run.policies, fits, strict=True):
        if run.checkpoints is not None and fit.networks is not None:
            (shared, details), (tensors, own) = Units.stored(log), fit.networks()
            details |= {key: getattr(log, key) for key in ("gamma", "horizon", "reward_unit", "reward_shift")}
            file = run.checkpoints(f"{FOLDER}/{derive_seed(run.estimator, name):08x}.safetensors")
            save_tensors(file, KIND, shared | tensors, policy=name, estimator=run.estimator, **details | own)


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
    return {
        details["policy"]: (_NeuralNetworks if details["critic"] == "network" else Networks)(
            Units.load(tensors, details, encoder), details, tensors
        )
        for tensors, details in stored
        if details["estimator"] == (estimator or names[0])
    }
