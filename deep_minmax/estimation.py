"""Running the estimators on a log, in groups of policies that fit in memory, and judging what they give."""

import math
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from deep_minmax.assessment.evidence import Evidence, gather
from deep_minmax.assessment.verdicts import judge
from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import CPU, free_bytes
from deep_minmax.data.transitions import Transitions
from deep_minmax.estimators import catalog, minimax
from deep_minmax.estimators.settings import Minimax, Settings, on_the_log_alone
from deep_minmax.estimators.trained import save_networks
from deep_minmax.fitting.choices import Choices, draws_kept
from deep_minmax.fitting.imagination import RefusedStates, can_imagine
from deep_minmax.fitting.paths import MOST_ROWS
from deep_minmax.fitting.problem import Fit, Problem, Run
from deep_minmax.learning.log import Log
from deep_minmax.policies.bound import BoundPolicy
from deep_minmax.results.result import Estimate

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
    if can_imagine(log):
        per_policy += 4 * MOST_ROWS * (log.states.shape[1] + 2 * log.action.shape[1] + 8)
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
    judge: Minimax | None,
    starts: str,
) -> list[Estimate]:
    """Every estimator's estimate for every policy, in that order.

    Intervals rest on a full minimax game. `judge` is played if the estimators have none, and is None
    for values alone.
    """
    judges = [name for name, each in estimators.items() if isinstance(each, Minimax) and each.can_judge]
    judge_name = (judges[0] if judges else _JUDGE) if judge else None
    everything = {_JUDGE: judge, **estimators} if judge and not judges else dict(estimators)

    def estimate(group: Sequence[BoundPolicy], label: str, played: Mapping[str, Settings]) -> list[Estimate]:
        own = replace(run, policies=[policy.name for policy in group], group=label)
        choices, failures = Choices.ask(log, group, run.seed, run.observers)
        if failures and len(policies) == 1:
            raise InputError(*failures.values())
        try:
            return list(
                _estimate_group(
                    Problem(log, group, choices, own), failures, played, estimators, judge_name, starts
                )
            )
        except RefusedStates as refusal:
            refusing = refusal.policies
        # They train apart, so that the others keep their imagined rows.
        del choices
        others = [policy for policy in group if policy.name not in refusing]
        plain = {name: on_the_log_alone(each) for name, each in played.items()}
        return (estimate(others, f"{label}a", played) if others else []) + estimate(
            [policy for policy in group if policy.name in refusing], f"{label}b", plain
        )

    found, groups, names = [], math.ceil(len(policies) / size), [policy.name for policy in policies]
    for index in range(groups):
        group = policies[index * len(policies) // groups : (index + 1) * len(policies) // groups]
        found += estimate(group, str(index), everything)
    return sorted(found, key=lambda each: (list(estimators).index(each.estimator), names.index(each.policy)))


def _estimate_group(
    problem: Problem,
    failures: Mapping[str, str],
    everything: Mapping[str, Settings],
    estimators: Container[str],
    judge_name: str | None,
    starts: str,
) -> Iterator[Estimate]:
    """Run `everything`, and report those of it that are `estimators`."""
    log, policies, run = problem.log, problem.policies, problem.run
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
    for name in (name for name in everything if name in estimators):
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
