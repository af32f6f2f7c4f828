"""CSV files. pandas parses them, once it is told what it can't find: the header's row and the marks."""

import codecs
import csv
import gzip
import re
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.limits import reading
from deep_minmax.data.names import VECTORS, assign_roles
from deep_minmax.data.options import LogOptions
from deep_minmax.data.request import Request
from deep_minmax.data.steps import Steps
from deep_minmax.data.tables import read_table
from deep_minmax.data.transitions import Origin

_HEADER_WITHIN = 50  # Rows.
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
        separator, above, (names, *rows) = _header(lines, options)
        roles = assign_roles(names, options, spread=True)
        used = {name for role in (*VECTORS, "reward", "probability") for name in roles.get(role, ())}
        cells = [cell for row in rows for name, cell in zip(names, row, strict=False) if name in used]
        options = replace(options, decimal=options.decimal or _decimal(cells, separator, options))
        columns = _columns(file, names, roles, separator, above + 1, options)
    return read_table(columns, replace(request, options=options), Origin(str(path), "csv"))


def _columns(
    file: Any, names: list[str], roles: dict[str, list[str]], separator: str, skip: int, options: LogOptions
) -> dict[str, pd.Series]:
    """Indexed by row, as a spreadsheet numbers them."""

    def parsed(**more: Any) -> pd.DataFrame:
        file.seek(0)
        return pd.read_csv(
            file,
            sep=r"\s+" if separator == " " else separator,
            decimal=options.decimal,
            thousands=options.thousands,
            skiprows=skip,
            index_col=False,
            skipinitialspace=separator != "\t",
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=_MISSING,
            dtype_backend="numpy_nullable",  # An empty row leaves whole numbers whole.
            **more,
        )

    too_long = (
        f"has more cells than the header's {len(names)}. If numbers or lists contain {separator!r}, "
        "put them in quotes, or save the file with another separator."
    )
    numbers = range(len(names) + 1)  # The spare column shows long rows.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            frame = parsed(names=numbers, dtype={names.index(name): str for name in roles.get("episode", ())})
            # pandas picks a column's type for each block of rows, and so may mix numbers with text.
            if mixed := [i for i in numbers if "mixed" in pd.api.types.infer_dtype(frame[i])]:
                frame[mixed] = parsed(names=numbers, dtype=dict.fromkeys(mixed, str))[mixed]
    except pd.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise InputError(f"Row {int(line[1]):,} {too_long}") from error
        raise
    frame.index += skip + 1
    if (row := frame.pop(len(names)).first_valid_index()) is not None:
        raise InputError(f"Row {row:,} {too_long}")
    reward = roles["reward"][0]
    if (rewards := frame[names.index(reward)]).dtype.kind == "O":
        frame = frame[~rewards.isin([reward])]  # Files that were joined end to end repeat their header.
    return {name: _trimmed(frame.pop(i)) for i, name in enumerate(names)}


def _trimmed(column: pd.Series) -> pd.Series:
    if not isinstance(column.dtype, pd.StringDtype):
        return column
    codes, texts = pd.factorize(column)
    places, trimmed = pd.factorize(
        pd.Index(texts, str).str.normalize("NFC").str.replace("\xa0", " ").str.strip()
    )
    labels = pd.Categorical.from_codes(places, trimmed).take(codes, allow_fill=True)
    return pd.Series(labels.remove_categories([""] if "" in trimmed else []), column.index)


def _header(lines: list[str], options: LogOptions) -> tuple[str, int, list[list[str]]]:
    """The separator, the number of rows above the header, and the rows from the header on."""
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
                assign_roles(rows[0], options, spread=True)
                return separator, above, rows
            except InputError as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    raise InputError(
        f"The file is empty, or none of its first {_HEADER_WITHIN} rows names three columns. It needs a "
        "header with observations, actions and rewards. If it has one, give log.separator."
    )


def _decimal(cells: list[str], separator: str, options: LogOptions) -> str:
    """The decimal mark, from numbers that can be read only one way. 1,234 can be read two ways."""
    if options.thousands in (",", "."):
        return "," if options.thousands == "." else "."
    marked = [cell for cell in cells if _WITH_MARK.fullmatch(cell)]
    for cell in marked:
        if not _THOUSANDS.fullmatch(cell):
            return max(".,", key=cell.rfind)
    for cell in marked:
        if "," in cell or separator == ";":
            mark = "," if "," in cell else "."
            raise InputError(
                f"It isn't clear whether {cell!r} is a fraction or a whole number. "
                f"Set log.decimal='{mark}' for a fraction, or log.thousands='{mark}'."
            )
    return "."
