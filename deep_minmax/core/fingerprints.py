"""Short texts that stand for large inputs, and whether two of them stand for the same one.

A hash changes with a number's last bit, which differs between machines and thread counts. So what a
network computes is known by a sketch: a few sums of its numbers, and how far they may move.
"""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SUMS = 32
ROUNDING = 4e-6  # Of the numbers' root mean square: some thirty times the precision of float32.
_SKETCH = "~"


def fingerprint_of(chunks: Iterable[NDArray[Any]]) -> str:
    """A hash of whole numbers, or a sketch of floats to which each one contributes."""
    source, digest = np.random.RandomState(0), hashlib.sha256()  # This generator's stream never changes.
    sums, squares, count = np.zeros(SUMS), 0.0, 0
    for values in chunks:
        if values.dtype.kind != "f":
            digest.update(np.ascontiguousarray(values).data)
            continue
        uniform = source.random_sample(values.size)
        terms = (uniform - (uniform < 0.5)) * values.ravel()  # Weights are ±(0.5 to 1), and never near 0.
        sums += np.pad(terms, (0, -len(terms) % SUMS)).reshape(-1, SUMS).sum(0)
        squares, count = squares + float(terms @ terms), count + len(terms)
    if not count:
        return digest.hexdigest()[:16]
    return sketch(sums.tolist(), ROUNDING * math.sqrt(squares / min(count, SUMS)))


def sketch(sums: Sequence[float], tolerance: float) -> str:
    return _SKETCH + base64.b64encode(np.array([tolerance, *sums], "<f4").tobytes()).decode()


def same_input(first: str | None, second: str | None) -> bool:
    if first == second or not (first and second and first[0] == second[0] == _SKETCH):
        return first == second
    try:
        one, other = (np.frombuffer(base64.b64decode(text[1:]), "<f4") for text in (first, second))
        return bool(np.abs(one[1:] - other[1:]).max() <= min(one[0], other[0]))
    except ValueError:  # A damaged record.
        return False
