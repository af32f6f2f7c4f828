"""A policy's cautious version, which defers to current practice wherever the log can't vouch for it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical

from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import torch_defaults
from deep_minmax.core.randomness import seeded
from deep_minmax.data.load import load_dataset
from deep_minmax.data.spaces import Array, width
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.bound import CHUNK_ROWS, BoundPolicy, bind_to
from deep_minmax.policies.choices import bounds
from deep_minmax.policies.precedent import Precedent
from deep_minmax.policies.wording import TablePolicy, Wording

# An action is unusual if it is less likely than all but this share of the logged ones, and this many.
TAIL, FEWEST_ROWS = 1e-4, 3
# A policy that takes those this many times as often as the log has a gap. Its soft edges then count too:
# a tail that many times as large.
TOLERANCE, EDGE = 10, 10
USUAL = 0.25  # Of an even chance. A discrete action that is likelier is never unusual.
MARGIN = 6  # Over √N. A model blurs the edge of a gap, and a sliver of it can cost more than the rest gains.
SCORED_ROWS = 2**16


@dataclass(frozen=True, eq=False)
class Cautious(TablePolicy):
    """Each method takes a dataframe of observations, or a batch of them as any other policy does."""

    policy: BoundPolicy
    precedent: Precedent
    limit: float  # Of an action's surprise.
    margin: float  # It keeps this far from where a discrete action is unusual, in the columns' spreads.

    def __call__(self, obs: Any) -> Any:
        """For a dataframe, a frame of probabilities by label, or of continuous actions."""
        answer, _ = self._answer(self._rows(obs))
        if not isinstance(obs, pd.DataFrame):
            return self._plain(answer)
        wording = self._wording
        names = wording.labels if wording.is_discrete else wording.table.action_names
        return pd.DataFrame(answer.numpy(), obs.index, list(names) or None)

    def act(self, obs: Any) -> Any:
        """One action for each row, drawn from those probabilities. For a dataframe, by its label."""
        answer = self(obs)
        if not self._wording.is_discrete:
            return answer
        if not isinstance(obs, pd.DataFrame):
            return answer.sample() + self._first if isinstance(answer, Categorical) else answer
        drawn = torch.multinomial(torch.tensor(answer.to_numpy()), 1)[:, 0]
        return pd.Series(answer.columns[drawn.numpy()], obs.index)

    def defers(self, obs: Any) -> Array:
        """[B]: the chance that it leaves each row to current practice."""
        return self._answer(self._rows(obs))[1].float().numpy()

    def check(self, wording: Wording) -> list[str]:
        own = self.policy.action_space
        if not self._is_foreign(wording) and (
            sum(column.width for column in wording.table.columns) != width(self.policy.observation_space)
            or spaces.flatdim(wording.action_space) != spaces.flatdim(own)
        ):
            raise InputError(
                f"was made within the support of a log with the observations {self.policy.observation_space} "
                f"and the actions {own}. Make it from a log like this one."
            )
        return [note.removeprefix(f"The policy {self.policy.name!r} ") for note in self.policy.notes]

    def decide(self, wording: Wording, rows: Array) -> Any:
        if self._is_foreign(wording):
            return super().decide(wording, rows)
        return self._plain(self._answer(rows)[0])

    def _is_foreign(self, wording: Wording) -> bool:
        """Another table may number its labels differently, so it is read by name."""
        return wording.is_named and self.table is not None and wording.table != self.table

    @property
    def _wording(self) -> Wording:
        return Wording.of(self.policy.observation_space, self.policy.action_space, self.table, None)

    @property
    def _first(self) -> int:
        return int(getattr(self.policy.action_space, "start", 0))

    def _rows(self, obs: Any) -> Array:
        is_frame = isinstance(obs, pd.DataFrame)
        return self._wording.table.rows(obs) if is_frame else self.precedent.clone.units.rows(obs)

    def _plain(self, answer: Tensor) -> Tensor | Categorical:
        if isinstance(self.policy.action_space, spaces.Box):
            return answer.reshape(len(answer), *self.policy.action_space.shape)
        law = Categorical(answer, validate_args=False)
        # Chances that rest on one of the policy's own draws must not pass for exact ones.
        return law.sample() + self._first if self.policy.draws_inside else law

    @torch.no_grad()
    def _answer(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Chances [B, n] or continuous actions [B, A], and the chance of deferring [B]."""
        choice, space = self.policy.choose(rows), self.policy.action_space
        if isinstance(space, spaces.Box):
            own, (state, is_new) = choice.sample(1)[0].clamp(*bounds(space)), self.precedent.states(rows)
            defers = is_new | (self.precedent.surprise(state, own) > self.limit)
            return self.precedent.clone.at(state).sample().where(defers[:, None], own), defers
        if (chances := choice.probabilities()) is None:
            chances = torch.eye(int(space.n))[choice.sample(1)[0] - self._first]
        vouched, usual = torch.empty_like(chances, dtype=torch.bool), torch.empty_like(chances)
        for part in (slice(first, first + CHUNK_ROWS) for first in range(0, len(rows), CHUNK_ROWS)):
            vouched[part], usual[part] = self.precedent.chances(
                rows[part], chances[part], self.limit, self.margin
            )
        deferred = (chances * ~vouched).sum(-1)
        return chances * vouched + deferred[:, None] * usual, deferred


@torch_defaults()
def within_support(policy: Any, data: Any) -> Cautious:
    """The same policy, except that it follows current practice wherever the log can't vouch for it.

    Args:
        policy: anything that `load_policy` reads.
        data: anything that `load_dataset` reads.
    """
    data = load_dataset(data)
    bound = bind_to(policy, data, getattr(policy, "name", "policy"))
    precedent = Precedent.of(data)
    with seeded(0):
        return Cautious(bound, precedent, *_caution(bound, precedent, data), table=data.table)


def _caution(policy: BoundPolicy, precedent: Precedent, data: Transitions) -> tuple[float, float]:
    """The limit and the margin, from how it acts in the logged states."""
    if precedent.counts is not None:  # A table's counts decide.
        return math.log(precedent.counts.shape[1] / USUAL), 0.0
    count = min(len(data), SCORED_ROWS, 2**24 // data.obs.shape[1])
    some = np.random.default_rng(0).choice(len(data), count, replace=False)
    state = torch.cat(
        [precedent.states(data.obs[part])[0] for part in np.array_split(some, count // 2**12 + 1)]
    )
    logged = precedent.surprise(state, torch.tensor(data.action[some])).sort(descending=True).values
    own = precedent.surprise(state, policy.act(data.obs[some])).sort().values

    def beyond(limits: Tensor) -> Tensor:
        return count - torch.searchsorted(own, limits, right=True)

    tail = min(max(round(TAIL * count), FEWEST_ROWS), count - 1)
    has_gap = bool(beyond(logged[tail]) > TOLERANCE * (tail + 1))
    logged = logged[: (max(min(EDGE * tail, count // 10), tail) if has_gap else tail) + 1]
    if isinstance(data.action_space, spaces.Box):
        return float(logged[-1]), 0.0
    rarity = int(data.action_space.n) / USUAL
    limit = logged[-1].clamp(min=math.log(rarity))
    # The model of a small log may call an action usual where the log's own count shows that it isn't.
    between = (torch.arange(len(logged)) - (logged > limit).sum()).clamp(min=0)
    excess = beyond(logged) - beyond(limit) - rarity * (between + FEWEST_ROWS)
    return float(logged[excess.argmax()] if excess.max() > 0 else limit), has_gap * MARGIN / math.sqrt(count)
