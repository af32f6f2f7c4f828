"""The greedy policy that fitted Q-iteration saves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.checkpoints import load_tensors
from deep_minmax.learning.networks import Critic, best_candidate
from deep_minmax.learning.units import Units, part_of

KIND = "greedy policy"
_PAIRS_AT_ONCE = 2**13


@dataclass(frozen=True)
class TrainingEpisodes:
    """The episodes that a policy was fitted to, by their digests."""

    digests: Array
    may_recur: bool  # Its log had equal episodes, so another log may have these by chance.

    @classmethod
    def of(cls, used: Transitions, whole: Transitions) -> Self:
        return cls(used.episode_digests(), len(np.unique(whole.episode_digests())) < whole.n_episodes)

    def stored(self) -> dict[str, Tensor]:
        return {
            "episodes": torch.tensor(self.digests.view(np.int64)),
            "may_recur": torch.tensor(self.may_recur),
        }

    def unseen(self, data: Transitions) -> Array:
        """[n_episodes] bool. Of equal episodes, as many count as seen as were used."""
        own = pd.Series(data.episode_digests())
        used = own.map(pd.Series(self.digests).value_counts()).fillna(0)
        seen: Array = (own.groupby(own).cumcount() < used).to_numpy()
        if not self.may_recur or seen.sum() == min(len(own), len(self.digests)):  # One set holds the other.
            return ~seen
        # A fresh episode equals a used one about as often as the used ones equal each other.
        twins = pd.Series(self.digests).duplicated(keep=False).sum()
        by_chance = len(own) * (twins + 2) / len(self.digests)
        return ~seen if seen.sum() > 2 * by_chance + 3 else np.ones_like(seen)


@dataclass(frozen=True)
class GreedyPolicy:
    """Takes the candidate action with the highest Q."""

    units: Units
    critic: Critic
    candidates: Tensor  # Raw actions: all of them where they are discrete.
    training_episodes: TrainingEpisodes | None  # Files of format 1 don't say.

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
    episodes = None
    if "episodes" in tensors:
        episodes = TrainingEpisodes(tensors["episodes"].numpy().view(np.uint64), bool(tensors["may_recur"]))
    return GreedyPolicy(Units.load(tensors, details), critic, tensors["candidates"], episodes)
