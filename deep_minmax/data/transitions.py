"""The checked transitions that every reader ends in."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.extra import Extra
from deep_minmax.data.rows import blocks
from deep_minmax.data.saved import PER_TRANSITION, write_fields
from deep_minmax.data.spaces import Array, Space, categories, unflatten
from deep_minmax.data.table import Table

_ENCODED_VALUES = 2**23  # An encoder gets at most this many values at once.


@dataclass(frozen=True)
class Origin:
    """What a log says about where it came from. All of it is data: nothing here is imported or called."""

    source: str = "arrays"
    format: str = "arrays"
    env_spec: dict[str, Any] | None = None  # Gymnasium's EnvSpec, as parsed JSON.
    reference_scores: tuple[float, float] | None = None  # D4RL's random and expert returns.
    episode_seeds: tuple[int, ...] | None = None  # The seeds that reset each episode.
    reordered: bool = False  # The transitions aren't in the order of the log's rows.
    may_be_unscaled: bool = False  # The actions may be in [-1, 1] where the environment's aren't.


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
    table: Table | None = None  # The names and labels of a log that has named columns.
    extra: Extra = field(default_factory=Extra)  # The log's other columns.
    one_step: bool = False  # The log has single decisions, and says nothing of episodes.

    def __len__(self) -> int:
        return len(self.reward)

    def __repr__(self) -> str:
        return f"Transitions(len={len(self)}, n_episodes={self.n_episodes}, source={self.origin.source!r})"

    @property
    def n_episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @property
    def is_last(self) -> Array:
        """[N] bool: the episodes' last transitions."""
        return np.append(self.episode[1:] != self.episode[:-1], True)

    @property
    def starts(self) -> Array:
        """The episodes' first observations. [S, D]."""
        first: Array = self.obs[self.step == 0]
        return first

    def frame(self, rows: Array) -> pd.DataFrame:
        """[B, D] observations as the log wrote them, or as obs_0, obs_1, ... where it has no names."""
        return (self.table or Table.unnamed(self.observation_space)).frame(rows)

    def action_label(self, index: int) -> str:
        """What the log calls a discrete action. The first has index 0, whatever number the log gives it."""
        if self.table is not None and self.table.action_labels is not None:
            return str(self.table.action_labels[index])
        return str(index + getattr(self.action_space, "start", 0))

    def check_action_units(self) -> None:
        """Before a policy meets the log. One in other units would get the value of another policy."""
        if self.origin.may_be_unscaled:
            raise InputError(
                f"{self.origin.format} logs actions as its policy gave them, by default before they are "
                "scaled from [-1, 1] to the environment's range, and the log doesn't say whether they were. "
                "To scale them, set log.scale_actions=true and log.action_range=[low,high]. If the policies "
                "act in the log's own units, set log.scale_actions=false."
            )

    def select(self, episode_mask: Array) -> Self:
        """The episodes where this [n_episodes] mask is true, numbered from 0 again."""
        mask = np.asarray(episode_mask)
        if mask.dtype != bool or mask.shape != (self.n_episodes,) or not mask.any():
            raise InputError(f"Select with {self.n_episodes:,} booleans, one an episode, not all false.")
        kept = mask[self.episode]
        arrays = {name: rows[kept] for name in PER_TRANSITION if (rows := getattr(self, name)) is not None}
        arrays["episode"] = (np.cumsum(mask) - 1)[arrays["episode"]]
        seeds = self.origin.episode_seeds
        return replace(
            self,
            **arrays,
            extra=self.extra.select(kept),
            origin=replace(self.origin, episode_seeds=seeds and tuple(seeds[i] for i in mask.nonzero()[0])),
            notes=[*self.notes, f"These are {mask.sum():,} of that log's {self.n_episodes:,} episodes."],
        )

    def split(self, share: float, seed: int = 0) -> tuple[Self, Self]:
        """A random `share` of the episodes, and the rest: one part to fit a policy, one to evaluate it."""
        count = round(share * self.n_episodes) if 0 < share < 1 else 0
        if not 0 < count < self.n_episodes:
            raise InputError(
                f"A share of {share} of {self.n_episodes:,} episodes leaves one part empty. "
                "Give a share between 0 and 1, such as 0.5, and a log of two episodes or more."
            )
        first = np.random.default_rng(seed).permutation(self.n_episodes) < count
        return self.select(first), self.select(~first)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz that `load_dataset` reads back with no options. An encoder isn't saved."""
        write_fields(Path(path).expanduser(), vars(self) | {"origin": asdict(self.origin)})

    def episode_digests(self) -> Array:
        """[n_episodes] uint64: a hash of each episode's observations, actions and rewards."""
        parts = [values.reshape(len(self), -1) for values in (self.step, self.reward, self.action, self.obs)]
        weights = _scrambled(np.arange(1, 1 + sum(part.shape[1] for part in parts), dtype=np.uint64)) | 1
        hashes = np.empty(len(self), np.uint64)
        for block in blocks(self.obs):
            bits = np.hstack([part[block] for part in parts], dtype=np.float32).view(np.uint32)
            hashes[block] = _scrambled(bits @ weights)
        return np.add.reduceat(hashes, np.flatnonzero(np.diff(self.episode, prepend=-1)))

    def features(self, rows: Array) -> torch.Tensor:
        """What the networks see of observations, before scaling. [B, D] -> [B, F] float64."""
        if self.encoder is not None:
            size = max(1, _ENCODED_VALUES // rows.shape[1])
            return torch.cat([self._encode(rows[i : i + size]) for i in range(0, len(rows) or 1, size)])
        found = list(categories(self.observation_space))
        if not found:
            return torch.tensor(rows, dtype=torch.float64)
        widths = np.ones(rows.shape[1], int)
        widths[[column for column, _, _ in found]] = [count for _, _, count in found]
        places = np.cumsum(widths) - widths
        features = np.zeros((len(rows), widths.sum()))
        features[:, places] = rows
        for column, start, count in found:
            if len(rows) and not start <= rows[:, column].min() <= rows[:, column].max() < start + count:
                raise InputError(f"Element {column} of an observation isn't one of its {count:,} categories.")
            features[:, places[column]] = 0
            features[np.arange(len(rows)), places[column] + rows[:, column].astype(int) - start] = 1
        return torch.from_numpy(features)

    @torch.no_grad()
    def _encode(self, rows: Array) -> torch.Tensor:
        assert self.encoder is not None
        weights = self.encoder.parameters() if isinstance(self.encoder, torch.nn.Module) else iter(())
        like = next(weights, torch.empty(0, dtype=torch.float32))
        batch = unflatten(self.observation_space, torch.tensor(rows, device=like.device), like.dtype)
        features = torch.as_tensor(self.encoder(batch))
        return features.unsqueeze(-1).flatten(1).cpu().double()


def _scrambled(values: Array) -> Array:
    """The last stage of SplitMix64. Digests are stored, so they can't rest on a library's choice of hash."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    scrambled: Array = values ^ values >> 31
    return scrambled
