"""Refusing shapes and values that no reading of a log could use."""

import math

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data.rows import blocks
from deep_minmax.data.spaces import Array, Space, categories
from deep_minmax.data.steps import FLAGS, PER_ROW, Steps, counted, empty_log


def check_shapes(steps: Steps) -> None:
    """Leave one value a row in each of the reward and the flags. Every stage relies on this."""
    count = len(steps)
    if count == 0:
        raise empty_log(steps.origin)
    labels = {"obs": "observation", "next_obs": "next observation", "last": "episode"}
    for name in PER_ROW:
        if (values := getattr(steps, name)) is None:
            continue
        label = labels.get(name, name)
        if len(values) != count:
            raise InputError(
                f"The log has {count:,} rewards but {len(values):,} rows of {label!r}. Give one a step."
            )
        if name in ("reward", *FLAGS, "first", "step"):
            if values.size != count:
                raise InputError(f"{label!r} has shape {values.shape}. Give one number a step.")
            setattr(steps, name, values.reshape(count))
    if not steps.action.size:
        raise InputError("The actions hold no values. Log at least one number a step.")


def refuse(steps: Steps, name: str, values: Array, bad: Array, fix: str, rows: Array | None = None) -> None:
    """Name the first of the `bad` rows, if there is one. `rows` says where `values` belong in the log."""
    if bad.any():
        first = int(bad.argmax())
        row = np.ravel(values[first])
        column = np.isfinite(row).argmin()
        shown = row[column] if len(row) == 1 or not np.isfinite(row[column]) else row.tolist()[:20]
        more = f" and {counted(bad.sum() - 1, 'other step')}" if bad.sum() > 1 else ""
        place = steps.place(first if rows is None else int(rows[first]))
        if len(row) > 1 and not np.isfinite(row[column]):
            place += f", element {column}"
        raise InputError(f"The log's {name} hold {str(shown).replace('nan', 'NaN')} at {place}{more}. {fix}")


def unusable(values: Array, space: Space | None = None) -> Array:
    """[N] bool: rows with a value that isn't finite, or isn't one of its Discrete space's."""
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    bad = np.zeros(len(values), bool)
    if values.dtype.kind == "f":
        for block in blocks(values):
            if not (finite := np.isfinite(values[block])).all():
                bad[block] = ~finite.all(axis=1)
    for column, start, count in categories(space) if space is not None else ():
        value = values[:, column]
        bad |= (value < start) | (value >= start + count) | (value != np.floor(value))
    return bad


def fix_for(space: Space | None = None) -> str:
    if space is not None and any(categories(space)):
        return f"Each must be finite and in the space {space}: correct it, or remove the episode."
    return "Each must be finite, and within float32's range: correct it, or remove the episode."


def check_values(steps: Steps) -> None:
    """Check what the ends of episodes are read from, and leave the flags as booleans."""
    for name in FLAGS:
        flag = getattr(steps, name)
        if flag is not None and flag.dtype != bool:
            refuse(steps, f"{name} flags", flag, (flag != 0) & (flag != 1), "Use 0 and 1, or False and True.")
            setattr(steps, name, flag == 1)
    space = steps.observation_space
    gaps = " For missing measurements, give a table with a column for each." * (steps.table is None)
    refuse(steps, "observations", steps.obs, unusable(steps.obs, space), fix_for(space) + gaps)
