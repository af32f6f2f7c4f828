"""Rollouts in a learned ensemble of dynamics models, which all policies share."""

import math

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.estimators.settings import Model
from deep_minmax.fitting.fit import Fit, checked
from deep_minmax.fitting.model_value import model_value
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.models.dynamics import Dynamics, default_steps
from deep_minmax.policies.bound import BoundPolicy


def check(log: Log) -> None:
    if log.data.encoder is not None:
        raise InputError("The model estimator can't predict images for a policy to act on. Use minimax.")


def fit(settings: Model, problem: Problem) -> list[Fit]:
    def fitted() -> Dynamics:
        untrained = Dynamics(problem.log, problem.run, settings.members, settings.width)
        steps = settings.steps or default_steps(problem.log)
        return untrained.fitted(steps, settings.batch, settings.learning_rate)

    dynamics = problem.log.once(settings, fitted)
    return [_roll_out(settings, dynamics, policy) for policy in problem.policies]


def _roll_out(settings: Model, dynamics: Dynamics, policy: BoundPolicy) -> Fit:
    try:
        with seeded(derive_seed("model rollouts", dynamics.run.seed)):
            found = model_value(dynamics, policy, settings.episodes)
    except InputError as error:
        return Fit(math.nan, f"In a state that the model predicted: {error}")
    return checked(
        dynamics.log, float(found.start_values.mean()), diagnostics={"model_error": dynamics.error}
    )
