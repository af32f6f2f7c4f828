"""The report job: one run's report rebuilt, or a sweep's runs merged into one ranking."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deep_minmax.command import folders
from deep_minmax.core.errors import InputError
from deep_minmax.reporting import terminal
from deep_minmax.reporting.html import write_report
from deep_minmax.results.merging import merge
from deep_minmax.results.result import RESULT_FILE, Result
from deep_minmax.runs.earlier import is_report


def report(sources: Sequence[str | Path], out: str | Path | None) -> None:
    """Each source is a result file, a run's folder, or a folder of runs."""
    paths = [Path(source).expanduser() for source in sources]
    results = {file.resolve(): result for path in paths for file, result in _results(path).items()}
    if out is None and len(paths) > 1:
        raise InputError("Name a folder for the merged report, as in out=runs/merged.")
    folder = Path(out).expanduser() if out else paths[0].parent if paths[0].is_file() else paths[0]
    result = merge(results.values())
    if unfinished := [run for path in paths for run in _runs(path) if not (run / RESULT_FILE).exists()]:
        note = f"Left out, because they have no result yet: {', '.join(run.name for run in unfinished)}."
        result = replace(result, notes=[*result.notes, note])
    target = folder / RESULT_FILE
    if not is_report(folder / folders.REPORT_FILE):
        folders.refuse_foreign_files(folder, folders.REPORT_FILE)
    in_place = [file.parent for file in results] == [folder.resolve()]
    if not in_place:
        if not (target.exists() and _is_merged(Result.load(target))):
            folders.refuse_foreign_files(folder, RESULT_FILE, folders.RECORD_FILE)
        # Marked as merged, which lets the next merge replace it.
        result = replace(result, config={"runs": [result.config]} | result.config)
        result.save(target)
    page = write_report(result, folder / folders.REPORT_FILE)
    terminal.print_result(result)
    terminal.say(f"\nReport: {page}")


def _runs(folder: Path) -> list[Path]:
    return sorted(record.parent for record in folder.glob(f"*/**/{folders.RECORD_FILE}"))


def _results(path: Path) -> dict[Path, Result]:
    if path.is_file():
        return {path: Result.load(path)}
    own = path / RESULT_FILE
    files = sorted(
        path.glob(f"**/{RESULT_FILE}"), key=lambda f: (f != own, "minimax" not in f.parent.name, f)
    )
    found = {file: Result.load(file) for file in files}
    # A sweep's own result.json is an earlier merge of the runs beneath it.
    if runs := {file: result for file, result in found.items() if not _is_merged(result)}:
        return runs
    if own not in found:
        raise InputError(f"There is no {RESULT_FILE} in or under {path}. Name a finished run or sweep.")
    return {own: found[own]}


def _is_merged(result: Result) -> bool:
    return "runs" in result.config
