"""The report job: one run's report rebuilt, or a sweep's runs merged into one ranking."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from deep_minmax.command import folders
from deep_minmax.core.errors import InputError
from deep_minmax.reporting import terminal
from deep_minmax.reporting.html import write_report
from deep_minmax.results.merging import merge
from deep_minmax.results.result import RESULT_FILE, Result
from deep_minmax.runs.folders import flattened


def report(sources: Sequence[str | Path], out: str | Path | None) -> None:
    """Each source is a result file, a run's folder, or a folder of runs."""
    paths = [Path(source).expanduser() for source in sources]
    files = list(dict.fromkeys(file.resolve() for path in paths for file in _result_files(path)))
    if out is None and len(paths) > 1:
        raise InputError("Name a folder for the merged report, as in out=runs/merged.")
    folder = Path(out).expanduser() if out else paths[0].parent if paths[0].is_file() else paths[0]
    result = merge(_told_apart([Result.load(file) for file in files]))
    if unfinished := [run for path in paths for run in _runs(path) if not (run / RESULT_FILE).exists()]:
        note = f"Left out, because they have no result yet: {', '.join(run.name for run in unfinished)}."
        result = replace(result, notes=[*result.notes, note])
    target = folder / RESULT_FILE
    in_place = len(files) == 1 and files[0].parent == folder.resolve()
    if not in_place:
        if not (target.exists() and "runs" in Result.load(target).config):
            folders.refuse_foreign_files(folder)
        # Marked as merged, which lets the next merge replace it.
        result = replace(result, config={"runs": [result.config]}) if len(files) == 1 else result
        result.save(target)
    terminal.print_result(result)
    terminal.say(f"\nReport: {write_report(result, folder / 'report.html')}")


def _runs(folder: Path) -> list[Path]:
    return sorted(record.parent for record in folder.glob(f"*/**/{folders.RECORD_FILE}"))


def _result_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # A sweep's own result.json is an earlier merge of the runs beneath it.
    inside = [file for file in path.glob(f"*/**/{RESULT_FILE}") if _is_a_run(file)]
    own = [file for file in [path / RESULT_FILE] if file.exists() and (not inside or _is_a_run(file))]
    if not inside and not own:
        raise InputError(f"There is no {RESULT_FILE} in or under {path}. Name a finished run or sweep.")
    return own + sorted(inside, key=lambda file: ("minimax" not in file.parent.name, file))


def _is_a_run(file: Path) -> bool:
    return "runs" not in Result.load(file).config


def _told_apart(results: Sequence[Result]) -> Iterable[Result]:
    """Rename policies and estimators that share a name but not their settings, or they'd pass for seeds."""
    policies = _labels(results, lambda result: result.policies, ("policy", "policy_options"))
    estimators = _labels(results, lambda result: result.estimators[:1], ("estimator",))
    for name in {name for labels in policies for name in labels}:
        users = [i for i, labels in enumerate(policies) if name in labels]
        behaviours = {results[i].config.get("inputs", {}).get(f"the policy {name}") for i in users}
        if len(behaviours) == 1 and None not in behaviours:  # One policy, reached by different paths.
            for i in users:
                policies[i][name] = name
    for result, policy, estimator in zip(results, policies, estimators, strict=True):
        estimates = [
            replace(e, policy=policy[e.policy], estimator=estimator.get(e.estimator, e.estimator))
            for e in result.estimates
        ]
        rollouts = {policy.get(name, name): value for name, value in result.rollouts.items()}
        yield replace(result, estimates=estimates, rollouts=rollouts)


def _labels(
    results: Sequence[Result], names_in: Callable[[Result], list[str]], sections: Sequence[str]
) -> list[dict[str, str]]:
    """For each result, its names with the settings that differ among the results that use them."""
    commands = [result.config.get("command", {}) for result in results]
    settings = [dict(flattened({key: command.get(key) for key in sections})) for command in commands]
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for result, own in zip(results, settings, strict=True):
        for name in names_in(result):
            for key in set().union(*settings):
                seen[name, key].add(json.dumps(own.get(key)))

    def label(name: str, own: dict[str, object]) -> str:
        parts = [f"{key.split('.')[-1]}={value}" for key, value in own.items() if len(seen[name, key]) > 1]
        return f"{name} ({', '.join(parts)})" if parts else name

    return [
        {name: label(name, own) for name in names_in(result)}
        for result, own in zip(results, settings, strict=True)
    ]
