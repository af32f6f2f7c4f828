"""Where the log can't vouch for a policy, as a few rules in the log's own columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deep_minmax.assessment.disagreement import ALIKE
from deep_minmax.assessment.rules import Condition, Rule, Sample, Search, without
from deep_minmax.assessment.support import Support, visited_states
from deep_minmax.assessment.variables import Steps, Variable, chosen, observed, roundest
from deep_minmax.core.randomness import derive_seed, seeded
from deep_minmax.data.spaces import Array
from deep_minmax.fitting.fit import Evidence
from deep_minmax.fitting.linear import solve_linear
from deep_minmax.fitting.paths import Paths
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import thin
from deep_minmax.models.logging_policy import LoggingPolicy

MOST_GAPS = 3
LEAST_PART = 0.1  # Of the marked steps, for a rule to be worth stating.
RARER = 10  # The log must follow a rule this many times less often than the policy.
CHANCE_ROWS = 2  # A rule that was searched for may lack this many logged rows by luck.
MOST_COLUMNS = 512  # Wider observations are images, whose pixels mean nothing to a reader.
# Of a logged step within a rule. The second moves each threshold to where the log falls silent.
SEARCH_COST, FINAL_COST = 10, 100
_STEPS, _SEARCHED_MARKED, _SEARCHED_LOGGED = 2**16, 2**11, 2**13


class Finding(NamedTuple):
    """The fields of a `Gap`."""

    action: str
    where: str
    share: float
    logged_share: float


def gaps(problem: Problem, evidence: Evidence, covered: Support) -> list[Finding]:
    """For a problem of one policy, the plainest first. Marks that fit no short rule get one vague entry."""
    log, data, paths = problem.log, problem.log.data, evidence.paths
    if paths is not None and covered.path_marks is not None:
        steps, mass, marked_mass = _along(log, paths, covered.path_marks)
    elif covered.off_log is not None:
        steps, mass, marked_mass = _on_the_log(problem, evidence, covered.off_log)
    else:
        return []
    if not marked_mass.sum() > 0:
        return []
    logged_steps = Steps(data.obs, np.arange(len(data)), data.action)
    own, logged = Sample(steps, mass), Sample(logged_steps, np.full(len(data), 1 / len(data)))
    some, part = (each.numpy() for each in thin(torch.tensor(marked_mass), _SEARCHED_MARKED, "gaps"))
    marked = Sample(_blurred(steps.at(some), log), part * marked_mass.sum())
    some = np.random.default_rng(0).permutation(len(data))[:_SEARCHED_LOGGED]
    quick = Search(marked, Sample(logged_steps.at(some), np.full(len(some), 1 / len(some))), SEARCH_COST)
    actions = chosen(data)
    variables = actions + (list(observed(data)) if data.obs.shape[1] <= MOST_COLUMNS else [])

    found: dict[frozenset[object], Finding] = {}
    least = LEAST_PART * marked_mass.sum()
    for _ in range(MOST_GAPS):
        seeds = [(), *sorted(_seeds(marked, actions), key=quick.score)[-2:]]
        rule = max((quick.grown(seed, variables) for seed in seeds), key=quick.score)
        rule = _pruned(Search(marked, logged, FINAL_COST).tuned(rule), own, logged)
        if marked.share(rule) < least:
            break
        marked.mass = marked.mass * ~marked.within(rule)
        where = _parts(rule)[1]
        if not _is_rare(logged.share(rule) * own.share(where), own.share(rule) * logged.share(where)):
            rule = where  # The log often does it there, so at most the states are new.
        if _is_rare(logged.share(rule) + CHANCE_ROWS / len(data), own.share(rule)):
            # A looser threshold on the same columns says nothing new.
            shape = frozenset(each[:2] if each.test in ("<", ">") else str(each) for each in rule)
            found.setdefault(shape, _stated(rule, own, logged, sees_beyond=paths is not None))
        if marked.mass.sum() < least:
            break
    ordered = sorted(found.values(), key=lambda each: (not each.action, each.logged_share > 0, -each.share))
    return ordered or [Finding("", "", math.nan if paths else float(marked_mass.sum()), math.nan)]


def _on_the_log(problem: Problem, evidence: Evidence, off_log: Tensor) -> tuple[Steps, Array, Array]:
    """The policy's steps, each one's share of them all, and the part of that share that is marked."""
    log, choices, visits = problem.log, problem.choices, _visits(problem, evidence, off_log)
    mass = visits[:, None] * choices.chances(torch.arange(len(visits), device=problem.storage))
    # Marked steps may be few, so they get half of the sample.
    emphasis = 1 + off_log / (mass * off_log).sum().clamp(min=1e-12)
    taken = mass.flatten().nonzero()[:, 0]
    count = min(_STEPS, 2**24 // log.data.obs.shape[1])
    index, share = thin((mass * emphasis).flatten()[taken], count, "steps")
    state, option = taken[index] // mass.shape[1], taken[index] % mass.shape[1]
    share = share / emphasis[state, option]
    share = share / share.sum()
    action = option.cpu() if log.is_discrete else choices.draws[state, option].float().cpu()
    states = state.cpu().numpy()  # In order.
    obs = [
        rows[states[(at.start <= states) & (states < at.stop)] - at.start] for at, rows in log.rows.chunks()
    ]
    steps = Steps(np.concatenate(obs), np.arange(len(states)), _raw(log, action))
    return steps, share.cpu().numpy(), (share * off_log[state, option]).cpu().numpy()


def _visits(problem: Problem, evidence: Evidence, off_log: Tensor) -> Tensor:
    """Weights lose the steps that follow a gap, so these go on from it as current practice would.

    A table's weights do that already.
    """
    log, choices = problem.log, problem.choices
    if log.is_table or not log.discount.any() or not (log.is_discrete or evidence.onward is not None):
        return visited_states(problem, evidence)
    with seeded(derive_seed("gaps", problem.run.seed)):
        usual = LoggingPolicy.of(log, problem.run).act(log.states, log.state_fold)
    if log.is_discrete:
        lost = choices.means * off_log
        choices = replace(choices, means=choices.means - lost + lost.sum(-1, keepdim=True) * usual)
    else:
        draws = choices.draws.where(off_log[..., None] < 0.5, usual[:, None].to(choices.draws))
        choices = replace(choices, means=draws.mean(1), draws=draws)
    return visited_states(problem, solve_linear(replace(problem, choices=choices)).evidence or evidence)


def _along(log: Log, paths: Paths, marks: Tensor) -> tuple[Steps, Array, Array]:
    """The same for model rollouts. Only the marks where a path leaves count: after that it is made up."""
    staying = torch.cat([torch.ones_like(marks[:1]), (1 - marks[:-1]).cumprod(0)])
    mass, leaving = paths.weight.flatten(), (marks * staying).flatten()
    emphasis = 1 + leaving * mass.sum() / (mass @ leaving).clamp(min=1e-12)
    index, share = thin(mass * emphasis, _STEPS // 4, "steps")
    share = share / emphasis[index]
    share = share / share.sum()
    state, action = paths.state.flatten(0, 1)[index], paths.action.flatten(0, 1)[index]
    obs = paths.dynamics.observations(state.to(paths.dynamics.run.device))
    steps = Steps(obs, np.arange(len(obs)), _raw(log, action.argmax(-1) if log.is_discrete else action))
    # One step stands for a whole escape, so it weighs as all the marked steps do together.
    marked = share * leaving[index]
    return steps, share.numpy(), (marked * (share @ marks.flatten()[index]) / marked.sum()).numpy()


def _raw(log: Log, action: Tensor) -> Array:
    mean, spread = log.scales.action_mean, log.scales.action_spread
    return (mean[action] if log.is_discrete else mean + spread * action).numpy()


def _blurred(steps: Steps, log: Log) -> Steps:
    """No log repeats a continuous action exactly, so a thin band around it must not pass for a gap."""
    if log.is_discrete:
        return steps
    blur = (
        ALIKE * np.ptp(log.data.action, axis=0) * np.random.default_rng(0).uniform(-1, 1, steps.action.shape)
    )
    return steps._replace(action=steps.action + blur)


def _seeds(marked: Sample, actions: Sequence[Variable]) -> Iterator[Rule]:
    """Conditions on the action. Where a policy reverses the log's rule, no one condition gains anything."""
    for variable in actions:
        values = marked.values(variable)[marked.mass > 0]
        if variable.is_category:
            yield from ((Condition(variable, "=", value),) for value in np.unique(values))
        elif values.min() < values.max():
            middle = roundest(*np.interp([0.4, 0.6], [0, 1], [values.min(), values.max()]))
            yield from ((Condition(variable, test, middle),) for test in "<>")


def _pruned(rule: Rule, own: Sample, logged: Sample) -> Rule:
    """Without conditions outside which the log is about as silent. They only describe the marks' noise."""
    for condition in reversed(rule):
        rest = without(rule, condition)
        inside = logged.share(rule) + CHANCE_ROWS * logged.mass[0]
        if logged.share(rest) * own.share(rule) <= 2 * inside * own.share(rest):
            rule = rest
    return rule


def _is_rare(logged: float, own: float) -> bool:
    return RARER * logged <= own


def _parts(rule: Rule) -> list[Rule]:
    """Its conditions on the action, and those on the state."""
    ordered = sorted(rule, key=lambda each: (each.variable.name, each.value))
    return [tuple(each for each in ordered if each.variable.is_action is kind) for kind in (True, False)]


def _stated(rule: Rule, own: Sample, logged: Sample, sees_beyond: bool) -> Finding:
    action, where = _parts(rule)
    words = (" and ".join(map(str, part)) for part in (action, where))
    there = logged.share(where) if action else 1.0
    # The log shows a policy arriving in new states, but not how long it stays.
    share = own.share(rule) if action or sees_beyond else math.nan
    return Finding(next(words), next(words), share, logged.share(rule) / (there or 1.0))
