"""The audit: the game's value for a frozen critic against a fresh adversary, on episodes that neither saw."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from deep_minmax.assessment.scores import Z95
from deep_minmax.estimators.minimax import Game
from deep_minmax.fitting.last_layer import Solution
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.loop import ROUND, Learner, Player, by_step
from deep_minmax.learning.networks import Sign
from deep_minmax.learning.objectives import minimax_loss
from deep_minmax.learning.sampling import resample, shuffled_grid

STEPS, BATCH, WIDTH, LEARNING_RATE = 300, 256, 64, 5e-3


@dataclass(frozen=True)
class Audit:
    """As discounted returns in the log's `reward_unit`. NaN with too few episodes to hold any out."""

    value: float = math.nan  # The error if every residual that the adversary predicts pushed the same way.
    floor: float = math.nan  # What noise alone exceeds one time in forty.
    residual_size: float = math.nan  # The same sum for all held-out residuals, predictable or not.
    overfit: float = 1.0  # Held-out residuals over training residuals, by root mean square.


class _Rows(NamedTuple):
    inputs: Tensor
    residual: Tensor


def audits(game: Game) -> list[Audit]:
    """One for each policy, pooled over its replicas."""
    problem, offset, replicas = game.critics.problem, game.critics.offset, game.critics.replicas
    solutions = [solution for own in game.solutions for solution in own]
    if not all(0 < solution.held_out.sum() < len(solution.rows) for solution in solutions):
        return [Audit()] * len(game.solutions)
    grid, count = shuffled_grid(STEPS * BATCH, problem.storage, "audit", problem.run.seed), ROUND * BATCH
    picks = [resample(each.mass * ~each.held_out, grid) for each in solutions]
    rows = torch.stack([each.rows[pick] for each, pick in zip(solutions, picks, strict=True)])
    residual = torch.stack([each.residual[pick] for each, pick in zip(solutions, picks, strict=True)])
    residual = (residual / residual.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-12)).to(
        problem.run.device
    )
    times = [
        each.remaining[pick]
        for each, pick in zip(solutions, picks, strict=True)
        if each.remaining is not None
    ]
    remaining = torch.stack(times) if times else None
    adversary = Sign(game.critics.seeds("audit"), [problem.input_size, WIDTH, WIDTH, 1]).to(
        problem.run.device
    )

    def draw(index: int) -> _Rows:
        part = slice(index * count, (index + 1) * count)
        inputs = problem.logged_inputs(
            rows[:, part], offset, None if remaining is None else remaining[:, part]
        )
        return _Rows(by_step(inputs), by_step(residual[:, part]))

    def loss(batch: _Rows, _: int) -> Tensor:
        return -minimax_loss(adversary(batch.inputs), batch.residual)

    learner = Learner({"adversary": Player(adversary, LEARNING_RATE)}, draw, loss)
    replace(problem.run, checkpoints=None).train("audit", learner, STEPS)
    scores = torch.tensor(
        [
            _score(problem, adversary.members(slice(i, i + 1)), offset[i : i + 1], each)
            for i, each in enumerate(solutions)
        ]
    )
    pooled = scores.view(-1, replicas, 4).mean(1).tolist()
    return [
        Audit(value, Z95 * error / math.sqrt(replicas), size, overfit)
        for value, error, size, overfit in pooled
    ]


@torch.no_grad()
def _score(problem: Problem, adversary: Sign, offset: Tensor, solution: Solution) -> list[float]:
    held, log = solution.held_out, problem.log
    rows, mass, residual = solution.rows[held], solution.mass[held], solution.residual[held]
    remaining = None if solution.remaining is None else solution.remaining[None, held]
    gain = adversary(problem.logged_inputs(rows[None], offset, remaining))[0].to(mass.device) * residual
    life = 1 / float(solution.mass @ (1 - log.flow_discount[solution.rows]))
    mass = mass / mass.sum()
    value, seen = mass @ gain, solution.mass * ~held
    error = log.block[rows].cpu().bincount((mass * (gain - value)).cpu()).norm()
    overfit = (mass @ residual.square() / (seen @ solution.residual.square() / seen.sum() + 1e-12)).sqrt()
    return [life * float(value), life * float(error), life * float(mass @ residual.abs()), float(overfit)]
