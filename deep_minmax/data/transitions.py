"""The checked transitions that every reader ends in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import spaces

from deep_minmax.data.spaces import Array, Space, categories, unflatten

_ENCODED_VALUES = 2**23  # An encoder gets at most this many values at once.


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
    action_probability: Array | None = None  # [N] float64: the logging policy's probability or density.
    encoder: Callable[[Any], torch.Tensor] | None = None
    origin: Origin = Origin()
    notes: list[str] = field(default_factory=list)  # What was dropped or inferred, with counts.

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions(len={len(self)}, n_episodes={self.n_episodes}, source={self.origin.source!r})"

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
        if self.encoder is not None:
            size = max(1, _ENCODED_VALUES // rows.shape[1])
            return torch.cat([self._encode(rows[i : i + size]) for i in range(0, len(rows) or 1, size)])
        flat = torch.tensor(rows, dtype=torch.float64)
        columns, done = [], 0
        for column, start, count in categories(self.observation_space):
            one_hot = torch.nn.functional.one_hot(flat[:, column].long() - start, count)
            columns += [flat[:, done:column], one_hot.double()]
            done = column + 1
        return torch.cat([*columns, flat[:, done:]], dim=1) if columns else flat

    @torch.no_grad()
    def _encode(self, rows: Array) -> torch.Tensor:
        assert self.encoder is not None
        weights = self.encoder.parameters() if isinstance(self.encoder, torch.nn.Module) else iter(())
        like = next(weights, torch.empty(0, dtype=torch.float32))
        batch = unflatten(self.observation_space, torch.tensor(rows, device=like.device), like.dtype)
        features = torch.as_tensor(self.encoder(batch))
        return features.unsqueeze(-1).flatten(1).cpu().double()
