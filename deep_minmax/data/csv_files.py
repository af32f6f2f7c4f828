"""CSV files. pandas parses them, once it is told what it can't find: the header's row and the marks."""

import codecs
import csv
import gzip
import re
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from deep_minmax.core.errors import InputError
from deep_minmax.data.limits import reading
from deep_minmax.data.names import VECTORS, Roles, assign_roles
from deep_minmax.data.options import LogOptions
from deep_minmax.data.parquet import arrow_columns
from deep_minmax.data.request import Request
from deep_minmax.data.steps import Steps
from deep_minmax.data.tables import read_table
from deep_minmax.data.transitions import Origin

_HEADER_WITHIN = 50  # Rows.
_BLOCK_CELLS = 2**20
_NUMBERS = {pa.int64(), pa.float64()}
_MAX_LINE = 2**24  # Characters.
# pandas' own list has "None" too, which is an ordinary label for a treatment.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "NaT"]
_WITH_MARK = re.compile(r"[-+−]?([\d\s',]*\.|[\d\s'.]*,)\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


def read_csv(path: Path, request: Request) -> Steps:
    options = request.options
    try:
        codecs.lookup(options.encoding)
    except LookupError as error:
        raise InputError(f"log.encoding is {options.encoding!r}. Use one such as utf-8 or utf-16.") from error
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    # Bytes of another encoding matter only in labels, where the escapes are refused.
    with (
        reading(path, "CSV"),
        opener(path, "rt", encoding=options.encoding, errors="backslashreplace") as file,
    ):
        lines = list(islice(iter(lambda: file.readline(_MAX_LINE), ""), 500))
        separator, above, roles, (names, *rows) = _header(lines, options)
        used = {name for role in (*VECTORS, "reward", "probability") for name in roles.get(role, ())}
        cells = [cell for row in rows for name, cell in zip(names, row, strict=False) if name in used]
        options = replace(options, decimal=options.decimal or _decimal(cells, separator, options))
        columns = _columns(file, names, roles, separator, above + 1, options)
    return read_table(columns, roles, replace(request, options=options), Origin(str(path), "csv"))


def _columns(
    file: Any, names: list[str], roles: Roles, separator: str, skip: int, options: LogOptions
) -> dict[str, pd.Series]:
    """Indexed by row, as a spreadsheet numbers them."""

    def blocks(as_text: set[int]) -> list[pa.Table]:
        """Arrow holds text in far less memory than pandas' parser leaves it in."""
        file.seek(0)
        frames = pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            decimal=options.decimal,
            thousands=options.thousands,
            skiprows=skip,
            names=range(len(names) + 1),  # The spare column shows long rows.
            index_col=False,
            dtype=dict.fromkeys(as_text, "string[pyarrow]"),
            dtype_backend="pyarrow",  # An empty row leaves whole numbers whole.
            skipinitialspace=separator != "\t",
            skip_blank_lines=False,  # So that rows are numbered as a spreadsheet does.
            keep_default_na=False,
            na_values=_MISSING,
            low_memory=False,
            chunksize=max(16, _BLOCK_CELLS // len(names)),
        )
        return [pa.table({str(i): _cells(frame[i]) for i in frame}) for frame in frames]

    too_long = (
        f"has more cells than the header's {len(names)}. If numbers or lists contain {separator!r}, "
        "put them in quotes, or save the file with another separator."
    )
    ids = {names.index(name) for name in roles.get("episode", ())}
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.ParserWarning):
            parts = blocks(ids)
            # pandas picks a column's type for each block, so digits in one may be text in another.
            types = [
                set(each) - {pa.null()} for each in zip(*(part.schema.types for part in parts), strict=True)
            ]
            if mixed := {i for i, each in enumerate(types) if len(each) > 1 and each != _NUMBERS}:
                parts.clear()
                parts = blocks(ids | mixed)
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise InputError(f"Row {int(line[1]):,} {too_long}") from error
        raise
    *columns, spare = arrow_columns(parts, first_row=skip + 1)[1].values()
    if (row := spare.first_valid_index()) is not None:
        raise InputError(f"Row {row:,} {too_long}")
    reward = columns[names.index(roles["reward"][0])]
    if reward.dtype.kind == "O":  # Files that were joined end to end repeat their header.
        columns = [column[~reward.isin(roles["reward"])] for column in columns]
    return dict(zip(names, columns, strict=True))


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype.kind not in "biuf" and column.notna().any():
        column = column.astype("string[pyarrow]").str.replace("\xa0", " ").str.strip()
        if not pc.all(pc.string_is_ascii(pa.array(column))).as_py():
            column = column.str.normalize("NFC")
        column = column.mask(column == "")
    return pa.array(column) if column.notna().any() else pa.nulls(len(column))


def _header(lines: list[str], options: LogOptions) -> tuple[str, int, Roles, list[list[str]]]:
    """The separator, the number of rows above the header, its roles, and the rows from it on."""
    if any("\0" in line for line in lines):
        raise InputError(
            f"The file isn't {options.encoding} text. Save it as CSV UTF-8, or name its encoding, "
            "as in log.encoding=utf-16."
        )
    refusals = []
    # A title has many words between spaces, so spaces come last. NumPy's savetxt writes "# obs_0 ...".
    for separators in [options.separator] if options.separator else [",;\t|", " "]:
        candidates = []
        for separator in separators:
            text = [line.strip(" ").removeprefix("# " * (separator == " ")) for line in lines]
            cells = csv.reader(text, delimiter=separator, skipinitialspace=separator != "\t")
            rows = [[cell.strip() for cell in row] for row in cells]
            candidates += [
                (-sum(cell[:1].isalpha() for cell in row), above, separator, rows[above:])
                for above, row in enumerate(rows[:_HEADER_WITHIN])
                if sum(map(bool, row)) >= 3
            ]
        for _, above, separator, rows in sorted(candidates)[:5]:  # The rows with the most words.
            try:
                return separator, above, assign_roles(rows[0], options, spread=True), rows
            except InputError as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    raise InputError(
        f"The file is empty, or none of its first {_HEADER_WITHIN} rows names three columns. It needs a "
        "header with observations, actions and rewards. If it has one, give log.separator."
    )


def _decimal(cells: list[str], separator: str, options: LogOptions) -> Literal[".", ","]:
    """The decimal mark, from numbers that can be read only one way. 1,234 can be read two ways."""
    if options.thousands in (",", "."):
        return "," if options.thousands == "." else "."
    marked = [cell for cell in cells if _WITH_MARK.fullmatch(cell)]
    for cell in marked:
        if not _THOUSANDS.fullmatch(cell):
            return "," if cell.rfind(",") > cell.rfind(".") else "."
    for cell in marked:
        if "," in cell or separator == ";":
            mark = "," if "," in cell else "."
            raise InputError(
                f"It isn't clear whether {cell!r} is a fraction or a whole number. "
                f"Set log.decimal='{mark}' for a fraction, or log.thousands='{mark}'."
            )
    return "."
