"""Kernel minimax Q-learning: against a kernel's unit ball, the inner maximum has a closed form."""

import torch
from torch import Tensor

from deep_minmax.estimators.settings import Kernel
from deep_minmax.fitting.critics import Critics, fits_from, residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.learning.objectives import kernel_loss

_ROWS_FOR_BANDWIDTH = 512


def fit(settings: Kernel, problem: Problem) -> list[Fit]:
    log = problem.log
    critics = Critics(problem, settings.width, settings.steps or log.default_steps, settings.batch)
    rows = (
        torch.linspace(0, len(log) - 1, _ROWS_FOR_BANDWIDTH, dtype=torch.float64).long().to(problem.storage)
    )
    sample = problem.logged_inputs(
        rows.expand(len(critics.offset), -1),
        critics.offset,
        problem.time_at_start(rows.expand(len(critics.offset), -1)),
    )
    median = torch.cdist(sample, sample).flatten(1).median(-1).values.clamp(min=0.1)
    bandwidth = settings.bandwidth * median[:, None, None]

    target = critics.network.frozen_copy()

    def loss(batch: Batch, _: int) -> Tensor:
        return kernel_loss(batch.pair / bandwidth, residual_of(critics.network, target, batch))

    curves = critics.train({"critic": critics.preconditioned_player(settings.learning_rate, target)}, loss)
    return fits_from(problem, critics.values(), curves)
