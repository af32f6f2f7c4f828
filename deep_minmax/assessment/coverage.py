"""Whether the log goes where a policy would."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import generator, resample, shuffled_grid, uniforms

QUERIES = 512
START_QUERIES = 128
REFERENCE_ROWS = 2**18
SAME_PLACE = 0.02  # In standardised units. Keeps a ratio of two tiny distances near 1.
MOST_TABLE_STATES = 20_000
VISITS_PER_TABLE_STATE = 3


@dataclass(frozen=True)
class Coverage:
    """A log whose states repeat is checked exactly, and any other by distances."""

    neighbour_ratio: float = 1.0
    start_ratio: float = 1.0
    escape_chance: float = 0.0  # Discounted chance that the policy reaches a pair that was never logged.


def coverages(problem: Problem, ratios: Tensor) -> list[Coverage]:
    """For each policy, given its d^π/ρ on the logged rows."""
    names = _state_names(problem.log)
    if names is not None:
        return [Coverage(escape_chance=_escape_chance(problem, k, names)) for k in range(len(ratios))]
    neighbours = _Neighbours(problem)
    return [neighbours.coverage(k, ratio.nan_to_num(1)) for k, ratio in enumerate(ratios)]


class _Neighbours:
    """Distances from pairs (s, a) to the nearest logged pair of another episode."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.log = problem, problem.log
        rows = torch.arange(len(self.log), device=problem.storage)
        if len(rows) > REFERENCE_ROWS:
            rows = (uniforms((REFERENCE_ROWS,), problem.storage, "references").double() * len(rows)).long()
        self.pairs = self._pairs(rows, self.log.action[rows])
        # A short log of one episode has no other, so its parts stand in.
        self.block = self.log.block if self.log.n_blocks > 1 else rows * 10 // len(rows)
        self.pair_block = self.block[rows].to(problem.run.device)

    def _pairs(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.log.states[state], 1.4 * action], -1).to(self.problem.run.device)

    def _distance(self, state: Tensor, action: Tensor, own_block: Tensor) -> float:
        queries, size = self._pairs(state, action), chunk_rows(self.problem.run.device) // 2
        own_block, nearest = (
            own_block.to(queries.device)[:, None],
            queries.new_full((len(queries),), torch.inf),
        )
        for pairs, block in zip(self.pairs.split(size), self.pair_block.split(size), strict=True):
            squares = torch.addmm(pairs.square().sum(-1), queries, pairs.T, alpha=-2)
            nearest = nearest.minimum(squares.masked_fill_(block == own_block, torch.inf).amin(-1))
        return float((nearest + queries.square().sum(-1)).clamp(0, 1e12).sqrt().mean()) + SAME_PLACE

    def coverage(self, k: int, ratio: Tensor) -> Coverage:
        log, storage, seed = self.log, self.problem.storage, self.problem.run.seed

        def chosen(state: Tensor) -> Tensor:
            uniform = uniforms(state.shape, storage, "neighbours", seed)
            return self.problem.choices.draw(k * len(log.states) + state, uniform)

        going = log.flow_discount > 0
        rows = resample(
            ratio * going if going.any() else ratio, shuffled_grid(QUERIES, storage, "queries", seed)
        )
        onward = log.next_state[rows] if going.any() else rows
        logged = onward.where(onward < len(log), rows)  # An episode's last state has no logged action.
        usual = self._distance(logged, log.action[logged], self.block[rows])
        needed = self._distance(onward, chosen(onward), self.block[rows])

        firsts = (log.block.diff(prepend=log.block[:1] - 1) > 0).nonzero()[:, 0]
        firsts = firsts[torch.randint(len(firsts), (START_QUERIES,), generator=generator("firsts", seed))]
        starts = log.starts[
            torch.randint(len(log.starts), (START_QUERIES,), generator=generator("starts", seed))
        ]
        usual_start = self._distance(firsts, log.action[firsts], self.block[firsts])
        needed_start = self._distance(starts, chosen(starts), torch.full_like(starts, -1))
        return Coverage(needed / usual, needed_start / max(usual_start, usual))


def _state_names(log: Log) -> np.ndarray | None:
    """A number for each state, if actions are discrete and states repeat enough to make a table."""
    if not log.is_discrete:
        return None
    direction = torch.rand(log.states.shape[1], generator=generator("names"), dtype=torch.float64)
    keys = torch.cat([(part.cpu() * direction).sum(-1) for part in log.states.split(2**16)])
    distinct, names = keys.unique(return_inverse=True)
    return (
        names.numpy() if len(distinct) <= min(MOST_TABLE_STATES, len(log) / VISITS_PER_TABLE_STATE) else None
    )


def _escape_chance(problem: Problem, k: int, names: np.ndarray) -> float:
    """By following the policy through the log's own table of transitions."""
    log, n_states, n_actions = problem.log, int(names.max()) + 1, problem.log.action.shape[1]
    chances = problem.choices.means[k * len(names) : (k + 1) * len(names)].cpu().numpy()
    policy = np.stack([np.bincount(names, column) for column in chances.T], 1) / np.bincount(names)[:, None]
    state = names[: len(log)]
    pair = state * n_actions + log.action.argmax(-1).cpu().numpy()
    visits = np.bincount(pair, minlength=policy.size)
    flow = policy.ravel()[pair] / visits[pair] * log.flow_discount.cpu().numpy()
    onward = sparse.csr_array((flow, (state, names[log.next_state.cpu().numpy()])), (n_states, n_states))
    escape = at_once = (policy * (visits == 0).reshape(policy.shape)).sum(1)
    for _ in range(round(7 * log.reach) if at_once.any() else 0):
        escape = at_once + onward @ escape
    return float(escape[names[log.starts.cpu().numpy()]].mean())
