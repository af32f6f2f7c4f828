"""The doubly robust estimate: right if either the critic or the ratio is."""

import torch

from deep_minmax.core.hardware import chunk_rows
from deep_minmax.estimators import fqe
from deep_minmax.estimators.settings import DoublyRobust
from deep_minmax.fitting.critics import fits_from, residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.ratio import check_infinite_horizon, occupancy_ratios
from deep_minmax.learning.objectives import flow_sum
from deep_minmax.learning.sampling import uniforms

check = check_infinite_horizon


def fit(settings: DoublyRobust, problem: Problem) -> list[Fit]:
    log, ratio = problem.log, torch.stack([each.values for each in occupancy_ratios(problem)])
    critics, curves = fqe.train(settings, problem)
    residual, size = torch.empty_like(ratio), max(256, chunk_rows(problem.run.device) // len(ratio))
    uniform = uniforms((2, 1, len(log)), problem.storage, "doubly robust", problem.run.seed)
    with torch.no_grad():
        for rows in torch.arange(len(log), device=problem.storage).split(size):
            batch = problem.batch(rows.expand(len(ratio), -1), critics.offset, uniform[..., rows])
            residual[:, rows] = residual_of(critics.network, critics.network, batch).to(problem.storage)
    return fits_from(problem, critics.values().cpu() - flow_sum(ratio, residual, log.discount).cpu(), curves)
