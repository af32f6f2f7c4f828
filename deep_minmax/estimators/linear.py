"""The exact game between linear classes, whose features are those of an untrained network."""

from deep_minmax.estimators.settings import Linear
from deep_minmax.fitting.critics import Critics, fits_from
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.last_layer import solve_last_layer
from deep_minmax.fitting.problem import Problem

PULL = 1e-3  # Nothing was trained, so there is little reason to stay near the starting point.


def fit(settings: Linear, problem: Problem) -> list[Fit]:
    critics = Critics(problem, settings.features, steps=0, batch=0)
    for k in range(len(problem.policies)):
        own = critics.network.members(slice(k, k + 1)), critics.offset[k : k + 1]
        solve_last_layer(problem, *own, problem.log.base_density, pull=PULL)
    return fits_from(problem, critics.values(), {})
