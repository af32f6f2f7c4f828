"""Draws of an estimate's sampling error, which pair with those of any other estimate on the same log."""

from functools import cache

import torch
from torch import Tensor

from deep_minmax.data.spaces import Array
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import generator

SAMPLING_DRAWS, _BUCKETS = 128, 4096


def sampling_draws(log: Log, episodes: Array, terms: Tensor) -> list[float]:
    """An episode has the same multipliers in every estimate. `episodes` numbers them in the whole log."""
    first = (log.block.diff(prepend=log.block[:1] - 1) > 0).nonzero()[:, 0].cpu().numpy()
    names = torch.tensor(episodes[log.data.episode[first]] + log.data.step[first] * 2053)
    names = torch.cat([names, -1 - torch.arange(len(terms) - len(names))])
    draws: list[float] = (_multipliers() @ (names % _BUCKETS).bincount(terms, _BUCKETS)).tolist()
    return draws


@cache
def _multipliers() -> Tensor:
    return torch.randn(SAMPLING_DRAWS, _BUCKETS, generator=generator("multipliers"), dtype=torch.float64)
