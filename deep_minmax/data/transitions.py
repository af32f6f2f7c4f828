"""The checked transitions that every reader ends in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces

from deep_minmax.data.spaces import Array, Space, leaves, unflatten, width


@dataclass(frozen=True)
class Origin:
    """What a log says about where it came from. All of it is data: nothing here is imported or called."""

    source: str = "arrays"
    format: str = "arrays"
    env_spec: dict[str, Any] | None = None  # Gymnasium's EnvSpec, as parsed JSON.
    reference_scores: tuple[float, float] | None = None  # D4RL's random and expert returns.
    episode_seeds: tuple[int, ...] | None = None  # The seeds that reset each episode.


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """N transitions, grouped by episode and in order of time."""

    obs: Array  # [N, D] flat rows.
    action: Array  # [N, A] float32 for a Box; [N] int64, in the environment's numbering, for Discrete.
    reward: Array  # [N] float32.
    next_obs: Array  # [N, D]. Finite but meaningless where terminated.
    terminated: Array  # [N] bool. A time limit is not a termination.
    episode: Array  # [N] int64, from 0 to n_episodes - 1 without gaps.
    step: Array  # [N] int64, the index within the episode.
    observation_space: Space
    action_space: spaces.Box | spaces.Discrete  # A Box is unbounded when the log declares no bounds.
    action_probability: Array | None = None  # [N] the logging policy's probability or density.
    encoder: Callable[[Any], torch.Tensor] | None = None
    origin: Origin = Origin()
    notes: list[str] = field(default_factory=list)  # What was dropped or inferred, with counts.

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def n_episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @property
    def starts(self) -> Array:
        """The episodes' first observations. [S, D]."""
        first: Array = self.obs[self.step == 0]
        return first

    def features(self, rows: Array) -> torch.Tensor:
        """What the networks see of observations, before scaling. [B, D] -> [B, F] float64."""
        flat = torch.tensor(rows)
        if self.encoder is not None:
            with torch.no_grad():
                return self.encoder(unflatten(self.observation_space, flat)).flatten(1).cpu().double()
        parts = list(leaves(self.observation_space))
        columns = []
        for leaf, part in zip(parts, flat.split([width(leaf) for leaf in parts], dim=1), strict=True):
            if isinstance(leaf, spaces.Discrete):
                part = torch.nn.functional.one_hot(part[:, 0].long() - int(leaf.start), int(leaf.n))
            columns.append(part.double())
        return torch.cat(columns, dim=1)
