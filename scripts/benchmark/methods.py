"""What the benchmark runs on a task, and the cache of its results."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import deep_minmax as dm
from deep_minmax.estimators.settings import FQE, PRESETS, Minimax, Settings
from deep_minmax.results.result import Result
from scripts.benchmark.tasks import Task


@dataclass(frozen=True)
class Method:
    settings: Settings
    intervals: bool = False


ABLATIONS = {
    "values alone": Method(Minimax()),
    "no adversary": Method(Minimax(adversary=False)),
    "linear critic": Method(Minimax(critic="linear")),
    "network on the log": Method(Minimax(imagined_share=0.0, critic="network")),
}
RIVALS = {name: Method(settings) for name, settings in PRESETS.items() if name != "minimax"}
EQUAL_TIME = "fqe at equal time"
RIVALS[EQUAL_TIME] = RIVALS["fqe"]
METHODS = {"minimax": Method(Minimax(), intervals=True), **ABLATIONS, **RIVALS}


def subset(task: Task) -> list[str]:
    """At most six policies, with and without noise."""
    return task.subset or [name for i, name in enumerate(task.policies) if i % 4 in (0, 3)][:6]


def result_file(task: Task, method: str, seed: int, quick: bool) -> Path:
    name = f"{method.replace(',', '').replace(' ', '_')}-{'subset' if quick else 'all'}-{seed}.json"
    return task.cache / "results" / task.name / name


def run_method(task: Task, method: str, seed: int, quick: bool, device: str) -> Result:
    """From the cache if it is there. The estimator gets the log, the policies and the starts, no more."""
    file, chosen = result_file(task, method, seed, quick), METHODS[method]
    if not file.exists():
        data, settings = task.data, chosen.settings
        if method == EQUAL_TIME:
            ours, theirs = (run_method(task, each, seed, quick, device) for each in ("values alone", "fqe"))
            steps = theirs.estimates[0].curves["step"][-1]
            longer = ours.estimates[0].seconds / theirs.estimates[0].seconds
            settings = FQE(steps=round(steps * longer))
        policies = {name: task.policies[name] for name in (subset(task) if quick else task.policies)}
        starts = "log" if np.array_equal(task.starts, data.starts) else task.starts
        began = time.process_time()
        result = dm.evaluate(
            data,
            policies,
            gamma=task.recipe.gamma,
            horizon=task.recipe.horizon,
            estimators={method: settings},
            starts=starts,
            seed=seed,
            intervals=chosen.intervals,
            device=device,
        )
        replace(result, config=result.config | {"cpu_seconds": time.process_time() - began}).save(file)
    return Result.load(file)
