"""How often a policy would act otherwise than the log did."""

from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.sampling import thin

ALIKE = 0.1  # Continuous actions agree if no element differs by more than this share of its logged range.
_ROWS = 2**16


def disagreement(problem: Problem) -> float:
    """For a problem of one policy: the share of the logged decisions, expected over the policy's draws."""
    log, choices = problem.log, problem.choices
    if log.is_discrete:
        return max(1 - float((choices.chances(log.state) * log.action).sum(-1).mean()), 0.0)
    rows, _ = thin(log.reward.new_ones(len(log)), _ROWS, "disagreement")
    apart = (choices.options(log.state[rows]) - log.action[rows, None]).abs()
    return float((apart > ALIKE * (log.action.amax(0) - log.action.amin(0))).any(-1).float().mean())
