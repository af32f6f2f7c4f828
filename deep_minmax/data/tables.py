"""Tables with one row a step, whatever they came from: named columns of numbers, text, times and gaps."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data import columns as observed
from deep_minmax.data.cells import Cells
from deep_minmax.data.extra import stored
from deep_minmax.data.names import Roles, assign_roles, listed, plain
from deep_minmax.data.request import Request
from deep_minmax.data.rows import cast
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import FLAGS, Steps, empty_log, steps_from
from deep_minmax.data.table import Table
from deep_minmax.data.times import naive
from deep_minmax.data.transitions import Origin


def read_dataframe(frame: pd.DataFrame, request: Request, origin: Origin | None = None) -> Steps:
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    names = ["_".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    roles = assign_roles(names, request.options, spread=True)
    index = pd.RangeIndex(1, len(frame) + 1)
    columns = {name: frame.iloc[:, i].set_axis(index) for i, name in enumerate(names)}
    return read_table(columns, roles, request, origin or Origin("dataframe", "dataframe"))


def read_table(columns: dict[str, pd.Series], roles: Roles, request: Request, origin: Origin) -> Steps:
    """Columns, indexed by the row numbers to show in messages. The dict is emptied, to free memory."""
    options = request.options
    _align_next(roles)
    used = {name for names in roles.values() for name in names}
    # A footnote has text in the first column, which is often the id's.
    filled = np.any([columns[name].notna() for name in used - set(roles.get("episode", ()))], axis=0)
    if not filled.any():
        raise empty_log(origin)
    for name in columns:
        columns[name] = (columns[name] if filled.all() else columns[name][filled]).rename(name)
    cells = Cells(options.decimal or ".", options.thousands, options.date_order)

    fields: dict[str, Any] = {
        role: _side_by_side([cells.numbers(columns[name]) for name in names])
        for role in ("reward", *FLAGS, "first", "probability", "log_probability")
        if (names := roles.get(role))
    }
    if "episode" in roles:
        fields["episode"] = _ids([columns[name] for name in roles["episode"]])
    if "step" in roles:
        fields["step"] = _steps(columns[roles["step"][0]], cells)
    fields["action"], labels = _actions([columns[name] for name in roles["action"]], cells, request, origin)
    _blank_flags_as_false(fields)
    extra = _extra(columns, roles, fields, cells)
    described, fields["observation"], fields["next_observation"], notes = observed.read(
        columns, roles, cells, options, is_text=origin.format == "csv"
    )
    table = Table(described, action_names=tuple(roles["action"]))
    request = replace(request, observation_space=request.observation_space or table.space())
    steps = steps_from(lambda role: fields.pop(role, None), request, origin)
    steps.table, steps.extra, steps.action_labels = table, extra, labels
    steps.step_name = roles.get("step", ["step"])[0]
    steps.untyped_actions = origin.format == "csv" or bool(steps.without_action().any())
    steps.notes += notes
    if unused := [name for name in extra if name not in used]:
        steps.notes.append(
            f"Columns not used: {listed(unused)}. Give one a role with log.columns.<role>=<name>."
        )
    return steps


def _side_by_side(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.column_stack([part.reshape(len(part), -1) for part in parts])


def _align_next(roles: Roles) -> None:
    """Pair next_obs_x with obs_x, even if the two groups of columns are in different orders."""
    following = roles.get("next_observation", [])
    for prefixed in (0, 1):  # By the whole name, or by what follows its first word.
        current = {plain(name).split("_", prefixed)[-1]: i for i, name in enumerate(roles["observation"])}
        keys = [
            re.sub(r"^(next|new)_?|_next", "", plain(name)).split("_", prefixed)[-1] for name in following
        ]
        if sorted(keys) == sorted(current):
            pairs = sorted(zip(map(current.get, keys), following, strict=True))
            roles["next_observation"] = [name for _, name in pairs]
            return


def _ids(columns: list[pd.Series]) -> pd.Categorical:
    for column in columns:
        if column.hasnans:
            raise InputError(
                f"Row {column.isna().idxmax():,} has no episode id in {column.name!r}. "
                "Fill it in, or delete the row if it isn't a step."
            )
    codes, values = pd.factorize(columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns))
    values = ["/".join(map(str, value)) for value in values] if len(columns) > 1 else values
    # 7, 7.0 and " 7" are one episode.
    text = pd.Index(values).astype(str).str.normalize("NFKC").str.replace(r"\s+", " ", regex=True).str.strip()
    if text.str.fullmatch(r"\d{1,3}([,. ']\d{3})*").all():  # But 1,000 is not episode 1.
        text = text.str.replace(r"\D", "", regex=True)
    places, labels = pd.factorize(text.str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True))
    if (name := labels[places[codes[-1]]]).lower() in ("total", "grand total", "sum", "mean", "average"):
        raise InputError(f"Row {columns[0].index[-1]:,} is a {name!r} row, not a step. Delete it.")
    return pd.Categorical.from_codes(places[codes], labels)


def _steps(column: pd.Series, cells: Cells) -> Array:
    kind = cells.kind(column)
    if kind == "time":
        return naive(cells.times(column, order_only=True))
    return (
        np.asarray(column) if kind == "duration" else cells.numbers(column, " A step is a number or a date.")
    )


def _actions(
    columns: list[pd.Series], cells: Cells, request: Request, origin: Origin
) -> tuple[Array, dict[int, Any]]:
    """The actions as numbers, and the label of each where the log wrote something else."""
    column, options = columns[0], request.options
    if len(columns) == 1 and options.no_action is not None and column.dtype.kind == "O":
        column = column.mask(column.astype(str) == str(options.no_action))
    is_vector = len(columns) > 1 or cells.kind(column) == "vector"
    labelled = (
        None if is_vector else observed.labelled_actions(column, cells, options, origin.format == "csv")
    )
    if labelled is None:
        parts = map(cells.numbers, [column, *columns[1:]])
        return _side_by_side(
            [cast(each, np.float32) if each.dtype == np.float64 else each for each in parts]
        ), {}
    codes = labelled.numbers(column)[:, 0]
    pairs = zip(labelled.codes or range(len(labelled.labels)), labelled.labels, strict=True)
    labels = {int(code): label for code, label in pairs if code % 1 == 0}
    return codes.astype(np.float32 if (codes % 1).any() else np.int64), labels


def _blank_flags_as_false(fields: dict[str, Any]) -> None:
    """People often mark only the rows that end an episode."""
    acts = ~np.isnan(fields["action"]).reshape(len(fields["action"]), -1).all(axis=1)
    for role in (*FLAGS, "first"):
        if role in fields and fields[role].ndim == 1 and (fields[role][acts] != 0).all():
            fields[role] = np.nan_to_num(fields[role])


def _extra(
    columns: Mapping[str, pd.Series], roles: Roles, fields: dict[str, Any], cells: Cells
) -> dict[str, Any]:
    """The columns with no role, and the ids and steps, by which people know their rows."""
    used = {name for role, names in roles.items() for name in names if role not in ("episode", "step")}
    extra: dict[str, Any] = {}
    for name, column in columns.items():
        if name in used or re.fullmatch(r"(unnamed_\d+|index(_level_\d+)?)?", plain(name)):
            continue
        is_id = name in roles.get("episode", ())
        values = fields["step"] if name in roles.get("step", ()) else cells.plain(column, is_id)
        extra |= stored(name, values)
    return extra
