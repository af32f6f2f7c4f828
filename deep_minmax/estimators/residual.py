"""Squared Bellman residual minimisation. Random transitions bias it, as it shrinks Q(s′)'s variance too."""

from deep_minmax.estimators.settings import Residual
from deep_minmax.fitting.critics import Critics, fits_from, residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.objectives import damping


def fit(settings: Residual, problem: Problem) -> list[Fit]:
    critics = Critics(problem, settings.width, settings.steps or problem.log.default_steps, settings.batch)
    players = {"critic": critics.player(settings.learning_rate)}
    curves = critics.train(
        players, lambda batch, _: damping(residual_of(critics.network, critics.network, batch))
    )
    return fits_from(problem, critics.values(), curves)
