"""Fitted Q-evaluation: regress Q on r + γ·Q(s′, π(s′)), taken from a target network."""

from deep_minmax.estimators.settings import CriticTraining
from deep_minmax.fitting.critics import Critics, fits_from, residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.loop import Curves
from deep_minmax.learning.objectives import damping


def fit(settings: CriticTraining, problem: Problem) -> list[Fit]:
    critics, curves = train(settings, problem)
    return fits_from(problem, critics.values(), curves)


def train(settings: CriticTraining, problem: Problem) -> tuple[Critics, Curves]:
    critics = Critics(problem, settings.width, settings.steps or problem.log.default_steps, settings.batch)
    target = critics.network.frozen_copy()
    players = {"critic": critics.player(settings.learning_rate, target)}
    return critics, critics.train(
        players, lambda batch, _: damping(residual_of(critics.network, target, batch))
    )
