"""Rollouts in a learned ensemble of dynamics models, which all policies share."""

import math

import numpy as np
import torch

from deep_minmax.core.errors import InputError
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.estimators.settings import Model
from deep_minmax.fitting.critics import BACKUPS_PER_REACH, checked
from deep_minmax.fitting.dynamics import Dynamics
from deep_minmax.fitting.problem import Fit, Problem
from deep_minmax.learning.log import Log
from deep_minmax.policies.bound import BoundPolicy


def check(log: Log) -> None:
    if log.data.encoder is not None:
        raise InputError("The model estimator can't imagine images for a policy to act on. Use minimax.")


def fit(settings: Model, problem: Problem) -> list[Fit]:
    log = problem.log
    if settings not in log.shared:
        log.shared[settings] = dynamics = Dynamics(log, problem.run, settings.members, settings.width)
        dynamics.train(settings.steps or 2 * log.default_steps, settings.batch, settings.learning_rate)
    return [_imagine(settings, problem, log.shared[settings], policy) for policy in problem.policies]


def _imagine(settings: Model, problem: Problem, dynamics: Dynamics, policy: BoundPolicy) -> Fit:
    log, count = problem.log, settings.members * math.ceil(settings.episodes / settings.members)
    starts = log.rows.parts[-1][: log.n_starts]
    with seeded(derive_seed("imagined", problem.run.seed)):
        rows = torch.tensor(starts[np.resize(np.random.permutation(len(starts)), count)], dtype=torch.float64)
        value, weight = 0.0, torch.ones(count)
        try:
            for _ in range(log.horizon or math.ceil(BACKUPS_PER_REACH * log.reach)):
                rows, reward, going_on = dynamics.step(rows, policy.act(rows.numpy()))
                value, weight = value + float((weight * reward).mean()), log.gamma * weight * going_on
        except InputError as error:
            return Fit(math.nan, f"In a state that the model imagined: {error}")
    return checked(problem, value)
