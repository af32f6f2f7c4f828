"""A table's cells as numbers: plain ones, flags in words, and whole vectors in one cell."""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Array

# Spreadsheets save flags in the user's language.
_WORDS = dict.fromkeys(
    ["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"], "1"
) | dict.fromkeys(["false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"], "0")
_BLANK = ("", "nan", "none", "null", "na", "n/a")
# Not (0.5), which is how accountants write -0.5.
_VECTOR = re.compile(r"\[|array\(|tensor\(|np\.|\(.*(, |,\)|,.*,)")
# What Python, NumPy and PyTorch print around the numbers of a list.
_WRAPPING = re.compile(r"(?:np\.\w+|array|tensor)\(|dtype=[\w.]+|[][(),;]")


@dataclass(frozen=True)
class Cells:
    """Reads columns whose index is the row number that the user sees."""

    decimal: str = "."
    thousands: str | None = None

    def numbers(self, column: Any) -> Array:
        """[N], or [N, ...] where each cell holds a vector. NaN where a cell is blank."""
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return np.asarray(column)
        if pd.api.types.is_numeric_dtype(column):  # pandas' nullable types.
            filled = not column.isna().any()
            return np.asarray(
                column.to_numpy(column.dtype.numpy_dtype) if filled else column.astype("float64")
            )
        present = column.dropna()
        if len(present) and isinstance(present.iloc[0], list | tuple | np.ndarray):
            values = self._stack(present, present.tolist())
        else:
            text = present.astype(str).str.normalize("NFKC").str.strip().str.replace("−", "-")
            present = text = text[~text.str.lower().isin(_BLANK)]
            if len(text) and _VECTOR.match(text.iloc[0]):
                values = self._stack(text, [_WRAPPING.sub(" ", cell).split() for cell in text], np.float64)
            else:
                values = self._scalars(text)
        if len(present) == len(column):
            return values
        whole = np.full((len(column), *values.shape[1:]), np.nan)
        whole[column.index.isin(present.index)] = values
        return whole

    def _scalars(self, text: Any) -> Array:
        plain = text.str.lower().replace(_WORDS)
        if self.thousands:
            plain = plain.str.replace(self.thousands, "", regex=False)
        # Digits in groups are safe to join unless the number is like 1,234, which may be a fraction.
        mark, other = (r"\.", ",") if self.decimal == "." else (",", r"\.")
        groups = rf"([ ']\d{{3}})+({mark}\d*)?|({other}\d{{3}})+({mark}\d*|{other}\d{{3}})"
        grouped = plain.str.fullmatch(rf"[-+]?\d{{1,3}}({groups})")
        plain = plain.mask(grouped, plain.str.replace(f"[ ']|{other}", "", regex=True))
        if self.decimal == ",":
            plain = plain.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
        values = pd.to_numeric(plain, errors="coerce")
        if values.isna().any():
            self._refuse(text, int(values.isna().argmax()), "isn't a number")
        return np.asarray(values)

    def _stack(self, column: Any, vectors: list[Any], dtype: Any = None) -> Array:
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

    def _refuse(self, column: Any, position: int, fault: str) -> NoReturn:
        cell = str(column.iloc[position])
        fix = "Correct it, or delete the row if it isn't a step."
        if re.fullmatch(r"[-+]?\d[\d.,'\s]*", cell):
            fix = f"The decimal mark was taken to be {self.decimal!r}: set log.decimal and log.thousands."
        elif "..." in cell:
            fix = "NumPy shortened it when printing: save one column for each value."
        raise InputError(
            f"Row {column.index[position]:,}, column {column.name!r}: {cell[:80]!r} {fault}. {fix}"
        )
