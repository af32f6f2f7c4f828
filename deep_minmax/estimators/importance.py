"""Per-decision importance sampling, plain or self-normalised, from the logging policy's probabilities."""

import math

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.returns import rewards_with_tails
from deep_minmax.estimators.settings import ImportanceSampling
from deep_minmax.fitting.fit import Fit, checked
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.policies.bound import BoundPolicy

_LOG_OF_NEVER = -1e4  # Finite, so that running sums can be subtracted.
_LARGEST_LOG_WEIGHT = 600.0


def check(log: Log) -> None:
    if log.data.action_probability is None:
        raise InputError(
            "Importance sampling needs the logging policy's probabilities, and this log has none. "
            "Add them as action_probabilities, or use the minimax estimator, which needs none."
        )
    if not np.array_equal(log.start_rows, log.data.starts):
        raise InputError('Importance sampling follows the logged episodes, so it needs starts="log".')


def fit(settings: ImportanceSampling, problem: Problem) -> list[Fit]:
    return [_fit(settings, problem, policy) for policy in problem.policies]


def _fit(settings: ImportanceSampling, problem: Problem, policy: BoundPolicy) -> Fit:
    log, data = problem.log, problem.log.data
    try:
        own = policy.log_probability(data.obs, data.action)
    except InputError as error:
        return Fit(math.nan, str(error))
    if own is None or data.action_probability is None:
        return Fit(math.nan, "Importance sampling needs a policy that returns a torch Distribution.")
    steps = np.maximum(own.double().numpy(), _LOG_OF_NEVER) - np.log(data.action_probability)
    running, first = steps.cumsum(), np.arange(len(data)) - data.step
    weight = np.exp(np.minimum(running - (running - steps)[first], _LARGEST_LOG_WEIGHT))
    total = np.full(data.step.max() + 1, float(data.n_episodes))
    if settings.self_normalized:
        # An episode that has ended keeps its last weight, and earns nothing more.
        last = np.append(data.step[1:] == 0, True)
        ended = np.bincount(data.step[last] + 1, weight[last], len(total) + 1)[:-1].cumsum()
        total = np.bincount(data.step, weight) + ended
    earned = np.bincount(data.step, weight * sum(rewards_with_tails(data, log.gamma, log.horizon)))
    return checked(log, log.scaled(float((earned[total > 0] / total[total > 0]).sum())))
