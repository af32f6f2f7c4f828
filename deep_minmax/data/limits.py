"""Quick refusals: logs that are too large, nested too deeply, or damaged."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from gymnasium import spaces

from deep_minmax.core.errors import InputError
from deep_minmax.data.spaces import Space, leaves, width

MAX_ACTIONS = 10_000  # Discrete. Each policy and critic has a number for every row and action.
MAX_DEPTH = 16  # Dicts and Tuples inside each other.
MAX_EPISODES = 50_000_000
MAX_METADATA_BYTES = 256 * 2**20  # Minari writes out an image's bounds pixel by pixel.
MAX_FEATURES = 20_000  # Without an encoder.
MAX_PIXELS = 1_024  # Values in one image-shaped observation, without an encoder.
_READABLE = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def check_memory(size: float, what: str) -> None:
    """Refuse, before allocating, `size` bytes that don't fit."""
    free = psutil.virtual_memory().available
    if size > free:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB of memory is free. "
            "Use part of the log or a larger machine. If the log isn't that large, its file is damaged."
        )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"The log is nested more than {MAX_DEPTH} levels deep. Store it flatter.")


def is_image(shape: tuple[int, ...]) -> bool:
    return sum(side > 4 for side in shape) > 1 and math.prod(shape) > MAX_PIXELS


def check_observation_space(space: Space, has_encoder: bool) -> None:
    """Refuse observations that the networks can't take."""
    features = 0
    for leaf in leaves(space):
        if not isinstance(leaf, _READABLE):
            raise InputError(
                f"The observations include a {type(leaf).__name__} space. Only numbers can be read: "
                "store the log with that part encoded as numbers, or without it."
            )
        shape = leaf.shape or ()
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            features += int(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec.sum())
        else:
            features += math.prod(shape)
        if not has_encoder and (is_image(shape) or features > MAX_FEATURES):
            size = (
                f"include images of shape {shape}"
                if is_image(shape)
                else f"have over {MAX_FEATURES:,} features"
            )
            raise InputError(
                f"The observations {size}, too many values to learn from directly. Name an encoder that maps "
                "a batch of observations to [batch, features], with `encoder=`."
            )
    if width(space) == 0:
        raise InputError("The observations hold no values. Log at least one number a step.")


def supported_action_space(space: Space) -> spaces.Box | spaces.Discrete:
    if not isinstance(space, spaces.Box | spaces.Discrete):
        raise InputError(
            f"The actions are in a {type(space).__name__} space. Box and Discrete are supported: "
            "number the combinations as one Discrete action, or store them as a Box."
        )
    return space


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Report whatever a format's library raises on a bad file as one InputError."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{source} doesn't fit in memory. Use part of it, or a larger machine.") from error
    except PermissionError as error:
        raise InputError(f"{source} may not be read by this user. Change its permissions.") from error
    except Exception as error:  # h5py, pyarrow, zipfile and json share no narrower base.
        raise InputError(
            f"{source} can't be read as {kind} ({type(error).__name__}: {str(error).strip()[:200]!r}). "
            "It is damaged, incomplete or in another format: copy, download or write it again."
        ) from error
