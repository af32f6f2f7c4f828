"""Running the estimators on a log, in groups of policies that fit in memory, and assessing what they give."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from deep_minmax.assessment.confounding import confounding
from deep_minmax.assessment.disagreement import disagreement
from deep_minmax.assessment.draws import sampling_draws
from deep_minmax.assessment.gaps import gaps
from deep_minmax.assessment.practice import NAME, Practice, current_practice
from deep_minmax.assessment.verdicts import Assessment, assess, bounds
from deep_minmax.core.errors import InputError
from deep_minmax.core.hardware import CPU, free_bytes, matmul_precision
from deep_minmax.core.randomness import seeded
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.estimators import catalog
from deep_minmax.estimators.settings import Minimax, Settings
from deep_minmax.estimators.trained import save_networks
from deep_minmax.fitting.choices import Choices, draws_kept
from deep_minmax.fitting.fit import Fit, histogram
from deep_minmax.fitting.model_rollouts import can_model
from deep_minmax.fitting.model_value import KEPT_ROWS
from deep_minmax.fitting.problem import Problem
from deep_minmax.learning.log import Log
from deep_minmax.learning.run import Run
from deep_minmax.policies.bound import BoundPolicy, bind_to
from deep_minmax.policies.cautious import within_support
from deep_minmax.policies.precedent import Precedent
from deep_minmax.results.records import Estimate, Gap, Measured

CPU_GROUP_BYTES = 2 * 2**30
CPU_GROUP_POLICIES = 12  # A larger stack is no faster, as it falls out of the cache.
_TRAINING_BYTES = 60 * 2**20  # For each policy: its order of rows, and a round of batches.


def storage_for(data: Transitions, device: torch.device) -> torch.device:
    """The device itself, or the host where the log would take over a third of the device's memory."""
    columns = data.features(data.obs[:1]).shape[1] + data.action[0].size + 16
    return device if 3 * 4 * columns * len(data) < free_bytes(device) else CPU


def group_size(log: Log, device: torch.device) -> int:
    per_policy = len(log.states) * log.action.shape[1] * max(4, 2 + 2 * draws_kept(log))
    per_policy += 32 * len(log) + _TRAINING_BYTES
    if can_model(log):
        per_policy += 4 * KEPT_ROWS * (log.states.shape[1] + 2 * log.action.shape[1] + 8)
    room = free_bytes(log.storage) // 3
    if device.type == "cpu":
        return max(1, min(min(room, CPU_GROUP_BYTES) // per_policy, CPU_GROUP_POLICIES))
    return max(1, min(room // per_policy, free_bytes(device) // (6 * _TRAINING_BYTES)))


class _Judged(NamedTuple):
    """What a fit's evidence shows."""

    assessment: Assessment
    gaps: list[Gap]
    confounding: dict[str, list[float]]
    is_closed_form: bool


@dataclass(frozen=True, eq=False)
class Estimation:
    """The estimates of one log."""

    log: Log
    run: Run
    starts: str  # "log", "env" or "given".
    return_range: tuple[float, float]
    intervals: bool
    whole: Transitions  # The user's log, of which this may be a part.
    episodes: Array  # Each episode's number there.
    explains: bool = True  # Whether intervals come with gaps, confounding and a cautious version.
    cautious: dict[str, BoundPolicy] = field(default_factory=dict)  # Those versions, by their policy's name.

    def estimates(
        self, policies: Sequence[BoundPolicy], estimators: Mapping[str, Settings], size: int, is_alone: bool
    ) -> Iterator[Estimate]:
        """In groups of `size`. A policy that fails raises only if it `is_alone` in the evaluation."""
        groups = math.ceil(len(policies) / size)
        for index in range(groups):
            group = policies[index * len(policies) // groups : (index + 1) * len(policies) // groups]
            run = replace(self.run, policies=[policy.name for policy in group])
            choices, failures = Choices.ask(self.log, group, run)
            if failures and is_alone:
                raise InputError(*failures.values())
            for name in estimators:
                yield from (
                    self._estimate(policy, name, Fit(math.nan, why)) for policy, why in failures.items()
                )
            if working := [k for k, policy in enumerate(group) if policy.name not in failures]:
                # Only training is done at reduced precision, whatever the caller has set.
                with matmul_precision(False):
                    problem = Problem(self.log, group, choices, run).only(working)
                    found, open_to_caution = self._of_group(problem, estimators)
                    del choices, problem
                    cautious = self._within_support(open_to_caution, estimators)
                yield from (
                    replace(each, within_support=cautious.get((each.policy, each.estimator)))
                    for each in found
                )

    @cached_property
    def practice(self) -> Practice:
        with matmul_precision(False):
            return current_practice(self.log, self.run, self.log.scaled(self.return_range[0]), self.intervals)

    def logging_policy(self) -> Measured:
        log, practice, episodes = self.log, self.practice, self.log.data.n_episodes
        value, terms = log.returns(practice.value), log.reward_unit * practice.terms
        error = float(terms.norm()) * math.sqrt(episodes / (episodes - 1)) if episodes > 1 else math.nan
        worst, best = bounds(log, value, practice.support, self.return_range)
        draws = sampling_draws(log, self.episodes, terms)
        below, above = (
            max(each, log.reward_unit * practice.tail_doubt) for each in (value - worst, best - value)
        )
        return Measured(value, error, episodes, draws, below, above)

    def self_check(self) -> Estimate | None:
        """The log's own actions, evaluated like a policy's. Logged returns within its interval pass."""
        if not self.intervals or self.practice.own_value is None:
            return None
        unit, value = self.log.reward_unit, self.log.returns(self.practice.own_value)
        gap, margin = unit * self.practice.discrepancy.value, unit * self.practice.allowance
        passed = not self.practice.self_check_bias
        return Estimate(
            NAME,
            "minimax",
            value,
            value - margin,
            value + margin,
            "supported" if passed else "weak",
            [f"It is {gap:+.3g} from the logged returns, which {'passes' if passed else 'is too far'}."],
            seed=self.run.seed,
        )

    def _within_support(
        self, policies: Sequence[BoundPolicy], estimators: Mapping[str, Settings]
    ) -> dict[tuple[str, str], Estimate]:
        """The estimates of the cautious versions that ever defer, by policy and estimator."""
        names, versions = {}, []
        for policy in policies:
            with suppress(InputError), seeded(0):  # Its own estimate stands, whatever else it fails on.
                Precedent.of(self.whole, self.log)
                version = within_support(policy, self.whole)
                if any(version.defers(rows).any() for _, rows in self.log.rows.chunks()):
                    versions.append(bind_to(version, self.whole, f"{policy.name} (within support)"))
                    self.cautious[policy.name], names[versions[-1].name] = versions[-1], policy.name
        if not versions:
            return {}
        run = replace(self.run, policies=list(names))
        choices, failures = Choices.ask(self.log, versions, run)
        working = [k for k, each in enumerate(versions) if each.name not in failures]
        problem = Problem(self.log, versions, choices, run)
        found = self._of_group(problem.only(working), estimators, saves=False)[0] if working else []
        return {
            (names[each.policy], each.estimator): replace(each, policy=names[each.policy]) for each in found
        }

    def _of_group(
        self, problem: Problem, estimators: Mapping[str, Settings], saves: bool = True
    ) -> tuple[list[Estimate], list[BoundPolicy]]:
        """Also gives the policies that call for a cautious version."""
        fits, seconds, assessed = {}, {}, {}
        for name, settings in estimators.items():
            began, own = time.perf_counter(), replace(problem, run=replace(problem.run, estimator=name))
            fits[name] = catalog.fit(settings, own)
            seconds[name] = (time.perf_counter() - began) / len(problem.policies)
            if saves:
                save_networks(own, fits[name])
            assessed[name] = self._assessments(own, settings, fits[name])
        found = []
        lenders = self._lenders(problem, fits, assessed) if self.intervals else {}
        differing = {k: disagreement(problem.only([k])) for k in lenders if self.explains}
        for name in estimators:
            for k, (policy, fit) in enumerate(zip(problem.run.policies, fits[name], strict=True)):
                estimate = replace(self._estimate(policy, name, fit), seconds=seconds[name])
                if self.intervals and not fit.failure:
                    estimate = self._with_interval(estimate, assessed[name].get(k), lenders.get(k))
                found.append(replace(estimate, disagreement=differing.get(k, math.nan)))
        with_gaps = {k for own in (lenders, *assessed.values()) for k, each in own.items() if each.gaps}
        # With continuous actions, nearly every policy has some gap, and training again would double a run.
        cheap = [k for k in sorted(with_gaps) if self.log.is_discrete or lenders[k].is_closed_form]
        return found, [problem.policies[k] for k in cheap]

    def _assessments(self, problem: Problem, settings: Settings, fits: Sequence[Fit]) -> dict[int, _Judged]:
        """Of the fits that have evidence of their own."""

        def refit(stopped: Problem) -> Fit:
            run = replace(stopped.run, estimator=f"{stopped.run.estimator} (until it leaves the log)")
            return catalog.fit(settings, replace(stopped, run=run))[0]

        found = {}
        for k, fit in enumerate(fits if self.intervals else ()):
            if (evidence := fit.evidence) is not None and not fit.failure:
                own = problem.only([k])
                judged = assess(own, fit, refit, self.practice, self.starts, self.return_range)
                room = judged.value - self.return_range[0], self.return_range[1] - judged.value
                found[k] = _Judged(
                    judged,
                    [Gap(*each) for each in gaps(own, evidence, judged.support)] if self.explains else [],
                    confounding(own, evidence, room) if self.explains else {},
                    evidence.onward is not None,
                )
            self.run.progress("Assessing", k + 1, len(fits))
        return found

    def _lenders(
        self,
        problem: Problem,
        fits: Mapping[str, Sequence[Fit]],
        assessed: Mapping[str, Mapping[int, _Judged]],
    ) -> dict[int, _Judged]:
        """The assessment of each policy that fits without evidence borrow: the first, or the default's."""
        lenders = {k: each for own in reversed(list(assessed.values())) for k, each in own.items()}
        finished = {k for own in fits.values() for k, fit in enumerate(own) if not fit.failure}
        if lacking := sorted(finished - lenders.keys()):
            rest = problem.only(lacking)
            rest = replace(rest, run=replace(rest.run, estimator="minimax (for intervals)"))
            found = self._assessments(rest, Minimax(), catalog.fit(Minimax(), rest))
            lenders |= {lacking[k]: each for k, each in found.items()}
        return lenders

    def _estimate(self, policy: str, estimator: str, fit: Fit) -> Estimate:
        estimate = Estimate(policy, estimator, fit.value, failure=fit.failure, seed=self.run.seed)
        curves, weights = fit.curves, fit.weight_histogram
        if fit.evidence is not None and not weights:
            weights = histogram(fit.evidence.weight / fit.evidence.weight.mean())
        if not curves and not fit.failure:  # Nothing was trained, so there is one point.
            curves = {"step": [0], "value": [fit.value]}
            for observer in self.run.observers:
                observer.metrics(estimator, policy, 0, {"value": fit.value})
        estimate = replace(estimate, curves=curves, diagnostics=fit.diagnostics, weight_histogram=weights)
        return replace(estimate, verdict="unsupported", reasons=[fit.failure]) if fit.failure else estimate

    def _with_interval(self, estimate: Estimate, own: _Judged | None, lent: _Judged | None) -> Estimate:
        if (judged := own or lent) is None:
            (low, high), reason = self.return_range, "The minimax game that measures its error diverged."
            return replace(estimate, low=low, high=high, verdict="unsupported", reasons=[reason])
        found = judged.assessment if own else judged.assessment.around(estimate.value)
        (low, high), (below, above), (verdict, reasons) = found.interval, found.unknown, found.verdict()
        return replace(
            estimate,
            value=found.value,
            low=low,
            high=high,
            verdict=verdict,
            reasons=reasons,
            margins={"sampling": found.sampling, "fitting": found.fitting, "coverage": max(below, above)},
            sampling_draws=sampling_draws(self.log, self.episodes, found.terms),
            diagnostics=found.diagnostics | estimate.diagnostics,
            escape_chance=found.support.escape_chance,
            unknown_below=below,
            unknown_above=above,
            gaps=judged.gaps,
            confounding=judged.confounding,
        )
