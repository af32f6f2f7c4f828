""".npz archives: named arrays, or transitions that were saved."""

import math
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from deep_minmax.core.errors import InputError
from deep_minmax.data import saved
from deep_minmax.data.arrays import read_arrays
from deep_minmax.data.limits import check_memory, reading
from deep_minmax.data.request import Request
from deep_minmax.data.spaces import Array
from deep_minmax.data.steps import Steps
from deep_minmax.data.table import with_tuples
from deep_minmax.data.transitions import Origin, Transitions


class _StoredArray:
    """An array in an .npz, read a slice at a time. Its header is checked before anything is allocated."""

    def __init__(self, file: IO[bytes]) -> None:
        version = np.lib.format.read_magic(file)
        read = (
            np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read(file)
        self.is_pickled = self.dtype.hasobject
        self._file, self._start = file, file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self.is_pickled:
            raise InputError("The .npz holds pickled objects, which could run code. Save arrays of numbers.")
        if not self._by_column:
            start, stop, _ = rows.indices(self.shape[0])
            return self._read(start, stop, "C")
        if self._whole is None:
            self._whole = self._read(0, self.shape[0], "F")
        return self._whole[rows]

    def _read(self, start: int, stop: int, order: Any) -> Array:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        check_memory((stop - start) * row_bytes, f"An array of shape {self.shape}")
        self._file.seek(self._start + start * row_bytes)
        content = bytearray(self._file.read((stop - start) * row_bytes))
        return np.frombuffer(content, self.dtype).reshape((stop - start, *self.shape[1:]), order=order)


def read_npz(path: Path, request: Request) -> Steps | Transitions:
    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive, ExitStack() as files:
        arrays = {
            name.removesuffix(".npy"): _StoredArray(files.enter_context(archive.open(name)))
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        if saved.HEADER in arrays:
            fields = saved.read_fields(arrays)
            request.check(fields["observation_space"])
            return Transitions(origin=Origin(**with_tuples(fields.pop("origin"))), **fields)
        return read_arrays(arrays, request, Origin(str(path), "npz"))
