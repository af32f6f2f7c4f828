"""The doubly robust estimate: FQE's value less its residuals under DICE's weights. Right if either is."""

import torch
from torch import Tensor

from deep_minmax.estimators import fqe
from deep_minmax.estimators.lagrangian import Flow, best_weights
from deep_minmax.estimators.settings import DoublyRobust, Lagrangian
from deep_minmax.fitting.critics import fits_from
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.fitting.ratio import check_infinite_horizon
from deep_minmax.learning.objectives import flow_sum

check = check_infinite_horizon


def fit(settings: DoublyRobust, problem: Problem) -> list[Fit]:
    critics, curves = fqe.train(settings, problem)
    values = [corrected(Flow.of(problem, critics.network, k)) for k in range(len(problem.policies))]
    return fits_from(problem, torch.stack(values), curves)


def corrected(flow: Flow) -> Tensor:
    residual = flow.differences @ flow.theta - flow.reward
    return flow.start @ flow.theta - flow_sum(best_weights(flow, Lagrangian()), residual, flow.discount)
