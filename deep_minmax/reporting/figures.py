"""The report's charts, as SVG."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from deep_minmax.reporting.tables import printable, quantity, status
from deep_minmax.results.result import Estimate, Result

WIDTH = 11.0  # Inches. Margins are in inches too: a layout engine would take seconds on 50 policies.
MOST_IN_LEGEND = 8
COLOURS = {
    "supported": "#17734a",
    "weak": "#a86500",
    "unsupported": "#b3261e",
    "unchecked": "#5b6470",
    "failed": "#b3261e",
}
MARKERS = {"supported": "o", "weak": "s", "unsupported": "X", "unchecked": "o"}
METRICS = {
    "game_value": "Game value",
    "residual_rms": "Residual (RMS)",
    "effective_sample_share": "Effective share of rows",
    "share_at_bound": "Share of weights at the bound",
}
STYLE: Any = {
    "svg.fonttype": "none",  # The browser draws the text, so every alphabet shows.
    "svg.hashsalt": "deep-minmax",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1ab",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


def draw(result: Result, estimator: str) -> dict[str, str]:
    """One estimator's charts as data URIs, by name. A chart with nothing to show is absent."""
    estimates = [row.estimate for row in result.ranking(estimator)]
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # Only matplotlib's own font lacks it.
        figures = {
            "estimates": _estimates(result, estimates),
            "values": _values(result, [e for e in estimates if e.curves.get("value") and not e.failed]),
            "training": _training(estimates),
            "weights": _weights([e for e in estimates if e.weight_histogram]),
        }
        return {name: _data_uri(figure) for name, figure in figures.items() if figure}


def _estimates(result: Result, estimates: Sequence[Estimate]) -> Figure:
    labels = [_label(estimate, 44) for estimate in estimates]
    left = 0.35 + 0.072 * max(map(len, labels))
    row_height = 0.34 if len(estimates) <= 12 else 0.2
    figure, (axes,) = _grid(1, 1, row_height * len(estimates) + 0.2, left=left, top=0.4)
    for y, estimate in enumerate(estimates):
        kind = status(estimate)
        if not estimate.failed:
            line = "--" if kind == "unsupported" else "-"
            axes.plot([estimate.low, estimate.high], [y, y], line, color=COLOURS[kind], linewidth=1.8)
            axes.plot(estimate.value, y, MARKERS[kind], color=COLOURS[kind], label=f"{kind}, 95% interval")
        if truth := result.rollouts.get(estimate.policy):
            axes.plot(truth.value, y, "|", color="black", markersize=12, markeredgewidth=2, label="rollouts")
    if result.logging_policy:
        axes.axvline(result.logging_policy.value, color="#5b6470", linestyle=":", label="logging policy")
    axes.set_yticks(range(len(estimates)), labels)
    axes.set(ylim=(len(estimates) - 0.4, -0.6), xlabel=quantity(result))
    axes.grid(color="#e8eaed", linewidth=0.6)
    _legend(
        figure,
        {
            str(line.get_label()).replace("unchecked, 95% interval", "unchecked"): line
            for line in axes.lines
            if not str(line.get_label()).startswith("_")
        },
    )
    return figure


def _values(result: Result, estimates: Sequence[Estimate]) -> Figure | None:
    """Each policy's estimate over training, in a panel of its own."""
    if not estimates:
        return None
    columns = len(estimates) if len(estimates) <= 4 else 3 if len(estimates) <= 9 else 5
    figure, panels = _grid(len(estimates), columns, 1.5 if columns <= 4 else 0.9)
    for estimate, axes in zip(estimates, panels, strict=True):
        colour = COLOURS[status(estimate)]
        axes.plot(estimate.curves["step"], estimate.curves["value"], color=colour)
        if truth := result.rollouts.get(estimate.policy):
            axes.axhline(truth.value, color="black", linestyle="--", linewidth=0.9)
        _title(axes, _label(estimate, 150 // columns), colour)
    return figure


def _training(estimates: Sequence[Estimate]) -> Figure | None:
    """The other metrics, with every policy in each panel."""
    metrics = [key for key in METRICS if any(estimate.curves.get(key) for estimate in estimates)]
    if not metrics:
        return None
    figure, panels = _grid(len(metrics), len(metrics), 1.6, top=0.8)
    looks = _looks(estimates)
    for key, axes in zip(metrics, panels, strict=True):
        for estimate, look in zip(estimates, looks, strict=True):
            if estimate.curves.get(key):
                axes.plot(estimate.curves["step"], estimate.curves[key], **look)
        _title(axes, METRICS[key])
    _legend(figure, {look["label"]: Line2D([], [], **look) for look in looks})
    return figure


def _weights(estimates: Sequence[Estimate]) -> Figure | None:
    if not estimates:
        return None
    figure, (axes,) = _grid(1, 1, 2.0, top=0.6)
    looks = _looks(estimates)
    for estimate, look in zip(estimates, looks, strict=True):
        edges, shares = estimate.weight_histogram["edges"], np.array(estimate.weight_histogram["shares"])
        axes.stairs(np.where(shares > 0, shares, math.nan), edges, baseline=None, **look)
    axes.set_xscale("symlog", linthresh=1)
    axes.set(yscale="log", xlabel="Weight w", ylabel="Share of rows")
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    _legend(figure, {look["label"]: Line2D([], [], **look) for look in looks})
    return figure


def _looks(estimates: Sequence[Estimate]) -> list[dict[str, Any]]:
    """A colour per policy while a legend can name them all, and otherwise a colour per verdict."""
    few = len(estimates) <= MOST_IN_LEGEND
    return [
        {
            "label": _label(estimate, 34) if few else status(estimate),
            "color": f"C{i}" if few else COLOURS[status(estimate)],
            "linestyle": "--" if status(estimate) in ("unsupported", "failed") else "-",
            "linewidth": 1.3 if few else 0.7,
        }
        for i, estimate in enumerate(estimates)
    ]


def _label(estimate: Estimate, longest: int) -> str:
    mark = f" ({status(estimate)})" if status(estimate) in ("unsupported", "failed") else ""
    name, half = printable(estimate.policy).replace("\n", " "), (longest - len(mark)) // 2
    # Checkpoints differ at the ends of their names, so the middle goes.
    return (name if len(name) <= 2 * half else f"{name[: half - 1]}…{name[-half:]}") + mark


def _grid(
    count: int, columns: int, height: float, left: float = 0.75, top: float = 0.3
) -> tuple[Figure, list[Axes]]:
    """`count` panels, each `height` inches tall."""
    rows, gap, bottom = math.ceil(count / columns), 0.6, 0.5
    width, total = (
        (WIDTH - left - 0.2 - gap * (columns - 1)) / columns,
        top + rows * (height + gap) - gap + bottom,
    )
    figure = Figure(figsize=(WIDTH, total))
    panels = []
    for row, column in (divmod(i, columns) for i in range(count)):
        x, y = left + column * (width + gap), total - top - height - row * (height + gap)
        panels.append(figure.add_axes((x / WIDTH, y / total, width / WIDTH, height / total)))
    return figure, panels


def _title(axes: Axes, title: str, colour: str = "black") -> None:
    """Name a panel whose x axis counts steps."""
    axes.set_title(title, color=colour, y=1)  # A fixed y spares a slow search for overlaps.
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:.5g}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(3))
        axis.set_label_coords(0, 0)


def _legend(figure: Figure, lines: dict[str, Line2D]) -> None:
    if lines:
        columns = 4 if max(map(len, lines)) > 25 else 6
        figure.legend(lines.values(), lines.keys(), loc="upper center", ncols=columns, borderaxespad=0.1)


def _data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
