"""The episodes in groups, by what one column holds at their start."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from deep_minmax.assessment.variables import as_numbers, plain_number, roundest, shown_like
from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions

MOST_GROUPS = 8  # More numbers are binned, and the rarest of more labels are pooled.
BINS = 4
_ROUNDING = 0.02  # A bin's edge may move by this share of the episodes, to be a rounder number.


def subgroups(data: Transitions, by: str) -> dict[str, Array]:
    """Each group's label, and its mask [n_episodes]. An episode whose start wasn't logged is in none."""
    cells, episodes, groups = _at_starts(data, by), data.episode[data.step == 0], {}
    is_binned = cells.dtype.kind in "iufmM" and cells.nunique() > MOST_GROUPS
    for label, inside in [*(_bins if is_binned else _labels)(cells), ("(missing)", np.asarray(cells.isna()))]:
        if inside.any():
            while label in groups:
                label += " "
            groups[label] = np.bincount(episodes[inside], minlength=data.n_episodes) > 0
    return groups


def _at_starts(data: Transitions, by: str) -> pd.Series:
    offered = [*data.frame(data.obs[:1]), *data.extra]
    if by not in offered:
        raise InputError(f"by is {by!r}, which is no column of the log. Choose from {listed(offered)}.")
    is_observed = by in offered[: len(offered) - len(data.extra)]
    cells = np.asarray(data.frame(data.starts)[by]) if is_observed else data.extra[by][data.step == 0]
    if cells.ndim > 1 or (len(cells) and np.ndim(cells[0])):
        raise InputError(f"by is {by!r}, which holds vectors. Choose a column of labels, numbers or times.")
    return pd.Series(cells).infer_objects()


def _labels(cells: pd.Series) -> Iterator[tuple[str, Array]]:
    counts = cells.value_counts()
    kept = sorted(counts.index, key=lambda label: (-counts[label], str(label)))
    kept = kept if len(kept) <= MOST_GROUPS else kept[: MOST_GROUPS - 1]
    for label in sorted(kept, key=str if cells.dtype == object else None):
        text = plain_number(float(str(cells.dtype.type(label)))) if cells.dtype.kind == "f" else str(label)
        yield text, np.asarray(cells == label)
    yield "(all others)", np.asarray(cells.notna() & ~cells.isin(kept))


def _bins(cells: pd.Series) -> Iterator[tuple[str, Array]]:
    """About the quartiles."""
    numbers, show, edges = as_numbers(cells), shown_like(cells), set()
    finite = numbers[np.isfinite(numbers)]
    for share in np.arange(1, BINS) / BINS:
        low, high = np.quantile(finite, [share - _ROUNDING, share + _ROUNDING], method="lower").tolist()
        edges.add(roundest(low, high) if low < high else low)
    for low, high in pairwise([-np.inf, *sorted(edges), np.inf]):
        ends = [f"over {show(low)}"] if low > -np.inf else []
        ends += [f"up to {show(high)}"] if high < np.inf else []
        yield ", ".join(ends), ((numbers > low) | (low == -np.inf)) & (numbers <= high)
