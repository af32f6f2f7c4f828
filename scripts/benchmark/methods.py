"""What the benchmark runs on a task, and the cache of its results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import deep_minmax as dm
from deep_minmax.estimators.settings import FQE, PRESETS, Minimax, Settings
from deep_minmax.learning.log import default_steps
from deep_minmax.results.result import Result
from scripts.benchmark.tasks import GAMMA, Task

# One step of FQE is a little cheaper than one of minimax, which trains two critics and a ratio besides.
EQUAL_TIME = 2.5


@dataclass(frozen=True)
class Method:
    settings: Settings | Callable[[int], Settings]  # Or a function of the default number of steps.
    intervals: bool = False


ABLATIONS = {
    "values alone": Method(Minimax()),
    "no imagined rows": Method(Minimax(imagined_share=0.0)),
    "no logged rows": Method(Minimax(imagined_share=1.0, exact_solve=False)),
    "no adversary": Method(Minimax(adversary=False)),
    "no envelope": Method(Minimax(envelope_share=0.0)),
    "no policy inputs": Method(Minimax(policy_inputs=False)),
}
RIVALS = {
    "fqe, equal time": Method(lambda steps: FQE(steps=round(EQUAL_TIME * steps))),
    **{name: Method(settings) for name, settings in PRESETS.items() if name != "minimax"},
}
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
        policies = {name: task.policies[name] for name in (subset(task) if quick else task.policies)}
        settings = settings(default_steps(len(data), 1 / (1 - GAMMA))) if callable(settings) else settings
        starts = "log" if np.array_equal(task.starts, data.starts) else task.starts
        began = time.process_time()
        result = dm.evaluate(
            data,
            policies,
            gamma=GAMMA,
            estimators={method: settings},
            starts=starts,
            seed=seed,
            intervals=chosen.intervals,
            device=device,
        )
        replace(result, config=result.config | {"cpu_seconds": time.process_time() - began}).save(file)
    return Result.load(file)
