"""A sweep over policies, seeds and estimators, as one result."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from deep_minmax.assessment.scores import Z95
from deep_minmax.core.errors import InputError
from deep_minmax.results.result import Estimate, Result, Verdict

_WORST_FIRST: list[Verdict | None] = ["unsupported", None, "weak", "supported"]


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
    return replace(
        runs[0],
        estimates=[_average(list(seeds.values())) for seeds in groups.values()],
        rollouts=dict(rollouts),
        self_check=next((run.self_check for run in runs if run.self_check), None),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        config={"starts": runs[0].config.get("starts"), "runs": [run.config for run in runs]},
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
        "starts": result.config.get("starts"),
        "the set of starts": result.config.get("inputs", {}).get("the set of starts"),
    }


def _average(seeds: Sequence[Estimate]) -> Estimate:
    """The mean over seeds, with the worst verdict. More seeds add no data, so the interval never shrinks."""
    finished = [estimate for estimate in seeds if not estimate.failed]
    if len(seeds) == 1 or not finished:
        return seeds[0]
    worst = min(finished, key=lambda estimate: _WORST_FIRST.index(estimate.verdict))
    values = [estimate.value for estimate in finished]
    value = fmean(values)
    margins = {
        source: math.sqrt(fmean(estimate.margins.get(source, 0.0) ** 2 for estimate in finished))
        for source in worst.margins
    }
    low, high = fmean(e.low for e in finished), fmean(e.high for e in finished)
    spread = Z95 * stdev(values) if len(values) > 1 else 0.0
    if margins and spread > margins.get("fitting", 0.0):
        # Seeds that disagree show a fitting error that the single runs missed.
        before = math.hypot(*margins.values())
        margins["fitting"] = spread
        growth = math.hypot(*margins.values()) - before if math.isfinite(before) else 0.0
        low, high = low - growth, high + growth
    verdict, reasons = worst.verdict, list(worst.reasons)
    if len(finished) < len(seeds):
        verdict = "weak" if verdict == "supported" else verdict
        reasons.append(f"{len(seeds) - len(finished)} of {len(seeds)} seeds failed and are left out.")
    draws = [estimate.sampling_draws for estimate in finished]
    return replace(
        worst,
        value=value,
        low=low,
        high=high,
        verdict=verdict,
        reasons=reasons,
        margins=margins,
        sampling_draws=np.mean(draws, axis=0).tolist() if len(set(map(len, draws))) == 1 else [],
        seconds=sum(estimate.seconds for estimate in seeds),
        seed_values=[estimate.value for estimate in seeds],
    )
