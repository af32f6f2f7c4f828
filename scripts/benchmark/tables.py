"""The benchmark's cached results as Markdown tables."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from deep_minmax.assessment.scores import regret, relative_error, spearman
from deep_minmax.results.ranking import interval_held
from deep_minmax.results.result import Result
from scripts.benchmark.d3rlpy_peer import peer_result
from scripts.benchmark.methods import ABLATIONS, RIVALS, result_file, subset
from scripts.benchmark.tasks import Task

Values = dict[str, float]
MOST_SEEDS = 10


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


def shifted(tasks: list[Task]) -> str:
    rows = []
    for task in (task for task in tasks if task.group == "shifted"):
        true = {name: each.value for name, each in task.truth().items()}
        for method in ("minimax", "network on the log", "model"):
            if runs := values(task, method, False):
                error = np.mean([abs(value - true[name]) for run in runs for name, value in run.items()])
                rows.append(
                    [
                        task.name,
                        method,
                        f"{error / np.ptp(list(true.values())):.2f}",
                        f"{scores(task, runs)[1]:.2f}",
                    ]
                )
    return markdown(["Task", "Method", "Error over the range of true values", "Spearman"], rows)


def all_tables(tasks: list[Task]) -> dict[str, str]:
    covered = [task for task in tasks if task.group != "shifted"]
    return {
        "accuracy": accuracy(tasks),
        "rivals": on_subsets(covered, ["minimax", *RIVALS], ["d3rlpy's FQE", "one constant"]),
        "ablations": on_subsets(covered, ["minimax", *ABLATIONS], []),
        "shifted": shifted(tasks),
        "trust": trust(tasks),
    }
