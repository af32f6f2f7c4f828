"""Seeding that leaves the caller's random state as it was."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part, so that adjacent seeds share no stream."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which users' policies draw from, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
