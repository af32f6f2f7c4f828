"""The game between linear classes on a fixed basis (LSTD), with shrinkage chosen on held-out episodes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.data.spaces import Array
from deep_minmax.fitting.fit import Evidence, Fit, Saved, checked
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.recursion import Recursion, spectral_radius
from deep_minmax.fitting.table import solve_table
from deep_minmax.learning.basis import Basis, action_code
from deep_minmax.learning.sampling import thin

MOST_ROWS = 2**17  # A larger log is solved on this many, and the rest correct the answer.
FOLDS = 4
# Ridge penalties by block of `Basis.blocks`, in rows. Only the constant's isn't chosen.
FIRST_PENALTIES = (0.0, 10.0, 10.0, 100.0, 1e3, 100.0, 1e3)
_ROUNDING = 2e-6  # Per row: the least penalty that outweighs float32's errors in the sums.
_STEADYING = (1, 1e1, 1e2, 1e3, 1e5, 1e9)


class _Part(NamedTuple):
    """Some rows' features, their successors' times the discount, and what else their targets hold."""

    now: Tensor
    onward: Tensor
    reward: Tensor
    ending: Tensor


class _Sums:
    """Σ φ·(φ, γφ′, r, the payoff of ending) over each fold's rows."""

    def __init__(self, problem: Problem, rows: Tensor, sizes: list[int]) -> None:
        self.sizes, self.rows, size = sizes, len(rows), sum(sizes)
        sums = torch.zeros(FOLDS, size, 2 * size + 2, dtype=torch.float64, device=problem.run.device)
        for fold, total in enumerate(sums):
            for part in _parts(problem, rows[problem.log.fold[rows] % FOLDS == fold]):
                total += part.now.T @ torch.column_stack(part)
        self.folds, self.total = sums.cpu(), sums.sum(0).cpu()

    def ridge(self, penalties: Array) -> Tensor:
        least = _ROUNDING * self.rows * np.array([0.01] + [1] * (len(penalties) - 1))
        return torch.tensor(np.repeat(penalties + least, self.sizes)).diag()

    def backup(self, penalties: Array) -> tuple[Tensor, Tensor]:
        """The inverse of the penalised Gram matrix, and the regression of (γφ′, r, the payoff) on φ."""
        inverse = torch.linalg.inv(self.total[:, : len(self.total)] + self.ridge(penalties))
        return inverse, inverse @ self.total[:, len(inverse) :]

    def best_penalties(self, theta: Array) -> Array:
        """By held-out error against one fixed target. The Bellman residual would favour flat critics."""
        size = len(theta)
        grams, moments = (
            self.folds[..., :size],
            self.folds[..., size:] @ torch.tensor([*theta, 1, 1])[:, None],
        )
        others = self.total[:, :size] - grams

        def error(penalties: Array) -> float:
            factor = torch.linalg.cholesky_ex(others + self.ridge(penalties))[0]
            fitted = torch.cholesky_solve(moments.sum(0) - moments, factor)
            return float((fitted * (grams @ fitted - 2 * moments)).sum().nan_to_num(math.inf))

        best = np.array(FIRST_PENALTIES)
        least = error(best)
        for block in (block for block in range(len(best) - 1, 0, -1) if self.sizes[block]):
            for factor in (10, 0.1):
                before = least
                while (
                    1 <= (trial := np.where(np.arange(len(best)) == block, factor * best, best))[block] <= 1e6
                ):
                    if not (found := error(trial)) < least:
                        break
                    best, least = trial, found
                if least < before:
                    break
        return best


def solve_linear(problem: Problem) -> Fit:
    """For a problem of one policy."""
    log, device = problem.log, problem.run.device
    everything = torch.arange(len(log), device=problem.storage)
    rows, _ = thin(torch.ones_like(log.reward), MOST_ROWS, "linear", problem.run.seed)
    sums = _Sums(problem, rows, [block.shape[1] for block in _blocks(problem, log.starts[:1])])
    starts = log.starts.split(chunk_rows(device))
    start = torch.stack([problem.staying(each).to(device) @ _features(problem, each) for each in starts])
    start = start.double().sum(0).cpu() / len(log.starts)

    def steady(penalties: Array) -> tuple[Recursion, Tensor]:
        """LSTD may be unstable. True backups contract by γ, so it is shrunk until its own nearly do."""
        for factor in _STEADYING:
            inverse, backup = sums.backup(factor * penalties)
            if spectral_radius(backup[:, :-2]) <= (1 + log.gamma) / 2 + 0.2 / (log.horizon or 1000):
                break
        gain, payoff = backup[:, -2:].T.numpy()
        return Recursion.solve(log, backup[:, :-2].numpy(), gain, payoff, start.numpy()), inverse

    first, _ = steady(np.array(FIRST_PENALTIES))
    solved, inverse = steady(sums.best_penalties(first.values[2 * len(first.values) // 3]))
    theta, shares = (
        torch.tensor(each, dtype=torch.float32).to(device) for each in (solved.values, solved.shares)
    )
    betas = (torch.tensor(solved.flows) @ inverse * (len(rows) / len(log))).float().to(device)

    def residuals(part: _Part) -> Tensor:
        """δ in each period. [B, periods]."""
        then = np.maximum(solved.periods - 1, 0)
        ending = part.ending[:, None] * shares[then]
        return (
            part.now @ theta[solved.periods].T - part.reward[:, None] - ending - part.onward @ theta[then].T
        )

    found, done, times = [], 0, solved.times(log, everything)
    for part in _parts(problem, everything):
        now, done = times[done : done + len(part.now)], done + len(part.now)
        then, weights = np.maximum(now - 1, 0), part.now @ betas.T
        onward = (part.onward * theta[then]).sum(-1) + part.ending * shares[then]
        residual = (part.now * theta[now]).sum(-1) - part.reward - onward
        found.append(torch.stack([weights.sum(-1), residual, (weights * residuals(part)).sum(-1), onward]))
    weight, residual, errors, onward = torch.cat(found, 1).to(problem.storage)
    at_starts = torch.cat([_features(problem, each) @ theta[-1] for each in starts])
    start_values = problem.from_starts(at_starts.to(problem.storage))
    correction = float(errors.sum()) if len(rows) < len(log) else 0.0
    # Residuals of fitted rows are too small, by about the share of the rows that went into fitting.
    used = float((inverse * sums.total[:, : len(inverse)]).sum()) / len(log)
    growth = 1 / max(1 - used, 0.1)
    errors = growth * (errors - weight * correction / weight.sum().clamp(min=1e-9))
    evidence = Evidence(
        everything, weight, growth * residual, start_values - correction, timed_errors=errors, onward=onward
    )

    def saved() -> Saved:
        tensors = {f"basis.{name}": getattr(Basis.of(log), name) for name in Basis.__dataclass_fields__}
        # A query of the ratio names no step, so the weights are projected on features without the clock.
        some = rows[:: len(rows) // 2**14 + 1]
        timeless = replace(problem, log=replace(log, state_step=0 * log.state_step))
        x = _features(timeless, log.state[some], log.action[some]).cpu().double()
        moments = x.T @ (weight[some] / weight.mean()).cpu().double()
        ratio = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), moments).float()
        tensors |= {"q": theta[solved.knots()], "ratio": ratio}
        return tensors | {"knots": torch.tensor(solved.knots())}, {"critic": "linear"}

    return checked(log, float(evidence.start_values.mean()), evidence=evidence, networks=saved)


def with_propensities(problem: Problem, fit: Fit) -> Fit:
    """For single decisions with logged probabilities, the exact weights π/μ make the fit doubly robust."""
    log, evidence, logged = problem.log, fit.evidence, problem.log.data.action_probability
    if evidence is None or logged is None or not log.is_discrete or log.discount.any():
        return fit
    if not np.array_equal(log.start_rows, log.data.obs):
        return fit
    chance = (problem.choices.chances(log.state) * log.action).sum(-1) * problem.staying(log.state)
    weight = (chance / torch.tensor(logged, device=problem.storage))[evidence.rows]
    weight = weight / weight.sum().clamp(min=1e-12) * problem.staying(log.state).mean()
    bias = float(weight @ evidence.residual.double() / weight.sum().clamp(min=1e-12))
    start_values = evidence.start_values - bias * float(weight.sum())
    evidence = Evidence(evidence.rows, weight, evidence.residual - bias, start_values, onward=evidence.onward)
    return replace(checked(log, float(start_values.mean()), evidence=evidence), networks=fit.networks)


def _blocks(problem: Problem, state: Tensor, action: Tensor | None = None) -> list[Tensor]:
    """Of (s, a), or without `action`, their expectation over π."""
    log, choices, mean = problem.log, problem.choices, problem.choices.mean(state)
    if action is not None or log.is_discrete:
        code = action_code(choices.chances(state) if action is None else action, mean, log.is_discrete)
    else:
        code = (
            choices.chances(state)[..., None] * action_code(choices.options(state), mean[:, None], False)
        ).sum(1)
    return Basis.of(log).blocks(log.states[state], log.state_step[state], code, mean)


def _features(problem: Problem, state: Tensor, action: Tensor | None = None) -> Tensor:
    return torch.cat(_blocks(problem, state, action), -1).to(problem.run.device)


def _parts(problem: Problem, rows: Tensor) -> Iterator[_Part]:
    log, device = problem.log, problem.run.device
    for own in rows.split(chunk_rows(device)) if len(rows) else ():
        going_on = log.discount[own] * problem.staying(log.next_state[own])
        yield _Part(
            _features(problem, log.state[own], log.action[own]),
            _features(problem, log.next_state[own]).mul_(going_on[:, None].to(device)),
            log.reward[own].to(device),
            ((log.discount[own] - going_on) * problem.payoff).to(device),
        )


def solve_closed_form(problem: Problem) -> Fit:
    """The table's game where the log is one, and otherwise the linear game."""
    return (solve_table if problem.log.is_table else solve_linear)(problem)
