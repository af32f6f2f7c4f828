"""Where training happens, where it is saved, and who hears of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from deep_minmax.core.files import Claim
from deep_minmax.core.hardware import CPU, matmul_precision
from deep_minmax.core.progress import Observer
from deep_minmax.core.randomness import derive_seed
from deep_minmax.learning.checkpoints import Checkpoint
from deep_minmax.learning.loop import Curves, Learner, train


@dataclass(frozen=True)
class Run:
    seed: int = 0
    device: torch.device = CPU
    reduced_precision: bool = True
    checkpoints: Claim | None = None
    observers: Sequence[Observer] = ()
    estimator: str = ""
    policies: Sequence[str] = ()
    scope: str = ""  # Tells apart trainings of one stage, estimator and policies.
    cache: Claim | None = None  # For what is fitted per log, in place of `checkpoints`.

    def per_log(self, *key: object) -> Self:
        """For a model that all policies and estimators share. `key` has its settings."""
        place = self.cache or self.checkpoints
        return replace(self, checkpoints=place, estimator="", policies=(), scope=repr((self.scope, key)))

    def train(self, stage: str, learner: Learner[Any], steps: int) -> Curves:
        """`stage` names the checkpoint. Readings are averaged over each policy's replicas."""

        def tell(step: int, reading: dict[str, Tensor]) -> None:
            self.progress(" ".join(filter(None, ["Training", self.estimator, stage])), step, steps)
            for k, policy in enumerate(self.policies if reading else ()):
                own = {name: float(self.of_policy(k, values)) for name, values in reading.items()}
                for observer in self.observers:
                    observer.metrics(self.estimator, policy, step, own)

        key = derive_seed(self.estimator, list(self.policies), self.scope)
        name = f"training/{stage.replace(' ', '-')}-{key:08x}.safetensors"
        checkpoint = Checkpoint(self.checkpoints(name)) if self.checkpoints else None
        with matmul_precision(self.reduced_precision):
            return train(learner, steps, checkpoint=checkpoint, on_reading=tell)

    def progress(self, task: str, done: int, total: int) -> None:
        for observer in self.observers:
            observer.progress(task, done, total)

    def of_policy(self, k: int, values: Tensor) -> Tensor:
        """The mean over one policy's replicas. [..., members] -> [...]."""
        return torch.unflatten(values, -1, (len(self.policies), -1))[..., k, :].mean(-1)

    def curves(self, k: int, curves: Curves) -> dict[str, list[float]]:
        return {name: (c if name == "step" else self.of_policy(k, c)).tolist() for name, c in curves.items()}
