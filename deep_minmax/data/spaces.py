"""Observations as flat rows, and back in the structure that policies expect.

A row holds the leaves' raw values in the space's order. A Discrete leaf is one column.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

Space = spaces.Space[Any]
Array = NDArray[Any]


def leaves(space: Space) -> Iterator[Space]:
    """The spaces inside Dicts and Tuples, in order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for child in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaves(child)
    else:
        yield space


def width(space: Space) -> int:
    """The number of columns in a flat row."""
    return sum(math.prod(leaf.shape or ()) for leaf in leaves(space))


def categories(space: Space) -> Iterator[tuple[int, int, int]]:
    """Each column that holds a category, with its first value and its number of values."""
    column = 0
    for leaf in leaves(space):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
            for i, (start, count) in enumerate(zip(np.ravel(leaf.start), np.ravel(counts), strict=True)):
                yield column + i, int(start), int(count)
        column += width(leaf)


def flatten(space: Space, batch: Any) -> Array:
    """A batch of structured observations as rows. [B, ...] leaves -> [B, D]."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([flatten(child, batch[key]) for key, child in space.items()], axis=1)
    if isinstance(space, spaces.Tuple):
        return np.concatenate([flatten(child, batch[i]) for i, child in enumerate(space)], axis=1)
    return np.asarray(batch).reshape(len(batch), width(space))


def unflatten(space: Space, rows: torch.Tensor, dtype: torch.dtype = torch.float32) -> Any:
    """Rows as a policy gets them: a tensor, or a dict or tuple of tensors.

    Boxes come as `dtype`, in their raw units. Discrete leaves come as int64.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = list(space.values() if isinstance(space, spaces.Dict) else space)
        columns = rows.split([width(child) for child in children], dim=1)
        parts = [unflatten(child, part, dtype) for child, part in zip(children, columns, strict=True)]
        return dict(zip(space.keys(), parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)
    is_categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return rows.reshape(len(rows), *(space.shape or ())).to(torch.int64 if is_categorical else dtype)


def described_space(space: Space) -> dict[str, Any]:
    """A space as JSON can hold it."""
    if isinstance(space, spaces.Dict):
        return {"keys": list(space.keys()), "parts": [described_space(part) for part in space.values()]}
    if isinstance(space, spaces.Tuple):
        return {"parts": [described_space(part) for part in space]}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"bits": np.asarray(space.n).tolist()}
    assert isinstance(space, spaces.Box)
    # An image's bounds are the same for every pixel.
    low, high = (end.flat[0] if (end == end.flat[0]).all() else end for end in (space.low, space.high))
    return {"low": low.tolist(), "high": high.tolist(), "shape": list(space.shape), "dtype": str(space.dtype)}


def space_from_described(described: dict[str, Any]) -> Any:
    if "parts" in described:
        parts = [space_from_described(part) for part in described["parts"]]
        keys = described.get("keys")
        return spaces.Tuple(parts) if keys is None else spaces.Dict(list(zip(keys, parts, strict=True)))
    if "n" in described:
        return spaces.Discrete(described["n"], start=described["start"])
    if "nvec" in described:
        return spaces.MultiDiscrete(described["nvec"], start=described["start"])
    if "bits" in described:
        return spaces.MultiBinary(described["bits"])
    dtype = described.get("dtype", "float32")
    low, high = (np.full(described["shape"], described[end], dtype) for end in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype)
