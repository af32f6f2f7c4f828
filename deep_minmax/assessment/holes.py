"""Holes in a log: regions of states in which it never takes some action, or never passes some amount.

A model of the logging policy blurs a rule such as "never this drug for weak kidneys", or misses it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor

from deep_minmax.assessment.regions import MOST_COLUMNS, Region, Search
from deep_minmax.data.spaces import Array
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import generator

SEARCHED_ROWS, _SEARCHED_NUMBERS = 2**15, 2**23
LEVELS = (0.5, 0.3, 0.15, 0.06)  # The shares of the log past the amounts of a control that are tried.
MOST_EVENTS = 96
STRAYS, NEIGHBOURS = 3, 40  # Takers that a hole may hold, and those around it that it is compared with.
# −log of the chance that luck made a hole must pass the first, beyond an allowance for the search: for its
# events, for the choice of columns, and the second for each fitted number. Past those of a quadric, a number
# costs the third. A search finds as much in about one log in a hundred that has no hole.
SURPRISE, PER_NUMBER, PER_FURTHER_NUMBER, QUADRIC_NUMBERS = 10.0, 1.5, 2.5, 9
RIM = 6  # In takers: how far a fitted border may be from the true one, to either side.
LEAK = 0.005  # A fitted border lets in a fresh taker for each fitted number, up to this share of the rows.
_ROUNDING = 1e-4  # Rows of one category share a depth, and must stay on one side of a border.
NEAR = 0.02  # Of a control's logged range. This little past a logged amount is no new action.


class _Event(NamedTuple):
    """side·action[control] > amount. A discrete action is a control that is 0 or 1."""

    control: int
    side: int
    amount: float


class _Tested(NamedTuple):
    region: Region
    surprise: float  # Less the allowance for its columns and fitted numbers.
    depths: tuple[float, float]
    core_rows: Array


class Inside(NamedTuple):
    core: Tensor  # [B, n]
    whole: Tensor  # [B, n]
    core_states: Tensor  # [B, 1], whatever the action.


@dataclass(frozen=True, eq=False)
class Hole:
    """Its core is surely in the true hole, and its whole surely holds that. Each pair is in this order."""

    control: int
    side: int
    amounts: tuple[float, float]
    region: Region | None = None  # None is everywhere.
    depths: tuple[float, float] = (0.0, 0.0)
    slack: float = 0.0  # The takers that a fresh log would have in the core, beyond this one's.

    def holds(self, state: Tensor, actions: Tensor) -> Inside:
        """For several actions [B, n, A] in each state."""
        push = self.side * actions[..., self.control]
        depth = torch.ones_like(state[:, :1])
        if self.region is not None:
            values = state[:, self.region.columns.tolist()].cpu().numpy()
            depth = torch.tensor(self.region.depth(values)[:, None], device=state.device)
        deep = depth >= self.depths[0]
        return Inside(
            deep & (push > self.amounts[0]), (depth > self.depths[1]) & (push > self.amounts[1]), deep
        )


def find_holes(log: Log, seed: int) -> list[Hole]:
    """On a sample of a large log."""
    count = min(SEARCHED_ROWS, _SEARCHED_NUMBERS // log.states.shape[1])
    rows = torch.randperm(len(log), generator=generator("holes", seed))[:count].to(log.storage)
    states, actions = log.states[log.state[rows]].cpu().numpy(), log.action[rows].cpu().numpy()
    low, high = (each.cpu().numpy() for each in log.action.aminmax(dim=0))
    near = NEAR * (high - low)
    holes = [
        Hole(control, side, (float(end + near[control]), float(end + near[control] / 4)))
        for side, ends in ((1, high), (-1, -low))
        for control, end in enumerate(ends)
        if not log.is_discrete or (side > 0 and end == 0)
    ]
    takers = {each: each.side * actions[:, each.control] > each.amount for each in _events(log, actions)}
    counts = {event: int(own.sum()) for event, own in takers.items() if own.sum() > NEIGHBOURS}
    events = sorted(counts, key=counts.__getitem__, reverse=True)[:MOST_EVENTS]
    for index, guesses in Search(states, np.stack([takers[e] for e in events])).regions() if events else ():
        (control, side, _), taker = events[index], takers[events[index]]
        found = max((_tested(region, states, taker) for region in guesses), key=lambda each: each.surprise)
        if found.surprise > SURPRISE + math.log(len(events)):
            pushes = side * actions[found.core_rows, control]
            amounts = (0.5, 0.5) if log.is_discrete else _limits(pushes, near[control])
            slack = min(found.region.freedom, LEAK * len(found.core_rows))
            holes.append(Hole(control, side, amounts, found.region, found.depths, slack))
    return list({(each.control, each.side, each.amounts, each.depths): each for each in holes}.values())


def _events(log: Log, actions: Array) -> Iterator[_Event]:
    for control, values in enumerate(actions.T):
        if log.is_discrete:
            yield _Event(control, 1, 0.5)
            continue
        for side in (1, -1):
            amounts = np.unique(np.quantile(side * values, 1 - np.array(LEVELS), method="lower"))
            yield from (_Event(control, side, amount) for amount in amounts)


def _limits(pushes: Array, near: float) -> tuple[float, float]:
    """Of a control in a hole's core: the most that the log does there, but for a few strays far beyond."""
    most = np.sort(pushes)[::-1][: STRAYS + 2 * RIM + 1]
    usual = most[min(STRAYS, len(most) - 1)]
    return float(min(most[0], 2 * usual - most[-1]) + near), float(usual + near / 4)


def _tested(region: Region, states: Array, taker: Array) -> _Tested:
    """Its deepest rows against those just around them, so an event that is merely rare there doesn't pass."""
    depth = region.depth(states[:, region.columns])
    order = np.argsort(-depth, kind="stable")
    ranks = np.flatnonzero(taker[order])[: STRAYS + NEIGHBOURS + 1]
    # At one rate, these takers would be spread evenly over the ranks up to the last one's.
    strays = np.arange(STRAYS + 1)
    chances = betainc(len(ranks) - 1 - strays, strays + 1, 1 - ranks[strays] / ranks[-1])
    inside = int(chances.argmin())
    size, spacing = ranks[inside], (ranks[-1] - ranks[inside]) / (len(ranks) - 1 - inside)
    core = order[: int(max(size - RIM * spacing, size / 2)) + 1]
    choices = math.comb(min(states.shape[1], MOST_COLUMNS), len(region.columns)) or 1
    first = min(region.freedom, QUADRIC_NUMBERS)
    allowance = math.log(choices) + PER_NUMBER * first + PER_FURTHER_NUMBER * (region.freedom - first)
    surprise = -math.log(chances[inside] + 1e-300) - allowance
    inner, outer = depth[[core[-1], order[ranks[inside + RIM]]]].tolist()
    depths = inner - _ROUNDING * (1 + abs(inner)), outer + _ROUNDING * (1 + abs(outer))
    return _Tested(region, surprise, depths, core)
