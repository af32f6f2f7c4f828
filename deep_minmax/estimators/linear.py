"""The exact game between linear classes, whose features are those of an untrained network."""

import torch

from deep_minmax.estimators.settings import Linear
from deep_minmax.fitting.critics import Critics, fits_from
from deep_minmax.fitting.last_layer import solve_last_layer
from deep_minmax.fitting.problem import Fit, Problem
from deep_minmax.fitting.ratio import base_density

PULL = 1e-3  # Nothing was trained, so there is little reason to stay near the starting point.


def fit(settings: Linear, problem: Problem) -> list[Fit]:
    critics, density = Critics(problem, settings.features, steps=0, batch=0), base_density(problem.log)
    nothing = torch.zeros_like(density, dtype=torch.bool)
    for k in range(len(problem.policies)):
        one = slice(k, k + 1)
        solve_last_layer(
            problem,
            critics.network.members(one),
            critics.offset[one],
            density,
            nothing,
            pull=PULL,
            caution=0,
        )
    return fits_from(problem, critics.values(), {})
