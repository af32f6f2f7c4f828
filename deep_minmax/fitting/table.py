"""The game on a table, where critics and weights are free in every pair (s, a), and counting solves it."""

import numpy as np
import torch
from scipy import sparse

from deep_minmax.data.spaces import Array
from deep_minmax.fitting.fit import Evidence, Fit, Saved, checked
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.recursion import Recursion
from deep_minmax.learning.log import Log

# Each pair also holds this many rows of its state's mean. That is all that an unlogged pair has, and
# it lets a policy out of a loop of pairs that were logged once.
PRIOR_ROWS = 0.05


class Counts:
    """A table's rows by state and by pair."""

    def __init__(self, log: Log) -> None:
        self.shape = len(log.states), log.action.shape[1]
        self.state, self.next_state = log.state.cpu().numpy(), log.next_state.cpu().numpy()
        self.pair = self.state * self.shape[1] + log.action.argmax(-1).cpu().numpy()
        self.of_pairs = self.by_pair(np.ones(len(log)))
        self.of_states = self.of_pairs.sum(1)

    def by_pair(self, values: Array) -> Array:
        """[N] -> sums [S, A]."""
        return np.bincount(self.pair, values, self.shape[0] * self.shape[1]).reshape(self.shape)

    def q(self, targets: Array) -> Array:
        sums = self.by_pair(targets)
        means = np.where(self.of_states > 0, sums.sum(1) / self.of_states.clip(1), targets.mean())
        q: Array = (sums + PRIOR_ROWS * means[:, None]) / (self.of_pairs + PRIOR_ROWS)
        return q

    def held_out_residuals(self, targets: Array) -> Array:
        """Each row against the others of its pair, or if it has none, of its state, or of the log."""
        sums, residual = self.by_pair(targets), targets.mean() - targets
        for total, count in (
            (sums.sum(1)[self.state], self.of_states[self.state]),
            (sums.ravel()[self.pair], self.of_pairs.ravel()[self.pair]),
        ):
            own = (total / count - targets) * np.sqrt(count / (count - 1).clip(1))
            residual = np.where(count > 1, own, residual)
        return np.asarray(residual)


def solve_table(problem: Problem) -> Fit:
    """For a problem of one policy."""
    log, size = problem.log, len(problem.log)
    counts, states = Counts(log), torch.arange(len(log.states), device=problem.storage)
    chances, staying = problem.choices.chances(states).cpu().numpy(), problem.staying(states).cpu().numpy()
    reward, discount, starts = (each.cpu().numpy() for each in (log.reward, log.discount, log.starts))
    # V(s) is a weighted mean of its rows' targets. A state that has no rows borrows those of all.
    own = chances / (counts.of_pairs + PRIOR_ROWS)
    share = own.ravel()[counts.pair] + (PRIOR_ROWS * own.sum(1) / counts.of_states.clip(1))[counts.state]
    rows, anywhere = np.arange(size), np.full(size, len(states))
    node = np.where(counts.of_states > 0, np.arange(len(states)), len(states))
    entries = np.append(share, np.full(size, 1 / size)), (np.append(counts.state, anywhere), np.tile(rows, 2))
    mean = sparse.csr_array(entries, (len(states) + 1, size))
    going_on, onward_node = discount * staying[counts.next_state], node[counts.next_state]
    ending = (discount - going_on) * problem.payoff
    onward = sparse.csr_array((going_on, (rows, onward_node)), mean.shape[::-1])
    start = np.bincount(node[starts], staying[starts], mean.shape[0]) / len(starts)
    solved = Recursion.solve(log, mean @ onward, mean @ reward, mean @ ending, start)

    def targets(left: Array | int) -> Array:
        then = np.maximum(left - 1, 0)
        return np.asarray(reward + solved.shares[then] * ending + going_on * solved.values[then, onward_node])

    weights = [flow @ mean for flow in solved.flows]
    weight, times = np.sum(weights, 0), solved.times(log, torch.arange(size, device=states.device))
    # Targets grow with the time left, so rows are only compared with each other at one time.
    errors, residual, distance = np.zeros(size), np.zeros(size), np.full(size, np.inf)
    for w, t in zip(weights, solved.periods, strict=True):
        own = counts.held_out_residuals(targets(t))
        errors, residual = errors + w * own, np.where(abs(times - t) < distance, own, residual)
        distance = np.minimum(abs(times - t), distance)
    # An unlogged pair is as uncertain as one row of its state.
    early = targets(solved.periods[0])
    gaps = early - (np.bincount(counts.state, early, len(states)) / counts.of_states.clip(1))[counts.state]
    variance = (np.bincount(counts.state, gaps**2, len(states)) + gaps.var()) / (counts.of_states + 1)
    unlogged = solved.flows.sum(0)[:-1, None] * chances * (counts.of_pairs == 0)

    def saved() -> Saved:
        q = np.stack([counts.q(targets(t)) * (t > 0 or len(solved.values) == 1) for t in solved.knots()])
        ratio = counts.by_pair(weight) / counts.of_pairs.clip(1) / weight.mean()
        arrays = {"rows": log.rows.parts[0], "q": q, "ratio": ratio, "knots": solved.knots()}
        return {name: torch.tensor(each) for name, each in arrays.items()}, {"critic": "table"}

    def tensor(values: Array) -> torch.Tensor:
        return torch.tensor(values, device=problem.storage)

    start_values = problem.from_starts(tensor(solved.values[-1, node[starts]]))
    evidence = Evidence(
        rows=tensor(rows),
        weight=tensor(weight),
        residual=tensor(residual),
        start_values=start_values,
        noise=float(np.sqrt(variance @ np.square(unlogged).sum(1))),
        timed_errors=tensor(errors),
        onward=tensor(targets(times) - reward),
    )
    return checked(log, float(start_values.mean()), evidence=evidence, networks=saved)
