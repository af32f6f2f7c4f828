"""How far hidden confounding could move a value, under the marginal sensitivity model at each step.

If something unrecorded changes the odds of a logged action by at most Γ, then what follows the action when
a policy takes it is what followed it in the log, reweighted by μ + (1 − μ)·w, with w from 1/Γ to Γ and of
mean 1. The worst w is Γ on the worst 1/(1 + Γ) of the outcomes. That also moves the policy to other states,
so the shift in value has a robust Bellman equation. It is solved on cells of similar states.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from deep_minmax.assessment.scores import Z95
from deep_minmax.data.spaces import Array
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.table import Counts
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import thin
from deep_minmax.models.logging_policy import LoggingPolicy

STRENGTHS = (1.0, 1.1, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.0, 10.0)
CELLS, MOST_BINS = 0.2, 12  # The first is times the root of the number of steps.
ROWS_IN_GROUP = 50  # Fewer outcomes than this have no tail to speak of.
ROUNDS = 3  # Of the adversary's policy iteration.
_ROWS = 2**15


@dataclass(frozen=True)
class _Chain:
    """The policy's steps, as moves among cells."""

    weight: Array  # They sum to 1 in each cell.
    unexplained: Array  # 1 − μ(a | s).
    outcome: Array  # Against what the critic expected.
    discount: Array
    cell: Array
    next_cell: Array
    group: Array  # The adversary's w has mean 1 in each. Wider groups only widen the bounds.
    start: Array  # [cells]

    @classmethod
    def of(cls, problem: Problem, evidence: Evidence) -> Self | None:
        log = problem.log
        takes = (problem.choices.chances(log.state[evidence.rows]) * log.action[evidence.rows]).sum(-1) > 0
        usable = (takes & (evidence.weight > 0)).nonzero()[:, 0]
        if not len(usable):
            return None
        kept, mass = thin(evidence.weight[usable], _ROWS, "confounding")
        rows, weight = evidence.rows[usable[kept]], mass.double().cpu().numpy()
        state, next_state, action, discount, residual, starts = (
            each.cpu().numpy()
            for each in (
                log.state[rows],
                log.next_state[rows],
                log.action[rows].argmax(-1),
                log.flow_discount[rows],
                evidence.residual[usable[kept]],
                log.starts,
            )
        )
        cells = _cells(log, evidence, state)
        # A cell that has no steps borrows those of the next that has.
        known, cell = np.unique(cells[state], return_inverse=True)
        cells = known.searchsorted(cells).clip(max=len(known) - 1)
        pair = cell * (log.action.shape[1] + 1) + action + 1
        group = np.where(np.bincount(pair)[pair] >= ROWS_IN_GROUP, pair, pair - action - 1)
        group = np.where(np.bincount(group)[group] >= ROWS_IN_GROUP, group, -1)
        return cls(
            weight / np.bincount(cell, weight)[cell],
            1 - _propensities(problem, rows),
            -residual,
            discount,
            cell,
            cells[next_state],
            np.unique(group, return_inverse=True)[1],
            np.bincount(cells[starts], minlength=len(known)) / len(starts),
        )

    def loss(self, strength: float, sign: int) -> float:
        """The most that the value could fall, or with a sign of −1, rise. It includes its own margin."""
        size, outcome = len(self.start), sign * self.outcome
        # A sample's tail is milder than the true one, in each group by up to half of its standard error.
        errors = Z95 + np.sqrt(self.group.max() + 1) / 2
        shift, worst = np.zeros(size), 0.0
        for _ in range(ROUNDS if self.discount.any() else 1):
            targets = outcome + self.discount * shift[self.next_cell]
            tail = self._in_tail(targets, 1 / (1 + strength))
            change = self.unexplained * (1 / strength + (strength - 1 / strength) * tail - 1)
            flow = self.weight * (1 + change) * self.discount
            moves = np.bincount(self.cell * size + self.next_cell, flow, size**2).reshape(size, size)
            visits = np.linalg.inv((1 + 1e-7) * np.eye(size) - moves)
            if visits.sum(1).min() < 0:  # The adversary can keep an episode going for ever.
                return np.inf
            shift = visits @ np.bincount(self.cell, self.weight * change * outcome, size)
            parts = change * outcome + (1 + change) * self.discount * shift[self.next_cell] - shift[self.cell]
            error = np.linalg.norm((self.start @ visits)[self.cell] * self.weight * parts)
            worst = max(worst, float(errors * error - self.start @ shift))
        return worst

    def _in_tail(self, values: Array, share: float) -> Array:
        """The part of each step that lies in the lowest `share` of its group."""
        order, mass = np.lexsort((values, self.group)), self.weight * self.unexplained + 1e-15
        totals = np.bincount(self.group, mass)
        limit = (totals.cumsum() - (1 - share) * totals)[self.group[order]]
        parts = np.empty(len(values))
        parts[order] = ((limit - mass[order].cumsum()) / mass[order] + 1).clip(0, 1)
        return parts


def confounding(problem: Problem, evidence: Evidence, room: tuple[float, float]) -> dict[str, list[float]]:
    """For a problem of one policy, in reward units. `room` is how far the value can fall and rise."""
    if not problem.log.is_discrete:
        return {}
    chain, found = _Chain.of(problem, evidence), {"strength": list(STRENGTHS)}
    for side, sign, most in zip(("below", "above"), (1, -1), room, strict=True):
        losses = [chain.loss(strength, sign) if chain else np.inf for strength in STRENGTHS[1:]]
        shifts = problem.log.reward_unit * np.maximum.accumulate([0.0, *losses])
        found[side] = shifts.clip(max=max(most, 0)).tolist()
    return found


def _cells(log: Log, evidence: Evidence, used: Array) -> Array:
    """[S]: a well-filled table's own states, or else bins of the states' values and of their steps."""
    if log.is_table and len(np.unique(used)) <= min(len(used) / ROWS_IN_GROUP, MOST_BINS**2):
        return np.arange(len(log.states))
    values = torch.zeros(len(log.states), device=log.storage)
    if evidence.onward is not None:
        going_on = log.discount[evidence.rows] > 0
        values[log.next_state[evidence.rows][going_on]] = (evidence.onward[going_on] / log.gamma).float()
        values[log.starts] = evidence.start_values.float().repeat(len(log.starts) // log.n_starts)
        if np.array_equal(log.start_rows, log.data.starts):
            values[log.state[log.step == 0]] = evidence.start_values.float()

    def binned(values: Array, count: int) -> Array:
        return np.unique(np.quantile(values[used], np.arange(1, count) / count)).searchsorted(values)

    count = max(int(CELLS * len(used) ** 0.5), 1)
    by_step = binned(log.state_step.cpu().numpy(), min(round(count**0.5), MOST_BINS))
    by_value = binned(values.cpu().numpy(), min(count // len(np.unique(by_step[used])), MOST_BINS))
    return np.asarray(by_step * MOST_BINS + by_value)


def _propensities(problem: Problem, rows: torch.Tensor) -> Array:
    """μ(a | s) of these rows: as logged, or else from the other episodes."""
    log, index = problem.log, rows.cpu().numpy()
    if log.data.action_probability is not None:
        return np.asarray(log.data.action_probability[index])
    if log.is_table:
        counts = Counts(log)
        others = counts.of_states[counts.state[index]] - 1
        return np.asarray((counts.of_pairs.ravel()[counts.pair[index]] - 1) / others.clip(1))
    model = LoggingPolicy.of(log, problem.run)
    found = model.log_likelihood(log.states[log.state[rows]], log.fold[rows], log.action[rows, None])
    return found[:, 0].exp().cpu().numpy()
