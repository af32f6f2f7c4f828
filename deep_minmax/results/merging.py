"""A sweep over policies, seeds and estimators, as one result."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from deep_minmax.assessment.scores import Z95
from deep_minmax.core.errors import InputError
from deep_minmax.core.fingerprints import same_input
from deep_minmax.core.names import flattened
from deep_minmax.results.comparisons import margins_of
from deep_minmax.results.records import Estimate, Measured, Subgroup, Verdict
from deep_minmax.results.result import Result
from deep_minmax.results.storage import to_json

_WORST_FIRST: list[Verdict | None] = ["unsupported", None, "weak", "supported"]
_AVERAGED = ("value", "low", "high", "unknown_below", "unknown_above", "escape_chance", "disagreement")


def merge(results: Iterable[Result]) -> Result:
    """One result with one estimate per policy and estimator, averaged over seeds."""
    runs = list(results)
    if not runs:
        raise InputError("There are no results to merge. Give at least one.")
    for name, first in _question(runs[0]).items():
        for other in (_question(run)[name] for run in runs):
            if other != first:
                raise InputError(
                    f"These runs can't share a ranking: they differ in {name} ({first} and {other}). "
                    "Merge only runs that estimate the same quantity from the same log."
                )
    if len(runs) == 1:
        return runs[0]
    runs = _told_apart(runs)
    groups: dict[tuple[str, str], dict[int, Estimate]] = defaultdict(dict)
    for estimate in (estimate for run in runs for estimate in run.estimates):
        if estimate.seed_values:
            raise InputError("One of these results already averages seeds. Merge the original runs instead.")
        twin = groups[estimate.policy, estimate.estimator].setdefault(estimate.seed, estimate)
        if twin.value != estimate.value and not (twin.failed and estimate.failed):
            raise InputError(
                f"Two runs give different values for {estimate.policy!r} with {estimate.estimator} and seed "
                f"{estimate.seed}. Give different policies or settings different names, or leave one run out."
            )
    # Runs may share episodes and start states, so pooling their rollouts would understate the error.
    rollouts = sorted((pair for run in runs for pair in run.rollouts.items()), key=lambda p: p[1].episodes)
    logged, *_ = logging_policies = [run.logging_policy for run in runs]
    ends = [end for run in runs for end in run.return_range or ()]
    return replace(
        runs[0],
        estimates=[_average(list(seeds.values())) for seeds in groups.values()],
        rollouts=dict(rollouts),
        logging_policy=logged and replace(logged, sampling_draws=_mean_draws(filter(None, logging_policies))),
        return_range=(min(ends), max(ends)) if ends else None,
        self_check=next((run.self_check for run in runs if run.self_check), None),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        config={
            **{key: runs[0].config.get(key) for key in ("starts", "by", "return_range")},
            "inputs": {name: text for run in runs for name, text in run.config.get("inputs", {}).items()},
            "runs": [run.config for run in runs],
        },
        versions={
            name: ", ".join(dict.fromkeys(run.versions[name] for run in runs if name in run.versions))
            for name in dict.fromkeys(name for run in runs for name in run.versions)
        },
    )


def _question(result: Result) -> dict[str, Any]:
    return {
        "the log": result.log.get("fingerprint"),
        "gamma": result.gamma,
        "horizon": result.horizon,
        **{key: result.config.get(key) for key in ("starts", "by")},
        "return_range": to_json(result.config.get("return_range")),
        "the set of starts": result.config.get("inputs", {}).get("the set of starts"),
    }


def _told_apart(runs: Sequence[Result]) -> list[Result]:
    """Rename the policies and estimators that share only a name, or they would pass for seeds."""
    policies: list[dict[str, str]] = [{} for _ in runs]
    estimators: list[dict[str, str]] = [{} for _ in runs]
    for renames, names, describe in [
        (policies, [run.policies for run in runs], _describe_policy),
        (estimators, [run.estimators for run in runs], _describe_estimator),
    ]:
        for name in {name for own in names for name in own}:
            users = [i for i, own in enumerate(names) if name in own]
            for i, label in zip(users, _labels(name, [describe(runs[i], name) for i in users]), strict=True):
                renames[i][name] = label
    return list(map(_renamed, runs, policies, estimators))


class _Namesake(NamedTuple):
    fingerprints: list[str | None]
    settings: dict[str, Any]

    def is_same(self, other: "_Namesake") -> bool:
        """Fingerprints decide where there are any: one policy may be reached by different paths."""
        if any(self.fingerprints) or any(other.fingerprints):
            return all(map(same_input, self.fingerprints, other.fingerprints))
        return self.settings == other.settings


def _policy_inputs(name: str) -> list[str]:
    return [f"the policy {name}", f"at the set of starts, the policy {name}"]


def _describe_policy(run: Result, name: str) -> _Namesake:
    command, inputs = run.config.get("command", {}), run.config.get("inputs", {})
    settings = {"policy": command.get("policy"), "options": command.get("policy_options")}
    return _Namesake([inputs.get(key) for key in _policy_inputs(name)], dict(flattened(settings)))


def _describe_estimator(run: Result, name: str) -> _Namesake:
    typed = run.config.get("command", {}).get("estimator", {})
    settings = run.config.get("estimators", {}).get(name, typed if typed.get("name") == name else {})
    code = run.config.get("inputs", {}).get(f"the estimator {name}")
    return _Namesake([], to_json(settings) | {"code": code})


def _labels(name: str, namesakes: Sequence[_Namesake]) -> list[str]:
    """The name with the settings that differ, or with a number where they don't tell the namesakes apart."""
    distinct: list[_Namesake] = []
    for namesake in namesakes:
        if not any(map(namesake.is_same, distinct)):
            distinct.append(namesake)
    if len(distinct) == 1:
        return [name] * len(namesakes)
    keys = dict.fromkeys(key for each in distinct for key in each.settings)
    differing = [key for key in keys if len({repr(each.settings.get(key)) for each in distinct}) > 1]
    tags = [", ".join(f"{k.split('.')[-1]}={each.settings.get(k)}" for k in differing) for each in distinct]
    if len(set(tags)) < len(tags):
        tags = [f"#{i + 1} {tag}".strip() for i, tag in enumerate(tags)]
    return [f"{name} ({tags[list(map(each.is_same, distinct)).index(True)]})" for each in namesakes]


def _renamed(run: Result, policies: Mapping[str, str], estimators: Mapping[str, str]) -> Result:
    keys = {
        old: new
        for name, label in policies.items()
        for old, new in zip(_policy_inputs(name), _policy_inputs(label), strict=True)
    }
    inputs = {keys.get(key, key): text for key, text in run.config.get("inputs", {}).items()}
    return replace(
        run,
        estimates=[
            replace(each, policy=policies[each.policy], estimator=estimators[each.estimator])
            for each in run.estimates
        ],
        rollouts={policies.get(name, name): value for name, value in run.rollouts.items()},
        config=run.config | {"inputs": inputs},
    )


def _average(seeds: Sequence[Estimate]) -> Estimate:
    """The mean over seeds, with the worst verdict. More seeds add no data, so the interval never shrinks."""
    finished = [estimate for estimate in seeds if not estimate.failed]
    if len(seeds) == 1 or not finished:
        return seeds[0]
    worst = min(finished, key=lambda estimate: _WORST_FIRST.index(estimate.verdict))
    values = [estimate.value for estimate in finished]
    margins = {
        source: math.sqrt(fmean(estimate.margins.get(source, 0.0) ** 2 for estimate in finished))
        for source in worst.margins
    }
    means: dict[str, Any] = {
        name: fmean(getattr(estimate, name) for estimate in finished) for name in _AVERAGED
    }
    if unknown := max(means["unknown_below"], means["unknown_above"]):
        margins["coverage"] = unknown
    mean = replace(worst, **means, margins=margins)
    spread = Z95 * stdev(values) if len(values) > 1 else 0.0
    if margins and spread > margins.get("fitting", 0.0):
        # Seeds that disagree show a fitting error that the single runs missed.
        wider = replace(mean, margins=margins | {"fitting": spread})
        before = margins_of(mean).error
        growth = margins_of(wider).error - before if math.isfinite(before) else 0.0
        mean = replace(wider, low=mean.low - growth, high=mean.high + growth)
    verdict, reasons = worst.verdict, list(worst.reasons)
    if len(finished) < len(seeds):
        verdict = "weak" if verdict == "supported" else verdict
        reasons.append(f"{len(seeds) - len(finished)} of {len(seeds)} seeds failed and are left out.")
    # On a seed that found no gap, the policy is its own cautious version.
    cautious = [estimate.within_support or estimate for estimate in finished]
    return replace(
        mean,
        verdict=verdict,
        reasons=reasons,
        sampling_draws=_mean_draws(finished),
        gaps=worst.gaps or next((estimate.gaps for estimate in finished if estimate.gaps), []),
        subgroups=_mean_subgroups(finished),
        within_support=_average(cautious) if any(each.within_support for each in finished) else None,
        seconds=sum(estimate.seconds for estimate in seeds),
        seed_values=[estimate.value for estimate in seeds],
    )


def _mean_draws(seeds: Iterable[Estimate | Measured]) -> list[float]:
    draws = [each.sampling_draws for each in seeds]
    return list(np.mean(draws, axis=0).tolist()) if len(set(map(len, draws))) == 1 else []


def _mean_subgroups(seeds: Sequence[Estimate]) -> list[Subgroup]:
    """Each group's mean lift, in an interval that spans every seed's."""
    by_label: dict[str, list[Subgroup]] = defaultdict(list)
    for group in (group for estimate in seeds for group in estimate.subgroups):
        by_label[group.label].append(group)
    return [
        replace(
            groups[0],
            lift=fmean(group.lift for group in groups),
            low=min(group.low for group in groups),
            high=max(group.high for group in groups),
        )
        for groups in by_label.values()
    ]
