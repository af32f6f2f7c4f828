"""The chance that a policy leaves what the log covers, and its value if the worst then follows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deep_minmax.assessment.holes import Hole
from deep_minmax.assessment.marks import SCORED_ROWS, Detectors, hole_marks, unlogged_pairs
from deep_minmax.fitting.fit import Evidence, Fit
from deep_minmax.fitting.linear import solve_closed_form
from deep_minmax.fitting.model_value import ModelValue
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.sampling import thin
from deep_minmax.policies.cautious import USUAL

Refit = Callable[[Problem], Fit]


@dataclass(frozen=True)
class Support:
    """In scaled units. Where the escape chance is 0, the rest is None."""

    escape_chance: float = 0.0
    worst_value: float | None = None  # With the lowest return after each escape.
    # For each state of the log and each of the policy's options there, the chance of counting as an escape.
    off_log: Tensor | None = None
    evidence: Evidence | None = None  # Of the worst value. What is filled in off the log has no part in it.
    stopped: Problem | None = None
    path_marks: Tensor | None = None  # [T, paths], in place of that where the value is from model rollouts.


def support(problem: Problem, evidence: Evidence, refit: Refit, lowest: float) -> Support:
    """For a problem of one policy. `lowest` is the scaled return that may follow an escape."""
    if evidence.model is not None:
        return _along_paths(problem, evidence, evidence.model, lowest)
    log, off_log = problem.log, off_log_options(problem, visited_states(problem, evidence))
    if off_log is None:
        return Support()
    # Ending the episode at a mark gives the same policy two more values, which any estimator can find.
    stopped = replace(problem, choices=problem.choices.ending_at(off_log), shared={})
    counting = replace(log, reward=0 * log.reward, reward_unit=1.0, reward_shift=0.0, value_range=(0.0, 1.0))
    escape = solve_closed_form(replace(stopped, log=counting, payoff=1.0))
    widened = replace(log, value_range=(min(log.value_range[0], lowest), log.value_range[1]))
    stopped = replace(stopped, log=widened, payoff=lowest)
    if escape.value == 0:
        return Support()
    if escape.failure or (worst := refit(stopped)).failure:
        return Support(1.0, lowest, off_log)
    return Support(escape.value, max(log.scaled(worst.value), lowest), off_log, worst.evidence, stopped)


def visited_states(problem: Problem, evidence: Evidence) -> Tensor:
    """[S]: the share of the policy's steps that it takes in each of the log's states."""
    log, rows = problem.log, evidence.rows
    onward = (evidence.weight.clamp(min=0) * log.flow_discount[rows]).float()
    visits = onward.new_zeros(len(log.states)).index_add_(0, log.next_state[rows], onward)
    visits.index_add_(0, log.starts, torch.full_like(log.starts, 1 / len(log.starts), dtype=torch.float32))
    return visits / visits.sum()


def off_log_options(problem: Problem, visits: Tensor) -> Tensor | None:
    """Marks [S, options] for a policy with these `visited_states`, or None if it has no gap."""
    log, choices = problem.log, problem.choices
    states = torch.arange(len(log.states), device=problem.storage)
    if log.is_table:
        marks = unlogged_pairs(log, visits[:, None] * choices.chances(states))
        return marks if (marks * choices.chances(states)).any() else None
    detectors = Detectors.of(log, problem.run)

    def surprise(state: Tensor) -> Tensor:
        parts = state.split(2**14)
        return torch.cat(
            [detectors.surprise(log.states[s], log.state_fold[s], choices.options(s)) for s in parts]
        )

    tail, logged = detectors.actions, log.state[detectors.rows]

    def has_gap_in_logged_states() -> bool:
        return bool(tail.seen_by(surprise(logged), choices.chances(logged) / len(logged)).shares[0])

    if log.is_discrete and not has_gap_in_logged_states():
        # In the log's own states it has no gap, so a usual action in the tail only shows where it goes.
        least = math.log(log.action.shape[1] / USUAL)
        tail = replace(tail, thresholds=(max(tail.thresholds[0], least), tail.thresholds[1]))
    holes: dict[Hole, float] = {}
    weights = log.with_early(visits, log.state_step)
    if len(weights) > 1:  # Early rows also stand for later steps, so the starts get their share of the log.
        starts = log.starts.bincount(minlength=len(visits)) / len(log.starts)
        weights[1] = (weights[1] / weights[1].sum()).lerp(starts, (log.base_density * (log.step == 0)).mean())
    for weight in weights:
        some, mass = thin(weight, SCORED_ROWS, "visited", problem.run.seed)
        mass = mass[:, None] * choices.chances(some)
        tail = max(tail, tail.seen_by(surprise(some), mass), key=lambda each: each.shares)
        met = detectors.holes_met(log.states[some], choices.options(some), mass)
        holes |= {hole: max(share, holes.get(hole, 0)) for hole, share in met.items()}
    new, cut = torch.zeros_like(visits), _cut_states(log)
    new[cut] = detectors.drifted(log.states[cut], log.state_fold[cut])
    new[log.starts] = detectors.strange_starts(log)
    if not (tail.shares[0] or holes):
        return new[:, None].expand_as(choices.chances(states)) if (new * visits).any() else None
    marks = torch.cat([hole_marks(holes, log.states[s], choices.options(s)) for s in states.split(2**14)])
    return (marks.maximum(tail.marks(surprise(states))) if tail.shares[0] else marks).maximum(new[:, None])


def _cut_states(log: Log) -> Tensor:
    """Where the log stops before the return does. From its own starts, no policy acts past the horizon."""
    if log.horizon is None or not np.array_equal(log.start_rows, log.data.starts):
        return log.next_state[log.cut]
    return log.next_state[log.cut & (log.step + 1 < log.horizon)]


def _along_paths(problem: Problem, evidence: Evidence, model: ModelValue, lowest: float) -> Support:
    detectors, paths = Detectors.of(problem.log, problem.run), model.paths
    weight = paths.weight
    live = (weight > 1e-3).flatten().nonzero()[:, 0]
    state, action = (x.flatten(0, 1)[live].to(problem.storage) for x in (paths.state, paths.action))
    fold, path = (live % 2).to(problem.storage), (live % weight.shape[1]).to(problem.storage)
    surprise = detectors.surprise(state, fold, action[:, None])[:, 0]
    found = detectors.drifted(state, fold) * bool(len(_cut_states(problem.log)))
    for mass in ((each / each.sum()).flatten()[live].to(problem.storage) for each in paths.weights()):
        holes = detectors.holes_met(state, action[:, None], mass[:, None], path)
        found = found.maximum(hole_marks(holes, state, action[:, None])[:, 0])
        found = found.maximum(detectors.actions.seen_by(surprise, mass, path).marks(surprise))
    marks = torch.zeros(weight.numel()).index_copy_(0, live, found.cpu()).view_as(weight)
    if not (marks := marks.maximum(model.marks)).any():
        return Support()
    escapes = weight * marks * torch.cat([torch.ones_like(marks[:1]), (1 - marks[:-1]).cumprod(0)])
    lost = float((escapes * (paths.returns() - lowest)).sum(0).mean())
    worst = max(float(evidence.start_values.mean()) - lost, lowest)
    return Support(float(escapes.sum(0).mean()), worst, path_marks=marks)
