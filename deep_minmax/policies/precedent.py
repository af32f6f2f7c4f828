"""What current practice does in any state, and how unusual an action is there. It keeps no row of the log."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from deep_minmax.core.hardware import CPU, matmul_precision
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.learning.log import FOLDS, Log
from deep_minmax.learning.run import Run
from deep_minmax.models.logging_policy import MEMBERS, LoggingPolicy
from deep_minmax.models.tails import PAST_THE_RANGE
from deep_minmax.policies.cloning import Clone

TABLE_STEPS = 75  # A table has its counts, and the model only fills in the states that it lacks.
_FITTED: "WeakKeyDictionary[Transitions, Precedent]" = WeakKeyDictionary()


class Precedent:
    """It depends on the log alone, not on a run's discount, seed or device, so every caller gets the same."""

    def __init__(self, log: Log) -> None:
        data = log.data
        episodes = data.episode if data.n_episodes >= FOLDS else np.arange(len(log)) * FOLDS // len(log)
        log = replace(log, fold=torch.tensor(episodes % FOLDS))
        steps = TABLE_STEPS if log.is_table else None
        with matmul_precision(False):
            self.model = LoggingPolicy(log, Run(reduced_precision=False), torch.ones_like(log.reward), steps)
        self.clone, self.dtype = Clone(log, self.model), np.result_type(data.obs.dtype, np.float32)
        self.low, self.high = log.states.aminmax(dim=0)
        between = [((part > self.low) & (part < self.high)).any(0) for part in log.states.split(2**13)]
        self.is_smooth = torch.stack(between).any(0)
        self.keys, self.counts = pd.Index([]), None
        if log.is_table:
            counts = torch.zeros(len(log.states), log.action.shape[1]).index_add_(0, log.state, log.action)
            by_key = pd.DataFrame(counts.numpy()).groupby(self._keys(log.rows.parts[0])).sum()
            # The last row, of zeros, is that of any state that the table lacks.
            self.keys, self.counts = by_key.index, torch.tensor(np.pad(by_key, ((0, 1), (0, 0))))

    @classmethod
    def of(cls, data: Transitions, at_hand: Log | None = None) -> "Precedent":
        """A log `at_hand` saves memory. It serves if it has no states but those of `data`."""
        if data not in _FITTED:
            is_same = at_hand and at_hand.data is data and np.array_equal(at_hand.start_rows, data.starts)
            log = at_hand if at_hand and is_same and at_hand.storage == CPU else None
            _FITTED[data] = cls(log or Log.build(data, data.obs[:1], 0.0, None))
        return _FITTED[data]

    def states(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Scaled states, held to the logged range, and whether each lay past it."""
        state = self.clone.units.states(rows)
        near = state.clamp(self.low, self.high)
        return near, ((state - near).abs() > PAST_THE_RANGE * (self.high - self.low)).any(-1)

    def surprise(self, state: Tensor, actions: Tensor) -> Tensor:
        """−log μ(a | s) of raw actions [B, ...], by the member of the model that expects them least. [B]."""
        scaled = self.clone.units.scales.actions(actions)[:, None]
        folds = torch.arange(MEMBERS)[:, None].expand(-1, len(state))
        found = [self.model.log_likelihood(state, fold, scaled)[:, 0] for fold in folds]
        return -torch.stack(found).amin(0)

    def chances(self, rows: Array, wanted: Tensor, limit: float, margin: float) -> tuple[Tensor, Tensor]:
        """Of each discrete action: whether the log vouches for it, and its chance under current practice.

        It vouches for none whose surprise is above `limit`, there or `margin` away, in the direction that
        makes the `wanted` chances least likely. All are [B, n].
        """
        if self.counts is None:
            return self._modelled(rows, wanted, limit, margin)
        counts = self.counts[self.keys.get_indexer(self._keys(rows))]
        usual, lacking = counts.clone(), ~counts.any(-1)
        if lacking.any():
            usual[lacking] = self._modelled(rows[lacking.numpy()], wanted[lacking], limit, margin)[1]
        return counts > 0, usual / usual.sum(-1, keepdim=True)

    def _modelled(self, rows: Array, wanted: Tensor, limit: float, margin: float) -> tuple[Tensor, Tensor]:
        state, is_new = self.states(rows)
        logs, derivative = torch.func.vjp(self._log_chances, state)[:2]
        [slope] = derivative(wanted.expand_as(logs))
        nearby = self._log_chances(state - margin * normalize(slope * self.is_smooth))
        mean = logs.exp().mean(0)
        is_usual = (logs.minimum(nearby).amin(0) >= -limit) | (mean == mean.amax(-1, keepdim=True))
        vouched, usual = is_usual & ~is_new[:, None], mean * is_usual
        return vouched, usual / usual.sum(-1, keepdim=True)

    def _log_chances(self, state: Tensor) -> Tensor:
        """[members, B, n]."""
        return self.model.network.forward(state.expand(MEMBERS, -1, -1)).log_softmax(-1)

    def _keys(self, rows: Array) -> Array:
        """Hashes of the rows as the log would hold them. Adding 0 drops the sign of a zero."""
        return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(rows.astype(self.dtype) + 0), index=False))
