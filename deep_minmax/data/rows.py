"""Turning arrays of any type and size into compact rows, a block at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.limits import MAX_FEATURES, check_depth, check_memory
from deep_minmax.data.spaces import Array, Space, width

BLOCK_VALUES = 2**18  # Small enough to stay in the processor's cache.
_MOST_STATES = 2_000  # Integers over a wider range may well be amounts.
_TOLERATED_ROUNDING = 1e-4  # As a share of a feature's standard deviation.


def blocks(rows: Any, values: int = BLOCK_VALUES) -> Iterator[slice]:
    """Slices that cover an array, so that no temporary is as large as the log."""
    size = max(1, values // max(1, math.prod(rows.shape[1:])))
    return (slice(start, min(start + size, rows.shape[0])) for start in range(0, rows.shape[0], size))


def thinned(rows: Array, count: int = 2048) -> Array:
    """At most about `count` evenly spaced rows."""
    return rows[:: -(-len(rows) // count) or 1]


def numeric(values: Any, name: str) -> Any:
    """An array of numbers with one row a step. An array that is still in its file stays there."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        if hasattr(values, "iloc") or not isinstance(getattr(values, "dtype", None), np.dtype):
            values = np.asarray(values)
        if isinstance(values, np.ndarray) and values.dtype == object:
            values = np.array(values.tolist())
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length. Give one row of one size a step.") from error
    if values.dtype.kind not in "biuf" or not values.shape:
        raise InputError(
            f"{name} holds {values.dtype} values of shape {values.shape}. Give numbers, one row a step."
        )
    check_memory(math.prod(values.shape) * values.dtype.itemsize, f"{name}, of shape {values.shape},")
    return values


def storage_type(rows: Array, constants_matter: bool = False) -> type:
    """float32, unless rounding to it would blur a feature that varies little around a large offset.

    A column that is constant in one block may vary between blocks, so for a block `constants_matter`.
    """
    if rows.dtype == np.uint8:
        return np.uint8
    if np.can_cast(rows.dtype, np.float32) or not len(rows):
        return np.float32
    sample = thinned(rows, 256).astype(np.float64)
    with np.errstate(all="ignore"):
        rounding = np.abs(sample.astype(np.float32) - sample).max(axis=0)
        blurred = rounding > _TOLERATED_ROUNDING * sample.std(axis=0)
    if blurred.any() and not constants_matter:
        blurred &= rows.max(axis=0) > rows.min(axis=0)
    return np.float64 if blurred.any() else np.float32


def cast(rows: Array, dtype: Any) -> Array:
    with np.errstate(over="ignore"):  # The check for infinities names the row.
        return np.ascontiguousarray(rows, dtype=dtype)


class GrowingArray:
    """Rows that arrive a block at a time. A bytearray grows in place, so memory never holds two copies."""

    def __init__(self) -> None:
        self._content = bytearray()
        self._dtype = np.dtype(bool)  # Widens to hold whatever is added.
        self._count = 0
        self.row_shape: tuple[int, ...] | None = None

    def add(self, block: Array) -> None:
        if self.row_shape not in (None, block.shape[1:]):
            raise ValueError(f"rows of shape {block.shape[1:]} follow rows of shape {self.row_shape}")
        self.row_shape = block.shape[1:]
        if (dtype := np.result_type(self._dtype, block.dtype)) != self._dtype:
            self._content, self._dtype = bytearray(self.rows().astype(dtype).tobytes()), dtype
        before = len(self._content)
        self._content += cast(block, dtype).reshape(-1).view(np.uint8).data
        self._count += len(block)
        if len(self._content) >> 28 > before >> 28:
            check_memory(len(self._content) / 2, "The rest of the log")

    def rows(self) -> Array:
        return np.frombuffer(self._content, self._dtype).reshape(self._count, *(self.row_shape or ()))


def infer_space(values: Any, name: str, kind: str, depth: int = 0) -> Space:
    """The space of observations that declare none: unbounded, or Discrete for one integer a step."""
    check_depth(depth)
    if isinstance(values, Mapping):
        # Sorted, as Gymnasium sorts a plain dict, so that every format gives one order.
        keys = sorted(values, key=str)
        return spaces.Dict({key: infer_space(values[key], f"{name}/{key}", kind, depth + 1) for key in keys})
    if isinstance(values, tuple):
        return spaces.Tuple([infer_space(part, name, kind, depth + 1) for part in values])
    values = numeric(values, name)
    is_index = len(values.shape) == 1 and values.dtype.kind in "iu"
    if kind == "discrete" or (kind == "auto" and is_index):
        if math.prod(values.shape[1:]) != 1:
            raise InputError(
                f"log.observation_kind=discrete needs one number a step, not {values.shape[1:]}."
            )
        space = discrete_space(values[:])
        if kind == "discrete" or space.n <= _MOST_STATES:
            return space
        if 2 * len(distinct := np.unique(values[:])) < values.shape[0] and len(distinct) <= MAX_FEATURES:
            raise InputError(
                f"{name.capitalize()} are {len(distinct):,} whole numbers, up to {distinct[-1]:,}. Set "
                "log.observation_kind=discrete if they are ids of states, or continuous if they are amounts."
            )
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape[1:] or (1,), np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def discrete_space(values: Array, count: int | None = None) -> spaces.Discrete:
    """The smallest Discrete space that holds 0 and these values, or `count` values from its start."""
    usable = values[np.abs(values) < 2**53]
    start = int(usable.min(initial=0))
    return spaces.Discrete(count or int(usable.max(initial=0)) - start + 1, start=start)


def _leaf_arrays(space: Space, values: Any, name: str, depth: int = 0) -> Iterator[Any]:
    check_depth(depth)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            try:
                part = values[key]
            except (LookupError, TypeError) as error:
                raise InputError(f"{name} has no part {key!r}, which its space has. Add it.") from error
            yield from _leaf_arrays(child, part, f"{name}/{key}", depth + 1)
    else:
        values = numeric(values, name)
        if values.shape[0] and math.prod(values.shape[1:]) != width(space):
            raise InputError(
                f"Each row of {name} has shape {values.shape[1:]}, but the observation space has shape "
                f"{space.shape}. Make them agree."
            )
        yield values


def observation_rows(space: Space, values: Any, name: str, dtype: Any = None) -> Array:
    """Structured or already flat observations as [N, D] rows."""
    if getattr(values, "shape", ())[1:] == (width(space),):
        parts = [numeric(values, name)]
    else:
        parts = list(_leaf_arrays(space, values, name))
    lengths = {part.shape[0] for part in parts}
    if len(lengths) != 1:
        raise InputError(f"The parts of {name} have {sorted(lengths)} rows. Give each one row a step.")
    shape = (lengths.pop(), width(space))
    if len(parts) == 1 and isinstance(parts[0], np.ndarray):
        flat = parts[0].reshape(shape)
        return cast(flat, dtype or storage_type(flat))
    check_memory(math.prod(shape) * max(part.dtype.itemsize for part in parts), name)
    grown = GrowingArray()
    for block in blocks(np.broadcast_to(0, shape)):
        piece = np.concatenate([part[block].reshape(block.stop - block.start, -1) for part in parts], axis=1)
        grown.add(cast(piece, dtype or storage_type(piece, constants_matter=True)))
    rows = grown.rows().reshape(shape)
    return cast(rows, dtype or storage_type(rows))
