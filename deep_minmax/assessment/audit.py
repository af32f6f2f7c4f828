"""A fit's error, from the game's value on episodes that it never saw. All in scaled units."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.basis import Basis
from deep_minmax.learning.exact import ridge
from deep_minmax.learning.log import Log
from deep_minmax.learning.objectives import effective_share
from deep_minmax.models.logging_policy import LoggingPolicy

# A measured bias counts beyond this many of its standard errors. A search for one needs more.
NOISE, SEARCH_NOISE = 1.4, 2.0
MEMORY = 0.8  # Of the trace of earlier actions, from one step to the next.
_DOUBLINGS = (1, 2, 4, 8, 16, 32)


class Bias(NamedTuple):
    """One adversary's game value, as a return: what it takes the estimate to be too high by."""

    value: float
    standard_error: float

    @classmethod
    def of(cls, log: Log, rows: Tensor, weight: Tensor, errors: Tensor) -> Self:
        return cls(float(errors.sum()), float(_centred_by_block(log, rows, weight, errors).norm()))

    def beyond(self, standard_errors: float) -> float:
        return math.sqrt(max(self.value**2 - (standard_errors * self.standard_error) ** 2, 0))


@dataclass(frozen=True)
class Audit:
    terms: Tensor  # Independent parts of the sampling error: one for each block, then for starts drawn apart.
    standard_error: float
    fitting_error: float  # As a standard error too.
    effective_episodes: float
    diagnostics: dict[str, float]  # Amounts in the log's reward units.


def by_block(log: Log, rows: Tensor, values: Tensor) -> Tensor:
    return log.block[rows].cpu().bincount(values.cpu().double(), log.n_blocks)


def _centred_by_block(log: Log, rows: Tensor, weight: Tensor, errors: Tensor) -> Tensor:
    """Each block's errors, less its share of their total."""
    size = weight.abs()
    return by_block(log, rows, errors - errors.sum() * size / size.sum().clamp(min=1e-30))


def sampling_terms(log: Log, evidence: Evidence, starts: str) -> Tensor:
    """`starts` is "log", "env" or "given"."""
    terms = -_centred_by_block(log, evidence.rows, evidence.weight, evidence.errors)
    values = evidence.start_values.cpu().double()
    from_starts = (values - values.mean()) / len(values)
    if starts == "log":
        return terms.index_add(0, log.block[log.step == 0].cpu(), from_starts)
    return torch.cat([terms, from_starts]) if starts == "env" else terms


def audit(problem: Problem, evidence: Evidence, starts: str) -> Audit:
    """For a problem of one policy."""
    log, rows, weight = problem.log, evidence.rows, evidence.weight
    terms, own = sampling_terms(log, evidence, starts), Bias.of(log, rows, weight, evidence.errors)
    biases = {"game_value": own, "history_bias": _against_history(problem, evidence)}
    if local := evidence.local:
        biases["game_value"] = Bias.of(log, local.rows, local.weight, local.errors)
    if log.is_discrete and not log.is_table and evidence.paths is None:
        biases["action_bias"] = _against_action_ratios(problem, evidence)
    values = torch.tensor(evidence.replica_values, dtype=torch.float64)
    spread = Bias(float(values.std()) / len(values) ** 0.5 if len(values) > 1 else 0.0, float(terms.norm()))
    by_row = rows.cpu().bincount(weight.cpu().double(), len(log))
    # A rare outcome that the policy's rows happen to lack: one row as wrong as the worst in the log.
    typical_weight = by_row.square().sum() / by_row.abs().sum().clamp(min=1e-30)
    unseen = float(typical_weight * evidence.residual.abs().max())
    episodes = log.n_blocks * float(effective_share(by_block(log, rows, weight.abs())))
    diagnostics = {name: log.reward_unit * bias.value for name, bias in biases.items()} | {
        "other_error": log.reward_unit * evidence.noise,
        "replica_spread": log.reward_unit * spread.value,
        "effective_episodes": episodes / _share_checked(evidence),
        "effective_sample_size": len(log) * float(effective_share(by_row)),
    }
    bias = max(each.beyond(NOISE if each is own else SEARCH_NOISE) for each in biases.values())
    if rival := biases.get("action_bias"):
        # Short of significance, it counts by its precision beside the estimate's own.
        variance = float(terms.square().sum())
        bias = max(bias, abs(rival.value) * variance / (variance + rival.standard_error**2 + 1e-30))
    return Audit(
        terms,
        math.hypot(float(terms.norm()), unseen / 2),
        math.hypot(bias, spread.beyond(NOISE), evidence.noise),
        episodes,
        diagnostics,
    )


def _share_checked(evidence: Evidence) -> float:
    """Of the episodes. A model of a large log rests on them all, and holds out only some."""
    return 1.0 if evidence.paths is None else float(evidence.paths.dynamics.held_out.any(0).float().mean())


def _against_action_ratios(problem: Problem, evidence: Evidence) -> Bias:
    """Weights with the exact factor π/μ, for the rare actions that a shrunk critic smooths over."""
    log, rows, weight = problem.log, evidence.rows, evidence.weight.float()
    state, basis, model = log.state[rows], Basis.of(log), LoggingPolicy.of(log, problem.run)
    some = slice(None, None, len(rows) // 2**15 + 1)
    fitted = ridge(basis.of_states(log.states[state[some]]), weight[some])
    of_state = torch.cat([basis.of_states(log.states[part]) @ fitted for part in state.split(2**13)])
    if (logged := log.data.action_probability) is None:
        parts = [
            model.log_likelihood(log.states[log.state[own]], log.fold[own], log.action[own, None])
            for own in rows.split(2**16)
        ]
        chance = torch.cat(parts)[:, 0].exp()
    else:
        chance = torch.tensor(logged, dtype=torch.float32, device=rows.device)[rows]
    wanted = (problem.choices.chances(state) * log.action[rows]).sum(-1)
    fresh = of_state.clamp(min=0) * wanted / chance.clamp(min=1 / len(log))
    fresh = fresh * weight.sum() / fresh.sum().clamp(min=1e-30)
    return Bias.of(log, rows, fresh + weight.abs(), (fresh - weight) * evidence.residual)


def _against_history(problem: Problem, evidence: Evidence) -> Bias:
    """If the observations are the whole state, residuals don't depend on how the earlier actions differed
    from the policy's. This is their trend in that, followed to no difference."""
    log, rows = problem.log, evidence.rows
    traces = (1 - MEMORY) * (log.action - problem.choices.mean(log.state)).double().roll(1, 0)
    for lag in _DOUBLINGS:  # The sum of MEMORY^k times the gap k + 1 rows before.
        traces = traces.add(traces.roll(lag, 0), alpha=MEMORY**lag)
    step = log.step[rows]
    trace = traces[rows] - MEMORY ** step[:, None].double() * traces[(rows - step).clamp(min=0)]
    weight = evidence.weight.clamp(min=0).double() + 1e-30
    mean = weight @ trace / weight.sum()
    trace = trace - mean
    covariance = (weight[:, None] * trace).T @ trace / weight.sum()
    lever = -trace @ torch.linalg.solve(covariance + 1e-4 * torch.eye(len(mean), device=rows.device), mean)
    return Bias.of(log, rows, weight * lever, weight * lever * evidence.residual)
