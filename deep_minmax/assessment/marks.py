"""What is off the log: what a policy does far more often than held-out logged episodes do."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from deep_minmax.assessment.holes import Hole, find_holes
from deep_minmax.fitting.table import Counts
from deep_minmax.learning.basis import Basis
from deep_minmax.learning.exact import ridge
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run
from deep_minmax.learning.sampling import sample_rows, thin
from deep_minmax.models.logging_policy import LoggingPolicy
from deep_minmax.models.tails import FEWEST_ROWS, PAST_THE_RANGE, Rule, Tail, unknown_share

# Weights make up for rare actions, so only the rarest count.
ACTIONS, STATES, PAIRS = Rule(1e-4, 10), Rule(1e-3, 10), Rule(0, 4)
SELDOM = 0.1  # Of a policy's steps in a hole's states.
SCORED_ROWS = 2**16


class Detectors:
    """Scores of a log that isn't a table, each with its tail. They are fitted once, for all policies."""

    def __init__(self, log: Log, run: Run) -> None:
        self.log, self.run, self.model = log, run, LoggingPolicy.of(log, run)
        self.rows = rows = thin(log.base_density, SCORED_ROWS, "scored", run.seed)[0]
        logged = self.surprise(log.states[log.state[rows]], log.fold[rows], log.action[rows, None])
        self.actions = Tail.of(logged[:, 0], ACTIONS)
        self.low, self.high = log.states[: len(log)].aminmax(dim=0)
        self._fit_drift()
        self._holes = self._confirmed(find_holes(log, run.seed))

    @classmethod
    def of(cls, log: Log, run: Run) -> Self:
        return log.once(cls, lambda: cls(log, run))

    def surprise(self, state: Tensor, fold: Tensor, actions: Tensor) -> Tensor:
        """−log μ(a | s) of several actions [B, n, A] in each state. [B, n]."""
        return -self.model.log_likelihood(state, fold, actions)

    def holes_met(
        self, state: Tensor, actions: Tensor, mass: Tensor, path: Tensor | None = None
    ) -> dict[Hole, float]:
        """Of a policy's visits to each hole, the part that is unknown. See `Tail.seen_by`."""
        shares = {}
        for hole, strays in self._holes.items():
            inside = hole.holds(state, actions)
            met = (mass * inside.core).sum(-1)
            # A fitted border leaks, which excuses only a policy that seldom does it there.
            is_seldom = met.sum() < SELDOM * (mass * inside.core_states).sum()
            logged_rate = max((1 + (strays + hole.slack) * bool(is_seldom)) / len(self.log), ACTIONS.tail)
            noise = 0 if path is None else path.bincount(met).norm()
            shares[hole] = float(unknown_share(met.sum() - 2 * noise, logged_rate, ACTIONS))
        return {hole: share for hole, share in shares.items() if share}

    def drifted(self, state: Tensor, fold: Tensor) -> Tensor:
        """Marks of states that are where time limits left the log, and that it never went on from."""
        if not self._drift.shares[0]:
            return state.new_zeros(len(state))
        return self._drift.marks(self._dead_end(state, fold))

    def strange_starts(self, log: Log) -> Tensor:
        """Marks of `log.starts` that are far from every logged state."""
        starts = log.states[log.starts]
        if np.array_equal(log.start_rows, log.data.starts):
            return starts.new_zeros(len(starts))
        known, asked = self.rows[:: len(self.rows) // 2**14 + 1], self.rows[:: len(self.rows) // 2**11 + 1]

        def distance(state: Tensor, fold: Tensor) -> Tensor:
            nearest = [
                torch.cdist(x, log.states[known])
                .masked_fill_(own[:, None] == log.fold[known], torch.inf)
                .amin(1)
                for x, own in zip(state.split(512), fold.split(512), strict=True)
            ]
            return torch.cat(nearest).masked_fill(self._is_past_the_range(state), torch.inf)

        scores = distance(starts, torch.full_like(log.starts, -1))
        tail = Tail.of(distance(log.states[asked], log.fold[asked]), STATES)
        return tail.seen_by(scores, torch.full_like(scores, 1 / len(scores))).marks(scores)

    def _confirmed(self, holes: list[Hole]) -> dict[Hole, int]:
        """Those that the whole log almost never enters, with its rows in each."""
        log, counts = self.log, dict.fromkeys(holes, 0)
        for state, action in zip(log.state.split(2**15), log.action.split(2**15), strict=True):
            states = log.states[state]
            for hole in holes:
                counts[hole] += int(hole.holds(states, action[:, None]).core.sum())
        most = max(ACTIONS.tail * len(log), FEWEST_ROWS)
        return {hole: count for hole, count in counts.items() if count <= most}

    def _is_past_the_range(self, state: Tensor) -> Tensor:
        margin = PAST_THE_RANGE * (self.high - self.low)
        return ((state < self.low - margin) | (state > self.high + margin)).any(-1)

    def _dead_end(self, state: Tensor, fold: Tensor) -> Tensor:
        parts = [Basis.of(self.log).of_states(part) @ self._directions for part in state.split(2**13)]
        return torch.cat(parts).gather(1, fold[:, None] % 2)[:, 0]

    def _fit_drift(self) -> None:
        """A discriminant between the states where episodes were cut and those where they went on."""
        log, cut = self.log, self.log.next_state[self.log.cut]
        self._drift = Tail(STATES, (0, 0), (1, 1))
        if len(cut) < FEWEST_ROWS:
            return
        count = min(len(log), SCORED_ROWS // 2)
        logged = sample_rows(torch.ones_like(log.reward), count, "drift", self.run.seed)
        cut = cut[:: len(cut) // (SCORED_ROWS // 2) + 1]
        state = torch.cat([logged, cut])
        x = torch.cat([Basis.of(log).of_states(part) for part in log.states[state].split(2**13)])
        seen = (log.state_fold[state] % 2 != half for half in range(2))
        self._directions = torch.stack([ridge(x * own[:, None], state >= len(log)) for own in seen], 1)
        usual, last = (self._dead_end(log.states[each], log.state_fold[each]) for each in (logged, cut))
        tail = Tail.of(usual, STATES)
        if (last > tail.thresholds[0]).sum() >= FEWEST_ROWS:
            self._drift = tail.seen_by(last, torch.full_like(last, 1 / len(last)))


def hole_marks(shares: dict[Hole, float], state: Tensor, actions: Tensor) -> Tensor:
    """[B, n], for several actions [B, n, A] in each state."""
    marks = state.new_zeros(actions.shape[:2])
    for hole, share in shares.items():
        marks = marks.maximum(share * hole.holds(state, actions).whole)
    return marks


def unlogged_pairs(log: Log, visits: Tensor) -> Tensor:
    """Marks [S, A] of a table, for a policy that spends these shares of its steps on each pair.

    A fresh logged episode would meet unlogged pairs as often as the log holds pairs once (Good and Turing).
    That is compared among states of like counts, so rare states can't hide a gap in a common one.
    """
    of_pairs = torch.tensor(Counts(log).of_pairs, device=log.storage)
    of_states = of_pairs.sum(1)
    level = (of_states.log2().floor() + 1).clamp(min=0).long()
    unlogged, size = of_pairs == 0, int(level.max()) + 1
    rate = visits.new_zeros(size).index_add_(0, level, (visits * unlogged).sum(1))
    # Held out, a row's pair is unlogged if it is the only one, in a state with one visit fewer.
    fewer = ((of_states - 1).clamp(min=0).log2().floor() + 1).clamp(min=0).long()
    once = visits.new_ones(size).index_add_(0, fewer, (of_pairs == 1).sum(1).to(visits))
    return unknown_share(rate, once / len(log), PAIRS)[level][:, None] * unlogged
