"""What an estimator is given, a log and a group of policies, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from deep_minmax.core.files import Claim
from deep_minmax.core.hardware import matmul_precision
from deep_minmax.core.progress import Observer
from deep_minmax.core.randomness import derive_seed
from deep_minmax.fitting.choices import Choices
from deep_minmax.learning.checkpoints import Checkpoint
from deep_minmax.learning.log import Log
from deep_minmax.learning.loop import Curves, Learner, train
from deep_minmax.learning.networks import pair_inputs
from deep_minmax.policies.bound import BoundPolicy


@dataclass(frozen=True)
class Fit:
    """One estimator's outcome for one policy, in the log's reward units."""

    value: float
    failure: str | None = None
    curves: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)
    weight_histogram: dict[str, list[float]] = field(default_factory=dict)


class Batch(NamedTuple):
    """Network inputs [K, B, D] for (s, a) and (s′, π(s′)), and values [K, B]."""

    pair: Tensor
    next_pair: Tensor
    reward: Tensor
    discount: Tensor


@dataclass(frozen=True)
class Run:
    """Where training happens, and who hears of it."""

    seed: int
    device: torch.device
    reduced_precision: bool = True
    checkpoints: Claim | None = None
    observers: Sequence[Observer] = ()
    estimator: str = ""
    policies: Sequence[str] = ()
    group: str = "0"  # Which of the groups of policies these are.

    def train(self, stage: str, learner: Learner[Any], steps: int) -> Curves:
        """`stage` names the checkpoint. Readings are averaged over each policy's replicas."""
        task = " ".join(filter(None, [self.estimator, stage]))

        def tell(step: int, reading: dict[str, Tensor]) -> None:
            for observer in self.observers:
                observer.progress(f"Training {task}", step, steps)
                for k, policy in enumerate(self.policies if reading else ()):
                    own = {name: float(self.of_policy(k, values)) for name, values in reading.items()}
                    observer.metrics(self.estimator, policy, step, own)

        name = f"{stage.replace(' ', '-')}-{derive_seed(self.estimator):08x}-{self.group}.safetensors"
        checkpoint = Checkpoint(self.checkpoints(f"training/{name}")) if self.checkpoints else None
        with matmul_precision(self.reduced_precision):
            return train(learner, steps, checkpoint=checkpoint, on_reading=tell)

    def of_policy(self, k: int, values: Tensor) -> Tensor:
        """The mean over one policy's replicas. [..., members] -> [...]."""
        return torch.unflatten(values, -1, (len(self.policies), -1))[..., k, :].mean(-1)

    def curves(self, k: int, curves: Curves) -> dict[str, list[float]]:
        return {name: (c if name == "step" else self.of_policy(k, c)).tolist() for name, c in curves.items()}


@dataclass(frozen=True, eq=False)
class Problem:
    """Indices live with the log, which may be on the host. Network inputs come back on the run's device."""

    log: Log
    policies: Sequence[BoundPolicy]
    choices: Choices
    run: Run
    policy_inputs: bool = True
    # Work that estimators share, such as the ratio.
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def storage(self) -> torch.device:
        return self.log.states.device

    @property
    def input_size(self) -> int:
        first = torch.zeros(1, dtype=torch.int64, device=self.storage)
        return self.logged_inputs(first, first, self.time_at_start(first)).shape[-1]

    def offsets(self, replicas: int = 1) -> Tensor:
        """Where each member's policy begins in `choices`. [K·replicas, 1]."""
        members = torch.arange(len(self.policies) * replicas, device=self.storage)
        return (members // replicas * len(self.log.states))[:, None]

    def inputs(
        self, state: Tensor, action: Tensor, offset: Tensor, remaining: Tensor | None = None
    ) -> Tensor:
        """What a network sees of states [K, B] and scaled actions [K, B, A]."""
        mean = self.choices.mean(offset + state) if self.policy_inputs else None
        x = pair_inputs(embedding(state, self.log.states), action, mean)
        return self.log.with_time(x, remaining).to(self.run.device, non_blocking=True)

    def logged_inputs(self, rows: Tensor, offset: Tensor, remaining: Tensor | None = None) -> Tensor:
        return self.inputs(rows, embedding(rows, self.log.action), offset, remaining)

    def chosen_inputs(
        self, state: Tensor, offset: Tensor, uniform: Tensor, remaining: Tensor | None = None
    ) -> Tensor:
        """(s, π(s)), with the action chosen by `uniform`."""
        return self.inputs(state, self.choices.draw(offset + state, uniform), offset, remaining)

    def time_at_start(self, like: Tensor) -> Tensor | None:
        return None if self.log.horizon is None else torch.full_like(like, self.log.horizon)

    def time_left(self, rows: Tensor, uniform: Tensor) -> Tensor | None:
        """Steps to go. Dynamics don't depend on time, so half the rows are replayed at a random one."""
        horizon = self.log.horizon
        if horizon is None:
            return None
        return (
            horizon
            - torch.where(uniform < 0.5, self.log.step[rows], (2 * horizon * uniform).long()) % horizon
        )

    def batch(self, rows: Tensor, offset: Tensor, uniform: Tensor) -> Batch:
        """Transitions [K, B], with `uniform` [2, K, B] choosing the next action and the time."""
        remaining = self.time_left(rows, uniform[1])
        then = None if remaining is None else remaining - 1
        return Batch(
            self.logged_inputs(rows, offset, remaining),
            self.chosen_inputs(self.log.next_state[rows], offset, uniform[0], then),
            self.log.reward[rows].to(self.run.device, non_blocking=True),
            self.log.discount[rows].to(self.run.device, non_blocking=True),
        )
