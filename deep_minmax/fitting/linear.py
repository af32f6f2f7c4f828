"""The game between linear classes on a fixed basis (LSTD), with shrinkage chosen on held-out episodes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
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
from deep_minmax.learning.basis import FEW_COLUMNS, FEWEST_COLUMNS, Basis, action_code
from deep_minmax.learning.exact import ridge
from deep_minmax.learning.sampling import thin

MOST_ROWS = 2**17  # A larger log is solved on this many, and the rest correct the answer.
FOLDS = 4
# Ridge penalties by block of `Basis.blocks`, in rows. Only the constant's isn't chosen.
FIRST_PENALTIES = (0.0, 10.0, 10.0, 100.0, 1e3, 100.0, 1e3, 1e3)
_FOCUSES = (1, 2, FEWEST_COLUMNS, 6, FEW_COLUMNS)
_ROUNDING = 2e-6  # Per row: the least penalty that outweighs float32's errors in the sums.
# The action times rare states has few rows to learn from, and backups can magnify that noise. So those blocks
# are shrunk further, if that leaves no more than this share of the value's error.
_CALMING, _CALMED = np.array([1, 1, 1, 1, 1, 10, 10, 1]), 0.8
_STEADYING = (1, 1e1, 1e2, 1e3, 1e5, 1e9)


class _Part(NamedTuple):
    """Some rows' features, their successors' times the discount, and what else their targets hold."""

    now: Tensor
    onward: Tensor
    reward: Tensor
    ending: Tensor
    density: Tensor


@dataclass(frozen=True)
class _Features:
    """φ for one policy."""

    problem: Problem
    basis: Basis
    density: Tensor  # [N], with mean 1. The game's weights are this times a linear function of φ.

    def inputs(self, state: Tensor, action: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """What the basis takes besides the state: of (s, a), or without `action`, its expectation over π."""
        log, choices, mean = self.problem.log, self.problem.choices, self.problem.choices.mean(state)
        if action is not None or log.is_discrete:
            code = action_code(choices.chances(state) if action is None else action, mean, log.is_discrete)
        else:
            codes = action_code(choices.options(state), mean[:, None], False)
            code = (choices.chances(state)[..., None] * codes).sum(1)
        return log.state_step[state], code, mean

    def blocks(self, state: Tensor, action: Tensor | None = None) -> list[Tensor]:
        return self.basis.blocks(self.problem.log.states[state], *self.inputs(state, action))

    def __call__(self, state: Tensor, action: Tensor | None = None) -> Tensor:
        return torch.cat(self.blocks(state, action), -1).to(self.problem.run.device)

    def parts(self, rows: Tensor) -> Iterator[_Part]:
        problem, log, device = self.problem, self.problem.log, self.problem.run.device
        for own in rows.split(chunk_rows(device)) if len(rows) else ():
            going_on = log.discount[own] * problem.staying(log.next_state[own])
            yield _Part(
                self(log.state[own], log.action[own]),
                self(log.next_state[own]).mul_(going_on[:, None].to(device)),
                log.reward[own].to(device),
                ((log.discount[own] - going_on) * problem.payoff).to(device),
                self.density[own, None].to(device),
            )


class _Game:
    """The game on some rows, from the sums of φ·(φ, γφ′, r, the payoff of ending) over each fold."""

    def __init__(self, features: _Features, rows: Tensor) -> None:
        problem, device = features.problem, features.problem.run.device
        self.features, self.log, log = features, problem.log, problem.log
        self.sizes = [block.shape[1] for block in features.blocks(log.starts[:1])]
        size = sum(self.sizes)
        self.least = _ROUNDING * len(rows) * np.array([0.01] + [1] * (len(self.sizes) - 1))
        sums = torch.zeros(FOLDS, size, 2 * size + 2, dtype=torch.float64, device=device)
        for fold, total in enumerate(sums):
            for part in features.parts(rows[log.fold[rows] % FOLDS == fold]):
                total += (part.density * part.now).T @ torch.column_stack(part[:-1])
        self.grams, self.targets = sums.cpu().tensor_split([size], -1)
        self.gram = self.grams.sum(0)
        starts = [problem.staying(s).to(device) @ features(s) for s in log.starts.split(chunk_rows(device))]
        self.start = (torch.stack(starts).double().sum(0) / len(log.starts)).cpu().numpy()

        # Choices are made by held-out error against one fixed target. Residuals would favour flat critics.
        first = self.steady(np.array(FIRST_PENALTIES))[0].values
        self.moments = self.targets @ torch.tensor([*first[2 * len(first) // 3], 1, 1])[:, None]
        self.penalties = self._best_penalties()

    def solve(self, penalties: Array) -> tuple[Recursion, Tensor, bool]:
        """Also gives the penalised Gram matrix's inverse, and whether backups contract as true ones do."""
        log, inverse = self.log, torch.linalg.inv(self.gram + self._ridge(penalties))
        backup = inverse @ self.targets.sum(0)
        is_stable = spectral_radius(backup[:, :-2]) <= (1 + log.gamma) / 2 + 0.2 / (log.horizon or 1000)
        gain, payoff = backup[:, -2:].T.numpy()
        return Recursion.solve(log, backup[:, :-2].numpy(), gain, payoff, self.start), inverse, is_stable

    def steady(self, penalties: Array) -> tuple[Recursion, Tensor, float]:
        """Shrunk further until it is stable. Also gives how far that moved the value."""
        values = []
        for factor in _STEADYING:
            solved, inverse, is_stable = self.solve(factor * penalties)
            with np.errstate(all="ignore"):
                value = np.nan_to_num(solved.values[-1] @ self.start)
            values.append(float(np.clip(value, *self.log.value_range)))
            if is_stable:
                break
        return solved, inverse, abs(values[-1] - values[0])

    def calm(self) -> None:
        """Held-out error is that of one backup, and doesn't show what many make of it."""
        errors = []
        for penalties in (self.penalties, _CALMING * self.penalties):
            solved, inverse, is_stable = self.solve(penalties)
            flow = torch.tensor(solved.flows.sum(0))
            errors.append(float(flow @ inverse @ flow) ** 0.5 if is_stable else math.nan)
        if errors[1] < _CALMED * errors[0]:
            self.penalties = _CALMING * self.penalties

    def focus(self) -> list[int] | None:
        """The few directions of the state that predict held-out targets best, if they do better than all."""
        uses = self.features.basis.uses(*self.features.inputs(self.log.starts[:1])).cpu()
        inverse = torch.linalg.inv(self.gram + self._ridge(self.penalties))
        theta = (inverse @ self.moments.sum(0))[:, 0]
        # What leaving a direction out would add to the penalised squared error.
        gains = [theta[own] @ torch.linalg.solve(inverse[own][:, own], theta[own]) for own in uses]
        ranked = torch.stack(gains).argsort(descending=True)
        errors = {
            count: self._held_out_error(self.penalties, ~uses[ranked[count:]].any(0))
            for count in (*(each for each in _FOCUSES if each < len(uses)), len(uses))
        }
        best = min(errors, key=errors.__getitem__)
        return sorted(ranked[:best].tolist()) if best < len(uses) else None

    def _ridge(self, penalties: Array) -> Tensor:
        return torch.tensor(np.repeat(penalties + self.least, self.sizes)).diag()

    def _held_out_error(self, penalties: Array, kept: Tensor | slice = slice(None)) -> float:
        """Up to a constant, with only the `kept` features."""
        grams, moments = self.grams[:, kept][..., kept], self.moments[:, kept]
        factor = torch.linalg.cholesky_ex((self.gram + self._ridge(penalties))[kept][:, kept] - grams)[0]
        fitted = torch.cholesky_solve(moments.sum(0) - moments, factor)
        return float((fitted * (grams @ fitted - 2 * moments)).sum().nan_to_num(math.inf))

    def _best_penalties(self) -> Array:
        """One block at a time, by factors of ten."""
        best = np.array(FIRST_PENALTIES)
        least = self._held_out_error(best)
        for block in (block for block in range(len(best) - 1, 0, -1) if self.sizes[block]):
            for factor in (10, 0.1):
                before, step = least, np.where(np.arange(len(best)) == block, factor, 1)
                while 1 <= (best * step)[block] <= 1e6:
                    if (found := self._held_out_error(best * step)) >= least:
                        break
                    best, least = best * step, found
                if least < before:
                    break
        return best


def solve_linear(problem: Problem, density: Tensor | None = None) -> Fit:
    """For a problem of one policy. A class that can't fit every row fits those of high `density` [N] best."""
    log, device = problem.log, problem.run.device
    density = torch.ones_like(log.reward) if density is None else density / density.mean()
    everything = torch.arange(len(log), device=problem.storage)
    rows, _ = thin(torch.ones_like(log.reward), MOST_ROWS, "linear", problem.run.seed)
    game = _Game(_Features(problem, Basis.of(log), density), rows)
    # The log's own actions need no fine features: their critic is never asked about others.
    if problem.policies and game.features.basis.main.shape[1] > FEWEST_COLUMNS and (focus := game.focus()):
        game = _Game(_Features(problem, Basis.of(log, focus), density), rows)
    if problem.policies and log.discount.any():
        game.calm()
    features, (solved, inverse, steadying) = game.features, game.steady(game.penalties)
    theta = torch.tensor(solved.values, dtype=torch.float32).to(device)
    shares = torch.tensor(solved.shares, dtype=torch.float32).to(device)
    betas = (torch.tensor(solved.flows) @ inverse * (len(rows) / len(log))).float().to(device)

    def residuals(part: _Part) -> Tensor:
        """δ in each period. [B, periods]."""
        now, then = solved.periods, np.maximum(solved.periods - 1, 0)
        ending = part.ending[:, None] * shares[then]
        return part.now @ theta[now].T - part.reward[:, None] - ending - part.onward @ theta[then].T

    # Filled in place: small results kept between large temporaries would fragment the heap.
    found, done, times = theta.new_empty(4, len(log)), 0, solved.times(log, everything)
    for part in features.parts(everything):
        now, done = times[done : done + len(part.now)], done + len(part.now)
        then, weights = np.maximum(now - 1, 0), part.density * (part.now @ betas.T)
        onward = (part.onward * theta[then]).sum(-1) + part.ending * shares[then]
        residual = (part.now * theta[now]).sum(-1) - part.reward - onward
        errors = (weights * residuals(part)).sum(-1)
        found[:, done - len(now) : done] = torch.stack([weights.sum(-1), residual, errors, onward])
    weight, residual, errors, onward = found.to(problem.storage)
    at_starts = torch.cat([features(each) @ theta[-1] for each in log.starts.split(chunk_rows(device))])
    start_values = problem.from_starts(at_starts.to(problem.storage))
    correction = float(errors.sum()) if len(rows) < len(log) else 0.0
    # Residuals of fitted rows are too small, by about the share of the rows that went into fitting.
    used = float((inverse * game.gram).sum()) / len(log)
    growth = 1 / max(1 - used, 0.1)
    errors = growth * (errors - weight * correction / weight.sum().clamp(min=1e-9))
    # If the penalties are right about the size of coefficients, this is the spread of the bias they cause.
    beta, size = betas.sum(0).double().cpu() * len(log) / len(rows), weight.abs()
    variance = float(size @ residual.square() / size.sum().clamp(min=1e-30))
    penalty = float(beta.square() @ torch.tensor(np.repeat(game.penalties, game.sizes)))
    shrinkage = math.sqrt(variance * penalty * len(rows) / len(log))
    evidence = Evidence(
        everything,
        weight,
        growth * residual,
        start_values - correction,
        noise=math.hypot(steadying / 2, shrinkage),
        timed_errors=errors,
        onward=onward,
    )

    def saved() -> Saved:
        tensors = {f"basis.{name}": getattr(features.basis, name) for name in Basis.__dataclass_fields__}
        # A query of the ratio names no step, so the weights are projected on features without the clock.
        some = rows[:: len(rows) // 2**14 + 1]
        timeless = replace(problem, log=replace(log, state_step=0 * log.state_step))
        x = replace(features, problem=timeless)(log.state[some], log.action[some]).cpu()
        ratio, knots = ridge(x, (weight[some] / weight.mean()).cpu()), solved.knots()
        tensors |= {"q": theta[knots], "ratio": ratio, "knots": torch.tensor(knots)}
        return tensors, {"critic": "linear", "last_step": int(log.state_step.max())}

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
    found = checked(log, float(start_values.mean()))
    return found if found.failure else replace(fit, value=found.value, evidence=evidence)


def solve_closed_form(problem: Problem) -> Fit:
    """The table's game where the log is one, and otherwise the linear game."""
    return (solve_table if problem.log.is_table else solve_linear)(problem)
