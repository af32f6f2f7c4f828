"""Where a CSV file's header is, what separates its cells, and how it writes numbers."""

import csv
import re
from dataclasses import dataclass

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import VECTORS, assign_roles
from deep_minmax.data.options import LogOptions

_HEADER_WITHIN = 50  # Rows.
_WITH_MARK = re.compile(r"[-+−]?([\d\s',]*\.|[\d\s'.]*,)\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Layout:
    separator: str
    header_row: int  # From 1, as a spreadsheet numbers it.
    names: list[str]
    decimal: str


def find_layout(lines: list[str], options: LogOptions) -> Layout:
    """The layout of a file that begins with these lines."""
    if any("\0" in line for line in lines):
        raise InputError(
            f"The file isn't {options.encoding} text. Save it as CSV UTF-8, or name its encoding, "
            "as in log.encoding=utf-16."
        )
    tables = {
        separator: [
            [cell.strip() for cell in row]
            for row in csv.reader(
                [line.strip(" ") for line in lines], delimiter=separator, skipinitialspace=separator != "\t"
            )
        ]
        for separator in options.separator or ",;\t| "
    }
    # The header is the row with the most words in separate cells. A title has many too, if spaces separate.
    candidates = sorted(
        (separator == " " and len(tables) > 1, -sum(cell[:1].isalpha() for cell in row), index, separator)
        for separator, rows in tables.items()
        for index, row in enumerate(rows[:_HEADER_WITHIN])
        if sum(map(bool, row)) >= 3
    )
    refusals = []
    for _, _, index, separator in [c for c in candidates if not c[0]][:5] + [c for c in candidates if c[0]][
        :5
    ]:
        names = tables[separator][index]
        if separator == " ":
            names = [name for name in names if name not in ("", "#")]  # NumPy's savetxt writes "# obs_0 ...".
        try:
            roles = assign_roles(names, options, spread=True)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        used = {name for role in (*VECTORS, "reward", "probability") for name in roles.get(role, ())}
        cells = [
            cell
            for row in tables[separator][index + 1 :]
            for name, cell in zip(names, row, strict=False)
            if name in used
        ]
        return Layout(separator, index + 1, names, options.decimal or _decimal(cells, separator, options))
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
