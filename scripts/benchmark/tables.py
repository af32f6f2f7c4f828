"""The benchmark's cached results as Markdown tables."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from deep_minmax.assessment.scores import regret, relative_error, spearman
from deep_minmax.results.ranking import interval_held
from deep_minmax.results.result import Measured, Result
from scripts.benchmark.d3rlpy_peer import peer_result
from scripts.benchmark.methods import ABLATIONS, RIVALS, result_file, subset
from scripts.benchmark.tasks import Task

Values = dict[str, float]
MOST_SEEDS = 10
MISLEADING = 0.2  # Of the range of true values, for a `supported` estimate.


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def write_tables(page: Path, tables: dict[str, str]) -> None:
    """Replace what stands between each <!-- name --> and the next <!-- end -->."""
    text = page.read_text()
    for name, table in tables.items():
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{table}\n\2", text, flags=re.DOTALL)
    page.write_text(text)


def cached(task: Task, method: str, quick: bool) -> list[Result]:
    """One result a seed. A run on all policies also serves for the subset."""
    found = []
    for seed in range(MOST_SEEDS):
        files = [result_file(task, method, seed, each) for each in ([True, False] if quick else [False])]
        found += [Result.load(file) for file in files if file.exists()][:1]
    return found


def values(task: Task, method: str, quick: bool) -> list[Values]:
    names = subset(task) if quick else task.policies
    return [{name: result.estimate(name).value for name in names} for result in cached(task, method, quick)]


def scores(task: Task, runs: list[Values]) -> np.ndarray:
    """Relative error, Spearman and regret@1, as means over seeds."""
    found = []
    for run in runs:
        truths = [task.true_value(name) for name in run]
        ours, true, errors = list(run.values()), [t.value for t in truths], [t.standard_error for t in truths]
        found.append([relative_error(ours, true), spearman(ours, true, errors), regret(ours, true)])
    return np.mean(found, 0)


def cell(task: Task, runs: list[Values]) -> str:
    if not runs:
        return "not run"
    if failed := sum(np.isnan(value) for run in runs for value in run.values()):
        return f"no estimate for {failed} of {sum(map(len, runs))}"
    error, rank, _ = scores(task, runs)
    return f"{error:.1%}" + ("" if np.isnan(rank) else f" / {rank:.2f}")


def constant(task: Task, names: Iterable[str]) -> list[Values]:
    names = list(names)
    return [dict.fromkeys(names, float(np.mean([task.true_value(name).value for name in names])))]


def accuracy(tasks: list[Task]) -> str:
    rows = []
    for task in tasks:
        if ours := values(task, "minimax", False):
            found = [
                cell(task, ours),
                f"{scores(task, ours)[2]:.2f}",
                cell(task, constant(task, task.policies)),
            ]
            rows.append([task.group, task.name, len(task.policies), len(ours), *found])
    return markdown(["Group", "Task", "Policies", "Seeds", "`minimax`", "Regret@1", "One constant"], rows)


def on_subsets(tasks: list[Task], methods: Sequence[str], more: Sequence[str]) -> str:
    tasks = [task for task in tasks if any(cached(task, method, True) for method in methods[1:])]
    methods = [method for method in methods if any(cached(task, method, True) for task in tasks)]
    rows = [[method, *(cell(task, values(task, method, True)) for task in tasks)] for method in methods]
    more = [name for name in more if any(_DERIVED[name](task) for task in tasks)]
    rows += [[name, *(cell(task, _DERIVED[name](task)) for task in tasks)] for name in more]
    return markdown(["Method", *(task.name for task in tasks)], rows) if tasks else ""


def _peer(task: Task) -> list[Values]:
    found = {name: peer_result(task, name) for name in subset(task)}
    return [{name: each["value"] for name, each in found.items() if each}] if all(found.values()) else []


_DERIVED = {
    "d3rlpy's FQE": _peer,
    "one constant": lambda task: constant(task, subset(task)),
}


def trust(tasks: list[Task]) -> str:
    rows = []
    for task in tasks:
        estimates = [each for result in cached(task, "minimax", False) for each in result.estimates]
        if not estimates:
            continue
        truth = task.truth()
        size = np.mean([abs(each.value) for each in truth.values()])
        held = sum(bool(interval_held(e, truth[e.policy])) for e in estimates)
        verdicts = [
            sum(e.verdict == kind for e in estimates) for kind in ("supported", "weak", "unsupported")
        ]
        errors = [abs(e.value - truth[e.policy].value) for e in estimates if e.verdict == "supported"]
        width = np.nanmedian([(e.high - e.low) / 2 for e in estimates]) / size
        worst = f"{max(errors) / size:.1%}" if errors else "–"
        rows.append(
            [task.name, f"{held} of {len(estimates)}", f"{width:.1%}", " / ".join(map(str, verdicts)), worst]
        )
    header = [
        "Task",
        "Intervals that held",
        "Median half-width",
        "Supported / weak / unsupported",
        "Worst supported error",
    ]
    return markdown(header, rows)


def choosing(tasks: list[Task]) -> str:
    """Errors are shares of the range of true values, as is what the recommended policy loses."""
    rows = []
    for task in tasks:
        found = [_choice(result, task.truth()) for result in cached(task, "minimax", False)]
        if found:
            error, rank, loss = np.mean([each[:3] for each in found], 0)
            held, supported, misleading = np.sum([each[3:] for each in found], 0)
            scored = f"{error:.2f}", f"{rank:.2f}", "none chosen" if np.isnan(loss) else f"{loss:.2f}"
            counts = f"{held} of {len(found) * len(task.policies)}", supported, misleading
            rows.append([task.name + " (unseen)" * ("unseen" in task.group), *scored, *counts])
    return markdown(
        ["Task", "Error", "Spearman", "Regret", "Intervals that held", "Supported", "Misleading"], rows
    )


def _choice(result: Result, truth: dict[str, Measured]) -> tuple[float, float, float, int, int, int]:
    ours = np.array([result.estimate(name).value for name in truth])
    true, noise = np.array([[each.value, each.standard_error] for each in truth.values()]).T
    errors, chosen = abs(ours - true) / np.ptp(true), result.recommendation().policy
    supported = np.array([result.estimate(name).verdict == "supported" for name in truth])
    return (
        errors.mean(),
        spearman(ours, true, noise),
        (true.max() - truth[chosen].value) / np.ptp(true) if chosen else np.nan,
        sum(bool(interval_held(result.estimate(name), each)) for name, each in truth.items()),
        supported.sum(),
        (supported & (errors > MISLEADING)).sum(),
    )


def all_tables(tasks: list[Task]) -> dict[str, str]:
    offline = [task for task in tasks if task.recipe.is_offline]
    shifted = [task for task in tasks if task.group == "shifted"]
    covered = [task for task in tasks if task.logging_policy is None]
    return {
        "accuracy": accuracy(covered),
        "rivals": on_subsets(covered, ["minimax", *RIVALS], ["d3rlpy's FQE", "one constant"]),
        "ablations": on_subsets(covered, ["minimax", *ABLATIONS], []),
        "offline": choosing(offline),
        "offline rivals": on_subsets(offline, ["minimax", "fqe"], ["d3rlpy's FQE", "one constant"]),
        "shifted": choosing(shifted),
        "trust": trust(covered),
    }
