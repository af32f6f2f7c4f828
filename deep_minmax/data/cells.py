"""What a table's column holds, where pandas left it as text or objects: numbers, lists, times or labels."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array
from deep_minmax.data.times import readings

# Spreadsheets save flags in the user's language.
_WORDS = dict.fromkeys(
    ["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"], "1"
) | dict.fromkeys(["false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"], "0")
_BLANK = ("", "nan", "none", "null", "na", "n/a")
# Not (0.5), which is how accountants write -0.5, nor a range such as (20, 30] or [60-70).
_VECTOR = re.compile(r"(?!\([^(]*\]$|\[[^(]*\)$)(\[|array\(|tensor\(|np\.|\(.*(, |,\)|,.*,))")
# What Python, NumPy and PyTorch print around the numbers of a list.
_WRAPPING = re.compile(r"(?:np\.\w+|array|tensor)\(|dtype=[\w.]+|[][(),;]")
_NEARLY_A_NUMBER = r"[-+(<>$€£\s]*\d[\d.,'\s]*[-%$€£)]?"
_WITH_UNIT = rf"{_NEARLY_A_NUMBER}\D*"
_FEW_AMOUNTS = 20  # "5 mg" and "10 mg" are labels. Many such are measurements, which labels would blur.


@dataclass(frozen=True)
class Cells:
    """Reads columns whose index is the row number that the user sees."""

    decimal: str = "."
    thousands: str | None = None
    date_order: str = "auto"

    def kind(self, column: pd.Series) -> str:
        """number, vector, time, duration or category. Numbers with a few faulty cells are still numbers."""
        if (kind := {"M": "time", "m": "duration"}.get(column.dtype.kind)) is not None:
            return kind
        if column.dtype.kind in "biuf":
            return "number"
        if _holds_lists(column):
            return "vector"
        sample = column.dropna().iloc[:: 1 + len(column) // 2000]
        text = _texts(sample)[1]
        if readings(text):
            return "time"
        words = text.str.lower().unique()
        if words.isin([*_WORDS, *_BLANK]).all():  # F and N are two labels, though either could mean "no".
            meanings = {_WORDS.get(word) for word in words}
            return "number" if len(meanings - {None}) == len(words) else "category"
        text = text[~text.str.lower().isin(_BLANK)]
        numbers = text.str.fullmatch(_NEARLY_A_NUMBER) | self._scalars(text, {}).notna()
        amounts = numbers | text.str.fullmatch(_WITH_UNIT)
        return "number" if numbers.mean() >= 0.5 or amounts.sum() > _FEW_AMOUNTS else "category"

    def numbers(self, column: pd.Series, fix: str = "") -> Array:
        """[N], or [N, ...] where each cell holds a vector. NaN where a cell is blank."""
        if column.dtype.kind in "biuf":
            exact = getattr(column.dtype, "numpy_dtype", column.dtype)  # pandas' nullable types wrap one.
            blanks = exact.kind != "f" and column.hasnans
            return np.asarray(column.astype("float64" if blanks else exact))
        if _holds_lists(column):
            present = column.dropna()
            values = self._stack(present)
            if len(present) == len(column):
                return values
            whole = np.full((len(column), *values.shape[1:]), np.nan)
            whole[column.notna()] = values
            return whole
        codes, text = _texts(column)
        parsed = self._scalars(text, _WORDS)
        if (faulty := parsed.isna() & ~text.str.lower().isin(_BLANK)).any():
            self._refuse(column, int(np.argmax(codes == faulty.argmax())), "isn't a number", fix)
        return np.asarray(pd.api.extensions.take(parsed.to_numpy(), codes, allow_fill=True))

    def plain(self, column: pd.Series, is_id: bool) -> Any:
        """A column with no role: numbers if every cell is one, and otherwise as it is."""
        if column.dtype.kind in "biuf":
            return self.numbers(column)
        with suppress(InputError, TypeError):
            if not is_id and self.kind(column) in ("number", "vector"):
                is_words = not _holds_lists(column) and _texts(column)[1].str.isalpha().any()
                return column if is_words else self.numbers(column)
        return column

    def times(self, column: pd.Series, order_only: bool = False) -> pd.Series:
        if column.dtype.kind in "Mm":
            return column
        codes, text = _texts(column)
        found = readings(text, self.date_order)
        if not found:
            raise InputError(
                f"The column {column.name!r} holds times such as {text[0]!r}, but not in every row, or not "
                "all written one way. Write them as 2026-03-01 14:30, or correct log.date_order."
            )
        if len(found) > 1 and not (order_only and np.array_equal(found[0].argsort(), found[1].argsort())):
            raise InputError(
                f"In the column {column.name!r}, {text[(found[0] != found[1]).argmax()]!r} can be read two "
                "ways. Set log.date_order=day_first or log.date_order=month_first."
            )
        closest = min(found, key=lambda each: each.max() - each.min())
        return pd.Series(closest.take(codes, fill_value=pd.NaT), column.index, name=column.name)

    def _scalars(self, text: pd.Index, words: dict[str, str]) -> pd.Series:
        plain = pd.Series(text).str.normalize("NFKC").str.replace("−", "-").str.lower().replace(words)
        if self.thousands:
            plain = plain.str.replace(self.thousands, "", regex=False)
        # Digits in groups are safe to join unless the number is like 1,234, which may be a fraction.
        mark, other = (r"\.", ",") if self.decimal == "." else (",", r"\.")
        groups = rf"([ ']\d{{3}})+({mark}\d*)?|({other}\d{{3}})+({mark}\d*|{other}\d{{3}})"
        grouped = plain.str.fullmatch(rf"[-+]?\d{{1,3}}({groups})")
        plain = plain.mask(grouped, plain.str.replace(f"[ ']|{other}", "", regex=True))
        if self.decimal == ",":
            plain = plain.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
        return pd.to_numeric(plain.astype(object), errors="coerce")

    def _stack(self, column: pd.Series) -> Array:
        vectors, dtype = column.tolist(), None
        if isinstance(vectors[0], str):
            vectors, dtype = [_WRAPPING.sub(" ", str(cell)).split() for cell in vectors], np.float64
        try:
            values = np.array(vectors, dtype)
            if values.dtype.kind in "biuf":
                return values
            return np.array([np.stack(vector) for vector in vectors], np.float64)  # Parquet's lists of lists.
        except (ValueError, TypeError):
            for i, vector in enumerate(vectors):
                try:
                    np.array([vectors[0], vector], np.float64)
                except (ValueError, TypeError):
                    self._refuse(column, i, f"isn't a list of {len(vectors[0])} numbers")
            raise

    def _refuse(self, column: pd.Series, position: int, fault: str, more: str = "") -> NoReturn:
        cell = str(column.iloc[position])
        fix = f"Correct it, or delete the row if it isn't a step.{more}"
        if re.fullmatch(r"[-+]?\d[\d.,'\s]*", cell):
            fix = f"The decimal mark was taken to be {self.decimal!r}: set log.decimal and log.thousands."
        elif "..." in cell:
            fix = "NumPy shortened it when printing: save one column for each value."
        raise InputError(
            f"Row {column.index[position]:,}, column {column.name!r}: {cell[:80]!r} {fault}. {fix}"
        )


def _texts(column: pd.Series) -> tuple[Array, pd.Index]:
    """Each cell's index among the distinct texts (-1 for a blank), and those: far fewer to parse."""
    codes, values = pd.factorize(column)
    return codes, pd.Index(values).astype(str).str.strip()


def _holds_lists(column: pd.Series) -> bool:
    cell: Any = column.iloc[int(column.notna().argmax())]
    return isinstance(cell, list | tuple | np.ndarray) or bool(
        isinstance(cell, str) and _VECTOR.match(cell.strip())
    )
