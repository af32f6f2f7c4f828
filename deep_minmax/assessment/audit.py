"""A fit's error, from the game's value on episodes that it never saw. All in scaled units."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from deep_minmax.fitting.bias import NOISE, Bias, by_block, centred_by_block
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.basis import Basis, clock
from deep_minmax.learning.exact import ridge
from deep_minmax.learning.log import Log
from deep_minmax.learning.objectives import effective_share
from deep_minmax.models.logging_policy import LoggingPolicy

SEARCH_NOISE = 2.0  # A bias that was searched for counts only beyond this many of its standard errors.
USUAL_BIAS = 0.5  # Of a linear or neural critic before it is measured, in standard errors of its value.
BLUR = 0.3  # Of scaled continuous actions, so that logged ones can stand for a policy's.
MEMORY = 0.8  # Of a trace of earlier steps, from one step to the next.
MOST_TRACED = 64  # Columns of the state.
_DOUBLINGS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Audit:
    terms: Tensor  # Independent parts of the sampling error: one for each block, then for starts drawn apart.
    standard_error: float
    fitting_error: float  # As a standard error too.
    effective_episodes: float
    diagnostics: dict[str, float]  # Amounts in the log's reward units.


def sampling_terms(log: Log, evidence: Evidence, starts: str) -> Tensor:
    """`starts` is "log", "env" or "given"."""
    terms = -centred_by_block(log, evidence.rows, evidence.weight, evidence.errors)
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
    if not log.is_table and evidence.paths is None:
        biases["action_bias"] = _against_action_ratios(problem, evidence)
        is_solved = evidence.onward is not None  # So it has every row.
        if is_solved and log.discount.any() and log.states.shape[1] <= MOST_TRACED:
            biases["luck_bias"] = _against_earlier_luck(log, evidence)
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
    if checks := [biases[name] for name in ("action_bias", "luck_bias") if name in biases]:
        # A linear or neural critic always has some bias, and its checks can't rule out their own noise.
        usual = USUAL_BIAS * float(terms.norm())
        unclear = min(math.hypot(*(each.standard_error for each in checks)), usual)
        bias = math.hypot(max(bias, abs(sum(each.expected(usual) for each in checks))), unclear)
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
    """Weights with the factor π/μ, for what a shrunk or smooth critic misses of the policy's actions."""
    log, rows, weight = problem.log, evidence.rows, evidence.weight.float()
    fresh = _explained(log, log.state[rows], weight).clamp(min=0) * _action_ratios(problem, rows)
    fresh = fresh * weight.sum() / fresh.sum().clamp(min=1e-30)
    return Bias.of(log, rows, fresh + weight.abs(), (fresh - weight) * evidence.residual)


def _action_ratios(problem: Problem, rows: Tensor) -> Tensor:
    """π/μ of the logged actions. For continuous ones π is blurred, and the ratios have a mean of 1."""
    log, choices, model = problem.log, problem.choices, LoggingPolicy.of(problem.log, problem.run)
    wanted, logged = [], []
    for own in rows.split(2**14):
        state, action = log.state[own], log.action[own, None]
        if log.is_discrete:
            wanted.append((choices.chances(state) * action[:, 0]).sum(-1).log())
        else:
            nearness = -(choices.options(state) - action).square().sum(-1) / (2 * BLUR**2)
            wanted.append((choices.chances(state).log() + nearness).logsumexp(-1))
        logged.append(model.log_likelihood(log.states[state], log.fold[own], action)[:, 0])
    ratios = torch.cat(wanted) - torch.cat(logged)
    if (known := log.data.action_probability) is not None and log.is_discrete:
        ratios = torch.cat(wanted) - torch.tensor(known, dtype=torch.float32, device=rows.device)[rows].log()
    ratios = ratios.exp() if log.is_discrete else len(rows) * ratios.softmax(0)
    return ratios.clamp(max=len(rows) ** 0.5)  # A few rows would otherwise be all of it.


def _explained(log: Log, state: Tensor, values: Tensor, action: Tensor | None = None) -> Tensor:
    """The part of some rows' values that their states, steps and perhaps actions predict linearly."""
    basis = Basis.of(log)

    def features(at: slice) -> Tensor:
        x = log.states[state[at]]
        parts = [basis.of_states(x), clock(log.state_step[state[at]])]
        if action is not None:
            parts += [action[at], (action[at, :, None] * (x @ basis.main @ basis.mixed)[:, None]).flatten(1)]
        return torch.cat(parts, -1)

    some = slice(None, None, len(state) // 2**15 + 1)
    fitted = ridge(features(some), values[some])
    return torch.cat([features(slice(i, i + 2**13)) @ fitted for i in range(0, len(state), 2**13)])


def _against_history(problem: Problem, evidence: Evidence) -> Bias:
    """If the observations are the whole state, residuals don't depend on how the earlier actions differed
    from the policy's. This is their trend in that, followed to no difference."""
    log, rows = problem.log, evidence.rows
    trace = _traces(log, log.action - problem.choices.mean(log.state))[rows].double()
    weight = evidence.weight.clamp(min=0).double() + 1e-30
    mean = weight @ trace / weight.sum()
    trace = trace - mean
    covariance = (weight[:, None] * trace).T @ trace / weight.sum()
    lever = -trace @ torch.linalg.solve(covariance + 1e-4 * torch.eye(len(mean), device=rows.device), mean)
    return Bias.of(log, rows, weight * lever, weight * lever * evidence.residual)


def _against_earlier_luck(log: Log, evidence: Evidence) -> Bias:
    """The residuals' trend in how earlier steps turned out beyond what was expected, followed to no luck.

    The log often reaches a good state through something that it hides, where a policy gets there by acting.
    """
    going_on, after = log.discount > 0, log.states[log.next_state]
    luck = torch.zeros_like(after)
    luck[going_on] = after[going_on] - _explained(
        log, log.state[going_on], after[going_on], log.action[going_on]
    )
    trace = _traces(log, luck)
    rest = (trace - _explained(log, log.state, trace, log.action)).double()
    spread = rest.T @ rest + 1e-4 * len(log) * torch.eye(rest.shape[1], device=rest.device)
    lever = -rest @ torch.linalg.solve(spread, evidence.weight.double() @ trace.double())
    return Bias.of(log, evidence.rows, lever, lever * evidence.residual)


def _traces(log: Log, values: Tensor) -> Tensor:
    """For each row, a fading mean of the values [N, A] of its episode's earlier steps."""
    step = log.step[:, None]
    traces = (1 - MEMORY) * values.roll(1, 0) * (step > 0)
    for lag in _DOUBLINGS:
        traces = traces.addcmul(traces.roll(lag, 0), MEMORY**lag * (step > lag))
    return traces
