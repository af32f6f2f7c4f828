"""Running the estimators on a log, in groups of policies that fit in memory, and judging what they give."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from deep_minmax.assessment.evidence import Evidence, gather
from deep_minmax.assessment.verdicts import judge
from deep_minmax.data.transitions import Transitions
from deep_minmax.errors import InputError
from deep_minmax.estimators import catalog, minimax
from deep_minmax.estimators.settings import Minimax, Settings
from deep_minmax.learning.choices import Choices, draws_kept
from deep_minmax.learning.hardware import CPU, free_bytes
from deep_minmax.learning.log import Log
from deep_minmax.learning.problem import Fit, Problem, Run
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.result import Estimate
from deep_minmax.trained import save_networks

CPU_GROUP_BYTES = 2 * 2**30
CPU_GROUP_POLICIES = 12  # A larger stack is no faster, as it falls out of the cache.
_TRAINING_BYTES = 100 * 2**20  # For each policy: its order of rows, a round of batches, and the audit.
_JUDGE = "judge"  # The game that is played only to judge other estimators.


def storage_for(data: Transitions, device: torch.device) -> torch.device:
    """The device itself, or the host where the log would take over a third of the device's memory."""
    columns = data.features(data.obs[:1]).shape[1] + data.action[0].size + 10
    return device if 3 * 4 * columns * len(data) < free_bytes(device) else CPU


def group_size(log: Log, device: torch.device) -> int:
    per_policy = (
        log.states.shape[0] * (log.action.shape[1] * max(4, 2 + 2 * draws_kept(log)) + 16) + _TRAINING_BYTES
    )
    room = free_bytes(log.states.device) // 3
    if device.type == "cpu":
        return max(1, min(min(room, CPU_GROUP_BYTES) // per_policy, CPU_GROUP_POLICIES))
    return max(1, min(room // per_policy, free_bytes(device) // (6 * _TRAINING_BYTES)))


def estimate_all(
    log: Log,
    policies: Sequence[BoundPolicy],
    estimators: Mapping[str, Settings],
    run: Run,
    *,
    size: int,
    intervals: bool,
    starts: str,
) -> list[Estimate]:
    """Every estimator's estimate for every policy, in that order."""
    found, groups = [], math.ceil(len(policies) / size)
    for index in range(groups):
        group = policies[index * len(policies) // groups : (index + 1) * len(policies) // groups]
        own = replace(run, policies=[policy.name for policy in group], group=index)
        found += list(_estimate_group(log, group, estimators, own, intervals, starts, len(policies) == 1))
    return sorted(found, key=lambda estimate: list(estimators).index(estimate.estimator))


def _estimate_group(
    log: Log,
    policies: Sequence[BoundPolicy],
    estimators: Mapping[str, Settings],
    run: Run,
    intervals: bool,
    starts: str,
    alone: bool,
) -> Iterator[Estimate]:
    choices, failures = Choices.ask(log, policies, run.seed, run.observers)
    if failures and alone:
        raise InputError(*failures.values())
    problem = Problem(log, policies, choices, run)
    # Intervals rest on a full minimax game. Without one among the estimators, the default one is played.
    judges = [name for name, each in estimators.items() if isinstance(each, Minimax) and each.can_judge]
    judge_name = (judges[0] if judges else _JUDGE) if intervals else None
    everything = {_JUDGE: Minimax(), **estimators} if judge_name == _JUDGE else estimators
    fits: dict[str, list[Fit]] = {}
    seconds: dict[str, float] = {}
    evidence: list[tuple[Evidence, list[float]]] = []
    for name, settings in everything.items():
        began, own = time.perf_counter(), replace(problem, run=replace(run, estimator=name))
        if isinstance(settings, Minimax):
            game = minimax.play(settings, catalog.as_seen_by(settings, own), for_intervals=name == judge_name)
            evidence = gather(game, settings.weight_bound, starts) if name == judge_name else evidence
            if name in estimators:
                save_networks(game, settings, skip=failures)
            fits[name] = game.fits
        else:
            fits[name] = catalog.fit(settings, own)
        seconds[name] = (time.perf_counter() - began) / len(policies)

    value_range = (log.value_range[0] * log.reward_unit, log.value_range[1] * log.reward_unit)
    for name in estimators:
        for k, policy in enumerate(policies):
            fit = Fit(math.nan, failures[policy.name]) if policy.name in failures else fits[name][k]
            details: dict[str, Any] = vars(fit)
            estimate = Estimate(policy.name, name, seed=run.seed, seconds=seconds[name], **details)
            if fit.failure:
                yield replace(estimate, verdict="unsupported", reasons=[fit.failure])
            elif judge_name:
                estimate = replace(estimate, sampling_draws=evidence[k][1])
                yield judge(estimate, evidence[k][0], fits[judge_name][k].value, value_range)
            else:
                yield estimate
