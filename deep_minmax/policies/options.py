"""How policies are loaded. Free of PyTorch, so that the command can check it quickly."""

import math
from dataclasses import dataclass
from typing import Any

from deep_minmax.core.errors import InputError

CLONE = "clone"  # The source that means the policy cloned from the log.
COLUMN = "column:"  # Begins a source that names columns of the log.
NO_STATISTICS = "none"


@dataclass(frozen=True)
class PolicyOptions:
    """The keywords of `load_policy` and `load_policies`."""

    # None: saved agents and fitted models take their best action, and any other random policy is sampled.
    deterministic: bool | None = None
    # Gaussian noise, as a share of the action bound, or the chance of a uniformly random discrete action.
    noise: float = 0.0
    # Accept a policy whose actions lie mostly beyond the bounds. They are clipped.
    clip: bool = False
    # The file of an agent's VecNormalize statistics, or "none". None: look beside the agent.
    vecnormalize: str | None = None
    # Let pickled models, and a folder's TorchScript and torch.export files, load although they can run code.
    trust_code: bool = False
    # What a function is given: "tensor", or "frame" for a dataframe of the log's observation columns.
    inputs: str = "tensor"
    # The action that each of the numbers 0, 1, ... stands for, where a model or an array has no labels.
    labels: list[Any] | None = None
    # Follow current practice wherever the log can't vouch for the policy. It needs the log.
    within_support: bool = False

    def __post_init__(self) -> None:
        check_noise(self.noise)
        if self.inputs not in ("tensor", "frame"):
            raise InputError(f"The policy option inputs is {self.inputs!r}. Give tensor or frame.")
        if isinstance(self.labels, str):
            raise InputError(f"The policy option labels is {self.labels!r}. Give a list, as in [wait,drug].")
        for name in ("deterministic", "clip", "trust_code", "within_support"):
            if getattr(self, name) not in (True, False, None):
                raise InputError(f"The policy option {name} is {getattr(self, name)!r}. Give true or false.")


def check_noise(sigma: float) -> None:
    if isinstance(sigma, str) or not (math.isfinite(sigma) and sigma >= 0):
        raise InputError(f"The action noise is {sigma!r}. Give a number that is 0 or more, such as 0.3.")
