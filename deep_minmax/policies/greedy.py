"""The greedy policy that fitted Q-iteration saves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deep_minmax.learning.checkpoints import load_tensors
from deep_minmax.learning.networks import Critic, best_candidate
from deep_minmax.learning.units import Units, part_of

KIND = "greedy policy"
_PAIRS_AT_ONCE = 2**13


@dataclass(frozen=True)
class GreedyPolicy:
    """Takes the candidate action with the highest Q."""

    units: Units
    critic: Critic
    candidates: Tensor  # Raw actions: all of them where they are discrete.

    @torch.no_grad()
    def __call__(self, obs: Any) -> Tensor:
        states, scaled = self.units.states(self.units.rows(obs)), self.units.scales.actions(self.candidates)
        parts = states.split(max(1, _PAIRS_AT_ONCE // len(scaled)))
        best = torch.cat([best_candidate(self.critic, part, scaled)[1] for part in parts])
        return self.candidates[best].reshape(len(best), *(self.units.layout.action_space.shape or ()))


def load_greedy_policy(path: Path) -> GreedyPolicy:
    tensors, details = load_tensors(path, KIND)
    critic = Critic.from_state(
        part_of(tensors, "critic"), scale=details["scale"], bounds=details["bounds"], timed=False
    )
    return GreedyPolicy(Units.load(tensors, details), critic, tensors["candidates"])
