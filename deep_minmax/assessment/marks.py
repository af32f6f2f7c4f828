"""What is off the log: what a policy does far more often than held-out logged episodes do."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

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
from deep_minmax.models.dynamics import Dynamics
from deep_minmax.models.logging_policy import LoggingPolicy


class Rule(NamedTuple):
    tail: float  # The share of held-out logged rows that count as "almost never".
    tolerance: float  # A policy may go there this many times as often as the log. Twice that is all unknown.


# Weights make up for rare actions, so only the rarest count. Nothing makes up for a model's doubt.
ACTIONS, DYNAMICS, STATES, PAIRS = Rule(1e-4, 10), Rule(1e-3, 4), Rule(1e-3, 10), Rule(0, 4)
FEWEST_ROWS = 3  # In a tail.
EDGE = 10  # A gap has soft edges. Once one is found, a tail this many times as large counts too.
LEAST_DOUBT = 0.03  # Of a step's spread. Members that agree this well know the step, however seldom it is.
PAST_THE_RANGE = 0.05  # Of a column's logged range.
SELDOM = 0.1  # Of a policy's steps in a hole's states.
SCORED_ROWS = 2**16


def unknown_share(rate: Tensor, logged_rate: Tensor | float, rule: Rule) -> Tensor:
    return (rate / (rule.tolerance * logged_rate) - 1).clamp(0, 1)


@dataclass(frozen=True)
class Tail:
    """Where a score is higher than on nearly all held-out logged rows."""

    rule: Rule
    thresholds: tuple[float, float]  # Of the tail, and of its edge.
    logged_rates: tuple[float, float]  # In the tail, and in the edge alone.
    shares: tuple[float, float] = (0.0, 0.0)  # Of one policy's visits to each, the part that is unknown.

    @classmethod
    def of(cls, logged: Tensor, rule: Rule) -> Self:
        size = len(logged)
        count = min(max(round(rule.tail * size), FEWEST_ROWS), size - 1)
        edge = max(min(EDGE * count, size // 10), count)
        highest = logged.nan_to_num(torch.inf).topk(edge + 1).values
        thresholds = float(highest[count]), float(highest[edge])
        return cls(rule, thresholds, ((count + 1) / size, (edge - count) / size))

    def seen_by(self, scores: Tensor, mass: Tensor, path: Tensor | None = None) -> Self:
        """For a policy whose steps have these scores, with masses that sum to 1.

        Steps that are a sample give their `path`, so that a stray path or two isn't taken for a gap.
        """
        rate, with_edge = ((mass * (scores > threshold)).sum() for threshold in self.thresholds)
        noise = 0 if path is None else path.bincount(mass * (scores > self.thresholds[0])).norm()
        share = float(unknown_share(rate - 2 * noise, self.logged_rates[0], self.rule))
        # The edge has logged rows, so only a clear excess over their rate counts.
        edge_rate = max(float(with_edge - rate), 1e-12)
        excess = max(1 - self.rule.tolerance / 2 * self.logged_rates[1] / edge_rate, 0)
        return replace(self, shares=(share, share * excess))

    def marks(self, scores: Tensor) -> Tensor:
        in_edge = self.shares[1] * (scores > self.thresholds[1])
        return torch.where(scores > self.thresholds[0], self.shares[0], in_edge)


class Detectors:
    """Scores of a log that isn't a table, each with its tail. They are fitted once, for all policies."""

    def __init__(self, log: Log, run: Run) -> None:
        self.log, self.run, self.model = log, run, LoggingPolicy.of(log, run)
        self.rows = rows = thin(log.base_density, SCORED_ROWS, "scored", run.seed)[0]
        logged = self.surprise(log.states[log.state[rows]], log.fold[rows], log.action[rows, None])
        self.actions = Tail.of(logged[:, 0], ACTIONS)
        self.low, self.high = log.states[: len(log)].aminmax(dim=0)
        self._dynamics: dict[Dynamics, Tail] = {}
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

    def doubt(self, dynamics: Dynamics, state: Tensor, action: Tensor) -> tuple[Tensor, Tail]:
        """The ensemble's disagreement, which is infinite past the logged range, and its tail."""
        if dynamics not in self._dynamics:
            logged = dynamics.disagreement(self.log.states[self.rows], self.log.action[self.rows])
            tail = Tail.of(logged, DYNAMICS)
            least = max(tail.thresholds[0], LEAST_DOUBT), max(tail.thresholds[1], LEAST_DOUBT / 2)
            self._dynamics[dynamics] = replace(tail, thresholds=least)
        scores = dynamics.disagreement(state, action).masked_fill(self._is_past_the_range(state), torch.inf)
        return scores, self._dynamics[dynamics]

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
