"""Parquet files, and Arrow's tables as the columns that `read_table` takes."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from deep_minmax.data.limits import check_depth, check_memory, reading
from deep_minmax.data.names import assign_roles, natural
from deep_minmax.data.request import Request
from deep_minmax.data.steps import Steps
from deep_minmax.data.tables import read_table
from deep_minmax.data.transitions import Origin


def read_parquet(path: Path, request: Request) -> Steps:
    """One file, or a folder of them in the order of their names."""
    paths = sorted(path.glob("*.parquet"), key=lambda part: natural(part.name)) if path.is_dir() else [path]
    with reading(path, "Parquet"):
        names, columns = arrow_columns([_read_file(each) for each in paths])
        roles = assign_roles(names, request.options, spread=True)
        return read_table(columns, roles, request, Origin(str(path), "parquet"))


def _read_file(path: Path) -> pa.Table:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**16, page_checksum_verification=True) as file:
        rows = file.metadata.num_rows
        check_memory(8 * rows * file.metadata.num_columns, f"The {rows:,} rows of {path}")
        return file.read(use_threads=False)


def arrow_columns(parts: list[pa.Table], first_row: int = 1) -> tuple[list[str], dict[str, pd.Series]]:
    """The names, which may repeat, and the columns of these tables end to end.

    A struct `obs` becomes `obs.x`, `obs.y`. The list is emptied, to free memory.
    """
    table, depth = pa.concat_tables(parts, promote_options="permissive"), 0
    parts.clear()
    while any(map(pa.types.is_struct, table.schema.types)):
        check_depth(depth := depth + 1)
        table = table.flatten()
    index, columns = pd.RangeIndex(first_row, first_row + len(table)), []
    for cells in table.columns:
        # Numbers stay in Arrow, uncopied, unless they hold a NaN, which Arrow doesn't take for a blank.
        is_number = pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64())
        if is_number and not pc.any(pc.is_nan(cells)).as_py():
            columns.append(pd.Series(pd.arrays.ArrowExtensionArray(cells), index))
        elif pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            columns.append(pd.Series(pd.arrays.ArrowStringArray(cells), index))
        else:
            columns.append(cells.to_pandas().set_axis(index))
    pa.default_memory_pool().release_unused()
    return table.column_names, dict(zip(table.column_names, columns, strict=True))
