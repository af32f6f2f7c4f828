"""The progress bar and the tables in the terminal."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deep_minmax.reporting import sentences, tables
from deep_minmax.results.result import Measured, Result

STYLES = {"supported": "cyan", "weak": "yellow", "unsupported": "red", "failed": "bold red"}
SECONDS_BETWEEN_LINES = 30
FOLDED_NAME = 22  # Characters. A long name folds to this before a column is dropped.
COLUMNS = (
    *("#", "Policy", "Value", "95% interval", "Evidence", tables.LIFT),
    *("Rollouts ± s.e.", "Error", "Held", "D4RL score", "Range over seeds", tables.LEAD),
)
_IN_ASCII = str.maketrans(
    {"γ": "gamma", "Γ": "Gamma", "±": "+/-", "–": "-", "−": "-", "∞": "inf", "“": '"', "”": '"', "↳": " "}
)


class ProgressBar:
    """An observer that draws bars on a terminal, and writes an occasional line to a file or pipe."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._is_live = console.is_terminal
        self._tasks: dict[str, progress.TaskID] = {}
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._is_live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bars.stop()

    def progress(self, task: str, done: int, total: int) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(tables.printable(task))
        self._bars.update(self._tasks[task], completed=done, total=total, visible=done < total)
        if not self._is_live and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{task}: {done:,} of {total:,}", error=True)

    def metrics(self, estimator: str, policy: str, step: int, values: dict[str, float]) -> None:
        """The bar shows none: an estimate means little until its training ends."""


def say(text: str, style: str = "", *, error: bool = False) -> None:
    """Print text as it is, never as markup."""
    Console(stderr=error).print(Text(_writable(text), style), soft_wrap=True)


def _writable(text: str) -> str:
    """Text that the console's encoding can carry. Otherwise printing it would raise."""
    text, encoding = tables.printable(text), Console().encoding
    if not encoding.startswith("utf"):
        text = text.translate(_IN_ASCII)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_result(result: Result) -> None:
    """Print the ranking from each estimator, the reasons for doubt, and then the answer."""
    for estimator in result.estimators:
        say(f"\n{estimator}: mean {sentences.quantity(result)}", "bold")
        _print_table(tables.ranking(result, estimator).only(*COLUMNS))
        doubts = defaultdict(list)
        for estimate in (row.estimate for row in result.ranking(estimator)):
            status = sentences.status(estimate)
            if status != "supported" and (why := " ".join(sentences.doubts(estimate))):
                doubts[status, why].append(estimate.policy)
        for (status, why), policies in doubts.items():
            say(f"{', '.join(policies)} ({status}): {why}", STYLES.get(status, ""))
        if scores := sentences.scores(result, estimator):
            say(scores)
    say("Evidence says how far to trust a number, and not whether the policy is good.\n", "dim")
    notes = [*result.log.get("notes", []), *result.notes, *sentences.current_practice(result)]
    _print_remarks(sentences.warnings(result), notes)
    answer = sentences.answer(result)
    if answer.policy and (chosen := result.estimate(answer.policy, within_support=answer.cautious)).subgroups:
        whose = f"The cautious version of {answer.policy}" if answer.cautious else answer.policy
        say(f"\n{whose}, by {result.config.get('by') or 'group'}", "bold")
        _print_table(tables.subgroups(chosen))
    if answer.choice:
        say(f"\n{' '.join(answer.choice)}")
    say(f"\n{answer.headline}.", "bold")
    for reason in answer.reasons:
        say(f"- {reason}")


def print_log(summary: Mapping[str, Any]) -> None:
    """What `inspect` found."""
    for label, value in sentences.facts(summary):
        say(f"{label + ':':<22} {value}")
    _print_remarks(summary.get("warnings", []), summary.get("notes", []))


def print_rollouts(rollouts: Mapping[str, Measured]) -> None:
    rows: list[dict[str, Any]] = [
        {
            "Policy": name,
            "Value ± standard error": sentences.measured(value),
            "Episodes": f"{value.episodes:,}",
        }
        for name, value in sorted(rollouts.items(), key=lambda pair: -pair[1].value)
    ]
    _print_table(tables.Table([tables.Row("measured", cells) for cells in rows]))


def _print_remarks(warnings: Sequence[str], notes: Iterable[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    for note in dict.fromkeys(notes):
        if note not in warnings:
            say(note)


def _print_table(table: tables.Table) -> None:
    console, columns = Console(), table.columns
    cells = [{name: Text(_writable(str(row.cells[name]))) for name in columns} for row in table.rows]
    widths = {name: max(len(_writable(name)), *(row[name].cell_len for row in cells)) + 2 for name in columns}
    if not console.is_terminal:
        console.width = sum(widths.values()) + len(widths)
    for name in widths.keys() & {"Policy", "Group"}:
        widths[name] = min(widths[name], FOLDED_NAME)
    # A narrow terminal loses the columns that matter least, and never part of a number.
    for name in (tables.LEAD, "Range over seeds", "Held", "#", tables.LIFT):
        if name in widths and sum(widths.values()) > console.width:
            del widths[name]
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in widths:
        shown.add_column(
            _writable(name),
            justify="left" if name in tables.TEXT_COLUMNS else "right",
            no_wrap=name not in ("Policy", "Group"),
            overflow="fold",
        )
    for row, texts in zip(table.rows, cells, strict=True):
        if "Evidence" in texts:
            texts["Evidence"].stylize(STYLES.get(row.status, ""))
        shown.add_row(*(texts[name] for name in widths), style="dim" if row.status == "unsupported" else "")
    console.print(shown)
